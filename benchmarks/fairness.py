"""What quiet accounts wait, from publish to start, while one account floods the queue."""

import itertools
import time

from benchmarks.bench import WARM_ITEMS, idle_waits_ms, medians, percentiles_ms, trickle
from benchmarks.chart import draw
from benchmarks.ours import OURS
from benchmarks.peers import PEERS
from benchmarks.programs.workloads import Workload

ITEMS = 200_000

_IDLE_SAMPLES = 200
_FLOOD = Workload("noisy", accounts=1, batch=10_000)


def run(bench):
    items = bench.items(ITEMS)
    points = {}

    def flood(bench, queue):
        with bench.session(queue, publishers=2) as session:
            session.warm(min(items, WARM_ITEMS), _FLOOD)
            idle = idle_waits_ms(session, bench.sized(_IDLE_SAMPLES))
            began = time.time()
            numbers = session.publish(items, _FLOOD, by=1)
            waits = trickle(session, itertools.chain([None], session.handling(numbers)))
            points[queue] = [(at - began, wait) for at, wait in waits]
            return {
                "wait_ms": percentiles_ms(wait for _, wait in waits),
                "idle_wait_ms": idle,
                "quiet_items": len(waits),
                "flood_seconds": max(session.start_times(numbers)) - began,
            }

    found = medians(bench.each(bench.beside("pgqueuer"), flood, runs=1))
    p99 = {name: each["wait_ms"]["p99"] for name, each in found.items()}
    peer = min(p99.keys() & PEERS, key=p99.get, default=None)
    for queue in filter(OURS.__contains__, found):
        if peer:
            bench.target(f"quiet p99 / {peer}'s", queue, p99[queue] / p99[peer], at_most=1 / 50)
        idle = found[queue]["idle_wait_ms"]["p99"]
        bench.target("quiet p99 / idle p99", queue, p99[queue] / idle, at_most=5)
    if bench.options.chart and points:
        title = f"What quiet accounts wait while one account floods {items:,} items"
        bench.options.chart.write_text(draw(title, points), encoding="utf-8")
    return {f"a flood of {items:,}": found}
