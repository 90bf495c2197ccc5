"""Knows which item the running code works for, to label its logs and contain its exits."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from functools import partial
from typing import Any

from fairlane.executor.handlers import error_text
from fairlane.runtime.logs import ITEM_ATTRIBUTE
from fairlane.schemas.leases import Lease

# Set for a handler, and inherited by the tasks that it starts.
current_lease: ContextVar[Lease | None] = ContextVar("fairlane_lease", default=None)

# Set for a workflow's handler outside its steps. It wraps the coroutine of each task that starts.
task_watcher: ContextVar[Callable[[Any], "Contained"] | None] = ContextVar(
    "fairlane_watcher", default=None
)


class _RecordFactory:
    def __init__(self) -> None:
        self._previous = logging.getLogRecordFactory()

    def __call__(self, *arguments: Any, **options: Any) -> logging.LogRecord:
        record = self._previous(*arguments, **options)
        if lease := current_lease.get():
            names = ("account", "env", "function", "id", "attempt")
            setattr(record, ITEM_ATTRIBUTE, {name: getattr(lease, name) for name in names})
        return record


def label_log_records() -> None:
    """From now on, every record made for an item has its identity and attempt."""
    if not isinstance(logging.getLogRecordFactory(), _RecordFactory):
        logging.setLogRecordFactory(_RecordFactory())


class TaskExit(Exception):
    """Stands for a SystemExit or KeyboardInterrupt in a task that a handler started."""


class TaskFactory:
    """asyncio lets those two escape from any task and end its loop, with every other item on it."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        previous = loop.get_task_factory()
        self.unguarded: Any = (
            partial(previous, loop) if previous else partial(asyncio.Task, loop=loop)
        )

    @classmethod
    def on(cls, loop: asyncio.AbstractEventLoop) -> "TaskFactory":
        """Install one, unless the loop has one. It changes nothing for tasks outside handlers."""
        factory = loop.get_task_factory()
        if not isinstance(factory, cls):
            factory = cls(loop)
            loop.set_task_factory(factory)
        return factory

    def __call__(self, loop: asyncio.AbstractEventLoop, coroutine: Any, /, **options: Any) -> Any:
        if current_lease.get() is None or not asyncio.iscoroutine(coroutine):
            return self.unguarded(coroutine, **options)
        return self.unguarded((task_watcher.get() or Contained)(coroutine), **options)


class Contained(Coroutine[Any, Any, Any]):
    """Not an `async def`, which would hide the coroutine from tools that inspect a task's."""

    def __init__(self, coroutine: Any) -> None:
        self._coroutine = coroutine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)

    def __await__(self) -> Any:
        return self._coroutine.__await__()

    def send(self, value: Any) -> Any:
        try:
            return self._coroutine.send(value)
        except (SystemExit, KeyboardInterrupt) as error:
            raise TaskExit(error_text(error)) from error

    def throw(self, *thrown: Any) -> Any:
        try:
            return self._coroutine.throw(*thrown)
        except (SystemExit, KeyboardInterrupt) as error:
            raise TaskExit(error_text(error)) from error

    def close(self) -> None:
        self._coroutine.close()
