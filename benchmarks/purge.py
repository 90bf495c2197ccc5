"""What quiet accounts wait, from publish to start, while one account's backlog is purged."""

import time

from benchmarks.bench import idle_waits_ms, medians, percentiles_ms, trickle
from benchmarks.programs.common import payload
from benchmarks.programs.workloads import FUNCTIONS
from benchmarks.session import Failed
from fairlane import Admin, Producer

ITEMS = 1_000_000

_ACCOUNT = {"account": "purged"}
_CALL_ITEMS = 10_000
_IDLE_SAMPLES = 500
_FIRST_NUMBER = 1 << 23  # apart from the session's own items, which it expects to run


def _fill(session, producer, numbers):
    goal = session.applied() + len(numbers) + 1
    producer.enqueue_many([_ACCOUNT | {"type": "configure", "paused": True}])
    session.reach(session.applied, goal - len(numbers), "the pause")
    for start in range(0, len(numbers), _CALL_ITEMS):
        producer.enqueue_many(
            (
                _ACCOUNT | {"function": FUNCTIONS[0], "data": payload(number)}
                for number in numbers[start : start + _CALL_ITEMS]
            ),
            bulk=True,
        )
    session.reach(session.applied, goal, f"{len(numbers):,} items to be stored")


def _clearing(session, admin):
    """Yield until the backlog has gone. Looking costs the database too, so it does so seldom."""
    left, next_look = None, 0

    def done():
        nonlocal left, next_look
        if time.monotonic() >= next_look:
            left = admin._operations.account(_ACCOUNT["account"]).queued
            next_look = time.monotonic() + 1
        return left == 0

    yield
    yield from session.waiting(done, "the purge to be cleared", lambda: left)


def _measure(bench, queue):
    numbers = range(_FIRST_NUMBER, _FIRST_NUMBER + bench.items(ITEMS))
    with (
        bench.session(queue) as session,
        Producer(session.config_file) as producer,
        Admin(session.config_file) as admin,
    ):
        _fill(session, producer, numbers)
        session.settle()
        idle = idle_waits_ms(session, bench.sized(_IDLE_SAMPLES))
        began = time.time()
        # The pause ends with it, so that only the purge keeps the items from starting.
        resume = _ACCOUNT | {"type": "configure", "paused": None}
        producer.enqueue_many([_ACCOUNT | {"type": "purge"}, resume])
        waits = trickle(session, _clearing(session, admin))
        seconds = time.time() - began
        if started := session.start_times(numbers):
            raise Failed(f"{len(started):,} purged items started")
    return {
        "wait_ms": percentiles_ms(wait for _, wait in waits),
        "idle_wait_ms": idle,
        "quiet_items": len(waits),
        "clearing_seconds": seconds,
        "cleared_per_second": len(numbers) / seconds,
    }


def run(bench):
    found = medians(bench.each(bench.subjects(), _measure, runs=1))
    for queue, each in found.items():
        ratio = each["wait_ms"]["p99"] / each["idle_wait_ms"]["p99"]
        bench.target("quiet p99 during a purge / idle p99", queue, ratio, at_most=3)
    return {f"a purge of {bench.items(ITEMS):,}": found}
