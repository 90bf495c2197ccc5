"""What executors and the dequeue service say to each other."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Annotated, Literal

from msgspec import UNSET, Meta, Raw, Struct, UnsetType

from fairlane.schemas.decoding import check_data
from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.fields import Count, Name, Seconds
from fairlane.schemas.limits import (
    MAX_ERROR_CHARS,
    MAX_LEASES,
    MAX_PROGRESS_BYTES,
    MAX_RESULTS,
    MAX_TTL_SECONDS,
    MAX_WAIT_SECONDS,
)
from fairlane.schemas.steps import MAX_CHANGE_BYTES, MAX_CHANGES, MAX_STEPS, StepChange, Steps
from fairlane.schemas.steps import PauseLevel as PauseLevel

DEFAULT_TTL_SECONDS = 30

Ttl = Annotated[float, Meta(ge=0.001, le=MAX_TTL_SECONDS)]
Names = Annotated[list[Name], Meta(max_length=100_000)]
Outcome = Literal["complete", "fail", "snooze", "release", "extend", "step", "park"]


class LeaseRequest(Struct, omit_defaults=True, forbid_unknown_fields=True):
    executor: Name
    max: Annotated[int, Meta(ge=1, le=MAX_LEASES)] = 1  # at most this many leases
    wait: Annotated[float, Meta(ge=0, le=MAX_WAIT_SECONDS)] = 0  # seconds to wait for the first
    ttl: Ttl = DEFAULT_TTL_SECONDS  # seconds that each lease lasts, unless it is renewed
    functions: Names | None = None  # only these functions; null for all
    envs: Names | None = None  # only these environments; null for all
    shards: Names | None = None  # only these shards; null for all
    # The executor heeds a lease's `alone`, so only such a run uses up an item's last expiry.
    runs_alone: bool = False
    # For reserved slots: nothing of these accounts, and at most one item of any other.
    busy: Names | None = None
    workflows: Names | None = None  # the functions whose leases are to have `steps`


class GroupCounts(Struct, frozen=True):
    """How the members of a group first ended."""

    id: str  # the group's id
    size: int  # how many members it has
    completed: int  # how many of them completed
    dead: int
    cancelled: int  # how many were cancelled
    skipped: int  # how many were skipped


class Lease(Struct, omit_defaults=True, gc=False):
    token: str  # names this lease in a result
    account: str
    env: str
    function: str
    id: str
    key: str | None
    data: Raw
    attempt: int  # counts from 1
    due_at: datetime
    expires_at: datetime
    traceparent: str | None = None  # the W3C trace context of its enqueue
    expiries: int = 0
    alone: bool = False  # it may be what kills executors: run it with nothing beside it
    last_attempt: bool = False  # a failure makes it a dead letter
    progress: Raw | UnsetType = UNSET  # the last progress that an earlier run saved
    group: GroupCounts | None = None  # on a group's `then`: how the members ended
    keep_result: bool = False  # it is a workflow's child, whose parent wants its `result`
    steps: Steps | None = None  # of a workflow: the start of its journal


class LeaseReply(Struct):
    leases: list[Lease]  # empty if nothing came within `wait`


class Waiting(Struct, frozen=True):
    """The accounts at one owner that have work for a lease request."""

    weight: float = 0.0  # their weights in all; 0 if there are none
    running: float = 0.0  # the slots that they hold
    served: float = 0.0  # the sum over time, in seconds, of `running` over `weight`


class Result(Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    token: Annotated[str, Meta(max_length=512)]  # of the lease
    outcome: Outcome  # `extend` renews the lease, and the others end it
    error: str | None = None  # on a `fail`: what went wrong
    delay: Seconds | None = None  # on a `fail` or a `snooze`: seconds until it runs again
    fatal: bool = False  # on a `fail`: make it a dead letter at once
    ttl: Ttl | None = None  # on an `extend`: seconds from now
    held: Seconds | None = None  # how long the item took up a slot; else the service's own measure
    alone: bool | None = None  # on an `extend`: whether nothing else runs in its executor now
    pause: PauseLevel | None = None  # on a `snooze`: nothing else of this starts for `delay`
    progress: Raw | UnsetType = UNSET  # JSON of up to 4 KiB, which later leases get
    result: Raw | UnsetType = UNSET  # on a `complete`: JSON of up to 64 KiB, to keep
    result_error: str | None = None  # why a `complete` has no `result`
    cursor: Count = 0  # how much of its run's journal the sender has seen
    # On a `step`, its changes; on a `park`, its waits; on a `fail`, the steps that caused it.
    steps: Annotated[tuple[StepChange, ...], Meta(max_length=MAX_STEPS)] = ()

    def __post_init__(self) -> None:
        if self.outcome != "complete":
            if self.result is not UNSET or self.result_error:
                raise ValueError("only a `complete` has a `result`")
            progress = self.progress is not UNSET and json_of(self.progress)
            if progress and (fault := fault_in("progress", progress, MAX_PROGRESS_BYTES)):
                raise ValueError(fault)
        if self.outcome == "snooze" and self.delay is None:
            raise ValueError("a snooze needs `delay`")
        if self.pause is not None and self.outcome != "snooze":
            raise ValueError("only a snooze takes `pause`")
        if self.steps:
            self._check_steps()

    def _check_steps(self) -> None:
        if self.outcome not in ("step", "park", "fail"):
            raise ValueError("only a `step`, a `park` or a `fail` takes `steps`")
        if self.outcome == "step" and (
            len(self.steps) > MAX_CHANGES
            or sum(each.weight for each in self.steps) > MAX_CHANGE_BYTES + 1_000
        ):
            raise ValueError(
                f"one result has at most {MAX_CHANGES} `steps` and {MAX_CHANGE_BYTES} bytes of them"
            )

    @property
    def has_values(self) -> bool:
        has_steps = self.outcome == "step" or bool(self.steps)
        return (
            self.progress is not UNSET
            or self.result is not UNSET
            or has_steps
            or bool(self.result_error)
        )

    @property
    def values_size(self) -> int:
        size, may_read = len(json_of(self.progress)) + len(json_of(self.result)), not self.steps
        for each in self.steps:
            size += each.weight
            may_read |= each.kind not in ("step", "sleep")
        # With no change it reads the journal, and a wait may end with a value as large.
        return size + (may_read and self.outcome == "step") * MAX_CHANGE_BYTES // 6


def json_of(value: Raw | UnsetType) -> bytes:
    return b"" if value is UNSET else bytes(value)


def fault_in(name: str, value: bytes, most_bytes: int) -> str:
    """Why a result or a progress cannot be kept, if it cannot."""
    if len(value) > most_bytes:
        return f"`{name}` is {len(value)} bytes; the limit is {most_bytes}"
    try:
        check_data(value)
    except ValueError as error:
        return str(error).replace("`data`", f"`{name}`")
    return ""


class ResultRequest(Struct, forbid_unknown_fields=True):
    results: Annotated[list[Result], Meta(max_length=MAX_RESULTS)]  # each stands alone


class ResultStatus(Struct, frozen=True, omit_defaults=True, gc=False):
    """`status` is `ok`, `lost`, `retry` or `invalid`; the list may grow."""

    status: str  # what came of the result
    expires_at: datetime | None = None  # after an `extend`: when the lease runs out
    cancelled: bool | None = None  # after an `extend`: true if the handler should stop
    error: str | None = None  # what is wrong with an `invalid` result
    steps: Steps | None = None  # to a `step`: what its journal has after `cursor`


class ResultReply(Struct):
    results: list[ResultStatus]  # a status for each result, in the same order


OK = ResultStatus("ok")
LOST = ResultStatus("lost")
ABANDON = ResultStatus("lost", cancelled=True)  # to a renewal, after a forced cancel
RETRY = ResultStatus("retry")


def invalid(fault: str) -> ResultStatus:
    return ResultStatus("invalid", error=fault[:MAX_ERROR_CHARS])


def valid_results(entries: Sequence[Result | ResultStatus]) -> list[Result]:
    """An invalid result has its status in its place. A request with no other is refused."""
    results = [each for each in entries if isinstance(each, Result)]
    if entries and not results and isinstance(first := entries[0], ResultStatus):
        raise InvalidInput(f"results[0]: {first.error}")
    return results


def every_status(
    entries: Sequence[Result | ResultStatus], of_valid: Iterable[ResultStatus]
) -> list[ResultStatus]:
    statuses = iter(of_valid)
    return [next(statuses) if isinstance(each, Result) else each for each in entries]
