"""What the executor itself costs: in child processes, beside Celery.

Each worker is timed on a stored backlog, so that no publisher sets its pace.
"""

import time
from contextlib import ExitStack
from functools import partial

from benchmarks.bench import WARM_ITEMS, medians
from benchmarks.ours import OURS
from benchmarks.programs.workloads import BULK

CHILDREN = 10  # an executor's default concurrency

_ISOLATED_ITEMS = 10_000
_POLL_SECONDS = 1.2  # longer than any worker's request for work stays open


def run_isolated(bench):
    items, cases = bench.items(_ISOLATED_ITEMS), {}
    children = bench.options.children or CHILDREN

    def prepare(queue):
        if queue in OURS:
            session = stack.enter_context(bench.session(queue, executors=0))
            session.work("worker", "with_isolation", BENCH_CHILDREN=children)
        else:
            session = stack.enter_context(bench.session(queue, children=children))
        cases[queue] = _warmed(bench, session, "worker", items)

    with ExitStack() as stack:
        for queue in bench.beside("celery"):
            if queue in OURS or queue == "celery":
                bench.attempt(queue, partial(prepare, queue))
        runs = bench.alternate(cases)
    found = medians(runs)
    for queue in bench.subjects():
        if queue in found and "celery" in found:
            ratio = found[queue]["items_per_second"] / found["celery"]["items_per_second"]
            name = f"isolated no-op, to Celery's prefork pool, with {children} children"
            bench.target(name, queue, ratio, at_least=1)
    return {"isolated no-op": _table(runs)}


def _warmed(bench, session, worker, items):
    """A function that does one timed run. The worker is frozen between runs."""
    session.warm(bench.sized(WARM_ITEMS))
    _freeze(session, worker)
    return partial(_from_backlog, session, worker, items)


def _freeze(session, worker):
    session.processes[worker].pause()
    time.sleep(_POLL_SECONDS)


def _from_backlog(session, worker, count):
    numbers = range(session.issued, session.issued + count)
    session.stored(count, BULK)
    session.settle()
    before = session.cpu_seconds()[worker]
    session.processes[worker].resume()
    session.finish()
    used = session.cpu_seconds()[worker] - before
    _freeze(session, worker)
    times = session.start_times(numbers)
    rate = count / (max(times) - min(times))
    return {"items_per_second": rate, "worker_cpu_us": used / count * 1e6}


def _table(runs):
    return {
        name: middle | {"each_run": [run["items_per_second"] for run in runs[name]]}
        for name, middle in medians(runs).items()
    }
