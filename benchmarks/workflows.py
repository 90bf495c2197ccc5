"""Workflows: the rate of steps and of children, the cost of a late step, and of sleeping runs."""

import statistics
import time
from functools import partial

from benchmarks.bench import WARM_ITEMS, medians
from benchmarks.programs.workloads import BULK, long_tail, opening
from fairlane import Producer

_PLAIN_ITEMS = 30_000
_RUNS = 10_000
_STEPS = 5_000
_CHILDREN = 50_000
_SLEEPERS = 1_000_000

_PATIENCE_SECONDS = 600
_CATCH_UP_SECONDS = 60
_IDLE_SECONDS = 12
_IDLE_WINDOWS = 5


def _session(bench, queue):
    return bench.session(queue, program="with_workflows", roles="dequeue,metadata,admin")


def _result(producer, function, data):
    id = producer.enqueue("workflows", function, data)
    return producer.result("workflows", function, id, wait=_PATIENCE_SECONDS)


def _rates(bench, queue):
    plain = long_tail(bench.accounts)
    runs = plain._replace(handler="five")
    with _session(bench, queue) as session, Producer(session.config_file) as producer:
        session.warm(bench.accounts, opening(bench.accounts))
        for workload in (plain, runs):
            session.warm(bench.sized(WARM_ITEMS), workload)
        session.settle()
        cases = {"plain": (_PLAIN_ITEMS, plain), "five steps": (_RUNS, runs)}
        timed = {x: partial(session.timed, bench.items(y), z) for x, (y, z) in cases.items()}
        found = medians(bench.alternate(timed))
        steps, events = max(15, bench.sized(_STEPS)), session.applied()
        before = session.counters()["transactions"]
        early_ms, late_ms = _result(producer, "long", steps)
        found["one step"] = {
            "early_ms": early_ms,
            "late_ms": late_ms,
            "transactions": (session.counters()["transactions"] - before) / steps,
            "events": session.applied() - events - 1,
        }
        session.settle()
        children, began = bench.items(_CHILDREN), time.monotonic()
        _result(producer, "map", [session.issued, session.issued + children])
        found["map"] = {"items_per_second": children / (time.monotonic() - began)}
    return found


def run(bench):
    found = medians(bench.each(bench.subjects(), _rates, runs=1))
    for queue, each in found.items():
        plain, step = each["plain"]["items_per_second"], each["one step"]
        bench.result("five-steps", queue, each["five steps"]["items_per_second"] / plain)
        bench.result("late-step", queue, step["late_ms"] / step["early_ms"])
        bench.result("map", queue, each["map"]["items_per_second"] / plain)
        bench.target("events that steps have published", queue, step["events"], at_most=0)
    rows = {f"{queue} {case}": own for queue, each in found.items() for case, own in each.items()}
    timed = {name: own for name, own in rows.items() if "cpu_us_per_item" in own}
    return {
        "a second": {
            name: {"items": own["items_per_second"]}
            for name, own in rows.items()
            if "items_per_second" in own
        },
        "CPU µs a run": {name: own["cpu_us_per_item"] for name, own in timed.items()},
        "operations a run": {name: own["operations_per_item"] for name, own in timed.items()},
        "a step on an idle queue": {queue: each["one step"] for queue, each in found.items()},
    }


def _idle_percent(session, seconds):
    """Of a core. A service with nothing stored needs some too, to keep its databases."""
    shares = []
    for _ in range(_IDLE_WINDOWS):
        used = session.cpu_seconds()["dequeue"]
        time.sleep(seconds)
        shares.append(100 * (session.cpu_seconds()["dequeue"] - used) / seconds)
    return statistics.median(shares)


def _sleeping(bench, queue):
    sleepers = long_tail(bench.accounts)._replace(handler="sleeper", functions=1, batch=BULK.batch)
    with _session(bench, queue) as session:
        session.warm(bench.accounts, opening(bench.accounts))
        session.warm(bench.sized(_RUNS), sleepers._replace(handler="five"))
        session.settle()
        seconds = max(0.2, _IDLE_SECONDS * min(1, bench.options.size))
        idle_before, before = _idle_percent(session, seconds), session.memory_bytes()["dequeue"]
        # In turns, since a backlog of due items would take memory of its own.
        for turn in sleepers.calls(range(bench.sized(_SLEEPERS))):
            for _ in session.handling(session.publish(len(turn), sleepers)):
                time.sleep(0.02)
        session.settle(_CATCH_UP_SECONDS)
        time.sleep(seconds)  # the owner lets go of the last runs' functions, and sweeps
        more_mb = (session.memory_bytes()["dequeue"] - before) / 1e6
        idle = _idle_percent(session, seconds)
    bench.result("sleeping", queue, more_mb)
    bench.target("% of a core more for sleeping runs", queue, idle - idle_before, at_most=0.5)
    return {queue: {"more_mb": more_mb, "% of a core": idle, "% before": idle_before}}


def run_sleeping(bench):
    return {"the dequeue service": bench.by_subject(_sleeping)}
