"""Cuts short the tasks and threads that pass their timeout, or that a cancel must stop.

It works on a thread of its own, since a handler may be blocking the event loop.
"""

import asyncio
import math
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType, TracebackType
from typing import Any

from msgspec import Struct

from fairlane.executor.handlers import Timeout, label, logger
from fairlane.executor.jobs import Job
from fairlane.schemas.errors import FairlaneError
from fairlane.schemas.leases import Result

_TICK_SECONDS = 0.05

# How long a cancelled task may unwind before its slot and its key go to others.
_UNWIND_SECONDS = 0.5

# An abandoned task that blocks the loop for this long is not expected to give it back.
_STUCK_LOOP_SECONDS = 10.0

_REMEDY = "a thread cannot be stopped, so give such handlers `isolate=True`"


class LoopStuck(FairlaneError):
    """A handler has blocked the event loop for good."""


class _Run(Struct):
    deadline: float  # of the timeout, and once the job has a verdict, of its unwinding
    thread: int
    task: asyncio.Task[Any] | None
    at_fault: bool = True


class Watchdog:
    def __init__(
        self,
        finish: Callable[[Job, Result], None],
        on_failure: Callable[[BaseException], None],
        most_abandoned: int,
    ) -> None:
        self._finish = finish
        self._on_failure = on_failure
        self._most_abandoned = most_abandoned
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._runs: dict[Job, _Run] = {}
        self._abandoned: dict[Job, _Run] = {}
        self._asked_loop_at: float | None = None  # None once the loop has answered

    @property
    def abandoned(self) -> int:
        """How many handlers still run although their items have been given up."""
        return len(self._abandoned)

    def watch(self, job: Job, task: asyncio.Task[Any] | None = None) -> None:
        """Called on the job's own thread, as it starts."""
        deadline = time.monotonic() + (job.handler.timeout or math.inf)
        self._runs[job] = _Run(deadline, threading.get_ident(), task)

    def forget(self, job: Job) -> None:
        """After this, it gives the job no verdict."""
        with self._lock:
            self._runs.pop(job, None)
            self._abandoned.pop(job, None)

    def run(self) -> None:
        while not self._closed.wait(_TICK_SECONDS):
            if self._runs or self._abandoned:
                self._check(time.monotonic())

    def close(self) -> None:
        self._closed.set()

    def _check(self, now: float) -> None:
        blocked_for = self._loop_blocked_for(now)
        blocker = asyncio.current_task(self._loop) if blocked_for > _TICK_SECONDS else None
        with self._lock:
            due = [
                (job, run)
                for job, run in self._runs.copy().items()  # `watch` takes no lock
                if run.deadline <= now
                or (job.item.cancelled and not job.verdict and job.must_stop())
            ]
            stuck = [job for job, run in self._abandoned.items() if blocker and run.task is blocker]
        for job, run in due:
            if not job.verdict:
                # A task that another has kept from running must not use an attempt.
                starved = blocked_for > (job.handler.timeout or 0) / 2
                run.at_fault = not (run.task and blocker not in (None, run.task) and starved)
                self._cut_short(job, run, run.at_fault and run.deadline <= now, blocker)
            if run.deadline <= now or run.task is None:
                self._abandon(job, run)
        if stuck and blocked_for > _STUCK_LOOP_SECONDS:
            self.close()
            self._on_failure(LoopStuck(f"{label(stuck[0].lease)} blocks the event loop; {_REMEDY}"))

    def _loop_blocked_for(self, now: float) -> float:
        asked_at = self._asked_loop_at
        if asked_at is None:
            self._asked_loop_at = asked_at = now
            self._call_on_loop(lambda: setattr(self, "_asked_loop_at", None))
        return now - asked_at

    def _cut_short(self, job: Job, run: _Run, timed_out: bool, blocker: object) -> None:
        error = Timeout.after(job.handler.timeout) if timed_out else None
        with self._lock:
            if job not in self._runs:
                return
            if error:
                error.__traceback__ = _where(run, run.task is None or run.task is blocker)
            job.verdict = job.failed(error) if error else job.released()
        for member in job.members:
            member.item.cancelled = True
        if run.task:
            run.deadline = time.monotonic() + _UNWIND_SECONDS
            self._call_on_loop(run.task.cancel)

    def _abandon(self, job: Job, run: _Run) -> None:
        with self._lock:
            if self._runs.pop(job, None) is None or job.verdict is None:
                return
            if run.at_fault:
                self._abandoned[job] = run
            count = len(self._abandoned)
        if count >= self._most_abandoned:
            message = f"{count} handlers are still running past their timeout or cancel; {_REMEDY}"
            self._on_failure(FairlaneError(message))
        self._finish(job, job.verdict)
        if run.at_fault:
            logger.warning(
                "abandoned the handler of %s, which is still running (%d of at most %d)",
                label(job.lease),
                count,
                self._most_abandoned,
            )

    def _call_on_loop(self, call: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(call)


def _where(run: _Run, on_its_thread: bool) -> TracebackType | None:
    """A traceback that leads to where the handler is now."""
    frames: list[FrameType] = []  # innermost first
    if on_its_thread:
        frame = sys._current_frames().get(run.thread)
        while frame:
            frames.append(frame)
            frame = frame.f_back
    elif run.task:
        awaited: Any = run.task.get_coro()
        while frame := getattr(awaited, "cr_frame", None):
            frames.insert(0, frame)
            awaited = awaited.cr_await
    traceback = None
    for frame in frames:
        traceback = TracebackType(traceback, frame, frame.f_lasti, frame.f_lineno or 0)
    return traceback
