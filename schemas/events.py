"""The events that producers publish, and what makes each valid."""

from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Any, ClassVar, Literal

from msgspec import UNSET, Meta, Raw, Struct, UnsetType, field

from fairlane.schemas.cron import check_cron
from fairlane.schemas.decoding import check_data
from fairlane.schemas.fields import (
    Backoff,
    CatchUp,
    Count,
    GroupPlace,
    Moment,
    Name,
    NoLimit,
    Overlap,
    Period,
    Positive,
    Priority,
    Seconds,
    Tags,
    Throttle,
    TraceParent,
)
from fairlane.schemas.levels import LEVEL_SETTINGS, SETTINGS, TOTALS, where_set
from fairlane.schemas.limits import (
    MAX_DELAY_SECONDS,
    MAX_NAME_BYTES,
    MAX_SCHEDULE_DATA_BYTES,
)
from fairlane.schemas.times import to_ms

DEFAULT_ENV = "default"
NO_ACCOUNT = ""  # stands for the account of an event that has none
NO_LIMIT = "none"  # as a limit, it lifts the default that would hold
PURGED = "purged"
NULL = Raw(b"null")

_MAX_SCHEDULE_ID_BYTES = MAX_NAME_BYTES - len("@2030-01-02T03:04:05.678Z")
LAST_MS = 253_402_300_799_000  # the end of year 9999, which is the last that RFC 3339 can write


VERSION = 2  # the highest `v` that this release reads


class _Versioned(
    Struct, tag_field="type", kw_only=True, omit_defaults=True, forbid_unknown_fields=True
):
    v: Literal[1, 2] = 1  # the event's version; both mean the same


class _Event(_Versioned, kw_only=True):
    account: Name


class _ItemEvent(_Event, kw_only=True):
    env: Name = DEFAULT_ENV
    function: Name


class Enqueue(_ItemEvent, tag="enqueue", kw_only=True, gc=False):
    """Add an item."""

    id: Name | None = None  # the same id adds nothing; if null, one is made
    data: Raw = field(default_factory=lambda: NULL)
    key: Name | None = None
    at: Moment | None = None  # when it is due
    delay: Seconds | None = None  # seconds until it is due, in place of `at`
    max_attempts: Positive | None = None  # failures before it is a dead letter
    tier: Name | None = None  # where its account goes if that is new
    traceparent: TraceParent | None = None  # a W3C trace context, for its handler
    priority: Priority = 0  # within its function, a higher one starts first
    debounce: Period | None = None  # seconds in which a newer item of its key replaces it
    max_delay: Period | None = None  # the most seconds that `debounce` may put it off
    singleton: Literal["skip", "replace"] | None = None  # what to do if its key has an item
    start_within: Period | None = None  # it is skipped unless it starts so soon after it is due
    group: GroupPlace | None = None  # its place in a group
    tags: Tags = ()  # names that a search finds it by

    def __post_init__(self) -> None:
        if self.group is not None:
            _join_group(self, self.group)
        if not f"{self.account}{self.env}{self.function}{self.id}{self.key}".isascii() or self.tags:
            _check_names(self)
        if self.at is not None:
            _check_at(self.at, self.delay)
        if self.debounce or self.max_delay or self.singleton:
            _check_exclusive(self)
        check_data(bytes(self.data))


class Cancel(_ItemEvent, tag="cancel", kw_only=True):
    """End an item, and keep its id from being enqueued for the dedupe window."""

    id: Name
    force: bool = False  # also end its lease, if it is running

    def __post_init__(self) -> None:
        _check_names(self)


class CancelGroup(_Event, tag="cancel_group", kw_only=True):
    """Cancel each member of a group that has not ended, even one that has yet to arrive."""

    id: Name  # the group's id

    # Its marker is kept in a function of the account's own, which no item can name.
    env: ClassVar[str] = ""
    function: ClassVar[str] = ""

    def __post_init__(self) -> None:
        _check_names(self)


class Reschedule(_ItemEvent, tag="reschedule", kw_only=True):
    """Give an item a new due time."""

    id: Name
    at: Moment | None = None  # when it is due
    delay: Seconds | None = None  # seconds until it is due, in place of `at`

    def __post_init__(self) -> None:
        _check_names(self)
        if self.at is not None:
            _check_at(self.at, self.delay)
        elif self.delay is None:
            raise ValueError("a reschedule needs `at` or `delay`")


class Signal(_ItemEvent, tag="signal", kw_only=True):
    """Send `data` to a workflow's run. It is kept until the run asks for that `name`."""

    id: Name
    name: Name  # what the run asks for
    data: Raw = field(default_factory=lambda: NULL)  # any JSON, of up to 512 KiB
    signal_id: Name | None = None  # a repeat adds nothing

    def __post_init__(self) -> None:
        _check_names(self)
        check_data(bytes(self.data))


