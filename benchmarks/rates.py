"""Items a second, from first publish to last start: the long tail, keys and new accounts."""

import itertools
import math
from functools import partial

from benchmarks.bench import QUEUES, medians
from benchmarks.peers import PEERS
from benchmarks.programs.workloads import ACCOUNTS, BULK, CALLERS, Workload, long_tail

# The items in a run of each case of the long tail: a few seconds' work for any of the queues.
CASES = {"batches": 20_000, "singles": 5_000, "bulk": 40_000}

_KEYS_ITEMS = 25_000
_WARM_SHARE = 0.1


def run_long_tail(bench):
    batches = long_tail(bench.accounts)
    singles = batches._replace(batch=1, callers=CALLERS)
    workloads = {"batches": batches, "singles": singles, "bulk": BULK}
    cases = {
        (queue, case): _runner(bench, queue, bench.items(items), workloads[case])
        for case, items in CASES.items()
        for queue in bench.beside("pgqueuer", "river")
        if case in (bench.options.cases or CASES)
        and (case == "bulk" or not QUEUES[queue].bulk_only)
    }
    rates, figures = _compare(bench, cases)
    peers = [(peer, "bulk") for peer in PEERS if (peer, "bulk") in rates]
    fastest = max(peers, key=rates.get, default=None)
    for queue in bench.subjects():
        judge = partial(_judge, bench, rates)
        judge("batches/bulk", (queue, "batches"), (queue, "bulk"))
        judge("batches/pgqueuer", (queue, "batches"), ("pgqueuer", "batches"))
        judge("singles/pgqueuer", (queue, "singles"), ("pgqueuer", "singles"))
        judge("bulk/peer", (queue, "bulk"), fastest)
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
    for queue in bench.subjects():
        _judge(bench, rates, "keys", (queue, "a key each"), (queue, "no keys"))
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
    for queue in bench.subjects():
        _judge(bench, rates, "new-accounts", (queue, "new accounts"), (queue, "existing accounts"))
    return figures


def _runner(bench, queue, items, workload):
    """A function that does one timed run. Its first call warms the processes with the workload."""
    runs = itertools.count()

    def run():
        with bench.shared(queue) as session:
            count = math.ceil(items * session.share)
            if next(runs) == 0:
                session.timed(math.ceil(count * _WARM_SHARE), workload)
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


def _judge(bench, rates, target, case, base):
    if case in rates and base in rates:
        bench.result(target, case[0], rates[case] / rates[base])
