"""What a handler is given, what it may raise, and how its end becomes a result."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, Generic, TypeVar, get_args

from msgspec import UNSET, Raw, json

from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.json_values import encode_value
from fairlane.schemas.leases import GroupCounts, Lease, PauseLevel, Result
from fairlane.schemas.limits import MAX_ERROR_CHARS, MAX_PROGRESS_BYTES, MAX_RESULT_BYTES
from fairlane.schemas.times import seconds

if TYPE_CHECKING:
    import typing_extensions

    # With a default, a bare `Item` passes `mypy --strict`. `typing` has defaults from Python 3.13.
    T = typing_extensions.TypeVar("T", default=Any)
else:
    T = TypeVar("T")

logger = logging.getLogger("fairlane.executor")

# Called when an item saves its progress. An item holds none itself, so that it can be pickled.
progress_listeners: set[Callable[["Item"], None]] = set()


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
    progress: Any = field(default=None, repr=False, compare=False)
    group: GroupCounts | None = field(default=None, repr=False, compare=False)  # on a `then`
    _saved: str = field(default="", init=False, repr=False, compare=False)  # by this run, as JSON

    def save_progress(self, value: Any) -> None:
        """Show `value`, JSON of up to 4 KiB, to readers, and as `progress` to the next attempt.

        It returns at once, and the executor sends the latest value in the background.
        """
        self._saved = encode_value("progress", value, MAX_PROGRESS_BYTES).decode()
        self.progress = value
        for listener in progress_listeners.copy():
            listener(self)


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


def item_of(lease: Lease, data: Any = None, context: Any = None, kind: type[Item] = Item) -> Item:
    return kind(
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
        None if lease.progress is UNSET else _read_progress(bytes(lease.progress)),
        lease.group,
    )


def _read_progress(text: bytes) -> Any:
    """Another language's executor may have saved a number that Python cannot read."""
    try:
        return json.decode(text)
    except ValueError:
        return None


def unwrapped(error: BaseException) -> BaseException:
    # A TaskGroup wraps whatever its tasks raise.
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


def completion(token: str, value: Any) -> Result:
    """The work is done whatever the value, so one that cannot be kept is no failure."""
    if value is None:
        return Result(token, "complete")
    try:
        return Result(
            token, "complete", result=Raw(encode_value("result", value, MAX_RESULT_BYTES))
        )
    except Exception as error:  # a model's own serializer may raise anything
        reason = str(error) if isinstance(error, InvalidInput) else error
        return Result(token, "complete", result_error=error_text(reason))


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
