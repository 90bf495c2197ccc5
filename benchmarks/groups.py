"""The memory of a producer that publishes one group, and the rate of one `ordered` key."""

import subprocess
import sys
import time

from benchmarks.bench import medians
from benchmarks.programs.common import payload
from benchmarks.programs.workloads import FUNCTIONS
from benchmarks.session import ROOT, Failed
from fairlane import Producer

MEMBERS = 50_000
ORDERED_ITEMS = 3_000

_FIRST_NUMBER = 1 << 23  # apart from the session's own items


def _peaks(bench, queue):
    peaks = {}
    with bench.session(queue, publishers=0) as session:
        for size in (bench.items(MEMBERS) // 10, bench.items(MEMBERS)):
            program = ["-m", "benchmarks.programs.with_group", session.config_file, str(size)]
            done = subprocess.run(
                [sys.executable, *program], cwd=ROOT, capture_output=True, text=True
            )
            if done.returncode:
                raise Failed(f"the producer ended:\n{done.stderr[-3000:]}")
            peaks[f"{size:,} members"] = int(done.stdout) / 1e6
    return peaks


def run_memory(bench):
    found = medians(bench.each(bench.subjects(), _peaks, runs=1))
    for queue, peaks in found.items():
        small, large = peaks.values()
        bench.result("group-memory", queue, large / small)
    return {"the producer's peak resident MB": found}


def _ordered(bench, queue):
    numbers = range(_FIRST_NUMBER, _FIRST_NUMBER + bench.items(ORDERED_ITEMS))
    scope = {"account": "ordered", "function": FUNCTIONS[0]}
    with bench.session(queue, publishers=0) as session, Producer(session.config_file) as producer:
        producer.enqueue_many([scope | {"type": "configure", "ordered": True}])
        producer.enqueue_many(scope | {"key": "k", "data": payload(each)} for each in numbers)
        for _ in session.handling(numbers):
            time.sleep(0.1)
        starts = session.start_times(numbers)
    if starts != sorted(starts):
        raise Failed("the items did not start in their order")
    return {"items_per_second": (len(starts) - 1) / (starts[-1] - starts[0])}


def run_ordered(bench):
    found = medians(bench.each(bench.subjects(), _ordered, runs=3))
    for queue, each in found.items():
        bench.result("ordered", queue, each["items_per_second"])
    return {"one ordered key": found}
