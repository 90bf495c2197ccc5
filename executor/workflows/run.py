"""What a workflow's handler is given."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from hashlib import blake2b
from typing import Any, Literal, ParamSpec, TypeVar, Unpack, overload

from msgspec import UNSET

from fairlane.executor.handlers import Item, T
from fairlane.executor.workflows.stretch import Stretch
from fairlane.schemas.errors import InvalidInput, ItemFailed
from fairlane.schemas.functions import ChildOptions, Data, In, Named, Out
from fairlane.schemas.steps import StepChange, check_step_name
from fairlane.schemas.times import seconds
from fairlane.schemas.typed_values import decoder_as

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(slots=True)
class Run(Item[T]):
    """The item of a workflow. Its handler starts from the top after each wait or crash.

    Each call below is a step, whose `name` identifies it within the run. A step that has ended
    gives the same outcome again, and does nothing.
    """

    _stretch: Stretch | None = field(default=None, init=False, repr=False, compare=False)

    @property
    def parking(self) -> bool:
        """Whether the handler is being unwound to wait, and will start again."""
        return bool(self._stretch and self._stretch.conductor.verdict and not self.cancelled)

    def step_id(self, name: str) -> str:
        """An idempotency key: the same for each attempt of a step, and for no other step or run."""
        return blake2b(f"{self._live.run_id} {name}".encode(), digest_size=16).hexdigest()

    @overload
    async def step(
        self, name: str, fn: Callable[P, Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...

    @overload
    async def step(
        self, name: str, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...

    async def step(self, name: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a `def`, on a thread, or an `async def`, and return once its value is stored.

        The value is read back as `fn`'s return type. If `fn` raises, it is retried as an item is,
        and after its last attempt this raises StepFailed.
        """
        return await self._live.step(name, fn, args, kwargs)

    async def sleep(self, name: str, duration: float | timedelta | datetime) -> None:
        """Wait for a duration, or until a time."""
        if not isinstance(duration, datetime):
            change = StepChange(_named(name), "sleep", delay=seconds(duration))
        elif duration.utcoffset() is None:
            raise InvalidInput(f"step `{name}`: give its time a time zone, such as UTC")
        else:
            change = StepChange(_named(name), "sleep", at=duration)
        await self._live.wait(change)

    @overload
    async def receive(
        self,
        name: str,
        *,
        signal: str | None = None,
        timeout: float | timedelta | None = None,
        type: type[R],
    ) -> R: ...

    @overload
    async def receive(
        self,
        name: str,
        *,
        signal: str | None = None,
        timeout: float | timedelta | None = None,
        type: Any = None,
    ) -> Any: ...

    async def receive(
        self,
        name: str,
        *,
        signal: str | None = None,
        timeout: float | timedelta | None = None,
        type: Any = None,
    ) -> Any:
        """The data of the oldest signal not yet received that is called `signal`, or else `name`.

        Raises TimeoutError if none was sent before `timeout` had passed.
        """
        signal = _named(name) if signal is None else _named(signal, "signal")
        delay, decode = None if timeout is None else seconds(timeout), decoder_as(type)
        entry = await self._live.wait(
            StepChange(_named(name), "signal", signal=signal, delay=delay)
        )
        if entry.value is UNSET:
            raise TimeoutError(f"step `{name}`: no signal `{signal}` came in time")
        return self._live.read(name, decode, entry.value)

    @overload
    async def call(
        self, name: str, function: Named[None, Out], **options: Unpack[ChildOptions]
    ) -> Out: ...

    @overload
    async def call(
        self, name: str, function: Named[In, Out], data: Data[In], **options: Unpack[ChildOptions]
    ) -> Out: ...

    async def call(self, name: str, function: Named, data: Any = None, **options: Any) -> Any:
        """Enqueue a child with these `options`, and return its result or raise ItemFailed."""
        return (await self._live.children(name, "call", function, [data], options, False))[0]

    @overload
    async def map(
        self,
        name: str,
        function: Named[In, Out],
        datas: Iterable[Data[In]],
        *,
        return_exceptions: Literal[False] = False,
        **options: Unpack[ChildOptions],
    ) -> list[Out]: ...

    @overload
    async def map(
        self,
        name: str,
        function: Named[In, Out],
        datas: Iterable[Data[In]],
        *,
        return_exceptions: bool,
        **options: Unpack[ChildOptions],
    ) -> list[Out | ItemFailed]: ...

    async def map(
        self,
        name: str,
        function: Named,
        datas: Iterable[Any],
        *,
        return_exceptions: bool = False,
        **options: Any,
    ) -> list[Any]:
        """`call` for each of `datas`, with the results in order. It waits for them all.

        With `return_exceptions`, a child's ItemFailed takes the place of its result.
        """
        if isinstance(datas, str | bytes | dict):
            raise InvalidInput(f"step `{name}`: `datas` must list each child's data")
        return await self._live.children(
            name, "map", function, list(datas), options, return_exceptions
        )

    @property
    def _live(self) -> Stretch:
        if self._stretch is None:
            raise InvalidInput("a run has steps only in its handler; in a test, use `MemoryQueue`")
        return self._stretch


def _named(name: str, what: str = "name") -> str:
    check_step_name(what, name)
    return name
