"""Watching a workflow's tasks, to know when they have all come to rest, and on what."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import copy_context
from queue import SimpleQueue
from typing import Any

from fairlane.executor.context import Contained

# Code that waits in these waits for another of the run's tasks, or for one of its steps.
_WITHIN_THE_RUN = (
    "asyncio.locks",
    "asyncio.queues",
    "asyncio.taskgroups",
    "asyncio.tasks",
    "fairlane.executor.workflows.conductor",
)


class Tasks:
    def __init__(self) -> None:
        self.turns = 0  # how often any has run
        self.several = False  # whether the handler has ever started one
        self.live: set[Watched] = set()

    def watch(self, coroutine: Coroutine[Any, Any, Any]) -> "Watched":
        self.several = True
        return Watched(coroutine, self)

    def wait_for_the_outside(self) -> bool:
        """Whether any waits for something that is not durable, such as a socket."""
        return not all(each.waits_within() for each in self.live)


class Watched(Contained):
    def __init__(self, coroutine: Coroutine[Any, Any, Any], tasks: Tasks) -> None:
        super().__init__(coroutine)
        self._tasks = tasks
        self._awaited: object = None
        tasks.live.add(self)

    def __await__(self) -> Any:
        return self

    def send(self, value: Any = None) -> Any:
        return self._turn(super().send, value)

    __next__ = send

    def throw(self, *thrown: Any) -> Any:
        return self._turn(super().throw, *thrown)

    def waits_within(self) -> bool:
        awaited, inner, frame = self._awaited, self._coroutine, None
        if isinstance(awaited, asyncio.Task) or type(awaited).__module__ == "asyncio.tasks":
            return True
        while own := getattr(inner, "cr_frame", None):
            frame, inner = own, inner.cr_await
        if frame is None or frame.f_code is asyncio.sleep.__code__:
            return False
        return frame.f_globals.get("__name__") in _WITHIN_THE_RUN

    def _turn(self, resume: Callable[..., Any], *arguments: Any) -> Any:
        self._tasks.turns += 1
        try:
            self._awaited = resume(*arguments)
        except BaseException:
            self._tasks.live.discard(self)
            raise
        return self._awaited


class Threads:
    """For `def` steps. Daemons, unlike asyncio's, so that a stuck one cannot prevent the exit."""

    def __init__(self) -> None:
        self._work: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._idle: list[None] = []

    def start(self, call: Callable[[], Any]) -> asyncio.Future[tuple[Any, BaseException | None]]:
        """The future has what `call` returned, or what it raised."""
        loop, context = asyncio.get_running_loop(), copy_context()
        ended: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()

        def work() -> None:
            try:
                outcome = context.run(call), None
            except BaseException as error:
                outcome = None, error  # type: ignore[assignment]
            self._idle.append(None)
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(ended.set_result, outcome)

        self._work.put(work)
        try:
            self._idle.pop()
        except IndexError:
            threading.Thread(target=self._serve, name="fairlane_step", daemon=True).start()
        return ended

    def close(self) -> None:
        self._work.put(None)

    def _serve(self) -> None:
        while work := self._work.get():
            work()
            del work  # An idle thread would keep the step's arguments in memory.
        self._work.put(None)  # for the next thread
