"""One queue's processes, started on an empty queue, and the measuring of them."""

import json
import os
import subprocess
import tempfile
import time
from abc import ABC, abstractmethod
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from benchmarks.programs.common import map_starts
from benchmarks.programs.workloads import BULK
from tests.servers.hosts import Process

ROOT = Path(__file__).parent.parent

_STALL_SECONDS = 60
_SETTLE_SECONDS = 0.25
_SETTLED_CORES = 0.25
_SLOTS = 1 << 24  # the file is sparse


class Failed(Exception):
    """A run gave no figure."""


class Session(ABC):
    """`with` starts the queue's services, workers and publishers, and ends them."""

    # The part of the asked number of items that it gets, so that a slow peer takes no longer.
    share = 1
    bulk_only = False  # whether its programs have only one caller and one function

    def __init__(self, servers, options, *, publishers=1):
        self.servers = servers
        self.options = options
        self.env = {"PYTHONPATH": str(ROOT)}
        self.server_pids = {}
        self.processes = {}
        self.issued = 0
        self._finished = 0
        self._publisher_count = publishers
        self._publishers = []
        self._stack = ExitStack()

    @abstractmethod
    def start(self):
        """Prepare an empty queue, and start everything but the publishers."""

    @abstractmethod
    def publisher_command(self): ...

    @abstractmethod
    def drained(self):
        """Whether the queue has stored the completion of all that has been handled."""

    def tidy(self):
        """Between runs, remove what earlier ones left, if the queue would be slowed by it."""
        return

    def use_defaults(self, defaults):
        """Have these defaults and no others, if the queue has any. Say whether that is a change."""
        return False

    def counters(self):
        """Running totals of the database's work, if the queue reports any."""
        return {}

    def __enter__(self):
        with self._stack:
            made = tempfile.TemporaryDirectory(dir=self.servers.folder)
            self.folder = Path(self._stack.enter_context(made))
            starts = self.folder / "starts"
            starts.touch()
            os.truncate(starts, 8 * _SLOTS)
            self.starts = map_starts(starts)
            self.env["BENCH_STARTS"] = str(starts)
            self.start()
            for _ in range(self._publisher_count):
                self._start_publisher()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def spawn(self, name, command, **env):
        settings = [f"{key}={value}" for key, value in (self.env | env).items()]
        process = Process(["env", *settings, *command], self.folder / f"{name}.log")
        process.start()
        self._stack.callback(process.kill)
        self.processes[name] = process

    def _start_publisher(self):
        with (self.folder / "publishers.log").open("ab") as log:
            child = subprocess.Popen(
                self.publisher_command(),
                env=os.environ | self.env,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                bufsize=0,
            )
        self._stack.enter_context(child)
        self._stack.callback(child.kill)
        self._publishers.append(child)

    def publish(self, count, workload=BULK, *, by=0):
        """Tell publisher `by` to send items. Return their numbers without waiting."""
        numbers = range(self.issued, self.issued + count)
        if numbers.stop > _SLOTS:
            raise Failed(f"a run has room for {_SLOTS:,} items")
        order = {"first": numbers.start, "end": numbers.stop, **workload._asdict()}
        self.check()
        self._publishers[by].stdin.write(json.dumps(order).encode() + b"\n")
        self.issued = numbers.stop
        return numbers

    def check(self):
        for name, process in self.processes.items():
            if not process.running():
                raise Failed(f"{name} ended:\n{process.output()[-3000:]}")
        if any(child.poll() is not None for child in self._publishers):
            raise Failed(f"a publisher ended:\n{self._logs('publishers')}")

    def _logs(self, names):
        files = self.folder.glob(f"{names}.log")
        return "\n".join(f"{file.name}: {file.read_text()[-1500:]}" for file in files)

    def waiting(self, done, what, progress=lambda: 0):
        """Yield until `done()`. Fail if a process ends, or if `progress()` stands still."""
        deadline, last = time.monotonic() + _STALL_SECONDS, 0
        while not done():
            self.check()
            if time.monotonic() > deadline:
                if (now := progress()) == last:
                    raise Failed(f"stalled at {now:,} while waiting for {what}\n{self._logs('*')}")
                deadline, last = time.monotonic() + _STALL_SECONDS, now
            yield

    def handling(self, numbers):
        """Yield until a handler has run for every one of these items."""
        cursor = numbers.start

        def done():
            nonlocal cursor
            while cursor < numbers.stop and self.starts[cursor]:
                cursor += 1
            return cursor == numbers.stop

        what = f"{len(numbers):,} items to be handled"
        return self.waiting(done, what, lambda: len(self.start_times(numbers)))

    def start_times(self, numbers):
        return list(filter(None, self.starts[numbers.start : numbers.stop]))

    def finish(self):
        """Wait until every item has been handled, and its completion stored."""
        for _ in self.handling(range(self._finished, self.issued)):
            time.sleep(0.02)
        for _ in self.waiting(self.drained, "the last completions"):
            time.sleep(0.02)
        self._finished = self.issued

    def settle(self, longest=3):
        """Wait until the work that follows a run is over, so that it does not slow the next."""
        deadline, used = time.monotonic() + longest, sum(self.cpu_seconds().values())
        while time.monotonic() < deadline:
            time.sleep(_SETTLE_SECONDS)
            before, used = used, sum(self.cpu_seconds().values())
            if used - before < _SETTLED_CORES * _SETTLE_SECONDS:
                return

    def warm(self, count, workload=BULK):
        for by in range(len(self._publishers)):
            self.publish(count, workload, by=by)
        self.finish()

    def cpu_seconds(self):
        pids = {name: process.pid for name, process in self.processes.items()}
        pids |= {numbered("publisher", n): each.pid for n, each in enumerate(self._publishers)}
        return {name: _cpu_seconds(pid) for name, pid in (pids | self.server_pids).items()}

    def memory_bytes(self):
        """Resident memory of each service and worker, without mapped files where that is known."""
        processes = self.processes.items()
        readings = {name: psutil.Process(each.pid).memory_info() for name, each in processes}
        return {name: each.rss - getattr(each, "shared", 0) for name, each in readings.items()}

    def timed(self, count, workload=BULK):
        """Run items, split between the publishers.

        The rate is from first publish to last start, less the delay that the items ask for.
        """
        self.tidy()
        ways, first = len(self._publishers), self.issued
        cpu, counters, began = self.cpu_seconds(), self.counters(), time.time()
        for by in range(ways):
            self.publish(len(range(by, count, ways)), workload, by=by)
        self.finish()
        seconds = max(self.start_times(range(first, self.issued))) - began - workload.delay
        self.settle()
        used = {name: (now - cpu[name]) / count * 1e6 for name, now in self.cpu_seconds().items()}
        work = {name: (now - counters[name]) / count for name, now in self.counters().items()}
        return {
            "items": count,
            "seconds": seconds,
            "items_per_second": count / seconds,
            "cpu_us_per_item": used | {"total": sum(used.values())},
            "operations_per_item": work,
        }


def numbered(name, index):
    return f"{name}-{index + 1}" if index else name


def _cpu_seconds(pid):
    parent, total = psutil.Process(pid), 0
    for process in [parent, *parent.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total
