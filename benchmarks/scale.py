"""How Fairlane's cost changes with more services, with contention and with a deep backlog."""

import math
import time
from functools import partial

from benchmarks.bench import WARM_ITEMS, medians
from benchmarks.programs.workloads import BULK, Workload

ITEMS = 100_000


def _rate(bench, queue, items, workload=BULK, **layout):
    with bench.session(queue, **layout) as session:
        session.warm(max(min(items, WARM_ITEMS), workload.accounts), workload)
        return session.timed(items, workload)


def _compare(bench, queue, **cases):
    """The median of each case, or nothing if one gave no figure."""
    found = medians(bench.alternate({f"{queue} {name}": cases[name] for name in cases}, runs=1))
    return dict(zip(cases, found.values(), strict=True)) if len(found) == len(cases) else {}


def _ratio(found, figure):
    base, other = found.values()
    return other[figure] / base[figure]


def services(bench, queue, items):
    one = partial(_rate, bench, queue, math.ceil(items * 0.3), executors=2)
    return _compare(bench, queue, one=one, two=partial(one, services=2))


def hot(bench, queue, items):
    layout = {"services": 2, "executors": 2, "publishers": 3}
    count = math.ceil(items * 0.3)
    one = partial(_rate, bench, queue, count, Workload(accounts=1, batch=50), **layout)
    found = _compare(bench, queue, hot=one)
    if queue == "fairlane-embedded":
        bench.note("the embedded database has one writer at a time, so it has no conflicts")
    elif found:
        work = found["hot"]["operations_per_item"]
        share = work["conflicts"] / work["transactions"]
        bench.target("conflicts / transactions on a hot function", queue, share, at_most=0.05)
    return found


def backlog(bench, queue, items):
    # Items start in bursts, one for each lease call, so a rate needs many calls.
    if items < (least := 10 * bench.options.concurrency):
        bench.note(f"backlog is left out: at this concurrency it needs --items {least} or more")
        return {}
    one = partial(_lease_from_backlog, bench, queue, math.ceil(items / 2))
    if found := _compare(bench, queue, small=partial(one, items), large=partial(one, 10 * items)):
        sizes = f"backlog of {10 * items:,} / of {items:,}"
        leasing = _ratio(found, "leases_per_second")
        bench.target(f"lease rate, {sizes}", queue, leasing, at_least=0.9)
    return found


def _lease_from_backlog(bench, queue, leases, size):
    """Store `size` items with no executor running, then start one and time its first `leases`."""
    with bench.session(queue) as session:
        session.warm(min(leases, WARM_ITEMS))
        session.stop_executors()
        began, numbers = time.perf_counter(), session.publish(size)
        session.reach(session.applied, numbers.stop, "the backlog to be stored")
        stored = time.perf_counter() - began
        session.start_executors()
        session.reach(session.completed, numbers.start + leases, "leases from the backlog")
        # The first tenth is the new executor's warm-up.
        times = sorted(session.start_times(numbers))[leases // 10 : leases]
        return {
            "backlog": size,
            "stored_per_second": size / stored,
            "leases_per_second": len(times) / (times[-1] - times[0]),
        }


# The backlog is last, since it leaves its items in the database.
CASES = {case.__name__: case for case in (services, hot, backlog)}


def run(bench):
    items, chosen = bench.items(ITEMS), bench.options.cases or CASES
    return {
        name: {
            f"{queue} {side}": figures
            for queue in bench.subjects()
            for side, figures in case(bench, queue, items).items()
        }
        for name, case in CASES.items()
        if name in chosen
    }
