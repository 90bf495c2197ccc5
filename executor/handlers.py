"""What a handler is given, what it may raise, and how its end becomes a result."""

import asyncio
import inspect
import logging
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import msgspec

from fairlane.runtime.tracing import handler_span
from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.leases import Lease, Result
from fairlane.schemas.limits import MAX_ERROR_CHARS
from fairlane.schemas.times import seconds

logger = logging.getLogger("fairlane.executor")
_decode_data = msgspec.json.Decoder().decode


@dataclass(slots=True)
class Item:
    """A leased unit of work. `cancelled` turns true if it is cancelled or its lease is lost."""

    account: str
    env: str
    function: str
    id: str
    key: str | None
    data: Any
    attempt: int
    due_at: datetime
    token: str = field(repr=False)
    cancelled: bool = False


class Retry(Exception):
    """Fail this attempt. The next one comes `after` that long, else after the usual backoff."""

    after: float | None = None

    def __init__(self, message: str = "", *, after: float | timedelta | None = None) -> None:
        super().__init__(message)
        self.after = None if after is None else seconds(after)


class Snooze(Exception):
    """Run the item again after `delay`, using no attempt."""

    def __init__(self, delay: float | timedelta) -> None:
        super().__init__(delay)
        self.delay = seconds(delay)


class Fatal(Exception):
    """Make the item a dead letter, whatever attempts it has left."""


class Handler(NamedTuple):
    call: Callable[[Item], Any]
    is_async: bool

    @classmethod
    def of(cls, call: Callable[[Item], Any]) -> "Handler":
        if inspect.isgeneratorfunction(call) or inspect.isasyncgenfunction(call):
            raise InvalidInput("a handler must not `yield`: calling it would not run its body")
        return cls(call, inspect.iscoroutinefunction(call))


class Job:
    """One handler on one lease. Running it needs no network or thread, and never raises."""

    __slots__ = ("_lease", "handler", "item")

    def __init__(self, handler: Handler, lease: Lease) -> None:
        self.handler = handler
        self.item = item_of(lease)
        self._lease = lease

    def run(self, drive: Callable[[Coroutine[Any, Any, Result]], Result] = asyncio.run) -> Result:
        """Call the handler on this thread. If it returns an awaitable, `drive` awaits that."""
        if self.handler.is_async:
            return drive(self.run_async())
        try:
            self.item.data = data_of(self._lease)
            with handler_span(self._lease):
                returned = self.handler.call(self.item)
                if returned is not None and inspect.isawaitable(returned):
                    return drive(self._await(returned))
        except BaseException as error:
            return self._failed(error)
        return Result(self.item.token, "complete")

    async def run_async(self) -> Result:
        """Call the handler, of either kind, on the running loop."""
        try:
            self.item.data = data_of(self._lease)
            with handler_span(self._lease):
                returned = self.handler.call(self.item)
                if self.handler.is_async or inspect.isawaitable(returned):
                    await returned
        except BaseException as error:
            return self._failed(error)
        return Result(self.item.token, "complete")

    async def _await(self, awaitable: Any) -> Result:
        try:
            await awaitable
        except BaseException as error:
            return self._failed(error)
        return Result(self.item.token, "complete")

    def _failed(self, error: BaseException) -> Result:
        result = result_of(self.item.token, error)
        if result.outcome == "fail":
            foreseen = isinstance(error, Retry | asyncio.CancelledError)
            logger.log(
                logging.INFO if foreseen else logging.WARNING,
                "%s failed on attempt %d: %r",
                label(self.item),
                self.item.attempt,
                result.error,
                exc_info=None if foreseen or result.fatal else error,
            )
        return result


def item_of(lease: Lease, data: Any = None) -> Item:
    return Item(
        lease.account,
        lease.env,
        lease.function,
        lease.id,
        lease.key,
        data,
        lease.attempt,
        lease.due_at,
        lease.token,
    )


def data_of(lease: Lease) -> Any:
    try:
        return _decode_data(lease.data)
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise Fatal(f"Python cannot read this item's `data`: {error}") from None


def result_of(token: str, error: BaseException) -> Result:
    # A TaskGroup wraps whatever its tasks raise.
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    if isinstance(error, Snooze):
        return Result(token, "snooze", delay=error.delay)
    delay = error.after if isinstance(error, Retry) else None
    return Result(token, "fail", error_text(error), delay, fatal=isinstance(error, Fatal))


def error_text(error: BaseException | str) -> str:
    """Make text that the service accepts, however long or broken the original is."""
    if isinstance(error, BaseException):
        try:
            message = str(error)
        except BaseException:
            message = "<str() failed>"
        error = f"{type(error).__name__}: {message}" if message else type(error).__name__
    return error[:MAX_ERROR_CHARS].encode(errors="backslashreplace").decode()[:MAX_ERROR_CHARS]


def label(item: Item) -> str:
    return f"item {item.id!r} of {item.account!r}/{item.env!r}/{item.function!r}"
