"""One stretch of a workflow, from the top of its handler to its end or its next long wait.

Each durable call of the handler waits here for its turn. Stored steps end one at a time, in the
order of the journal, and the handler's tasks come to rest in between. Only then does anything new
start. So a race has the same winner in every stretch, and its loser is given up before it acts.
"""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from contextvars import Context
from heapq import heappop, heappush
from random import Random

from fairlane.executor.handlers import Fatal, Item, result_of
from fairlane.executor.waiting import LONGEST_PAUSE_SECONDS, pause_seconds
from fairlane.executor.workflows.channel import Channel
from fairlane.executor.workflows.journal import Journal
from fairlane.executor.workflows.tasks import Tasks
from fairlane.schemas.leases import Result, ResultStatus
from fairlane.schemas.steps import MAX_CHANGE_BYTES, MAX_CHANGES, Step, StepChange, Steps

# Turns of the loop with no task running, after which none is about to. A `gather` takes two.
_QUIET_TURNS = 8
_MOST_TURNS = 1_000  # a task that never rests must not hold up the others

_POLL_SECONDS = 1.0  # for signals and children, while a step runs beside the wait
_LEAST_POLL_SECONDS = 0.002
_OUTSIDE_SECONDS = 2.0  # how long something that is not durable can keep a run from parking
_OUTSIDE_POLL_SECONDS = 0.02

_random = Random()

# Makes a step's request to the service, given its last entry.
Ask = Callable[[Step | None], StepChange]


