"""Reports this process's work, executors and limits to a database, for every service to read."""

import threading
from functools import partial

from fairlane._metrics import Metrics
from fairlane.fdb_layer.activity import REPORT_MS, Report, Work, write_polls, write_report
from fairlane.fdb_layer.database import Database
from fairlane.fdb_layer.meta import require_ready

_POLLS_AT_ONCE = 100


class Reporter:
    """It writes nothing while the process has nothing to tell."""

    def __init__(self, metrics: Metrics, database: Database) -> None:
        self._metrics = metrics
        self._database = database
        self._id = database.rng.randbytes(8)
        self._number = 0
        self._reported = Work()
        self._reporting: Work | None = None  # kept until its report is known to have landed
        self._polls_ms = 0

    def wait_and_report(self, halted: threading.Event) -> None:
        """All processes report at the same moments, so that each sample has equal parts of them."""
        if not halted.wait((REPORT_MS - self._database.clock.now_ms() % REPORT_MS) / 1000):
            self.report()

    def report(self) -> None:
        database, dequeue = self._database, self._metrics.dequeue
        now_ms = database.clock.now_ms()
        polls = dequeue.polls.since(self._polls_ms) if dequeue else []
        limits = dequeue.limits[database.name].most_used(now_ms) if dequeue else []
        if self._reporting is None and (work := self._work()) != self._reported:
            self._number, self._reporting = self._number + 1, work
        if not (polls or limits or self._reporting):
            return
        # A database that has been emptied is left as it is until its replay has ended.
        database.engine.read(partial(require_ready, database=database.name))
        if limits or self._reporting:
            work, report = self._reporting or self._reported, Report(self._number, now_ms, limits)
            new = work.since(self._reported)
            database.transact(partial(write_report, process=self._id, report=report, work=new))
            self._reported, self._reporting = work, None
        for start in range(0, len(polls), _POLLS_AT_ONCE):
            database.transact(partial(write_polls, polls=polls[start : start + _POLLS_AT_ONCE]))
        self._polls_ms = now_ms

    def _work(self) -> Work:
        metrics, name = self._metrics, self._database.name
        work = Work(
            applied=sum(x.counts["applied"] for x in metrics.processors if x.database == name)
        )
        if metrics.dequeue is None:
            return work
        counts, (waits, seconds) = metrics.dequeue.counts, metrics.waits[name].read()
        return work._replace(
            ended=counts[name, "ended"],
            spent_ms=counts[name, "spent_ms"],
            completed=counts[name, "complete"],
            failed=counts[name, "fail"] + counts[name, "expired"],
            waited_ms=max(self._reported.waited_ms, round(seconds * 1000)),
            waits=tuple(waits),
        )
