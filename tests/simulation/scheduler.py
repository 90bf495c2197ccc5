"""Simulated time, and tasks that run one at a time in an order that only the seed decides."""

import heapq
from itertools import count

from greenlet import GreenletExit, getcurrent, greenlet

FOREVER_MS = 1 << 40


class Scheduler:
    """Also the true clock, which the log keeps."""

    def __init__(self):
        self.time_ms = 1_800_000_000_000
        self._hub = getcurrent()
        self._tickets = count()
        self._timers = []
        self._awaited = {}  # each sleeping task's ticket; its other timers are stale
        self._conditions = {}
        self._ended = False

    def now_ms(self):
        return self.time_ms

    def spawn(self, work, *arguments):
        task = greenlet(lambda: work(*arguments), self._hub)
        self._wake(task, 0)
        return task

    def sleep(self, duration_ms):
        if self._ended:  # a task that is being unwound may try to clean up
            raise GreenletExit
        self._wake(getcurrent(), duration_ms)
        self._hub.switch()

    def wait(self, condition, timeout_ms):
        """Sleep until the timeout, or until a `poke` finds the condition true."""
        if not condition():
            self._conditions[getcurrent()] = condition
            self.sleep(timeout_ms)
            self._conditions.pop(getcurrent(), None)

    def poke(self):
        for task in [task for task, condition in self._conditions.items() if condition()]:
            del self._conditions[task]
            self._wake(task, 0)

    def run(self, main):
        """Run until `main` returns. An exception in any task ends the run."""
        first = self.spawn(main)
        try:
            while not first.dead:
                at_ms, ticket, task = heapq.heappop(self._timers)
                if self._awaited.get(task) == ticket:
                    del self._awaited[task]
                    self.time_ms = max(self.time_ms, at_ms)
                    task.switch()
        finally:
            self._ended = True
            for task in list(self._awaited):
                task.throw()

    def _wake(self, task, delay_ms):
        self._awaited[task] = ticket = next(self._tickets)
        heapq.heappush(self._timers, (self.time_ms + delay_ms, ticket, task))


class Lock:
    """In place of a thread's, which would block every task. The longest waiting is next."""

    def __init__(self, scheduler):
        self._scheduler = scheduler
        self._line = []

    def __enter__(self):
        line, task = self._line, getcurrent()
        line.append(task)
        self._scheduler.wait(lambda: line[0] is task, FOREVER_MS)

    def __exit__(self, *_):
        del self._line[0]
        if self._line:
            self._scheduler.poke()


class Event:
    """In place of a thread's. A task waits for it with `Scheduler.wait`."""

    def __init__(self, scheduler):
        self.is_set = False
        self._scheduler = scheduler

    def set(self):
        if not self.is_set:
            self.is_set = True
            self._scheduler.poke()

    def clear(self):
        self.is_set = False
