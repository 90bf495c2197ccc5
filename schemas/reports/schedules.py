"""Schedules."""

from datetime import datetime

from fairlane.schemas.reports.base import Report, Value


class ScheduleSummary(Report, frozen=True, kw_only=True):
    """Its ticks' times include its jitter."""

    account: str
    env: str
    function: str
    id: str  # the schedule's id
    cron: str | None  # its cron expression, unless it has `every`
    timezone: str | None  # the zone of `cron`
    every: float | None  # the seconds between its ticks, unless it has `cron`
    data: Value  # each tick's data
    key: str | None
    priority: int  # each tick's priority
    jitter: float  # its ticks are late by one steady offset below this
    overlap: str  # with `skip`, a tick is skipped while the last one is live
    catch_up: str  # which missed ticks are made: latest, all or none
    paused: bool  # it makes no tick until its account, environment, function or key resumes
    last_tick: str | None  # the id of the last item that it made
    last_tick_at: datetime | None  # the time of that tick
    next_tick_at: datetime | None  # the time of the next
    missed: int = 0  # how many ticks `catch_up` has dropped
    problem: str | None = None  # why it makes no tick, apart from a pause
    cron_in_words: str | None = None  # such as "At 09:00 on Monday"


class ScheduleList(Report, frozen=True, kw_only=True):
    schedules: list[ScheduleSummary]  # this page of them
    next: str | None
    unreachable: list[str]
