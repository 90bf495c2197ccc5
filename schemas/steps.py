"""What a workflow's executor and the dequeue service say to each other about its steps."""

from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Raw, Struct, UnsetType

from fairlane.schemas.decoding import check_data
from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.fields import Count, Moment, Name, Seconds
from fairlane.schemas.limits import MAX_DATA_BYTES, MAX_NAME_BYTES
from fairlane.schemas.times import to_ms

MAX_STEPS = 10_000
MAX_SIGNALS = MAX_STEPS  # in a mailbox, since a run could never receive more
MAX_CHILDREN = 100_000
MAX_JOURNAL_BYTES = 32 << 20
MAX_VALUE_BYTES = MAX_DATA_BYTES

# Of one result, so that it fits a round. A run with more to say sends several.
MAX_CHANGES = 200
MAX_UNCAUGHT = 1_000  # of a `fail`; a redrive clears no more failures at once
MAX_NEW_CHILDREN = 500
MAX_CHANGE_BYTES = 600_000
CHILD_BYTES = 500  # what one counts as, beside its data

TOO_MANY_STEPS = f"a run has at most {MAX_STEPS:,} steps"
TOO_MANY_CHILDREN = f"a run has at most {MAX_CHILDREN:,} children"

PauseLevel = Literal["key", "function", "account"]
StepKind = Literal["step", "sleep", "signal", "call", "map"]
StepState = Literal[
    "waiting",  # for a time, a signal or children; or, after a failure, for its next attempt
    "due",  # that next attempt may start
    "done",
    "failed",
    "uncaught",  # its failure made the run a dead letter, so a redrive does it again
]


class ChildEnd(Struct, omit_defaults=True, gc=False):
    state: str = "completed"  # or dead, cancelled or skipped
    value: Raw | UnsetType = UNSET  # its result, if it has one
    error: str | None = None  # with `completed`, why its result was not kept

    @property
    def failed(self) -> bool:
        return self.state != "completed" or self.error is not None


class Step(Struct, omit_defaults=True, gc=False):
    """An entry of a run's journal. A step's last entry says how it stands."""

    name: Name  # identifies it within its run
    kind: StepKind  # the call that made it
    state: StepState  # how it stands; a signal that is `done` with no `value` has timed out
    started_at: Moment  # when it began
    at: Moment  # when this entry was written
    attempts: Count = 0  # that have failed
    value: Raw | UnsetType = UNSET  # what it returned or received
    error: str | None = None  # of its last attempt
    until: Moment | None = None  # its next attempt, the end of its sleep, or its timeout
    signal: Name | None = None  # the name that it waits for
    function: Name | None = None  # of its children
    size: Count = 0  # how many children it has in all
    created: Count = 0  # how many of those have been enqueued
    collected: Count = 0  # how many of their ends the journal has
    ends: list[ChildEnd] = []  # the last so many of those
    group: str | None = None  # of the children that it waits for
    redrive_until: Moment | None = None  # children that had died by then are redriven

    @property
    def ended(self) -> bool:
        return self.state in ("done", "failed")


class Steps(Struct, omit_defaults=True, gc=False):
    """Some of a journal. `cursor` says where it ends."""

    entries: list[Step] = []  # in the journal's order
    cursor: int = 0  # to send with the run's next result
    more: bool = False  # the journal goes on: ask with a `step` result that has no `steps`
    now: datetime | None = None  # by the service's clock
    behind: bool = False  # the result's `cursor` was not at the end, so its changes did not count
    run: str = ""  # on a lease: it tells this run from any other, even one with the same id


class StepChange(Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """Store how a step has run, or decide a wait. `last` is its last entry, if it has one."""

    name: Name  # identifies it within its run
    kind: StepKind  # `step` for work that has run, or what it waits for
    last: Step | None = None  # as the journal has it; its `value` and `ends` may be left out
    value: Raw | UnsetType = UNSET  # what it returned: JSON of up to 512 KiB
    error: str | None = None  # why it has failed
    fatal: bool = False  # with `error`: it gets no further attempt
    snooze: bool = False  # it runs again after `delay`, and has used no attempt
    pause: PauseLevel | None = None  # with `snooze`: nothing else of this starts for `delay`
    held: Seconds | None = None  # how long it ran; None only asks whether its next attempt is due
    delay: Seconds | None = None  # until its next attempt, the end of its sleep, or its timeout
    at: Moment | None = None  # the end of its sleep
    signal: Name | None = None  # the name to wait for; by default, the step's
    function: Name | None = None  # of its children
    size: Count = 0  # how many children it has in all
    datas: Annotated[list[Raw], Meta(max_length=MAX_NEW_CHILDREN)] = []  # of its next children
    options: dict[str, Any] = {}  # theirs, as in an `enqueue` event

    def __post_init__(self) -> None:
        check_step_name("name", self.name)
        if self.last and not self._could_follow(self.last):
            raise ValueError("`last` is not an entry that this step has had")
        if self.value is not UNSET:
            check_data(bytes(self.value), MAX_VALUE_BYTES)
        if self.snooze and self.delay is None:
            raise ValueError("a snooze needs `delay`")
        if self.last is None and self.error is None:
            if self.kind == "step" and self.held is None:
                raise ValueError("a step that has run needs `held`")
            if self.kind == "sleep" and (self.delay is None) == (self.at is None):
                raise ValueError("a sleep needs `delay` or `at`, and not both")
            if self.kind in ("call", "map") and not (self.function and self.size):
                raise ValueError("children need `function` and `size`")

    def _could_follow(self, last: Step) -> bool:
        has_children = last.function and last.group and last.size <= MAX_CHILDREN
        return (
            (last.name, last.kind) == (self.name, self.kind)
            and last.collected <= last.created <= last.size
            and bool(has_children or not last.created)
            and len(last.group or "") <= MAX_NAME_BYTES
            and to_ms(last.started_at) >= 0
        )

    @property
    def weight(self) -> int:
        """About the bytes that it makes a round write."""
        value = 0 if self.value is UNSET else len(self.value)
        return 300 + value + sum(map(len, self.datas)) + CHILD_BYTES * len(self.datas)


def check_step_name(what: str, name: object) -> None:
    try:
        fits = isinstance(name, str) and 0 < len(name.encode()) <= MAX_NAME_BYTES
    except UnicodeEncodeError:
        fits = False
    if not fits:
        raise InvalidInput(
            f"a step's `{what}` must be text of 1 to {MAX_NAME_BYTES} bytes, not {name!r:.60}"
        )
