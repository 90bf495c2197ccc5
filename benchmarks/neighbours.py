"""What a quiet account waits, from publish to start, when idle and beside each bad neighbour."""

import itertools
import math
import time
from functools import partial
from typing import NamedTuple

from benchmarks.bench import medians, percentiles_ms, trickle
from benchmarks.programs.workloads import Workload
from fairlane.ingest.log.partitioning import partition_of
from fairlane.runtime.config import load_config

SECONDS = 10

_NOISY = Workload("noisy", accounts=1)
_MONTH_SECONDS = 30 * 86_400
_RESERVED_SHARE = 0.1


class Neighbour(NamedTuple):
    items: int
    workload: Workload
    publishers: int = 1
    floods: bool = False  # whether it is held to the target for floods


CASES = {
    "bulk-flood": Neighbour(200_000, _NOISY._replace(batch=10_000), floods=True),
    "small-calls": Neighbour(200_000, _NOISY._replace(batch=200), publishers=4, floods=True),
    "single-events": Neighbour(100_000, _NOISY._replace(batch=1, callers=64), floods=True),
    "large-payloads": Neighbour(1_000, _NOISY._replace(batch=1_000, size=500 << 10), floods=True),
    "wide-calls": Neighbour(
        100_000, _NOISY._replace(accounts=20_000, keys="some", batch=10_000), floods=True
    ),
    "retry-storm": Neighbour(10_000, _NOISY._replace(handler="fail", max_attempts=1_000_000)),
    "many-functions": Neighbour(100_000, _NOISY._replace(functions=10_000)),
    "many-keys": Neighbour(100_000, _NOISY._replace(keys="each")),
    "far-off": Neighbour(1_000_000, _NOISY._replace(delay=_MONTH_SECONDS)),
    "long-jobs": Neighbour(10_000, _NOISY._replace(handler="sleep")),
}


def run(bench):
    chosen = [name for name in CASES if name in (bench.options.cases or CASES)]
    tables = {}
    for queue in bench.subjects():
        cases = {(queue, name): partial(_measure, bench, queue, CASES[name]) for name in chosen}
        found = {name: row for (_, name), row in medians(bench.alternate(cases, runs=1)).items()}
        for name, row in found.items():
            if CASES[name].floods:
                ratio = row["p99_to_idle"]
                bench.target(f"quiet p99 / idle p99, beside {name}", queue, ratio, at_most=3)
            elif name == "long-jobs":
                longest = row["beside_ms"]["max"]
                bench.target(
                    "longest quiet wait beside long-jobs, ms", queue, longest, at_most=1000
                )
        tables[f"{queue}: a quiet account beside"] = found
    return tables


def _measure(bench, queue, neighbour):
    """In an installation of its own, which is thrown away with whatever is still queued."""
    items, workload = bench.sized(neighbour.items), neighbour.workload
    workload = workload._replace(functions=bench.sized(workload.functions))
    seconds, slots, reserve = bench.options.seconds, bench.options.concurrency, 0
    if workload.handler == "sleep":
        items, reserve = max(items, 2 * slots), min(slots - 1, math.ceil(slots * _RESERVED_SHARE))
    session = bench.session(queue, publishers=1 + neighbour.publishers, program="with_neighbours")
    session.env |= {"BENCH_FUNCTIONS": str(workload.functions), "BENCH_RESERVE": str(reserve)}
    with session:
        quiet = _in_the_same_partition(session)
        session.warm(10, quiet)
        session.settle()
        idle = _waits_ms(session, quiet, _lasting(seconds))
        first = session.issued
        if workload.delay:
            session.stored(items, workload)
            steps = _lasting(seconds)
        else:
            for by in range(neighbour.publishers):
                session.publish(len(range(by, items, neighbour.publishers)), workload, by=1 + by)
            steps = _while_active(session, range(first, first + items), workload, seconds)
        if workload.handler == "sleep":
            started = partial(_started, session, range(first, first + items))
            session.reach(started, slots - reserve, "long jobs to fill the pool")
        beside = _waits_ms(session, quiet, steps)
        return {
            "idle_ms": idle,
            "beside_ms": beside,
            "p99_to_idle": beside["p99"] / idle["p99"],
            "quiet_items": session.issued - first - items,
            "its_items": items,
            "of_them_started": _started(session, range(first, first + items)),
        }


def _in_the_same_partition(session):
    """One quiet account, in the worst place: its events are in line with the neighbour's."""
    partitions = load_config(session.config_file).log.partitions
    noisy = partition_of(f"{_NOISY.name}-0", partitions)
    names = (f"quiet{number}" for number in itertools.count())
    name = next(each for each in names if partition_of(f"{each}-0", partitions) == noisy)
    return Workload(name, accounts=1)


def _waits_ms(session, quiet, steps):
    return percentiles_ms(wait for _, wait in trickle(session, steps, quiet))


def _lasting(seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        yield


def _while_active(session, numbers, workload, seconds):
    """Until `seconds` after the neighbour's first start, or until it has no work left."""
    yield
    firsts = numbers[:: math.ceil(len(numbers) / 100)]  # looking at all would load the machine
    yield from session.waiting(partial(_any_started, session, firsts), "the neighbour to start")
    ends = workload.handler == "noop"
    working = session.handling(numbers) if ends else itertools.count()
    yield from zip(_lasting(seconds), working, strict=False)


def _any_started(session, numbers):
    return any(session.starts[number] for number in numbers)


def _started(session, numbers):
    return len(session.start_times(numbers))
