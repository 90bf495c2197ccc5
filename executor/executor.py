"""The executor that users register their handlers with."""

import asyncio
import dataclasses
import os
import signal
import socket
import threading
import traceback
from collections.abc import AsyncIterator, Callable, Collection, Coroutine
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec.structs import asdict

from fairlane.executor import signals
from fairlane.executor.client import FAILOVER_SECONDS, LeaseCalls, checked
from fairlane.executor.context import current_lease
from fairlane.executor.handlers import Item, logger
from fairlane.executor.lease_renewer import Observer
from fairlane.executor.lifespan import LifespanSource, checked_lifespan
from fairlane.executor.registration import (
    DEFAULT_TIMEOUT_SECONDS,
    Handler,
    Inferred,
    Middleware,
    checked_count,
    checked_duration,
    checked_timeout,
)
from fairlane.executor.worker_loop import WorkerLoop
from fairlane.executor.workflows.run import Run
from fairlane.runtime.config import ConfigSource, load_config
from fairlane.schemas.config import ServerConfig
from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.functions import Function, Named, function_of, marked, name_of
from fairlane.schemas.leases import DEFAULT_TTL_SECONDS, LeaseRequest
from fairlane.schemas.limits import MAX_LEASES
from fairlane.schemas.times import seconds

if TYPE_CHECKING:
    from fairlane.executor.decorators import ForBatch, ForFunction, ForWorkflow, In, Out

F = TypeVar("F", bound=Callable[[Item], Any])
S = TypeVar("S", bound=Callable[[Run, str], Any])


