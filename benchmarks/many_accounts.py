"""The lease rate and the memory of the services, with ten times as many accounts that are due."""

import math
import secrets
import time
from contextlib import ExitStack
from functools import partial

from benchmarks.bench import RUNS, medians, progress
from benchmarks.programs.common import payload
from benchmarks.programs.workloads import opening
from fairlane import LeaseClient, Producer

_GROWTH = 10
_LEASED_SHARE = 0.5  # of the smaller installation's items, in each run
_CATCH_UP_SECONDS = 60


class _Installation:
    """Services with no executor, and one due item for each account."""

    def __init__(self, bench, queue, accounts, stack):
        began = time.monotonic()
        self._session = session = stack.enter_context(bench.session(queue, executors=0))
        self._client = stack.enter_context(LeaseClient(session.config_file))
        self._producer = stack.enter_context(Producer(session.config_file))
        self._concurrency = bench.options.concurrency
        session.stored(accounts, opening(accounts))
        session.settle(_CATCH_UP_SECONDS)
        self.lease(min(accounts, self._concurrency))  # to warm the processes
        progress(f"stored {accounts:,} accounts on {queue} in {time.monotonic() - began:.0f} s")

    def lease(self, count):
        """Time leasing and completing `count` items, then give their accounts new ones."""
        session, items = self._session, []
        began = time.perf_counter()
        for _ in session.waiting(lambda: len(items) >= count, "leases", lambda: len(items)):
            most = min(self._concurrency, count - len(items))
            leased = self._client.lease("bench", max=most, wait=1)
            self._client.report({"token": each.token, "outcome": "complete"} for each in leased)
            items.extend(leased)
        seconds = time.perf_counter() - began
        goal = session.applied() + count
        self._producer.enqueue_many(
            {"account": each.account, "function": each.function}
            | {"id": secrets.token_hex(8), "data": payload(0)}
            for each in items
        )
        session.reach(session.applied, goal, "the leased items to be replaced")
        session.settle()
        memory = {name: size / 1e6 for name, size in session.memory_bytes().items()}
        return {
            "leases_per_second": count / seconds,
            "seconds": seconds,
            "MB": memory | {"total": sum(memory.values())},
        }


def _measure(bench, queue, timed):
    sizes = {f"{queue} {each:,}": each for each in (bench.accounts, _GROWTH * bench.accounts)}
    count = math.ceil(bench.accounts * _LEASED_SHARE)
    with ExitStack() as stack:
        cases = {
            name: partial(_Installation(bench, queue, accounts, stack).lease, count)
            for name, accounts in sizes.items()
        }
        found = medians(bench.alternate(cases, RUNS if timed else 1))
    if len(found) == len(sizes):
        few, many = found.values()
        if timed:
            bench.result("lease-rate", queue, many["leases_per_second"] / few["leases_per_second"])
        further = (_GROWTH - 1) * bench.accounts
        bench.result("memory", queue, (many["MB"]["total"] - few["MB"]["total"]) * 1e6 / further)
    return found if timed else {name: {"MB": each["MB"]} for name, each in found.items()}


def run(bench, timed=True):
    """Without `timed`, it reports only memory, which a busy machine does not change."""
    return {"accounts due": bench.by_subject(partial(_measure, timed=timed))}
