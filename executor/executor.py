"""The executor that users register their handlers with."""

import asyncio
import os
import signal
import socket
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from datetime import timedelta
from random import Random
from typing import Any, TypeVar

from msgspec.structs import asdict

from fairlane.executor.client import LeaseCalls, checked
from fairlane.executor.handlers import Handler, Item, Job
from fairlane.executor.worker_loop import WorkerLoop
from fairlane.runtime.config import ConfigSource, load_config
from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.leases import DEFAULT_TTL_SECONDS, Lease, LeaseRequest
from fairlane.schemas.limits import MAX_NAME_BYTES
from fairlane.schemas.times import seconds

F = TypeVar("F", bound=Callable[[Item], Any])


class Executor:
    """Leases items for its functions and runs their handlers, at most `concurrency` at a time.

    Leases last `ttl` and are renewed for as long as a handler runs. `envs` and `shards` narrow
    what is leased. A stop gives running handlers `grace` to finish. Nothing is read or opened
    until it runs.
    """

    def __init__(
        self,
        config: ConfigSource = None,
        *,
        concurrency: int = 10,
        ttl: float | timedelta = DEFAULT_TTL_SECONDS,
        envs: Collection[str] | None = None,
        shards: Collection[str] | None = None,
        name: str | None = None,
        grace: float | timedelta = 20,
    ) -> None:
        if not isinstance(concurrency, int) or concurrency < 1:
            raise InvalidInput(f"`concurrency` must be a whole number from 1, not {concurrency!r}")
        self._config = config
        self._concurrency = concurrency
        self._grace = seconds(grace)
        self._name = name
        self._request = checked(
            LeaseRequest, {"executor": name or "-", "ttl": ttl, "envs": envs, "shards": shards}
        )
        if [] in (self._request.envs, self._request.shards):
            raise InvalidInput("an empty `envs` or `shards` would match nothing; None means all")
        self._handlers: dict[str, Handler] = {}
        self._worker_loop: WorkerLoop | None = None
        self._stop_asked = False

    def function(self, name: str) -> Callable[[F], F]:
        """Register a `def` or `async def` handler for the function `name`."""
        if not isinstance(name, str):
            raise InvalidInput('give the function a name: `@executor.function("send-email")`')
        if not 0 < len(name.encode()) <= MAX_NAME_BYTES:
            raise InvalidInput(f"a function's name must be 1 to {MAX_NAME_BYTES} bytes")

        def register(handler: F) -> F:
            if self._worker_loop is not None:
                raise InvalidInput(f"register `{name}` before the executor runs")
            if name in self._handlers:
                raise InvalidInput(f"function `{name}` already has a handler")
            self._handlers[name] = Handler.of(handler)
            return handler

        return register

    def run(self) -> None:
        """Work until `stop()` or, on the main thread, SIGTERM or SIGINT."""
        with self._stopping_on_signals():
            asyncio.run(self.run_async())

    async def run_async(self) -> None:
        """Work on the caller's loop until `stop()` or cancellation. Signals are left alone."""
        if not self._handlers:
            raise InvalidInput('the executor has no handlers; add `@executor.function("name")`')
        if self._worker_loop is not None:
            raise InvalidInput("the executor is already running")
        name = self._name or f"{socket.gethostname()}:{os.getpid()}"
        request = self._lease_request(executor=name)
        calls = LeaseCalls(load_config(self._config).server)
        self._worker_loop = WorkerLoop(
            calls, self._handlers, request, self._concurrency, self._grace, Random()
        )
        try:
            if self._stop_asked:
                self._worker_loop.stop()
            await self._worker_loop.run()
        finally:
            self._worker_loop, self._stop_asked = None, False

    def stop(self) -> None:
        """Ask the current run, or else the next, to end. Returns at once; safe from any thread."""
        self._stop_asked = True
        if (loop := self._worker_loop) is not None:
            loop.stop()

    def _override(
        self,
        *,
        config: ConfigSource = None,
        envs: Collection[str] = (),
        shards: Collection[str] = (),
    ) -> None:
        """Let the options given to `fairlane work` replace those in the user's code."""
        self._config = config or self._config
        self._request = self._request_with(
            envs=envs or self._request.envs, shards=shards or self._request.shards
        )

    def _wrap_handlers(self, wrap: Callable[[Handler], Handler]) -> None:
        """Let `fairlane work` measure each run."""
        self._handlers = {name: wrap(handler) for name, handler in self._handlers.items()}

    def _job(self, lease: Lease) -> Job:
        """The run of a lease, for the testing kit."""
        return Job(self._handlers[lease.function], lease)

    def _request_with(self, **changes: Any) -> LeaseRequest:
        return checked(LeaseRequest, asdict(self._request) | changes)

    def _lease_request(self, **changes: Any) -> LeaseRequest:
        """A request for the items that its handlers can run."""
        return self._request_with(functions=list(self._handlers), **changes)

    @contextmanager
    def _stopping_on_signals(self) -> Iterator[None]:
        def on_signal(number: int, _: object) -> None:
            if number == signal.SIGINT and self._stop_asked and self._worker_loop is not None:
                self._worker_loop.stop(at_once=True)
            self.stop()

        on_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGTERM, signal.SIGINT) if on_main else ()
        previous = {number: signal.signal(number, on_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
