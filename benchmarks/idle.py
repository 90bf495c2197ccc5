"""The CPU of idle services, with a million markers and a million far-off items stored."""

import math
import statistics
import time

from benchmarks.bench import RUNS, progress
from benchmarks.programs.workloads import BULK, Workload

_ITEMS = 1_000_000
_FAR_OFF_SECONDS = 30 * 86_400
_WINDOW_SECONDS = 6  # longer than the pause of any periodic work that is frequent
_CATCH_UP_SECONDS = 60


def _measure(bench, queue):
    """Each process's percentage of a core, in each of several windows."""
    items, began = bench.sized(_ITEMS), time.monotonic()
    turn = math.ceil(items / bench.accounts)
    far_off = Workload("later", bench.accounts, turn=turn, delay=_FAR_OFF_SECONDS)
    with bench.session(queue, admin=True) as session:
        session.warm(items, BULK)  # each completed item leaves a marker
        session.stored(items, far_off)
        session.settle(_CATCH_UP_SECONDS)
        progress(f"stored {2 * items:,} records on {queue} in {time.monotonic() - began:.0f} s")
        windows = {name: [] for name in session.processes}
        for _ in range(bench.options.runs or RUNS):
            before, began = session.cpu_seconds(), time.monotonic()
            time.sleep(_WINDOW_SECONDS)
            session.check()
            after, seconds = session.cpu_seconds(), time.monotonic() - began
            for name, shares in windows.items():
                shares.append(100 * (after[name] - before[name]) / seconds)
    busiest = max(map(statistics.median, windows.values()))
    bench.target("% of a core for the busiest idle service", queue, busiest, at_most=1)
    return {
        f"{queue} {name}": {"median": statistics.median(shares), "each_window": shares}
        for name, shares in windows.items()
    }


def run(bench):
    return {"% of a core": bench.by_subject(_measure)}
