"""A workflow's steps."""

from datetime import datetime

from msgspec import field

from fairlane.schemas.events import NULL
from fairlane.schemas.reports.base import Report, Value


class ParentRun(Report, frozen=True, kw_only=True):
    """The run that made a child, in the same account and environment."""

    function: str
    id: str
    step: str  # the name of the step that made the child


class StepChildren(Report, frozen=True, kw_only=True):
    """Their ids are `prefix` followed by an index from 0. `group` has their counts."""

    function: str
    prefix: str  # what their ids start with
    size: int  # how many there are
    group: str  # the id of their group
    failed: list[str] = []  # the ids of the first twenty that have no result to give


class StepSummary(Report, frozen=True, kw_only=True):
    """`kind` is step, sleep, signal, call or map. A `step` is listed once an attempt has ended.

    `state` is waiting, retrying, completed, timed_out or failed.
    """

    name: str  # identifies it within its run
    kind: str  # the call that made it
    state: str  # how it stands
    started_at: datetime  # when it began
    ended_at: datetime | None = None  # when it ended
    attempts: int = 0  # that have failed
    value: Value = field(default_factory=lambda: NULL)  # what it returned or received
    value_omitted: bool = False  # one reply has about 4 MB of values
    error: str | None = None  # of its last attempt, or of its first child that failed
    until: datetime | None = None  # its next attempt, the end of its sleep, or its timeout
    signal: str | None = None  # the name that it waits for
    children: StepChildren | None = None  # of a call or a map
