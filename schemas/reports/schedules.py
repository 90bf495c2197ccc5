"""Schedules."""

from datetime import datetime

from fairlane.schemas.reports.base import Report, Value


class ScheduleSummary(Report, frozen=True, kw_only=True):
    """Its ticks' times include its jitter."""

    account: str
    env: str
    function: str
    id: str
    cron: str | None
    timezone: str | None
    every: float | None
    data: Value
    key: str | None
    priority: int
    jitter: float
    overlap: str
    catch_up: str
    paused: bool  # it makes no tick until its account, environment, function or key resumes
    last_tick: str | None  # the id of the last item that it made
    last_tick_at: datetime | None
    next_tick_at: datetime | None
    missed: int = 0  # how many ticks `catch_up` has dropped
    problem: str | None = None  # why it makes no tick, apart from a pause


class ScheduleList(Report, frozen=True, kw_only=True):
    schedules: list[ScheduleSummary]
    next: str | None
    unreachable: list[str]