class Conductor:
    def __init__(self, item: Item, steps: Steps, channel: Channel) -> None:
        self.journal = Journal()
        self.journal.add(steps)
        self.tasks = Tasks()
        self.verdict: Result | None = None  # set once the run is to park or be released
        self.over = False  # no call goes on any more
        self.interrupted = False  # whether it has cancelled the handler's task for that
        self.running: set[str] = set()
        self.item = item
        self._channel = channel
        self._loop = asyncio.get_running_loop()
        self._main = asyncio.current_task()
        self._context = Context()
        self._open: dict[str, tuple[asyncio.Future[None], Ask | None]] = {}
        self._ended: list[tuple[int, str]] = []  # a heap, in the journal's order
        self._startable: dict[str, None] = {}
        self._waits: dict[str, None] = {}
        self._unasked: dict[str, None] = {}  # waits that the service may be able to end
        self._outcomes: dict[str, StepChange] = {}  # of steps that have run, until they are stored
        self._request: Result | None = None
        self._failures = 0
        self._idle: asyncio.Future[None] | None = None
        self._timer: asyncio.Handle | None = None
        self._turns = self._quiet = self._spun = 0
        self._polled_at = self._active_at = time.monotonic()

    async def load(self) -> None:
        """Read what the lease did not bring of the journal."""
        if self.journal.more:
            await self.flush()
            if self.verdict:
                raise asyncio.CancelledError

    async def turn(self, name: str, ask: Ask | None = None) -> Step | None:
        """Wait until the step has ended, or, with no `ask`, until it may run."""
        if self.over:
            raise asyncio.CancelledError
        future = self._loop.create_future()
        self._open[name] = future, ask
        self._sort(name)
        self._active_at = time.monotonic()
        self.poke()
        try:
            await future
        except BaseException:
            self.running.discard(name)
            for each in (self._startable, self._waits, self._unasked):
                each.pop(name, None)
            if not self.over:
                self._schedule(0)
            raise
        finally:
            del self._open[name]
        return self.journal.last.get(name)

    def ran(self, name: str, change: StepChange | None) -> None:
        """With no change, the step was cut off."""
        self.running.discard(name)
        if change:
            self._outcomes[name] = change
        elif not self.over:
            self._schedule(0)

    async def flush(self) -> None:
        """Wait until the journal is loaded, and has every step that has run."""
        if self._request or self._outcomes or self.journal.more:
            self._idle = self._loop.create_future()
            self._advance()
            await self._idle

    def close(self) -> list[str]:
        """Return the steps that have ended, and whose callers will not hear of it."""
        self.over = True
        if self._timer:
            self._timer.cancel()
        for future, _ in self._open.values():
            future.cancel()
        return [name for _, name in self._ended]

    def poke(self) -> None:
        if self.tasks.several and not self.over:
            self._quiet = 0
            self._schedule(0)
        else:
            self._advance()

    def _sort(self, name: str) -> None:
        """Put an open call where its last entry says that it belongs."""
        last, ask = self.journal.last.get(name), self._open[name][1]
        self._waits.pop(name, None)
        self._unasked.pop(name, None)
        if name in self._outcomes:
            return
        if last and last.ended:
            heappush(self._ended, (self.journal.order[name], name))
        elif ask is None and (last is None or last.state != "waiting"):
            self._startable[name] = None
        else:
            self._waits[name] = self._unasked[name] = None

    def _schedule(self, delay: float) -> None:
        if self._timer:
            self._timer.cancel()
        if delay:
            self._timer = self._loop.call_later(delay, self._tick, context=self._context)
        else:
            self._timer = self._loop.call_soon(self._tick, context=self._context)

    def _tick(self) -> None:
        self._timer = None
        self._quiet = self._quiet + 1 if self._turns == self.tasks.turns else 0
        self._turns = self.tasks.turns
        self._spun += 1
        if self.tasks.several and self._quiet < _QUIET_TURNS and self._spun < _MOST_TURNS:
            self._schedule(0)
        else:
            self._spun = self._quiet = 0
            self._advance()

    def _advance(self) -> None:
        if self._idle:
            self._flush(self._idle)
            return
        if self.over:
            return
        cancelled = self.item.cancelled or self.verdict is not None
        while self._ended and not cancelled:
            future, _ = self._open.get(heappop(self._ended)[1], (None, None))
            if future and not future.done():
                future.set_result(None)
                if self.tasks.several:
                    self._schedule(0)
                return
        if self._startable and not (cancelled or self._channel.stopping()):
            for name in self._startable:
                if not (future := self._open[name][0]).done():
                    future.set_result(None)
                    self.running.add(name)
            self._startable.clear()
        if self._request or (not cancelled and self._send()):
            return
        if cancelled or self._startable:
            if not self.running:
                self._stop(self.verdict or Result(self.item.token, "release"))
        elif self._waits:
            self._wait()

    def _flush(self, idle: asyncio.Future[None]) -> None:
        if self._request:
            return
        self._unasked.clear()
        if self.item.cancelled or self.verdict or not self._send():
            if self.journal.more or self._outcomes:
                self.verdict = self.verdict or Result(self.item.token, "release")
            self._idle = None
            if not idle.done():
                idle.set_result(None)

    def _send(self) -> bool:
        """Say whether there was anything to."""
        changes: list[StepChange] = []
        room, journal = MAX_CHANGE_BYTES, self.journal
        if not (self._outcomes or self._unasked or journal.more):
            return False
        for change in () if journal.more else self._changes():
            room -= change.weight
            if changes and (room < 0 or len(changes) == MAX_CHANGES):
                break
            changes.append(change)
        if not (changes or journal.more):
            return False
        self._request = Result(self.item.token, "step", cursor=journal.cursor, steps=tuple(changes))
        self._post()
        return True

    def _changes(self) -> Iterator[StepChange]:
        yield from self._outcomes.values()
        for name in list(self._unasked):
            last, ask = self.journal.last.get(name), self._open[name][1]
            timed = last and last.kind in ("step", "sleep") and last.state == "waiting"
            if timed and self._seconds_left(name) > 0:
                del self._unasked[name]
            else:
                yield ask(last) if ask else StepChange(name, "step", last)

    def _post(self) -> None:
        assert self._request is not None
        self._channel.post(self._request, self._answered, self._failures > 0)

    def _answered(self, status: ResultStatus) -> None:
        request = self._request
        assert request is not None
        abandoned = self.over and self._idle is None
        if status.status == "retry" and not (self.item.cancelled or abandoned):
            self._failures += 1
            pause = pause_seconds(self._failures, LONGEST_PAUSE_SECONDS, _random)
            self._loop.call_later(pause, self._post, context=self._context)
            return
        self._request, self._failures = None, 0
        if status.steps:
            self._take(request, status.steps)
        elif status.status == "invalid":
            self.verdict = result_of(request.token, Fatal(status.error))
        elif status.status != "retry":
            self.item.cancelled = True
        self.poke()

    def _take(self, request: Result, steps: Steps) -> None:
        self.journal.add(steps)
        self._active_at = time.monotonic()
        if not steps.behind:
            for change in request.steps:
                self._unasked.pop(change.name, None)
        again = False
        names: dict[str, None] = {}
        for entry in steps.entries:
            names[entry.name] = None
            self._outcomes.pop(entry.name, None)
            again |= entry.kind != "step" and (entry.ended or bool(entry.ends))
        for name in filter(self._open.__contains__, names):
            self._sort(name)
            last = self.journal.last[name]
            if not (steps.behind or last.created < last.size):
                self._unasked.pop(name, None)
        if again:  # the service ends only so many waits at once
            self._unasked |= self._waits

    def _seconds_left(self, name: str) -> float:
        last = self.journal.last.get(name)
        return self.journal.seconds_until(last.until) if last and last.until else math.inf

    def _wait(self) -> None:
        """Nothing is left to send. Ask again when that is worth it, or park."""
        left, short = min(map(self._seconds_left, self._waits)), self._channel.short_wait
        if left < -_POLL_SECONDS:  # a timeout that cannot be decided during a move
            left = math.inf
        pause = min(max(left, _LEAST_POLL_SECONDS), _POLL_SECONDS)
        patient = self.tasks.several and time.monotonic() < self._active_at + _OUTSIDE_SECONDS
        if self.running or (short and left <= short):
            self._ask_after(pause)
        elif patient and self.tasks.wait_for_the_outside():
            self._ask_after(min(pause, _OUTSIDE_POLL_SECONDS))
        else:
            self._stop(self._parking())

    def _ask_after(self, pause: float) -> None:
        def ask() -> None:
            polls = time.monotonic() >= self._polled_at + _POLL_SECONDS
            if polls:
                self._polled_at = time.monotonic()
            self._unasked |= {x: None for x in self._waits if polls or self._seconds_left(x) <= 0}
            self.poke()

        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(pause, ask, context=self._context)

    def _parking(self) -> Result:
        lasts = [last for name in self._waits if (last := self.journal.last.get(name))]
        timed = [each for each in lasts if each.kind in ("step", "sleep")]
        waits = [each for each in lasts if each.kind not in ("step", "sleep")]
        waits += sorted(timed, key=lambda each: self._seconds_left(each.name))[:1]
        # With a wait that the service has yet to store, none is named, and the run is due again.
        known = len(lasts) == len(self._waits)
        changes = tuple(StepChange(each.name, each.kind, each) for each in waits if known)
        return Result(self.item.token, "park", cursor=self.journal.cursor, steps=changes)

    def _stop(self, verdict: Result) -> None:
        def unwind() -> None:
            if not self.over and self._main:
                self.verdict = verdict
                self.interrupted = self._main.cancel()
                self.close()

        # Not at once, since the handler's own task may be the caller.
        self._loop.call_soon(unwind, context=self._context)
