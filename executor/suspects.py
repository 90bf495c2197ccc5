"""Runs the items that may have killed executors, one at a time and with nothing beside them.

The service lets only such a run use up an item's last expiry, so that the items that merely died
beside a bad one never become dead letters.
"""

import time
from collections import deque
from collections.abc import Callable

from fairlane.executor.handlers import label, logger
from fairlane.executor.jobs import Job
from fairlane.executor.lease_renewer import LeaseRenewer
from fairlane.executor.runner import Runner
from fairlane.executor.waiting import block_until

# How long others may be kept waiting. It doubles with each further expiry, so that an item that is
# slow to kill, or always has long jobs beside it, is found out in the end.
_PATIENCE_SECONDS = 10.0
_RETRY_SECONDS = 0.2


def run_suspects(
    jobs: list[Job], renewer: LeaseRenewer, runner: Runner, start: Callable[[list[Job]], object]
) -> None:
    """Called in place of leasing. Those that get no turn alone in time start together."""
    waiting = deque(sorted(jobs, key=lambda job: -job.lease.expiries))
    patience = _PATIENCE_SECONDS * 2 ** min(max(waiting[0].lease.expiries - 2, 0), 16)
    suspects = set(jobs)

    def wait(done: Callable[[], object], deadline: float) -> None:
        block_until(lambda: runner.stopping or done(), deadline - time.monotonic())

    def empty() -> bool:
        return renewer.earliest_start(but=suspects) is None

    def tell(job: Job, alone: bool, deadline: float) -> None:
        while renewer.holds(job) and renewer.say_alone(job, alone) == "retry":
            if runner.stopping or time.monotonic() > deadline:
                return
            time.sleep(_RETRY_SECONDS)

    # Counted from the oldest job's start, so that one long job is not waited for again and again.
    wait(empty, (renewer.earliest_start(but=suspects) or 0) + patience)
    deadline = time.monotonic() + patience
    while waiting and empty() and not (runner.stopping or runner.watchdog.abandoned):
        job = waiting.popleft()
        logger.warning("running %s alone, after %d expiries", label(job.lease), job.lease.expiries)
        tell(job, True, deadline)
        start([job])
        wait(lambda: not renewer.holds(job), deadline)  # noqa: B023
        if time.monotonic() >= deadline:
            tell(job, False, time.monotonic() + _PATIENCE_SECONDS)
            break
    start(list(waiting))
