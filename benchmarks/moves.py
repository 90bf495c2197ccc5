"""The pause in one account's work as it moves between databases, and what quiet accounts wait."""

import time
from itertools import count, pairwise

import urllib3

from benchmarks.bench import idle_waits_ms, medians, percentiles_ms, trickle
from benchmarks.programs.common import payload
from benchmarks.programs.workloads import FUNCTIONS
from benchmarks.session import Failed
from fairlane import Admin, Producer
from fairlane.runtime.config import load_config

ITEMS = 100_000

_ACCOUNT = "moving"
_PLAIN, _ORDERED = FUNCTIONS[:2]
_KEYS = 10
_CALL_ITEMS = 10_000
_IDLE_SAMPLES = 300
_LASTS_SECONDS = 500  # the throttles make the backlog last this long
_LEAST_RATE = 20
_MARGIN_SECONDS = 1.5  # of work before the move and after it
_FIRST_NUMBER = 1 << 23  # apart from the session's own items, which it expects to run


def _item(number):
    """Even numbers are plain, and odd ones ordered."""
    event = {"account": _ACCOUNT, "function": _PLAIN, "data": payload(number)}
    return event | {"function": _ORDERED, "key": str(number // 2 % _KEYS)} if number % 2 else event


def _fill(session, producer, admin, numbers):
    goal, rate = session.applied() + len(numbers) + 3, len(numbers) // 2 // _LASTS_SECONDS
    throttle = {"limit": max(_LEAST_RATE, rate), "period": 1, "burst": 5}
    admin.configure(_ACCOUNT, paused=True)
    admin.configure(_ACCOUNT, function=_PLAIN, throttle=throttle)
    admin.configure(_ACCOUNT, function=_ORDERED, throttle=throttle, ordered=True)
    for start in range(0, len(numbers), _CALL_ITEMS):
        producer.enqueue_many(map(_item, numbers[start : start + _CALL_ITEMS]))
    session.reach(session.applied, goal, f"{len(numbers):,} items to be stored")


def _post(session, path, body):
    return urllib3.request("POST", load_config(session.config_file).server.url + path, json=body)


def _begin_long_jobs(session):
    """One of each function. They outlast the move."""
    request = {"executor": "long", "ttl": 3_600, "wait": 10}
    replies = [
        _post(session, "/v1/leases", request | {"functions": [name]}) for name in (_PLAIN, _ORDERED)
    ]
    return [reply.json()["leases"][0]["token"] for reply in replies]


def _moving(session, producer, admin, numbers):
    """Yield until the account has arrived, and enqueue an item for it each time."""
    arrived, move, next_look = False, None, 0

    def done():
        nonlocal arrived, move, next_look
        if time.monotonic() >= next_look:  # looking costs the databases too
            found = admin.account(_ACCOUNT)
            move, next_look = found.move, time.monotonic() + 1
            arrived = found.database == "pro" and not move
        return arrived

    admin.move(_ACCOUNT, "pro")
    yield
    for _ in session.waiting(done, "the move to end", lambda: move and move.copied):
        producer.enqueue_many([_item(next(numbers))])
        yield


def _measure(bench, queue):
    numbers = range(_FIRST_NUMBER, _FIRST_NUMBER + bench.items(ITEMS))
    with (
        bench.session(queue, roles="dequeue,metadata,admin") as session,
        Producer(session.config_file) as producer,
        Admin(session.config_file) as admin,
    ):
        session.stop_executors()
        _fill(session, producer, admin, numbers)
        admin.configure(_ACCOUNT, paused=None)
        tokens = _begin_long_jobs(session)
        admin.configure(_ACCOUNT, paused=True)
        session.start_executors()
        session.settle()
        idle = idle_waits_ms(session, bench.sized(_IDLE_SAMPLES))
        admin.configure(_ACCOUNT, paused=None)
        for _ in session.waiting(lambda: any(session.starts[numbers.start :][:100]), "a start"):
            time.sleep(0.02)
        time.sleep(_MARGIN_SECONDS)
        began, live = time.time(), count(numbers.stop)
        waits = trickle(session, _moving(session, producer, admin, live))
        ended = time.time()
        time.sleep(_MARGIN_SECONDS)
        results = [{"token": token, "outcome": "complete"} for token in tokens]
        told = _post(session, "/v1/results", {"results": results}).json()["results"]
        if any(each["status"] != "ok" for each in told):
            raise Failed(f"the jobs that ran through the move were told {told}")
        starts = session.starts[numbers.start : next(live)].tolist()
        pauses = {
            name: _longest_gap(sorted([*filter(None, starts[odd::2]), time.time()]), began, ended)
            for odd, name in enumerate(("plain", "ordered"))
        }
    return {
        "pause_seconds": pauses,
        "move_seconds": ended - began,
        "wait_ms": percentiles_ms(wait for _, wait in waits),
        "idle_wait_ms": idle,
        "quiet_items": len(waits),
    }


def _longest_gap(times, began, ended):
    return max(
        b - a for a, b in pairwise([min(began, times[0]), *times]) if b > began and a < ended
    )


def run(bench):
    found = medians(bench.each(bench.subjects(), _measure, runs=1))
    for queue, each in found.items():
        bench.result("move-pause", queue, max(each["pause_seconds"].values()))
        bench.result("move-quiet", queue, each["wait_ms"]["p99"] / each["idle_wait_ms"]["p99"])
    return {f"a move of {bench.items(ITEMS):,}": found}
