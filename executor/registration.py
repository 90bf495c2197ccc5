"""Handlers and middleware as they are registered, with their options checked."""

import inspect
import math
from collections.abc import Callable
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple, Self

from fairlane.executor.payloads import Decoder, data_type, decoder_for
from fairlane.executor.workflows.channel import Channel
from fairlane.executor.workflows.tasks import Threads
from fairlane.executor.workflows.values import return_type
from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.functions import Function
from fairlane.schemas.times import seconds

DEFAULT_TIMEOUT_SECONDS = 86_400


class Middleware(NamedTuple):
    around: Callable[..., Any]  # makes a context manager
    is_async: bool

    @classmethod
    def of(cls, generator: Callable[..., Any]) -> Self:
        if inspect.isasyncgenfunction(generator):
            return cls(asynccontextmanager(generator), True)
        if inspect.isgeneratorfunction(generator):
            return cls(contextmanager(generator), False)
        raise InvalidInput(
            "middleware must be a function that does `yield` once, where the handler is to run; "
            "leave out `@contextmanager`"
        )


@dataclass(slots=True, eq=False)
class Handler:
    """One registration, which may have several names. Each run of an executor has its own copy."""

    call: Callable[[Any], Any]
    is_async: bool
    decode: Decoder
    timeout: float | None = None
    isolate: bool = False
    interruptible: bool = False
    keep_result: bool = False
    concurrency: int | None = None
    batch_size: int = 0  # 0 if it takes one item
    batch_wait: float = 0
    middleware: tuple[Middleware, ...] = ()
    context: Any = None
    workflow: bool = False
    step_middleware: tuple[Middleware, ...] = ()
    channel: Channel | None = None  # for a workflow's steps, like the next
    threads: Threads | None = None

    @classmethod
    def of(
        cls, call: Callable[[Any], Any], function: Function | None = None, **options: Any
    ) -> Self:
        if not callable(call):
            raise InvalidInput(f"a handler must be a function, not {call!r}")
        if inspect.isgeneratorfunction(call) or inspect.isasyncgenfunction(call):
            raise InvalidInput("a handler must not `yield`: calling it would not run its body")
        is_async = any(map(inspect.iscoroutinefunction, (call, type(call).__call__)))
        handler = cls(call, is_async, decoder_for(call, function), **options)
        if handler.workflow and not is_async:
            raise InvalidInput("a workflow's handler must be `async def`; its steps may be `def`")
        if handler.interruptible and not (is_async or handler.isolate):
            raise InvalidInput(
                "a thread cannot be interrupted; make the handler `async`, or add `isolate=True`"
            )
        return handler


class Inferred(Function):
    """The function of a handler that was registered by name. It has the handler's own types."""

    def __init__(self, name: str, call: Callable[[Any], Any], is_batch: bool) -> None:
        super().__init__(name)
        self._call, self._is_batch = call, is_batch

    def _data_type(self) -> Any:
        return data_type(self._call)

    def _result_type(self) -> Any:
        return None if self._is_batch else return_type(self._call)


def checked_count(name: str, value: int) -> int:
    if not isinstance(value, int) or value < 1:
        raise InvalidInput(f"`{name}` must be a whole number from 1, not {value!r}")
    return value


def checked_duration(name: str, value: float | timedelta) -> float:
    try:
        return seconds(value)
    except (TypeError, InvalidInput):
        raise InvalidInput(f"`{name}` must be a duration from 0 s, not {value!r}") from None


def checked_timeout(value: float | timedelta | None) -> float | None:
    """None if there is no limit."""
    timeout = None if value is None or value == math.inf else checked_duration("timeout", value)
    if timeout == 0:
        raise InvalidInput("a `timeout` of 0 would fail every run; `math.inf` means no limit")
    return timeout
