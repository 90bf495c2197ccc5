"""A busy account goes there and back between real processes. `-s` shows each function's pause."""

import json
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import accumulate, count, pairwise
from random import Random

import pytest

from fairlane import LeaseClient, Producer
from fairlane.ingest.log.seam import Entry
from fairlane.schemas.routes import Topic
from tests.support.deployment import FULL
from tests.support.live import DATABASES, site_on

LIMIT = 10
SECONDS = {"plain": 0.1, "keyed": 0.1, "live": 0.02, "long": 2 if FULL else 0.5}  # of one item
TIMED_SECONDS = 40 if FULL else 5
OUTAGE_SECONDS = 10

CASES = [("embedded", 1_500, "calm"), ("servers", 1_500, "calm")]
if FULL:
    CASES = [
        (engines, *case)
        for engines in ("embedded", "servers")
        for case in ((10_000, "calm"), (100_000, "calm"), (100_000, "rough"))
    ]


def event(function, name, **fields):
    data = {"sleep": SECONDS.get(function, 0)}
    return {"account": "acme", "function": function, "id": name, "data": data, **fields}


def queued(number):
    if number % 2:
        return event("keyed", f"b{number}", key=f"k{number % 1_000}")
    return event("plain", f"b{number}")


@contextmanager
def producers(site, sent):
    """One is up to date, one writes to each database in turn, and one repeats old ids."""
    stop, rng = threading.Event(), Random(0)

    def current(producer, number):
        each = event("live", f"current{number}")
        sent.append(each)
        producer.enqueue_many([each])

    def stale(_, number):
        each = event("live", f"stale{number}", key="in order")
        sent.append(each)
        topic = Topic(DATABASES[number % 2], "events")
        site.log.append([Entry(topic, "acme", json.dumps(each).encode())])

    def repeating(producer, _):
        producer.enqueue_many([queued(rng.randrange(1_000)) for _ in range(5)])

    def produce(send):
        with Producer(site.config) as producer:
            for number in count():
                send(producer, number)
                if stop.wait(0.1):
                    return

    with ThreadPoolExecutor() as threads:
        running = [threads.submit(produce, send) for send in (current, stale, repeating)]
        try:
            yield
        finally:
            stop.set()
        for each in running:
            each.result()


def calm_move(site, to):
    assert site.report("move", "acme", "--to", to, "--wait")["database"] == to


def rough_move(site, to):
    """A job that the test holds keeps its lease through all the move's troubles."""
    site.publish([event("gate", to)])
    with LeaseClient(site.config) as client, ThreadPoolExecutor() as threads:
        (gate,) = site.until(
            lambda: client.lease("e", functions=["gate"], wait=1, ttl=600), "the gate"
        )
        moved = threads.submit(site.report, "move", "acme", "--to", to, "--wait", "--timeout", 150)
        site.until(lambda: site.admin.account("acme").database == to, "the switch")
        for victim in (site.service, *site.processors.values()):
            time.sleep(0.3)
            victim.kill()
            victim.start()
        with site.outage(to):
            time.sleep(OUTAGE_SECONDS)
        site.until(lambda: settled(client, gate), "the gate's result to be taken")
        assert moved.result()["database"] == to


def settled(client, item):
    return client.report([{"token": item.token, "outcome": "complete"}])[0].status == "ok"


def most_at_once(starts, ends, until):
    changes = sorted([(run.at, 1) for run in starts] + [(run.at, -1) for run in ends])
    return max(accumulate(change for at, change in changes if at < until))


def pauses(starts, begin, end):
    """Each function's longest time with no start, among the gaps that overlap a move."""
    times = {name: sorted(run.at for run in starts if run.function == name) for name in SECONDS}
    return {
        name: round(max(b - a for a, b in pairwise(own) if b > begin and a < end), 2)
        for name, own in times.items()
    }


@pytest.mark.parametrize(("engines", "backlog", "weather"), CASES)
def test_a_busy_account_goes_there_and_back(engines, backlog, weather, request):
    with site_on(engines, request, fragile=DATABASES if weather == "rough" else ()) as site:
        admin = site.admin
        admin.configure("acme", concurrency=LIMIT)
        admin.configure("acme", function="long", concurrency=1)
        admin.configure("acme", function="live", ordered=True)
        sent = [*map(queued, range(backlog)), *(event("long", f"l{n}") for n in range(200))]
        site.publish([*sent, event("timed", "tomorrow", delay=86_400)])
        site.applied()
        tomorrow = admin.explain("acme", "timed", "tomorrow").due_at
        for _ in range(2 if FULL else 1):
            site.work(functions=[*SECONDS, "timed"], concurrency=500, ttl=10)
        due = {f"t{n}": round(time.time() + n * TIMED_SECONDS / 50, 2) for n in range(50)}
        at = {name: datetime.fromtimestamp(each, UTC).isoformat() for name, each in due.items()}
        sent += [event("timed", name, at=at[name]) for name in due]
        site.publish(sent[-len(due) :])

        trips = []
        with producers(site, sent):
            site.until(lambda: {run.function for run in site.runs("end")} >= SECONDS.keys())
            for to in ("pro", "free"):
                begin, left = time.time(), admin.account("acme").queued
                (rough_move if weather == "rough" else calm_move)(site, to)
                trips.append((to, left, begin, time.time()))

        limited_until = time.time()
        for level in ({}, {"function": "long"}):
            admin.configure("acme", concurrency=None, **level)
        assert admin.explain("acme", "timed", "tomorrow").due_at == tomorrow
        admin.cancel("acme", "timed", "tomorrow")
        site.drain(timeout=300)
        site.check()

        starts, ends = site.runs("start"), site.runs("end")
        everything = Counter(each["id"] for each in sent)
        assert Counter(run.id for run in starts) == Counter(run.id for run in ends) == everything
        in_order = [x.id for x in sorted(starts, key=lambda run: run.at) if "stale" in x.id]
        assert in_order == [f"stale{number}" for number in range(len(in_order))]
        assert {run.attempt for run in starts} == {1}
        assert all(run.at >= due[run.id] for run in starts if run.id in due)
        assert most_at_once(starts, ends, limited_until) <= LIMIT
        long_runs = ([run for run in runs if run.function == "long"] for runs in (starts, ends))
        assert most_at_once(*long_runs, limited_until) == 1
        for to, left, begin, end in trips:
            paused = pauses(starts, begin, end)
            print(f"\n{engines}, {weather}: {left} items to {to} in {end - begin:.1f} s; {paused}")
            if FULL and weather == "calm":
                assert all(paused[name] <= SECONDS[name] + 5 for name in SECONDS)
