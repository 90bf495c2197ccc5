"""The whole installation's rates and backlog over time, and when a backlog will have drained."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import pairwise

from fairlane._operations.fanout import Fanout
from fairlane.fdb_layer.activity import Work
from fairlane.fdb_layer.database import Database
from fairlane.fdb_layer.history import SAMPLE_MS, Sample, last_before, read_samples
from fairlane.schemas.limits import WAIT_BOUNDS
from fairlane.schemas.reports import History, HistoryPoint
from fairlane.schemas.times import to_datetime

DRAIN_WINDOW_MS = 60_000

_MOST_POINTS = 240
_LEAST_FALL_MS = 2_000

_Interval = tuple[Sample, Sample]


def read_history(fanout: Fanout, window_ms: int) -> History:
    now_ms = fanout.backend.clock.now_ms()
    step_ms = -(-window_ms // (_MOST_POINTS * SAMPLE_MS)) * SAMPLE_MS
    since_ms = now_ms - window_ms
    found = fanout.each(partial(_samples_from, since_ms))
    steps: dict[int, dict[str, list[_Interval]]] = defaultdict(lambda: defaultdict(list))
    for name, samples in found.items():
        for before, sample in pairwise(samples):
            if sample.at_ms > since_ms:
                steps[sample.at_ms // step_ms][name].append((before, sample))
    # The newest step would show a dip until each database has had its sample taken.
    newest = max(steps, default=0)
    if len(steps.get(newest, ())) < len(steps.get(newest - 1, ())) and newest == now_ms // step_ms:
        del steps[newest]
    work, _ = _work_in([x for step in steps.values() for own in step.values() for x in own])
    return History(
        at=to_datetime(now_ms),
        step=step_ms / 1000,
        points=[_point(list(steps[step].values())) for step in sorted(steps)],
        unreachable=list(fanout.errors),
        applied=work.applied,
        completed=work.completed,
        failed=work.failed,
    )


def _samples_from(since_ms: int, database: Database) -> list[Sample]:
    """With the one before them, however long ago that was taken."""
    before = database.engine.read(partial(last_before, at_ms=since_ms))
    return [*filter(None, [before]), *read_samples(database, since_ms)]


def _point(databases: list[list[_Interval]]) -> HistoryPoint:
    """Rates are means since the sample before, and the rest are each database's highest."""
    samples = [[sample for _, sample in own] for own in databases]
    lags = [max(known) for own in samples if (known := [x.lag for x in own if x.lag is not None])]
    done = [each for each in map(_work_in, databases) if each[1] > 0]
    work = _sum(own for own, _ in done)

    def rate(field: str) -> float | None:
        return sum(getattr(own, field) / seconds for own, seconds in done) if done else None

    leased = work.waits[-1]
    bounds = zip(WAIT_BOUNDS, work.waits, strict=False)
    return HistoryPoint(
        at=to_datetime(max(own[-1].at_ms for own in samples)),
        since=to_datetime(max(own[0][0].at_ms for own in databases)),
        applied=rate("applied"),
        completed=rate("completed"),
        failed=rate("failed"),
        mean_wait=work.waited_ms / 1000 / leased if leased else None,
        p99_wait=next((bound for bound, count in bounds if count >= 0.99 * leased > 0), None),
        oldest_wait=max(x.oldest_wait_ms for own in samples for x in own) / 1000,
        queued=sum(max(sum(x.queued.values()) for x in own) for own in samples),
        running=sum(max(x.running for x in own) for own in samples),
        lag=sum(lags) if lags else None,
    )


def _work_in(intervals: list[_Interval]) -> tuple[Work, float]:
    """With the seconds that it took."""
    seconds = sum(sample.at_ms - before.at_ms for before, sample in intervals) / 1000
    return _sum(sample.work.since(before.work) for before, sample in intervals), seconds


def _sum(parts: Iterable[Work]) -> Work:
    return Work.of(
        [sum(each) for each in zip(Work().counts, *(x.counts for x in parts), strict=True)]
    )


def drain_seconds(readings: Sequence[tuple[int, int]], now_ms: int, queued: int) -> float | None:
    """At the pace at which a backlog has fallen since its recent peak; None if it is not falling.

    `readings` are earlier times with the backlog then, the oldest first.
    """
    earlier = [(count, at_ms) for at_ms, count in readings if at_ms <= now_ms - _LEAST_FALL_MS]
    if not earlier or not 0 < queued < earlier[-1][0]:
        return None
    peak, at_ms = max(earlier)
    return round(queued * (now_ms - at_ms) / 1000 / (peak - queued), 1)
