"""`fairlane work`: finding the user's executor, and measuring its handlers."""

import importlib
import os
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

from fairlane.executor.executor import Executor
from fairlane.executor.handlers import Handler, Item, result_of
from fairlane.runtime.addresses import Address
from fairlane.runtime.supervisor import Supervisor
from fairlane.schemas.config import ServerConfig
from fairlane.schemas.errors import InvalidInput, unknown_name

if TYPE_CHECKING:
    from prometheus_client import Gauge, Histogram


def load_executor(target: str) -> Executor:
    """An error inside the user's module passes through, since its traceback is what they need."""
    path, _, name = target.rpartition(":")
    module_name = path.removesuffix(".py").removeprefix("./").replace("/", ".")
    if not module_name or module_name.startswith(".") or not name:
        raise InvalidInput(f"`{target}` is not MODULE:NAME, such as app:executor")
    sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise InvalidInput(
            f"no module `{module_name}`; run this from its folder, or install it"
        ) from None
    executors = {key: each for key, each in vars(module).items() if isinstance(each, Executor)}
    if name not in executors:
        raise InvalidInput(f"{module_name}: {unknown_name('Executor', name, executors)}")
    return executors[name]


@contextmanager
def serving_metrics(executor: Executor, address: Address) -> Iterator[None]:
    from prometheus_client import Gauge, Histogram

    from fairlane._http.handlers import Parts
    from fairlane._http.routes import PROBES
    from fairlane._http.server import Listener
    from fairlane._metrics import WAIT_BOUNDS, Metrics

    metrics = Metrics()
    durations = Histogram(
        "fairlane_handler_seconds",
        "How long handlers ran, by how they ended",
        ["function", "outcome"],
        buckets=WAIT_BOUNDS,
        registry=metrics.registry,
    )
    running = Gauge("fairlane_handlers_running", "Handlers running now", registry=metrics.registry)
    executor._wrap_handlers(lambda handler: _measured(handler, durations, running))
    supervisor = Supervisor()
    with closing(Listener(ServerConfig(), address)) as listener:
        listener.start(PROBES, Parts(metrics), supervisor)
        try:
            yield
        finally:
            supervisor.finish()


def _measured(handler: Handler, durations: "Histogram", running: "Gauge") -> Handler:
    @contextmanager
    def measuring(item: Item) -> Iterator[None]:
        outcome, start = "complete", time.perf_counter()
        try:
            with running.track_inprogress():
                yield
        except BaseException as error:
            outcome = result_of(item.token, error).outcome
            raise
        finally:
            durations.labels(item.function, outcome).observe(time.perf_counter() - start)

    def call(item: Item) -> Any:
        with measuring(item):
            return handler.call(item)

    async def call_async(item: Item) -> None:
        with measuring(item):
            await handler.call(item)

    return Handler(call_async if handler.is_async else call, handler.is_async)
