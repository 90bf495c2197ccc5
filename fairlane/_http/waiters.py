"""Requests that wait for an item's end. They wait on the event loop, and read only on a change."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial

from fairlane._operations import Operations
from fairlane._operations.definition import Parameter
from fairlane._operations.ends import watch_item
from fairlane._operations.parameters import duration
from fairlane.processors.backend import Backend
from fairlane.schemas.errors import NotFound
from fairlane.schemas.limits import MAX_WAIT_SECONDS
from fairlane.schemas.records import FunctionName
from fairlane.schemas.reports import Explanation

# Only a service waits, so this is a parameter of the route alone.
_ABOUT = duration("Answer when the item ends, or after this many seconds.", 0, MAX_WAIT_SECONDS)
WAIT = Parameter("wait", _ABOUT.sent_as, 0, False, _ABOUT)

# Few, so that a crowd of waiters leaves the interpreter to the threads that lease.
_THREADS = 8

# For an item that appears in a database which is not watched, since its account has moved.
_LOOK_AGAIN_SECONDS = 15

# An item that saves progress changes often, and a watch that the database refuses fires at once.
_FREE_LOOKS = 4
_LEAST_SECONDS = 0.1  # between later ones


class Waiters:
    def __init__(self, operations: Operations, backend: Backend) -> None:
        self._backend = backend
        self._operations = operations
        self._loop = asyncio.get_running_loop()
        self._threads = ThreadPoolExecutor(_THREADS, "wait")
        self._events: set[asyncio.Event] = set()
        self._closed = False

    async def explain(
        self, account: str, function: str, id: str, env: str, wait: float
    ) -> Explanation:
        """Once the item has ended, or the time is up."""
        deadline = self._loop.time() + wait
        name = FunctionName(account, env, function)
        explain = partial(self._operations.explain, account, function, id, env=env)

        def look(changed: Callable[[], None], watches: ExitStack) -> Explanation | None:
            if watch_item(self._backend, name, id, changed, watches):
                with suppress(NotFound):
                    if (found := explain()).ended_at is not None:
                        return found
            return None

        looks = 0
        while not self._closed and (began := self._loop.time()) < deadline:
            if found := await self._look_and_wait(look, deadline):
                return found
            if (looks := looks + 1) >= _FREE_LOOKS:
                await asyncio.sleep(min(began + _LEAST_SECONDS, deadline) - self._loop.time())
        return await self._loop.run_in_executor(self._threads, explain)

    def close(self) -> None:
        """Answer those that wait."""
        self._closed = True
        for event in self._events:
            event.set()

    async def _look_and_wait(
        self, look: Callable[[Callable[[], None], ExitStack], Explanation | None], deadline: float
    ) -> Explanation | None:
        event, watches = asyncio.Event(), ExitStack()

        def changed() -> None:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(event.set)

        looking = self._threads.submit(look, changed, watches)
        self._events.add(event)
        try:
            if found := await asyncio.wrap_future(looking):
                return found
            with suppress(TimeoutError):
                until = min(deadline, self._loop.time() + _LOOK_AGAIN_SECONDS)
                async with asyncio.timeout_at(until):
                    await event.wait()
            return None
        finally:
            self._events.remove(event)
            # If the client has gone, the thread may still be setting the watches.
            looking.add_done_callback(lambda _: watches.close())