class _DeadLetterEvent(_ItemEvent, kw_only=True):
    id: Name
    death: Annotated[str, Meta(min_length=1, max_length=64)] | None = None  # from its listing

    def __post_init__(self) -> None:
        _check_names(self)


class Redrive(_DeadLetterEvent, tag="redrive"):
    """Queue a dead letter again with fresh attempts. With `death`, only that death of it."""


class Discard(_DeadLetterEvent, tag="discard"):
    """Remove a dead letter. With `death`, only that death of it."""


class Schedule(_ItemEvent, tag="schedule", kw_only=True):
    """Add an item at each time of `cron`, or `every` so many seconds. The same id replaces it."""

    id: Name  # the schedule's id
    cron: Name | None = None  # a cron expression, such as `0 9 * * MON-FRI`
    timezone: Name | None = None  # the IANA zone of `cron`; else UTC
    every: Annotated[float, Meta(ge=1, le=MAX_DELAY_SECONDS)] | None = None  # in place of `cron`
    data: Raw = field(default_factory=lambda: NULL)  # each tick's data
    key: Name | None = None
    priority: Priority = 0  # each tick's priority
    jitter: Seconds = 0  # delays its ticks by one steady offset below this many seconds
    overlap: Overlap = "allow"  # with `skip`, a tick is skipped while the last one is live
    catch_up: CatchUp = "latest"  # which missed ticks are made
    tags: Tags = ()  # each tick's tags

    def __post_init__(self) -> None:
        _check_names(self)
        if len(self.id.encode()) > _MAX_SCHEDULE_ID_BYTES:
            raise ValueError(
                f"a schedule's `id` has at most {_MAX_SCHEDULE_ID_BYTES} bytes, "
                "since its ticks' ids add their time"
            )
        if (self.cron is None) == (self.every is None):
            raise ValueError("a schedule needs `cron` or `every`, and not both")
        if self.cron is not None:
            check_cron(self.cron)
        elif self.timezone is not None:
            raise ValueError("`timezone` needs `cron`; `every` counts real time")
        check_data(bytes(self.data), MAX_SCHEDULE_DATA_BYTES)


class Unschedule(_ItemEvent, tag="unschedule", kw_only=True):
    """Remove a schedule. The items that it has made stay."""

    id: Name  # the schedule's id

    def __post_init__(self) -> None:
        _check_names(self)


class WithSettings(_Versioned, kw_only=True):
    weight: Annotated[float, Meta(ge=0.001, le=1_000_000)] | UnsetType | None = UNSET  # its share
    concurrency: Count | NoLimit | UnsetType | None = UNSET  # the most leases at once
    throttle: Throttle | NoLimit | UnsetType | None = UNSET  # a limit on starts
    paused: bool | UnsetType | None = UNSET  # while true, nothing starts
    key_concurrency: Count | NoLimit | UnsetType | None = UNSET  # `concurrency` for each key
    key_throttle: Throttle | NoLimit | UnsetType | None = UNSET  # `throttle` for each key
    ordered: bool | UnsetType | None = UNSET  # each key runs one item at a time, in order
    max_attempts: Positive | UnsetType | None = UNSET  # failures before a dead letter
    max_expiries: Positive | UnsetType | None = UNSET  # expired leases before a dead letter
    backoff: Backoff | UnsetType | None = UNSET  # the wait before a retry
    keep_data: bool | UnsetType | None = UNSET  # a completed item's data stays for its window
    max_queued: Positive | NoLimit | UnsetType | None = UNSET  # the most items that may wait
    total_concurrency: Count | NoLimit | UnsetType | None = UNSET  # for all of a tier together
    total_throttle: Throttle | NoLimit | UnsetType | None = UNSET  # for all of a tier together

    def changes(self) -> dict[str, Any]:
        values = ((name, getattr(self, name)) for name in SETTINGS)
        return {name: value for name, value in values if value is not UNSET}

    def _check_settings(self, what: str, allowed: Sequence[str]) -> None:
        changes = self.changes()
        if not changes:
            tag = self.__struct_config__.tag
            raise ValueError(f"a {tag} event needs a setting: {', '.join(allowed)}")
        for name in changes:
            if name not in allowed:
                only = ", ".join(allowed)
                raise ValueError(f"{what} has no `{name}`, only {only}; {where_set(name)}")


class Configure(WithSettings, tag="configure", kw_only=True):
    """Change settings of an account, environment, function or key. `null` unsets one."""

    account: Name
    env: Name | None = None
    function: Name | None = None
    key: Name | None = None
    tier: Name | None = None  # where the account goes if it is new
    duration: Seconds | None = None  # seconds after which a pause ends by itself

    def __post_init__(self) -> None:
        _check_names(self)
        if self.key is not None and self.function is None:
            raise ValueError("`key` needs `function`")
        if self.duration is not None and self.paused is not True:
            raise ValueError("`duration` is the length of a pause, and needs `paused` to be true")
        if self.tier is None or self.level != "account" or self.changes():
            self._check_settings(f"this {self.level}", LEVEL_SETTINGS[self.level])

    @property
    def level(self) -> str:
        if self.function is not None:
            return "function" if self.key is None else "key"
        return "account" if self.env is None else "environment"


