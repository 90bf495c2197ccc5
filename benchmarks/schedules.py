"""Schedules of many accounts that are all due in one second, beside a quiet account."""

import math
import time
from contextlib import closing
from datetime import datetime
from zoneinfo import ZoneInfo

from benchmarks.bench import idle_waits_ms, medians, percentiles_ms, progress, trickle
from benchmarks.programs.common import payload
from benchmarks.programs.workloads import FUNCTIONS, long_tail, opening
from benchmarks.rates import BESIDE_RIVER
from benchmarks.session import Failed
from fairlane import Producer

_SCHEDULES = 100_000
_ZONES = ("UTC", "Europe/Oslo", "America/New_York", "Asia/Kolkata", "Australia/Sydney")
_IDLE_SAMPLES = 200
_IDLE_SECONDS = 6  # longer than the pause of any periodic work that is frequent
_FAR_OFF_SECONDS = 30 * 86_400
_CALL_EVENTS = 5_000


def _store(session, accounts, numbers, due):
    """Set every schedule for the minute that starts at `due`. Return how long that took."""
    began, goal = time.monotonic(), session.applied() + len(numbers)
    crons = {
        zone: f"{datetime.fromtimestamp(due, ZoneInfo(zone)):%M %H %d %m} *" for zone in _ZONES
    }
    events = [
        {"type": "schedule", "account": f"tail-{place % accounts}", "id": f"digest-{place}"}
        | {"function": FUNCTIONS[place // accounts % len(FUNCTIONS)], "data": payload(number)}
        | {"cron": crons[zone], "timezone": zone}
        for place, number in enumerate(numbers)
        for zone in [_ZONES[place % accounts % len(_ZONES)]]
    ]
    with closing(Producer(session.config_file)) as producer:
        for first in range(0, len(events), _CALL_EVENTS):
            producer.enqueue_many(events[first : first + _CALL_EVENTS])
    session.reach(session.applied, goal, f"{len(numbers):,} schedules to be stored")
    return time.monotonic() - began


def _idle_cpu_percent(session):
    before, began = session.cpu_seconds(), time.monotonic()
    time.sleep(_IDLE_SECONDS)
    after, seconds = session.cpu_seconds(), time.monotonic() - began
    return max(100 * (after[name] - before[name]) / seconds for name in ("processor", "dequeue"))


def _measure(bench, queue):
    count, accounts = bench.items(_SCHEDULES), bench.accounts
    with bench.session(queue) as session:
        session.warm(accounts, opening(accounts))
        session.settle()
        usual = session.timed(bench.sized(BESIDE_RIVER["batches"]), long_tail(accounts))
        idle = idle_waits_ms(session, max(5, bench.sized(_IDLE_SAMPLES)))
        cpu_without = _idle_cpu_percent(session)
        numbers = range(session.issued, session.issued + count)
        session.issued = numbers.stop
        # Setting them far off first shows how much time it takes to set them for the real minute.
        seconds = _store(session, accounts, numbers, time.time() + _FAR_OFF_SECONDS)
        session.settle(60)
        cpu_with = _idle_cpu_percent(session)
        due = 60 * math.ceil((time.time() + 2 * seconds + 2) / 60)
        progress(f"stored {count:,} schedules in {seconds:.0f} s; due in {due - time.time():.0f} s")
        _store(session, accounts, numbers, due)
        if time.time() >= due:
            raise Failed("the schedules were not all stored before they were due")
        time.sleep(max(0, due - time.time()))
        before = session.cpu_seconds()
        waits = [wait for _, wait in trickle(session, session.handling(numbers))]
        if not waits:
            raise Failed("the ticks ran before the quiet account had sent an item")
        spent = {name: x - before[name] for name, x in session.cpu_seconds().items()}
        starts = session.start_times(numbers)
    return {
        "seconds": max(starts) - due,
        "ticks_per_second": count / (max(starts) - due),
        "long_tail_per_second": usual["items_per_second"],
        "schedules_set_per_second": count / seconds,
        "µs of CPU for a tick": {name: 1e6 * x / count for name, x in spent.items()},
        "quiet ms, idle": idle,
        "quiet ms, beside": percentiles_ms(waits),
        "idle % of a core": {"with none": cpu_without, "with all": cpu_with},
    }


def run(bench):
    found = medians(bench.each(bench.subjects(), _measure, runs=1))
    for queue, each in found.items():
        wait = each["quiet ms, beside"]["p99"] / each["quiet ms, idle"]["p99"]
        cpu = each["idle % of a core"]["with all"]
        bench.result("schedules", queue, each["seconds"])
        bench.target("a quiet account's p99 beside ticks, to its idle p99", queue, wait, at_most=3)
        bench.target("% of a core for the busiest service, schedules idle", queue, cpu, at_most=1)
    return {"schedules": found}
