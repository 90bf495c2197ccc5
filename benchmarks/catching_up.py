"""The long tail after a time with no executor."""

import math
import time
from functools import partial

from benchmarks.programs.workloads import long_tail

_WAITED_SECONDS = 60
_OUTAGE_SECONDS = 45
_LOAD = 0.5  # of the plain rate
_CLEAR_SECONDS = 0.5  # of load: no more than this is unfinished when the backlog counts as cleared
_LONGEST_SECONDS = 120
_STEP_SECONDS = 0.05
_STEPS_TO_A_LOOK = 10  # a look costs the service a scrape


def waited(bench, queues):
    """Each queue's rate over one old item for each account. They wait out the same minute."""
    count, held, rates = bench.accounts, {}, {}

    def hold(queue):
        with bench.shared(queue) as session:
            session.stop_executors()
            session.stored(count, long_tail(count)._replace(zipf=False))
        held[queue] = time.monotonic() + _WAITED_SECONDS * bench.options.size

    def release(queue):
        with bench.shared(queue) as session:
            time.sleep(max(0, max(held.values()) - time.monotonic()))
            session.start_executors()
            session.finish()
            session.settle()
            times = session.start_times(range(session.issued - count, session.issued))
        rates[queue] = count / (max(times) - min(times))

    for step, chosen in ((hold, queues), (release, held)):
        for queue in chosen:
            bench.attempt(f"{queue} waited", partial(step, queue))
    return rates


def outage(bench, queue, plain_rate):
    """Publish steadily through a time with no executor, and on until its backlog has gone."""
    workload, rate = long_tail(bench.accounts), _LOAD * plain_rate
    with bench.shared(queue) as session:
        session.stop_executors()
        first, began = session.issued, time.monotonic()

        def offer():
            """Publish the calls that are due. A publisher that lags adds to the backlog."""
            time.sleep(_STEP_SECONDS)
            due = first + int(rate * (time.monotonic() - began)) - session.issued
            if due >= workload.batch:
                session.publish(due - due % workload.batch, workload)

        while time.monotonic() - began < _OUTAGE_SECONDS * bench.options.size:
            offer()
        backlog, resumed, seconds = session.issued - first, time.monotonic(), math.inf
        session.start_executors()
        while time.monotonic() - resumed < _LONGEST_SECONDS:
            for _ in range(_STEPS_TO_A_LOOK):
                offer()
            if (left := session.issued - session.completed()) <= rate * _CLEAR_SECONDS:
                seconds = time.monotonic() - resumed
                break
        else:
            bench.note(f"{queue} had {left:,.0f} items left after {_LONGEST_SECONDS} s")
        session.finish()
        session.settle()
    bench.result("outage", queue, seconds)
    return {"load_per_second": rate, "backlog": backlog, "seconds_to_clear": seconds}
