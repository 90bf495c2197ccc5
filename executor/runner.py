"""Runs jobs as tasks, on threads or in child processes, for an executor or the testing kit."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Mapping
from contextvars import copy_context
from queue import SimpleQueue
from typing import Any

from fairlane.executor.context import TaskFactory, label_log_records
from fairlane.executor.isolation import ChildPool
from fairlane.executor.jobs import Job
from fairlane.executor.lifespan import Lifespan, LifespanSource
from fairlane.executor.registration import Handler
from fairlane.executor.watchdog import Watchdog
from fairlane.executor.workflows.channel import SHORT_WAIT_SECONDS, Send, StepSender
from fairlane.executor.workflows.tasks import Threads
from fairlane.schemas.leases import Result

# As many handlers may be abandoned as there are slots, and never fewer than this.
_LEAST_ABANDONED = 10


def guarded_thread(
    work: Callable[[], None], on_failure: Callable[[BaseException], None]
) -> threading.Thread:
    def guarded() -> None:
        try:
            work()
        except BaseException as error:
            on_failure(error)

    # Daemons, unlike a ThreadPoolExecutor's, so that a stuck handler cannot prevent the exit.
    return threading.Thread(target=guarded, name=f"fairlane{work.__name__}", daemon=True)


class Runner:
    """It calls `finish` for each job, from any thread, and again when an abandoned one ends."""

    def __init__(
        self,
        handlers: Mapping[str, Handler],
        lifespan: LifespanSource | None,
        concurrency: int,
        finish: Callable[[Job, Result], None],
        on_failure: Callable[[BaseException], None],
        send_steps: Send,
        short_wait: float = SHORT_WAIT_SECONDS,
    ) -> None:
        self.stopping = False  # if set, a job that has not started is released
        self._steps = StepSender(send_steps, on_failure, short_wait, lambda: self.stopping)
        self._step_threads = Threads()
        for each in handlers.values():
            each.channel, each.threads = self._steps, self._step_threads
        self.watchdog = Watchdog(finish, on_failure, max(concurrency, _LEAST_ABANDONED))
        self._handlers = handlers
        self._lifespan_source = lifespan
        self._finish = finish
        self._on_failure = on_failure
        self._loop = asyncio.get_running_loop()
        # Not the caller's of `start`, which may be the task of another account's item.
        self._context = copy_context()
        self._create_task = TaskFactory.on(self._loop).unguarded
        self._local = [each for each in handlers.values() if not each.isolate]
        self._lifespan = Lifespan(lifespan, self._local)
        self._children: ChildPool | None = None
        self._tasks: dict[Job, asyncio.Task[None] | None] = {}  # None until the loop makes it
        self._for_loop: deque[Job] = deque()
        self._loop_told = False  # of those. Telling it is a system call, so once serves many.
        self._isolated: set[Job] = set()
        self._thread_jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._idle_threads: list[None] = []  # an entry for each; a Semaphore is far slower
        self._interrupted = False

    @property
    def unwinding(self) -> bool:
        """Whether a task or a child has yet to end."""
        return bool(self._tasks or self._isolated)

    def tasks(self) -> list[Job]:
        """The jobs that need the event loop, whether or not they have started."""
        return list(self._tasks.copy())

    async def open(self) -> None:
        label_log_records()
        if isolated := {name: each for name, each in self._handlers.items() if each.isolate}:
            self._children = ChildPool(isolated, self._lifespan_source)
        await self._lifespan.open()
        if self._local:
            guarded_thread(self.watchdog.run, self._on_failure).start()

    def start(self, jobs: Iterable[Job]) -> None:
        """Safe from any thread."""
        for_loop = []
        for job in jobs:
            handler = job.handler
            if self.stopping:
                self._finish(job, job.released())
            elif handler.is_async and not handler.isolate:
                for_loop.append(job)
            else:
                self._thread_jobs.put(job)
                try:
                    self._idle_threads.pop()
                except IndexError:
                    guarded_thread(self._work, self._on_failure).start()
        if for_loop:
            self._tasks.update(dict.fromkeys(for_loop))
            self._for_loop += for_loop
            if not self._loop_told:
                self._loop_told = True
                self._loop.call_soon_threadsafe(self._start_tasks, context=self._context)

    async def interrupt(self) -> None:
        """Cancel the tasks and kill the children. Their items are released, however they end."""
        self.stopping = self._interrupted = True
        for _ in range(2):
            await asyncio.sleep(0)  # A task that has yet to start now releases its own item.
        for job in self._isolated.copy():
            job.verdict = job.released()
        for job, task in self._tasks.copy().items():
            job.verdict = job.verdict or job.released()
            if task:
                task.cancel()

    def close_children(self) -> None:
        children, self._children = self._children, None
        if children:
            children.close()

    async def close(self) -> None:
        """Leave the lifespan, here and in the children. A thread may still be running a handler."""
        self._thread_jobs.put(None)
        self._steps.close()
        self._step_threads.close()
        try:
            if self._children:
                await asyncio.to_thread(self.close_children)
        finally:
            await self._lifespan.close()

    def _start_tasks(self) -> None:
        self._loop_told = False
        for _ in range(len(self._for_loop)):
            job = self._for_loop.popleft()
            task = self._create_task(self._run_task(job))
            if not task.done():  # A loop may start its tasks eagerly.
                self._tasks[job] = task

    async def _run_task(self, job: Job) -> None:
        self.watchdog.watch(job, asyncio.current_task(self._loop))
        try:
            if self.stopping or (job.item.cancelled and job.cancelled()):
                result = job.released()
            else:
                result = await job.run_async()
        except GeneratorExit as error:
            # When an awaited future holds this error, Python closes the inner coroutines, drops
            # what they return, and raises it here.
            result = job.failure or job.failed(error)
        self.watchdog.forget(job)
        self._finish(job, job.verdict or result)
        self._tasks.pop(job, None)

    def _work(self) -> None:
        while job := self._thread_jobs.get():
            result = self._run_in_child(job) if job.handler.isolate else self._run_here(job)
            # Before the slot is freed, so that threads never outnumber slots.
            self._idle_threads.append(None)
            self._finish(job, result)
            self._isolated.discard(job)
            del job  # An idle thread would keep the whole reply that brought it in memory.
        self._thread_jobs.put(None)  # for the next thread

    def _run_here(self, job: Job) -> Result:
        if self.stopping or (job.item.cancelled and job.cancelled()):
            return job.released()
        self.watchdog.watch(job)
        result = job.run(self._drive)
        self.watchdog.forget(job)
        if self._interrupted and result.outcome == "fail":
            result = job.released()  # The exit itself may be the cause.
        return job.verdict or result

    def _run_in_child(self, job: Job) -> Result:
        self._isolated.add(job)
        if self.stopping or job.cancelled() or self._children is None:
            return job.released()
        try:
            return self._children.run(job, self._steps)
        except Exception as error:
            self._on_failure(error)
            return job.released()

    def _drive(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()
