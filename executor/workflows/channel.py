"""Carries runs' `step` results to the service. Those that are ready together share a request."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from typing import Protocol

from fairlane.schemas.leases import LOST, Result, ResultStatus

Send = Callable[[list[Result]], list[ResultStatus]]
Answer = Callable[[ResultStatus], None]

# A wait that is no longer than this stays in memory, since parking would cost more.
SHORT_WAIT_SECONDS = 0.25

_SENDERS = 2  # while one waits for a busy loop's interpreter, the other's request is being served
_FEW_RESULTS = 100  # a second request would cost more than it saves


class Channel(Protocol):
    short_wait: float

    def stopping(self) -> bool:
        """Whether the executor is, so that runs are to be released between two steps."""

    def post(self, result: Result, answer: Answer, repeat: bool) -> None:
        """`answer` is called on the caller's loop."""


class StepSender:
    """Repeats have a thread of their own, so that a database that is down holds up no other."""

    def __init__(
        self,
        send: Send,
        on_failure: Callable[[BaseException], None],
        short_wait: float,
        stopping: Callable[[], bool],
    ) -> None:
        self.short_wait = short_wait
        self.stopping = stopping
        self._send = send
        self._on_failure = on_failure
        self._lanes = {repeat: _Lane(self.send) for repeat in (False, True)}

    def post(self, result: Result, answer: Answer, repeat: bool) -> None:
        self._lanes[repeat].post(result, answer)

    def send(self, results: list[Result]) -> list[ResultStatus]:
        try:
            return self._send(results)
        except Exception as error:
            self._on_failure(error)
            return [LOST] * len(results)  # the runs stop, as the executor does

    def close(self) -> None:
        for lane in self._lanes.values():
            lane.close()


class _Lane:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._changed = threading.Condition()
        self._posted: list[tuple[Result, Answer]] = []  # in this turn of the loop
        self._ready: list[tuple[Result, Answer]] = []
        self._sent = 0  # and not yet answered
        self._closed = False
        self._loop: asyncio.AbstractEventLoop | None = None

    def post(self, result: Result, answer: Answer) -> None:
        if self._loop is None:
            self._loop = asyncio.get_running_loop()
            for _ in range(_SENDERS):
                threading.Thread(target=self._work, name="fairlane_steps", daemon=True).start()
        if not self._posted:
            self._loop.call_soon(self._hand_over, context=Context())
        self._posted.append((result, answer))

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _hand_over(self) -> None:
        with self._changed:
            self._ready += self._posted
            self._changed.notify_all()
        self._posted = []

    def _work(self) -> None:
        assert self._loop is not None
        posted: list[tuple[Result, Answer]] = []
        while True:
            with self._changed:
                self._sent -= len(posted)
                answered = len(posted) if self._ready else 0
                self._changed.wait_for(lambda: self._ready or self._closed)
                # A part of the runs, so that the loop works on others while the service is busy.
                part = (len(self._ready) + self._sent + answered) // (_SENDERS + 1)
                count = max(_FEW_RESULTS, part)
                posted, self._ready = self._ready[:count], self._ready[count:]
                self._sent += len(posted)
            if not posted:
                return
            statuses = self._send([result for result, _ in posted])
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(_answer, posted, statuses)


def _answer(posted: list[tuple[Result, Answer]], statuses: list[ResultStatus]) -> None:
    for (_, answer), status in zip(posted, statuses, strict=True):
        answer(status)


class Relay:
    """An isolated child's channel: its executor sends each result for it."""

    def __init__(self, send: Callable[[Result], None]) -> None:
        self.short_wait = SHORT_WAIT_SECONDS
        self._stopping = False
        self._send = send
        self._asked: list[tuple[asyncio.AbstractEventLoop, Answer]] = []

    def post(self, result: Result, answer: Answer, repeat: bool) -> None:
        self._asked.append((asyncio.get_running_loop(), answer))
        self._send(result)

    def stopping(self) -> bool:
        return self._stopping

    def answered(self, status: ResultStatus, stopping: bool) -> None:
        self._stopping = stopping
        loop, answer = self._asked.pop(0)
        loop.call_soon_threadsafe(answer, status)