class Executor:
    """Leases items for its functions and runs their handlers, at most `concurrency` at a time.

    Leases last `ttl` and are renewed for as long as a handler runs, which is at most `timeout`;
    `math.inf` lifts that. Of the slots, `reserve` go only to accounts with nothing running here.
    `envs` and `shards` narrow what is leased. A stop gives running handlers `grace` to finish.
    `lifespan` is entered once in each process that runs handlers, and what it yields is
    `item.context`. Nothing is read or opened until it runs.
    """

    def __init__(
        self,
        config: ConfigSource = None,
        *,
        concurrency: int = 10,
        reserve: int = 0,
        ttl: float | timedelta = DEFAULT_TTL_SECONDS,
        envs: Collection[str] | None = None,
        shards: Collection[str] | None = None,
        name: str | None = None,
        grace: float | timedelta = 20,
        timeout: float | timedelta | None = DEFAULT_TIMEOUT_SECONDS,
        lifespan: LifespanSource | None = None,
    ) -> None:
        self._config = config
        self._concurrency = checked_count("concurrency", concurrency)
        if not isinstance(reserve, int) or not 0 <= reserve < concurrency:
            raise InvalidInput(
                f"`reserve` must be a whole number from 0 to {concurrency - 1}, which leaves one "
                f"of the `concurrency` slots for any account, not {reserve!r}"
            )
        self._reserve = reserve
        self._grace = seconds(grace)
        self._timeout = checked_timeout(timeout)
        self._lifespan = checked_lifespan(lifespan)
        self._name = name
        self._request = checked(
            LeaseRequest, {"executor": name or "-", "ttl": ttl, "envs": envs, "shards": shards}
        )
        if [] in (self._request.envs, self._request.shards):
            raise InvalidInput("an empty `envs` or `shards` would match nothing; None means all")
        self._handlers: dict[str, Handler] = {}
        self._middleware: list[Middleware] = []
        self._step_middleware: list[Middleware] = []
        self._observer: Observer | None = None
        self._worker_loop: WorkerLoop | None = None
        self._stop_asked = False

    def function(
        self,
        name: "Named[In, Out]",
        *aliases: Named,
        timeout: float | timedelta | None = None,
        isolate: bool = False,
        interruptible: bool = False,
        concurrency: int | None = None,
        keep_result: bool = False,
    ) -> "ForFunction[In, Out]":
        """Register a `def` or `async def` handler for the function `name`, and for any `aliases`.

        With `isolate`, each run has a child process to itself. With `interruptible`, a cancel or a
        lost lease stops the run. `concurrency` is the most slots that it takes in this executor.
        With `keep_result`, what it returns is kept for `Producer.result`.
        """
        return self._registrar(  # type: ignore[no-any-return]
            (name, *aliases),
            timeout,
            concurrency,
            isolate=isolate,
            interruptible=interruptible,
            keep_result=keep_result,
        )

    def workflow(
        self,
        name: "Named[In, Out]",
        *aliases: Named,
        timeout: float | timedelta | None = None,
        isolate: bool = False,
        interruptible: bool = False,
        concurrency: int | None = None,
        keep_result: bool = False,
    ) -> "ForWorkflow[In, Out]":
        """Register an `async def` handler that takes a `Run`, and so has durable steps and waits.

        It starts from its top after each wait or crash. `timeout` bounds each stretch of running,
        and not the waits. The other options are those of `function`.
        """
        return self._registrar(  # type: ignore[no-any-return]
            (name, *aliases),
            timeout,
            concurrency,
            isolate=isolate,
            interruptible=interruptible,
            keep_result=keep_result,
            workflow=True,
        )

    def batch(
        self,
        name: "Named[In, None]",
        *aliases: Named,
        size: int = 100,
        wait: float | timedelta = 1,
        timeout: float | timedelta | None = None,
        isolate: bool = False,
        interruptible: bool = False,
        concurrency: int | None = None,
    ) -> "ForBatch[In]":
        """Register a handler of up to `size` items of one account, environment, function and key.

        A batch fills for up to `wait`, and runs in one slot. Raising fails all of its items.
        Returning `{id: exception}`, or a list with an entry for each item, fails those that have
        an exception. The other options are those of `function`.
        """
        if checked_count("size", size) > MAX_LEASES:
            raise InvalidInput(f"`size` must be at most {MAX_LEASES}, not {size}")
        return self._registrar(  # type: ignore[no-any-return]
            (name, *aliases),
            timeout,
            concurrency,
            isolate=isolate,
            interruptible=interruptible,
            batch_size=size,
            batch_wait=checked_duration("wait", wait),
        )

    def middleware(self, generator: F) -> F:
        """Register a generator, sync or async, that is around each run. The first is outermost."""
        self._require_idle("middleware")
        self._middleware.append(Middleware.of(generator))
        return generator

    def step_middleware(self, generator: S) -> S:
        """Like `middleware`, around each attempt of a `run.step`. It takes the run and the name."""
        self._require_idle("middleware")
        self._step_middleware.append(Middleware.of(generator))
        return generator

    def run(self) -> None:
        """Work until `stop()` or, on the main thread, SIGTERM or SIGINT."""

        def on_signal(number: int) -> None:
            if number == signal.SIGINT and self._stop_asked and self._worker_loop is not None:
                self._worker_loop.stop(at_once=True)
            self.stop()

        on_main = threading.current_thread() is threading.main_thread()
        with signals.handling(signals.STOP_SIGNALS, on_signal):
            _run_on_new_loop(self._run(owns_process=on_main))

    async def run_async(self) -> None:
        """Work on the caller's loop until `stop()` or cancellation.

        If nothing in the program handles SIGTERM, that signal drains the executor before it kills.
        """
        await self._run()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[asyncio.Task[None]]:
        """Work in the background of an asyncio or ASGI program, and drain on leaving the block.

        The task that it yields is done early if the executor has failed; leaving raises the error.
        """
        started = asyncio.Event()
        task = asyncio.create_task(self._run(on_started=started.set))
        task.add_done_callback(lambda _: started.set())
        try:
            await started.wait()
            if task.done():
                task.result()
            yield task
        finally:
            if not task.done():
                self.stop()
            await task

    def stop(self) -> None:
        """Ask the current run, or else the next, to end. Returns at once; safe from any thread."""
        self._stop_asked = True
        if (loop := self._worker_loop) is not None:
            loop.stop()

    async def _run(
        self, *, owns_process: bool = False, on_started: Callable[[], None] = lambda: None
    ) -> None:
        server = self._check()
        if self._worker_loop is not None:
            raise InvalidInput("the executor is already running")
        name = self._name or f"{socket.gethostname()}:{os.getpid()}"
        self._worker_loop = loop = WorkerLoop(
            LeaseCalls(server, FAILOVER_SECONDS),
            self._handlers_for_a_run(),
            self._lease_request(executor=name, runs_alone=True),
            concurrency=self._concurrency,
            reserve=self._reserve,
            grace=self._grace,
            lifespan=self._lifespan,
            observer=self._observer,
            owns_process=owns_process,
        )
        try:
            if self._stop_asked:
                loop.stop()
            with (
                signals.default_signals_in_children(),
                signals.delaying_sigterm(loop.stop, loop.release_all),
            ):
                await loop.run(on_started)
        finally:
            self._worker_loop, self._stop_asked = None, False

    def _check(self) -> ServerConfig:
        """Raise if it could not start, else say where its service is."""
        if not self._handlers:
            raise InvalidInput('the executor has no handlers; add `@executor.function("name")`')
        return load_config(self._config).server

    def _registrar(
        self,
        functions: tuple[Named, ...],
        timeout: float | timedelta | None,
        concurrency: int | None,
        **options: Any,
    ) -> Any:
        names = list(map(name_of, functions))
        for name in names:
            if not isinstance(name, str):
                raise InvalidInput('give the function a name: `@executor.function("send-email")`')
            Function(name)  # checks its length
        options["timeout"] = self._timeout if timeout is None else checked_timeout(timeout)
        if concurrency is not None:
            options["concurrency"] = checked_count("concurrency", concurrency)

        def register(call: Any) -> Any:
            self._require_idle(f"`{names[0]}`")
            for name in names:
                if name in self._handlers:
                    raise InvalidInput(f"function `{name}` already has a handler")
            function = function_of(functions[0]) or Inferred(
                names[0], call, "batch_size" in options
            )
            self._handlers |= dict.fromkeys(names, Handler.of(call, function, **options))
            return marked(call, function)

        return register

    def _require_idle(self, what: str) -> None:
        if self._worker_loop is not None:
            raise InvalidInput(f"register {what} before the executor runs")

    def _handlers_for_a_run(self) -> dict[str, Handler]:
        """Copies with the middleware, for the lifespan to give its context to."""
        copies = {
            handler: dataclasses.replace(
                handler,
                middleware=tuple(self._middleware),
                step_middleware=tuple(self._step_middleware),
            )
            for handler in self._handlers.values()
        }
        return {name: copies[handler] for name, handler in self._handlers.items()}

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

    def _request_with(self, **changes: Any) -> LeaseRequest:
        return checked(LeaseRequest, asdict(self._request) | changes)

    def _lease_request(self, **changes: Any) -> LeaseRequest:
        """A request for the items that its handlers can run."""
        workflows = [name for name, each in self._handlers.items() if each.workflow] or None
        return self._request_with(functions=list(self._handlers), workflows=workflows, **changes)


def _run_on_new_loop(main: Coroutine[Any, Any, None]) -> None:
    """Like `asyncio.run`, but a handler's callback that exits or stops the loop ends nothing."""
    with asyncio.Runner() as runner:
        loop = runner.get_loop()
        task = loop.create_task(main)
        task.add_done_callback(lambda _: loop.stop())
        while not task.done():
            try:
                loop.run_forever()
            except (SystemExit, KeyboardInterrupt) as error:
                if not _in_a_handlers_callback(error):
                    raise
                logger.exception("a callback that a handler scheduled tried to exit")
        task.result()


def _in_a_handlers_callback(error: BaseException) -> bool:
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(
        isinstance(each, asyncio.Handle) and each._context.get(current_lease)  # type: ignore[attr-defined]
        for each in callers
    )
