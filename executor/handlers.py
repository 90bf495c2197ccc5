"""What a handler is given, what it may raise, and how its end becomes a result."""

import logging
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, Generic, TypeVar, get_args

from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.leases import Lease, PauseLevel, Result
from fairlane.schemas.limits import MAX_ERROR_CHARS
from fairlane.schemas.times import seconds

if TYPE_CHECKING:
    import typing_extensions

    # With a default, a bare `Item` passes `mypy --strict`. `typing` has defaults from Python 3.13.
    T = typing_extensions.TypeVar("T", default=Any)
else:
    T = TypeVar("T")

logger = logging.getLogger("fairlane.executor")


@dataclass(slots=True)
class Item(Generic[T]):
    """A leased unit of work. `cancelled` turns true if it is cancelled or its lease is lost.

    A handler that takes an `Item[T]` gets `data` as a `T`. `context` is what the lifespan yielded.
    """

    account: str
    env: str
    function: str
    id: str
    key: str | None
    data: T
    attempt: int
    due_at: datetime
    token: str = field(repr=False)
    cancelled: bool = False
    context: Any = field(default=None, repr=False, compare=False)


class Retry(Exception):
    """Fail this attempt. The next one comes `after` that long, else after the usual backoff."""

    after: float | None = None

    def __init__(self, message: str = "", *, after: float | timedelta | None = None) -> None:
        super().__init__(message)
        self.after = None if after is None else seconds(after)


class Snooze(Exception):
    """Run the item again after `delay`, using no attempt.

    With `pause`, nothing else of its key, function or account starts until then either.
    """

    pause: PauseLevel | None = None

    def __init__(self, delay: float | timedelta, *, pause: PauseLevel | None = None) -> None:
        super().__init__(delay)
        self.delay = seconds(delay)
        self.pause = _checked_level(pause)


def _checked_level(pause: PauseLevel | None) -> PauseLevel | None:
    if pause is not None and pause not in get_args(PauseLevel):
        raise InvalidInput(f'`pause` must be "key", "function" or "account", not {pause!r:.40}')
    return pause


class Fatal(Exception):
    """Make the item a dead letter, whatever attempts it has left."""


class Timeout(Exception):
    """The error of a run that went past its `timeout`. It is never raised inside a handler."""

    @classmethod
    def after(cls, timeout: float | None) -> "Timeout":
        return cls(f"it ran for more than {timeout:g} s")


def item_of(lease: Lease, data: Any = None, context: Any = None) -> Item:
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
        False,
        context,
    )


def unwrapped(error: BaseException) -> BaseException:
    # A TaskGroup wraps whatever its tasks raise.
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


def result_of(token: str, error: BaseException) -> Result:
    error = unwrapped(error)
    # A subclass may have no delay, or one that the service would refuse. That is a plain failure.
    with suppress(Exception):
        if isinstance(error, Snooze):
            pause = _checked_level(error.pause)
            return Result(token, "snooze", delay=seconds(error.delay), pause=pause)
        if isinstance(error, Retry) and error.after is not None:
            return Result(token, "fail", error_text(error), seconds(error.after))
    return Result(token, "fail", error_text(error), fatal=isinstance(error, Fatal))


def error_text(error: BaseException | str) -> str:
    """Make text that the service accepts, however long or broken the original is."""
    if isinstance(error, BaseException):
        try:
            message = str(error)
        except BaseException:
            message = "<str() failed>"
        error = f"{type(error).__name__}: {message}" if message else type(error).__name__
    return error[:MAX_ERROR_CHARS].encode(errors="backslashreplace").decode()[:MAX_ERROR_CHARS]


def label(item: Item | Lease) -> str:
    return f"item {item.id!r} of {item.account!r}/{item.env!r}/{item.function!r}"
