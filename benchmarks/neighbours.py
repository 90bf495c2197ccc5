"""What a quiet account waits, from publish to start, when idle and beside each bad neighbour."""

import itertools
import math
from functools import partial
from typing import NamedTuple

from benchmarks.bench import medians, percentiles_ms, trickle
from benchmarks.programs.workloads import Workload
from fairlane.ingest.log.partitioning import partition_of
from fairlane.runtime.config import load_config

_SAMPLES = 1_000
_QUIET_PUBLISHERS = 4  # so that no quiet item waits for the one before it to be acknowledged

_NOISY = Workload("noisy", accounts=1)
_MONTH_SECONDS = 30 * 86_400
_RESERVED_SHARE = 0.1


class Neighbour(NamedTuple):
    items: int
    workload: Workload
    publishers: int = 1


CASES = {
    "bulk-flood": Neighbour(200_000, _NOISY._replace(batch=10_000)),
    "small-calls": Neighbour(200_000, _NOISY._replace(batch=200), publishers=4),
    "single-events": Neighbour(100_000, _NOISY._replace(batch=1, callers=64)),
    "large-payloads": Neighbour(1_000, _NOISY._replace(batch=1_000, size=500 << 10)),
    "wide-calls": Neighbour(100_000, _NOISY._replace(accounts=20_000, keys="some", batch=10_000)),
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
            title = f"quiet p99 / idle p99, beside {name}"
            bench.target(title, queue, row["p99_to_idle"], at_most=3)
        tables[f"{queue}: a quiet account beside"] = found
    return tables


def _measure(bench, queue, neighbour):
    """In an installation of its own, which is thrown away with whatever is still queued."""
    items, workload = bench.sized(neighbour.items), neighbour.workload
    workload = workload._replace(functions=bench.sized(workload.functions))
    samples, slots, reserve = range(bench.sized(_SAMPLES)), bench.options.concurrency, 0
    if workload.handler == "sleep":
        items, reserve = max(items, 2 * slots), min(slots - 1, math.ceil(slots * _RESERVED_SHARE))
    publishers = _QUIET_PUBLISHERS + neighbour.publishers
    session = bench.session(queue, publishers=publishers, program="with_neighbours")
    session.env |= {"BENCH_FUNCTIONS": str(workload.functions), "BENCH_RESERVE": str(reserve)}
    with session:
        quiet = _in_the_same_partition(session)
        session.warm(10, quiet)
        session.settle()
        idle = _waits_ms(session, quiet, samples)
        floods = []

        def flood():
            first, ways = session.issued, neighbour.publishers
            for by in range(ways):
                session.publish(len(range(by, items, ways)), workload, by=_QUIET_PUBLISHERS + by)
            floods.append(range(first, session.issued))
            return floods[-1]

        if workload.delay:
            session.stored(items, workload)
            floods.append(range(session.issued - items, session.issued))
        elif workload.handler == "noop":
            samples = zip(samples, _flooding(session, flood), strict=False)
        else:
            started = partial(_started, session, flood())
            session.reach(started, min(items, slots - reserve), "the neighbour to start")
        beside = _waits_ms(session, quiet, samples)
        return {
            "idle_ms": idle,
            "beside_ms": beside,
            "p99_to_idle": beside["p99"] / idle["p99"],
            "its_items": sum(map(len, floods)),
            "of_them_started": sum(_started(session, each) for each in floods),
        }


def _in_the_same_partition(session):
    """One quiet account, in the worst place: its events are in line with the neighbour's."""
    partitions = load_config(session.config_file).log.partitions
    noisy = partition_of(f"{_NOISY.name}-0", partitions)
    names = (f"quiet{number}" for number in itertools.count())
    name = next(each for each in names if partition_of(f"{each}-0", partitions) == noisy)
    return Workload(name, accounts=1)


def _waits_ms(session, quiet, steps):
    return percentiles_ms(wait for _, wait in trickle(session, steps, quiet, _QUIET_PUBLISHERS))


def _flooding(session, flood):
    """Yield without end. Whenever the neighbour's items have all started, it publishes again."""
    while True:
        yield from session.handling(flood())


def _started(session, numbers):
    return len(session.start_times(numbers))
