"""What the benchmarks share: alternating runs, medians and targets."""

import math
import random
import statistics
import sys
import time
import traceback
from contextlib import ExitStack, contextmanager
from functools import partial

from benchmarks.ours import OURS
from benchmarks.peers import PEERS
from benchmarks.programs.workloads import ACCOUNTS, BULK, QUIET, long_tail, opening
from benchmarks.session import Failed
from benchmarks.targets import Row, judged
from tests.servers import Missing

QUEUES = OURS | PEERS
BACKENDS = {"embedded": "fairlane-embedded", "servers": "fairlane"}

RUNS = 5
WARM_ITEMS = 2000

_MEAN_GAP_SECONDS = 0.04


class Bench:
    def __init__(self, servers, options):
        self.servers = servers
        self.options = options
        self.notes = []
        self.targets = []
        self.failed = False
        self.accounts = self.sized(ACCOUNTS)
        self._shared = {}
        self._closing = {}

    def sized(self, count):
        return math.ceil(count * self.options.size)

    def items(self, count):
        """How many items a timed run has, if it has `count` at full size."""
        return self.options.items or self.sized(count)

    def session(self, queue, **layout):
        return QUEUES[queue](self.servers, self.options, **layout)

    @contextmanager
    def shared(self, queue, defaults=()):
        """The queue's one warm session, with the long tail's accounts. Runs take turns on it."""
        self._closing.setdefault(queue, ExitStack())
        try:
            if queue not in self._shared:
                self._shared[queue] = self._open(queue)
            session = self._shared[queue]
            if session.use_defaults(defaults):  # what it remembers of accounts is then stale
                session.warm(self.sized(WARM_ITEMS), long_tail(self.accounts))
            yield session
        except BaseException:
            # It may still hold this run's items, which would slow whatever runs next.
            self._shared.pop(queue, None)
            self._closing[queue].close()
            raise

    def _open(self, queue):
        began = time.monotonic()
        session = self._closing[queue].enter_context(self.session(queue))
        if queue in OURS:
            session.warm(self.accounts, opening(self.accounts))
        session.warm(max(self.sized(WARM_ITEMS), BULK.accounts))
        session.settle()
        pids = ", ".join(f"{name} {each.pid}" for name, each in session.processes.items())
        progress(f"prepared {queue} in {time.monotonic() - began:.0f} s; process ids: {pids}")
        return session

    def close(self):
        """End the shared sessions. A later run starts its own again."""
        self._shared.clear()
        while self._closing:
            self._closing.popitem()[1].close()

    def note(self, text):
        if text not in self.notes:
            self.notes.append(text)

    def subjects(self):
        """The forms of Fairlane to measure."""
        return [name for name in self.beside() if name in OURS]

    def beside(self, *peers):
        """The queues that --only names, else the chosen backends and these peers."""
        return self.options.only or [*(BACKENDS[each] for each in self.options.backend), *peers]

    def attempt(self, name, work):
        """Return what `work` returns, or note why it gave nothing. Other runs go on either way."""
        try:
            return work()
        except Missing as reason:
            self.note(f"{name} is left out: {reason}")
        except Exception as reason:
            self.failed = True
            text = reason if isinstance(reason, Failed) else traceback.format_exc(-3)
            self.note(f"{name} FAILED: {text}")
            progress(f"{name} FAILED: {text}")
        return None

    def alternate(self, cases, runs=RUNS):
        """Run each case in turn, `runs` times over. Return the results of those that never fail."""
        results = {name: [] for name in cases}
        for run in range(self.options.runs or runs):
            for name in list(results):
                began = time.monotonic()
                label = name if isinstance(name, str) else " ".join(name)
                if (found := self.attempt(label, cases[name])) is None:
                    del results[name]
                    continue
                results[name].append(found)
                rate = found.get("items_per_second")
                took = f"run {run + 1} of {label} took {time.monotonic() - began:.1f} s"
                progress(f"{took}: {rate:,.0f} items/s" if rate else took)
        return results

    def each(self, queues, measure, runs=RUNS):
        return self.alternate({name: partial(measure, self, name) for name in queues}, runs)

    def by_subject(self, measure):
        """Call `measure(bench, queue)` for each form of Fairlane, and merge what it returns."""
        rows = {}
        for queue in self.subjects():
            rows |= self.attempt(queue, partial(measure, self, queue)) or {}
        return rows

    def target(self, name, queue, result, *, at_least=None, at_most=None):
        """Judge a figure that the targets table does not list."""
        bound = f"at most {at_most:g}" if at_least is None else f"at least {at_least:g}"
        met = result <= at_most if at_least is None else result >= at_least
        self.targets.append(Row(name, queue, bound, result, met))

    def result(self, target, queue, result):
        """Fill in a row of the targets table."""
        self.targets.append(row := judged(target, queue, result, self.options.size))
        progress(f"{queue}: {row.name}: {result:.3g}")


def progress(text):
    print(text, file=sys.stderr, flush=True)


def medians(results):
    return {name: _median(runs) for name, runs in results.items()}


def _median(runs):
    if isinstance(runs[0], dict):
        return {key: _median([run[key] for run in runs]) for key in runs[0]}
    return statistics.median(runs)


def percentiles_ms(seconds):
    ordered = sorted(seconds)
    return {
        name: 1000 * ordered[math.ceil(part * len(ordered)) - 1]
        for name, part in {"p50": 0.5, "p99": 0.99, "max": 1}.items()
    }


def paced(steps, speed=1):
    """Pause after each step, unevenly, so as not to fall in with a queue's polling."""
    gaps = random.Random(0)
    for step in steps:
        yield step
        time.sleep(_MEAN_GAP_SECONDS * gaps.uniform(0.5, 1.5) / speed)


def trickle(session, steps, workload=QUIET, publishers=1):
    """Publish one quiet account's item at each step. Return when each was sent, and its wait."""
    sent = {}
    for _ in paced(steps, publishers):
        now = time.time()
        sent[session.publish(1, workload, by=len(sent) % publishers).start] = now
    for _ in session.waiting(lambda: all(session.starts[x] for x in sent), "the quiet items"):
        time.sleep(0.02)
    return [(at, session.starts[number] - at) for number, at in sent.items()]


def idle_waits_ms(session, samples):
    session.warm(100, QUIET)
    time.sleep(0.5)
    waits = trickle(session, range(samples))
    session.finish()
    return percentiles_ms(wait for _, wait in waits)
