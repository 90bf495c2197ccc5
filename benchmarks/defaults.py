"""How soon a change of a default takes effect."""

import time
from contextlib import ExitStack
from functools import partial

from benchmarks.bench import medians
from benchmarks.programs.workloads import FUNCTIONS, Workload
from fairlane import LeaseClient, Producer, QueueFull
from fairlane.fdb_layer.layout import account_id

_MOST_SECONDS = 1
_REFUSAL_SECONDS = 2  # a producer asks this often which accounts are full
_FILED_SECONDS = 12  # by then an item that waits is in its queue on disk
_IDLE_READS = 300  # in a second


class _Backlog:
    """Services with no executor, and two due items in the queue of each account."""

    def __init__(self, bench, queue, stack):
        self._session = session = stack.enter_context(bench.session(queue, executors=0))
        self._client = stack.enter_context(LeaseClient(session.config_file))
        self._producer = stack.enter_context(Producer(session.config_file))
        session.stored(2 * bench.accounts, Workload("held", bench.accounts))
        # A change reaches all accounts in a few rounds, so any one can stand for the last.
        last = max((f"held-{rank}" for rank in range(bench.accounts)), key=account_id)
        self._producer.enqueue(last, FUNCTIONS[0], env="last")
        time.sleep(_FILED_SECONDS * bench.options.size)
        session.settle(30)

    def _change(self, **fields):
        self._producer.enqueue_many([{"type": "defaults", **fields}])
        return time.perf_counter()

    def _lease(self, env, most=1):
        leased = self._client.lease("bench", envs=[env], max=most, wait=1)
        self._client.report({"token": each.token, "outcome": "release"} for each in leased)
        return bool(leased)

    def _set_all_aside(self):
        """As executors that keep asking would. A change then has the most to wake."""
        reads = -_IDLE_READS
        while (now := self._session.counters()["reads"]) - reads >= _IDLE_READS:
            reads = now
            self._lease("default", most=1_000)
        self._lease("last")

    def stop_and_start(self, **scope):
        """The time to the last lease under a limit of 0, and to leases after its removal."""
        session, (name,) = self._session, scope.keys() - {"tier", "function"}
        began = latest = self._change(**scope)
        for _ in session.waiting(lambda: not self._lease("default"), "leases to stop"):
            latest = time.perf_counter()
        self._set_all_aside()
        found, resumed = {"to stop": latest - began}, self._change(**scope | {name: None})
        for env, title in (("default", "to start again"), ("last", "to reach the last account")):
            for _ in session.waiting(partial(self._lease, env), "leases to start"):
                pass
            found[title] = time.perf_counter() - resumed
        session.settle(60)
        return found

    def refuse(self):
        """Of one account, when its `max_queued` is new to all."""

        def refused():
            try:
                self._producer.enqueue("held-0", FUNCTIONS[0], id="probe")
            except QueueFull:
                return True
            time.sleep(0.02)
            return False

        session = self._session
        self._producer.enqueue_many(
            {"account": "held-0", "function": FUNCTIONS[0], "id": f"more-{n}", "delay": 3600}
            for n in range(100)
        )
        session.settle()
        began = self._change(tier="free", max_queued=100)
        for _ in session.waiting(refused, "an enqueue to be refused"):
            pass
        stopped, resumed = time.perf_counter(), self._change(tier="free", max_queued=None)
        for _ in session.waiting(lambda: not refused(), "an enqueue to be taken"):
            time.sleep(0.02)
        return {"to stop": stopped - began, "to start again": time.perf_counter() - resumed}


def _delays(bench, queue):
    with ExitStack() as stack:
        backlog, function = _Backlog(bench, queue, stack), FUNCTIONS[0]
        change = backlog.stop_and_start
        cases = {
            "tier's concurrency": partial(change, tier="free", concurrency=0),
            "function's concurrency": partial(change, function=function, concurrency=0),
            "total_concurrency": partial(
                change, tier="free", function=function, total_concurrency=0
            ),
            "max_queued": backlog.refuse,
        }
        found = medians(bench.alternate(cases, 3))
    for name, seconds in found.items():
        title = f"seconds for a change of {name} to hold, at {bench.accounts:,} accounts"
        most = _REFUSAL_SECONDS if name == "max_queued" else _MOST_SECONDS
        bench.target(title, queue, max(seconds.values()), at_most=most)
    return {f"{queue} {name}": seconds for name, seconds in found.items()}


def run_delay(bench):
    return {"seconds": bench.by_subject(_delays)}