class Defaults(WithSettings, tag="defaults", kw_only=True):
    """Change the settings that a tier's accounts, or a function in each account, inherit."""

    tier: Name | None = None
    function: Name | None = None

    def __post_init__(self) -> None:
        _check_names(self)
        if self.function == "*":
            raise ValueError("`function` takes one function's name; `*` is no wildcard")
        if self.function is not None:
            totals = () if self.tier is None else TOTALS
            self._check_settings("a function's default", (*LEVEL_SETTINGS["function"], *totals))
        elif self.tier is not None:
            self._check_settings("a tier's default", LEVEL_SETTINGS["account"])
        else:
            raise ValueError("a defaults event needs `tier`, `function` or both")

    @property
    def account(self) -> str:
        return NO_ACCOUNT


class Move(_Event, tag="move", kw_only=True):
    """Move an account to a shard or a tier. `force` ends the leases that it would carry.

    With `epoch`, from a move's status, it forces that move if it is still under way, and no other.
    """

    to: Name  # a shard or a tier
    force: bool = False  # between databases: end the running leases
    epoch: Positive | None = None  # force only the move that has this epoch

    def __post_init__(self) -> None:
        _check_names(self)
        if self.epoch is not None and not self.force:
            raise ValueError("`epoch` needs `force`")


class Purge(_Event, tag="purge", kw_only=True):
    """Cancel all items of an account, environment, function or key that were published earlier."""

    env: Name | None = None
    function: Name | None = None
    key: Name | None = None

    def __post_init__(self) -> None:
        _check_names(self)
        if self.key is not None and self.function is None:
            raise ValueError("`key` needs `function`")

    def changes(self) -> dict[str, Any]:
        """Its stamp is kept among the scope's settings, as that of one with no value."""
        return {PURGED: None}


class Erase(_Event, tag="erase", kw_only=True):
    """Remove all that the databases and the cache hold of an account."""

    def __post_init__(self) -> None:
        _check_names(self)


ItemEvent = Enqueue | Cancel | CancelGroup | Reschedule | Redrive | Discard
Event = ItemEvent | Signal | Schedule | Unschedule | Configure | Defaults | Move | Purge | Erase


def due_ms(event: Enqueue | Reschedule, stamp_ms: int) -> int:
    if event.at is not None:
        return to_ms(event.at)
    delay = event.delay or (event.debounce if isinstance(event, Enqueue) else None)
    return stamp_ms - int(-delay * 1000 // 1) if delay else stamp_ms


def _check_names(event: _Versioned) -> None:
    for name in ("account", "env", "function", "id", "key", "name", "signal_id"):
        size = len((getattr(event, name, None) or "").encode())
        if size > MAX_NAME_BYTES:
            raise ValueError(f"`{name}` is {size} bytes; the limit is {MAX_NAME_BYTES}")
    for tag in getattr(event, "tags", ()):
        if (size := len(tag.encode())) > MAX_NAME_BYTES:
            raise ValueError(f"one of `tags` is {size} bytes; the limit is {MAX_NAME_BYTES}")


def _join_group(event: Enqueue, place: GroupPlace) -> None:
    if event.id is None:  # never random, so that a publish can be repeated
        event.id = place.id if place.then else f"{place.id}/{place.index}"
    for name in ("debounce", "singleton", "start_within") if place.then else ():
        if getattr(event, name) is not None:
            raise ValueError(f"a group's `then` cannot have `{name}`")


def _check_at(at: datetime, delay: float | None) -> None:
    if delay is not None:
        raise ValueError("give `at` or `delay`, not both")
    if not 0 <= to_ms(at) <= LAST_MS:
        raise ValueError("`at` must be between the years 1970 and 9999")


def _check_exclusive(event: Enqueue) -> None:
    if event.max_delay and not event.debounce:
        raise ValueError("`max_delay` needs `debounce`; to limit a wait, use `start_within`")
    if event.debounce and event.singleton:
        raise ValueError("give `debounce` or `singleton`, not both")
    if event.key is None:
        name = "debounce" if event.debounce else "singleton"
        raise ValueError(f"`{name}` needs `key`, which says what items it acts among")
    if event.debounce and (event.at is not None or event.delay is not None):
        raise ValueError("`debounce` sets the due time, so give no `at` or `delay` with it")
    if event.debounce and event.max_delay and event.max_delay < event.debounce:
        raise ValueError("`max_delay` must be at least `debounce`")
