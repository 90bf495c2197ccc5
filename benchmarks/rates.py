"""Items a second, from first publish to last start: the long tail, keys and new accounts."""

import itertools
import math
from functools import partial

from benchmarks import catching_up
from benchmarks.bench import QUEUES, medians
from benchmarks.programs.workloads import (
    ACCOUNTS,
    BULK,
    CALLERS,
    FUNCTIONS,
    UNREACHED_LIMIT,
    Workload,
    long_tail,
)

# The items in a run of each case of the long tail: a few seconds' work for any of the queues.
BESIDE_RIVER = {"batches": 30_000, "singles": 5_000, "bulk": 40_000}
# The services store items during the delay, which is not timed. A long run keeps that gain small.
_BESIDE_PLAIN = {"priorities": 30_000, "delays": 80_000, "key-limits": 30_000, "defaults": 30_000}
CASES = [*BESIDE_RIVER, *_BESIDE_PLAIN, "waited", "outage"]

_LIMIT = {"concurrency": UNREACHED_LIMIT}
_DEFAULTS = {
    "key-limits": [{"function": name, "key_concurrency": UNREACHED_LIMIT} for name in FUNCTIONS],
    "defaults": [
        {"tier": "free", "max_queued": 1_000_000} | _LIMIT,
        *({"function": name} | _LIMIT for name in FUNCTIONS),
        *({"tier": "free", "function": x, "total_concurrency": UNREACHED_LIMIT} for x in FUNCTIONS),
    ],
}

_KEYS_ITEMS = 25_000
_WARM_SHARE = 0.1


def run_long_tail(bench):
    chosen = set(bench.options.cases or CASES).intersection(CASES)
    with_peers = chosen.intersection(BESIDE_RIVER)
    if chosen - with_peers:
        chosen.add("batches")  # the plain one, which the others are compared with
    plain, ours = long_tail(bench.accounts), bench.subjects()
    workloads = {
        "singles": plain._replace(batch=1, callers=CALLERS),
        "bulk": BULK,
        "priorities": plain._replace(priorities=True),
        "delays": plain._replace(delay=1),
    }
    cases = {
        (queue, case): _runner(
            bench, queue, bench.items(items), workloads.get(case, plain), _DEFAULTS.get(case, ())
        )
        for case, items in (BESIDE_RIVER | _BESIDE_PLAIN).items()
        for queue in bench.beside("river")
        if case in (chosen if queue in ours else with_peers)
        and (case == "bulk" or not QUEUES[queue].bulk_only)
    }
    rates, figures = _compare(bench, cases)
    for queue, case in rates:
        base = ("river", case) if case in BESIDE_RIVER else (queue, "batches")
        if queue in ours and base in rates:
            bench.result(case, queue, rates[queue, case] / rates[base])
    usual = {queue: rates[queue, "batches"] for queue in ours if (queue, "batches") in rates}
    if "waited" in chosen:
        for queue, rate in catching_up.waited(bench, usual).items():
            figures["rate"][f"{queue} waited"] = {"items_per_second": rate, "items": bench.accounts}
            bench.result("waited", queue, rate / usual[queue])
    if "outage" in chosen:
        figures["outage"] = {
            queue: bench.attempt(f"{queue} outage", partial(catching_up.outage, bench, queue, rate))
            for queue, rate in usual.items()
        }
    return figures


def run_keys(bench):
    items = bench.items(_KEYS_ITEMS)
    workloads = {"no keys": BULK, "a key each": BULK._replace(keys="each")}
    cases = {
        (queue, case): _runner(bench, queue, items, workload)
        for queue in bench.subjects()
        for case, workload in workloads.items()
    }
    rates, figures = _compare(bench, cases)
    _judge(bench, rates, "a key each", "no keys", at_least=0.6)
    return figures


def run_new_accounts(bench):
    """Each run gives one item to each of its own new accounts, and then one more."""
    count = bench.items(ACCOUNTS)

    def one_each(queue, runs):
        with bench.shared(queue) as session:
            return session.timed(count, Workload(f"new{next(runs)}", count, batch=100))

    cases = {
        (queue, case): partial(one_each, queue, itertools.count())
        for queue in bench.subjects()
        for case in ("new accounts", "existing accounts")
    }
    rates, figures = _compare(bench, cases)
    _judge(bench, rates, "new accounts", "existing accounts", at_least=0.5)
    return figures


def _runner(bench, queue, items, workload, defaults=()):
    """A function that does one timed run. Its first call warms the processes with the workload."""
    runs = itertools.count()

    def run():
        with bench.shared(queue, defaults) as session:
            count = math.ceil(items * session.share)
            if next(runs) == 0:
                session.warm(math.ceil(count * _WARM_SHARE), workload)
            return session.timed(count, workload)

    return run


def _compare(bench, cases):
    """The median rate of each case, and the tables of all figures."""
    runs = bench.alternate(cases)
    found = medians(runs)
    speeds = {
        " ".join(case): {name: each[name] for name in ("items_per_second", "items", "seconds")}
        | {"each_run": [run["items_per_second"] for run in runs[case]]}
        for case, each in found.items()
    }
    tables = {"rate": speeds} | {
        title: {" ".join(case): each[figure] for case, each in found.items()}
        for title, figure in (
            ("CPU µs an item", "cpu_us_per_item"),
            ("operations an item", "operations_per_item"),
        )
    }
    return {case: each["items_per_second"] for case, each in found.items()}, tables


def _judge(bench, rates, case, base, at_least):
    for queue in bench.subjects():
        if (queue, case) in rates and (queue, base) in rates:
            ratio = rates[queue, case] / rates[queue, base]
            bench.target(f"{case}, to {base}", queue, ratio, at_least=at_least)
