"""How soon an account's pause acts when it follows that account's own flood."""

import time
from functools import partial

from benchmarks.bench import medians
from benchmarks.programs.common import payload
from benchmarks.programs.workloads import FUNCTIONS
from fairlane import Producer

ITEMS = 150_000

_ACCOUNT = {"account": "noisy"}
_FIRST_NUMBER = 1 << 23  # apart from the session's own items, which it expects to run


def _measure(bench, queue, bulk):
    numbers = range(_FIRST_NUMBER, _FIRST_NUMBER + bench.items(ITEMS))
    flood = [_ACCOUNT | {"function": FUNCTIONS[0], "data": payload(each)} for each in numbers]
    with bench.session(queue) as session, Producer(session.config_file) as producer:
        session.warm(10)
        goal = session.applied() + len(flood) + 1
        producer.enqueue_many(flood, bulk=bulk)
        producer.enqueue_many([_ACCOUNT | {"type": "configure", "paused": True}], bulk=bulk)
        acknowledged = time.time()
        session.reach(session.applied, goal, "the flood to be stored")
        session.settle()
        starts = session.start_times(numbers)
    return {
        "last_start_seconds": max([acknowledged, *starts]) - acknowledged,
        "share_started": len(starts) / len(flood),
    }


def run(bench):
    cases = {
        (queue, lane): partial(_measure, bench, queue, lane == "bulk")
        for queue in bench.subjects()
        for lane in ("events", "bulk")
    }
    found = medians(bench.alternate(cases, runs=1))
    for (queue, lane), each in found.items():
        after = f"a pause that follows a flood on {lane}"
        bench.target(
            f"seconds of starts after {after}", queue, each["last_start_seconds"], at_most=2
        )
        bench.target(
            f"share started before {after} acts", queue, each["share_started"], at_most=0.1
        )
    return {"a pause after a flood": {" ".join(case): each for case, each in found.items()}}
