"""Keeps the user's lifespan open in a process that runs handlers."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack
from typing import Any

from fairlane.executor.registration import Handler
from fairlane.schemas.errors import InvalidInput

_Manager = AbstractContextManager[Any] | AbstractAsyncContextManager[Any]
LifespanSource = Callable[[], _Manager] | _Manager

_MANAGERS = (AbstractContextManager, AbstractAsyncContextManager)


def checked_lifespan(source: LifespanSource | None) -> LifespanSource | None:
    if not (source is None or callable(source) or isinstance(source, _MANAGERS)):
        raise InvalidInput(f"`lifespan` must be a context manager, or make one; not {source!r}")
    return source


class Lifespan:
    """It is entered and left in one task, as task groups and cancel scopes require."""

    def __init__(self, source: LifespanSource | None, handlers: Iterable[Handler]) -> None:
        self._source = source
        self._handlers = list(handlers)
        self._entered = asyncio.Event()
        self._leave = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def open(self) -> None:
        if self._source is None or not self._handlers:
            return
        task = asyncio.create_task(self._hold(self._source))
        task.add_done_callback(lambda _: self._entered.set())
        try:
            await self._entered.wait()
        except asyncio.CancelledError:
            task.cancel()
            raise
        if task.done():
            task.result()
        self._task = task

    async def close(self) -> None:
        self._leave.set()
        if self._task:
            await self._task

    async def _hold(self, source: LifespanSource) -> None:
        manager = source if isinstance(source, _MANAGERS) else source()
        async with AsyncExitStack() as stack:
            if isinstance(manager, AbstractAsyncContextManager):
                context = await stack.enter_async_context(manager)
            elif isinstance(manager, AbstractContextManager):
                context = stack.enter_context(manager)
            else:
                raise InvalidInput(
                    f"`lifespan` made a {type(manager).__name__}, not a context manager; decorate "
                    "it with `@contextmanager` or `@asynccontextmanager`"
                )
            for handler in self._handlers:
                handler.context = context
            self._entered.set()
            await self._leave.wait()
