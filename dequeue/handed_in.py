"""Results and jobs that wait for an owner's rounds, and whom each round answers."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from fairlane.dequeue.granting import Granting
from fairlane.dequeue.scheduler.results import RELEASED, settle
from fairlane.dequeue.scheduler.state import State
from fairlane.dequeue.scheduler.tokens import Settlement, parse_token
from fairlane.schemas.leases import RETRY, ResultStatus

_STEP_RESULTS = 100
_STEP_VALUE_BYTES = 500_000


@dataclass(eq=False)
class Report:
    settlements: Sequence[Settlement]
    answer: Future[list[ResultStatus]] = field(default_factory=Future)
    statuses: list[ResultStatus] = field(default_factory=list)
    committed: int = 0  # how many of those are

    def refuse(self) -> None:
        if not self.answer.done():
            retries = [RETRY] * (len(self.settlements) - self.committed)
            self.answer.set_result(self.statuses[: self.committed] + retries)


@dataclass
class HandedIn:
    """What no round has taken yet."""

    reports: deque[Report] = field(default_factory=deque)
    jobs: deque[tuple[Callable[[State], Any], Future[Any]]] = field(default_factory=deque)
    undelivered: deque[Settlement] = field(default_factory=deque)

    def __bool__(self) -> bool:
        return bool(self.reports or self.jobs or self.undelivered)

    def take_back(self, settlements: Iterable[Settlement]) -> None:
        self.undelivered += [each._replace(result=RELEASED) for each in settlements]

    def steps(self) -> list[Callable[[State], Any]]:
        """Those that a round which has failed may have been at."""
        results = [partial(settle, settlements=x.settlements) for x in list(self.reports)[:1]]
        return [*results, *(work for work, _ in list(self.jobs)[:1])]

    def start_over(self) -> None:
        """Memory has been thrown away, and with it what was settled but not committed."""
        for report in list(self.reports):
            del report.statuses[report.committed :]

    def refuse(self, error: BaseException) -> None:
        while self.reports:
            self.reports.popleft().refuse()
        while self.jobs:
            self.jobs.popleft()[1].set_exception(error)


class Answers:
    """What one round has taken. Nobody hears of it before `send`."""

    def __init__(self, waiting: HandedIn, granting: Granting) -> None:
        self.granting = granting
        self._waiting = waiting
        self._reports: dict[Report, int] = {}  # with how many statuses each has after this round
        self._jobs: dict[Future[Any], Any] = {}
        self._undelivered: list[Settlement] = []

    def __bool__(self) -> bool:
        return bool(self._reports or self._jobs or self._undelivered)

    def settle(self, state: State, now_ms: Callable[[], int], has_room: Callable[[], bool]) -> None:
        reports, undelivered = list(self._waiting.reports), self._waiting.undelivered
        # Some came after the round began, and a delay or a renewal must not count from before that.
        state.now_ms = max(state.now_ms, now_ms())
        if count := min(len(undelivered), _STEP_RESULTS - len(self._undelivered)):
            self._undelivered += [undelivered.popleft() for _ in range(count)]
            settle(state, self._undelivered[-count:])
        for report in reports:
            self._reports.setdefault(report, len(report.statuses))
            while (done := len(report.statuses)) < len(report.settlements):
                if not has_room():
                    return
                report.statuses += settle(state, _step(report.settlements, done))
                self._reports[report] = len(report.statuses)
            self._waiting.reports.popleft()

    def run_jobs(self, state: State, has_room: Callable[[], bool]) -> None:
        jobs = self._waiting.jobs
        for work, answer in list(jobs):
            if not has_room():
                break
            self._jobs[answer] = work(state)
            jobs.popleft()
            state.groups.flush(state.timers, state.sweep_index)

    def send(self, leasing: bool) -> None:
        """Once the round is committed."""
        self.granting.answer(committed=leasing)  # else picks that were handed to it would wait
        for report, count in self._reports.items():
            report.committed = count
            if count == len(report.settlements) and not report.answer.done():
                report.answer.set_result(report.statuses)
        while self._jobs:
            answer, value = self._jobs.popitem()
            answer.set_result(value)

    def refuse(self, error: BaseException) -> None:
        """The round has failed, although its commit may have landed."""
        grants = self.granting.grants.values()
        tokens = (parse_token(lease.token) for grant in grants for lease in grant.leases)
        self._waiting.take_back(Settlement(x[1], x[2], None) for x in tokens if x)
        self._waiting.take_back(self._undelivered)
        self.granting.answer(committed=False)
        for report in self._reports:
            report.refuse()
        for answer in self._jobs:
            answer.set_exception(error)


def _step(settlements: Sequence[Settlement], start: int) -> Sequence[Settlement]:
    """As many from `start` on as are sure to fit a round."""
    step, size = settlements[start : start + _STEP_RESULTS], 0
    for number, (_, _, result) in enumerate(step):
        if result and result.has_values and (size := size + result.values_size) > _STEP_VALUE_BYTES:
            return step[: number + 1]
    return step
