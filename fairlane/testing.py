"""The real queue in memory, on a manual clock, for testing handlers with no servers."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path

from fairlane._memory import MemorySystem
from fairlane._operations import Operations
from fairlane.executor.executor import Executor
from fairlane.executor.handlers import Item, Job
from fairlane.ingest.producer import AsyncProducer, Producer
from fairlane.runtime.clock import ManualClock, SystemClock
from fairlane.runtime.config import ConfigSource, load_config
from fairlane.schemas.config import parse_config
from fairlane.schemas.errors import InvalidInput, Refused
from fairlane.schemas.events import DEFAULT_ENV
from fairlane.schemas.leases import Result
from fairlane.schemas.limits import MAX_TTL_SECONDS
from fairlane.schemas.reports import DeadLetter, Explanation
from fairlane.schemas.times import seconds, to_datetime

__all__ = ["MemoryQueue"]

_MAX_RUNS = 10_000


class MemoryQueue:
    """Its clock starts at the present, and moves only in `advance` and `drain`.

    A `config` gives it tiers and settings. Nothing that it names is opened.
    """

    def __init__(self, config: ConfigSource = None) -> None:
        settings = parse_config({}, Path()) if config is None else load_config(config)
        self._clock = ManualClock(SystemClock().now_ms())
        self._system = MemorySystem(settings, self._clock)
        self._operations = Operations(self._system.backend)

    def producer(self) -> Producer:
        return Producer._on(self._system.backend.publisher())

    def async_producer(self) -> AsyncProducer:
        return AsyncProducer._on(self._system.backend.publisher())

    def now(self) -> datetime:
        return to_datetime(self._clock.now_ms())

    def advance(self, duration: float | timedelta) -> None:
        """Move the clock. Nothing runs until the next `drain`."""
        self._clock.advance(duration)

    def drain(
        self, executor: Executor, *, within: float | timedelta = 0, max_runs: int = _MAX_RUNS
    ) -> list[Item]:
        """Run the executor's handlers, one item at a time, and return the items in that order.

        It ends when nothing is due. For up to `within`, it first moves the clock on to whatever
        is due next. It raises Refused if there is still work after `max_runs`.
        """
        with suppress(RuntimeError):  # there is no loop
            asyncio.get_running_loop()
            raise InvalidInput("inside an event loop, use `await queue.drain_async(executor)`")
        ran = []
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            for job in self._jobs(executor, within, max_runs):
                self._system.service.settle([job.run(runner.run)])
                ran.append(job.item)
        return ran

    async def drain_async(
        self, executor: Executor, *, within: float | timedelta = 0, max_runs: int = _MAX_RUNS
    ) -> list[Item]:
        """`drain` on the running loop. Plain handlers run on a thread, as in an executor."""
        ran = []
        for job in self._jobs(executor, within, max_runs):
            result = await (job.run_async() if job.handler.is_async else asyncio.to_thread(job.run))
            self._system.service.settle([result])
            ran.append(job.item)
        return ran

    def explain(
        self, account: str, function: str, id: str, *, env: str = DEFAULT_ENV
    ) -> Explanation:
        """An item's `state`, why it waits, its attempts and its last error. Raises NotFound."""
        self._system.pump()
        return self._operations.explain(account, function, id, env)

    def dead(self) -> list[DeadLetter]:
        """Every dead letter."""
        self._system.pump()
        page = self._operations.dead()
        letters = list(page.dead)
        while page.next is not None:
            page = self._operations.dead(after=page.next)
            letters += page.dead
        return letters

    def _jobs(self, executor: Executor, within: float | timedelta, max_runs: int) -> Iterator[Job]:
        system = self._system
        request = executor._lease_request(ttl=MAX_TTL_SECONDS)
        until_ms = self._clock.now_ms() + round(seconds(within) * 1000)
        wanted = system.service.filter_of(request)
        runs = 0
        while True:
            system.pump()
            while system.service.outlook(wanted)[0]:
                for lease in system.service.lease(request).leases:
                    if runs >= max_runs:
                        system.service.settle([Result(lease.token, "release")])
                        raise Refused(
                            f"`{lease.function}` still has work after {runs} runs; if its items "
                            "are meant to go on, shorten `within` or raise `max_runs`"
                        )
                    runs += 1
                    yield executor._job(lease)
                    system.pump()
            wake_ms = system.next_wake_ms()
            if wake_ms is None or wake_ms > until_ms:
                return
            self._clock.advance((wake_ms - self._clock.now_ms()) / 1000)
