"""Runs an executor's jobs one at a time, through the runner that production uses."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress

from fairlane.executor.admission import BatchKey, batch_key
from fairlane.executor.executor import Executor
from fairlane.executor.jobs import Batch, Job
from fairlane.executor.registration import DEFAULT_TIMEOUT_SECONDS
from fairlane.executor.runner import Runner
from fairlane.executor.waiting import TICK_SECONDS, until
from fairlane.executor.workflows.channel import Send
from fairlane.schemas.leases import Lease, Result

_UNWIND_SECONDS = 4.0


class Stepper:
    """For the testing kit. Its async calls must all be made on one loop."""

    def __init__(self, executor: Executor, send_steps: Send) -> None:
        self._send_steps = send_steps
        self._executor = executor
        self.handlers = executor._handlers_for_a_run()
        for handler in self.handlers.values():
            # No test lasts a day, and only a handler with no timeout can run on the test's thread.
            if handler.timeout and handler.timeout >= DEFAULT_TIMEOUT_SECONDS:
                handler.timeout = None
        self._ends: dict[Job, asyncio.Future[Result]] = {}
        self._failure: BaseException | None = None

    async def open(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._runner = Runner(
            self.handlers,
            self._executor._lifespan,
            self._executor._concurrency,
            self._finish,
            self._fail,
            self._send_steps,
            short_wait=0,  # the clock stands still meanwhile
        )
        try:
            await self._runner.open()
        except BaseException:
            await self.close()
            raise

    def jobs(self, leases: Sequence[Lease]) -> list[Job]:
        """One function's leases as jobs, in batches if its handler takes those."""
        handler = self.handlers[leases[0].function]
        jobs = [Job(handler, lease) for lease in leases]
        if not (size := handler.batch_size):
            return jobs
        groups: dict[BatchKey, list[Job]] = {}
        for job in jobs:
            groups.setdefault(batch_key(job.lease), []).append(job)
        return [
            Batch(group[start : start + size])
            for group in groups.values()
            for start in range(0, len(group), size)
        ]

    async def run(self, job: Job, hear_cancels: Callable[[Job], None]) -> Result:
        end: asyncio.Future[Result] = self._loop.create_future()
        self._ends[job] = end
        self._runner.start([job])
        if job.handler.interruptible:
            hear_cancels(job)
        while not (await asyncio.wait([end], timeout=TICK_SECONDS))[0]:
            hear_cancels(job)
        return await end

    def check(self) -> None:
        """Raise what would have stopped a real executor."""
        if self._failure is not None:
            raise self._failure

    async def close(self) -> None:
        self._runner.watchdog.close()
        await self._runner.interrupt()
        await until(lambda: not self._runner.unwinding, _UNWIND_SECONDS)
        await self._runner.close()

    def _finish(self, job: Job, result: Result) -> None:
        def resolve() -> None:
            end = self._ends.pop(job, None)
            if end and not end.done():
                end.set_result(result)

        with suppress(RuntimeError):  # An abandoned thread has outlived the loop.
            self._loop.call_soon_threadsafe(resolve)

    def _fail(self, error: BaseException) -> None:
        self._failure = self._failure or error
