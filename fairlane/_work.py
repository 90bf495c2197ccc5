"""`fairlane work`: finding the user's executor, measuring it, and running several copies."""

import importlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from fairlane.executor import signals
from fairlane.executor.executor import Executor
from fairlane.executor.handlers import logger
from fairlane.runtime.addresses import Address
from fairlane.runtime.supervisor import Supervisor
from fairlane.schemas.config import ServerConfig
from fairlane.schemas.errors import InvalidInput, unknown_name

_STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2)
_PARENT = "_FAIRLANE_WORK_PARENT"
_PARENT_CHECK_SECONDS = 0.5
_TICK_SECONDS = 0.1

# An executor that ends sooner than this is restarted after a pause, which doubles.
_SETTLED_SECONDS = 10.0
_LONGEST_PAUSE_SECONDS = 5.0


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
    from fairlane._metrics import Metrics
    from fairlane.schemas.limits import WAIT_BOUNDS

    metrics = Metrics()
    durations = Histogram(
        "fairlane_handler_seconds",
        "How long handlers ran, by how they ended",
        ["function", "outcome"],
        buckets=WAIT_BOUNDS,
        registry=metrics.registry,
    )
    running = Gauge("fairlane_handlers_running", "Handlers running now", registry=metrics.registry)
    running.set_function(lambda: loop.running if (loop := executor._worker_loop) else 0)
    abandoned = Gauge(
        "fairlane_handlers_abandoned",
        "Handlers that still run after their timeout",
        registry=metrics.registry,
    )
    abandoned.set_function(lambda: loop.abandoned if (loop := executor._worker_loop) else 0)

    def observe(function: str, outcome: str, seconds: float) -> None:
        if outcome != "release":
            durations.labels(function, outcome).observe(seconds)

    executor._observer = observe
    supervisor = Supervisor()
    with closing(Listener(ServerConfig(), address)) as listener:
        listener.start(PROBES, Parts(metrics), supervisor)
        try:
            yield
        finally:
            supervisor.finish()


def run_processes(commands: Sequence[Sequence[str]]) -> int:
    """Keep a process running for each command until a signal, and return the exit status."""
    children: dict[int, subprocess.Popen[bytes]] = {}
    started = dict.fromkeys(range(len(commands)), 0.0)
    restart_at, pauses = started.copy(), started.copy()
    received: list[int] = []
    stopping, status = False, 0
    with signals.handling(_STOPPING + _PASSED_ON, received.append):
        while children or not stopping:
            now = time.monotonic()
            while received:
                number = received.pop(0)
                stopping |= number in _STOPPING
                for child in children.values():
                    child.send_signal(signal.SIGTERM if number == signal.SIGHUP else number)
            for place, command in enumerate(commands):
                if place not in children:
                    if not stopping and now >= restart_at[place]:
                        children[place], started[place] = _start(command), now
                elif (code := children[place].poll()) is not None:
                    pid = children.pop(place).pid
                    if stopping:
                        status = status or max(code, 0)
                    else:
                        pauses[place] = _next_pause(pauses[place], now - started[place])
                        restart_at[place] = now + pauses[place]
                        logger.error("executor %d ended with status %d; restarting", pid, code)
            time.sleep(_TICK_SECONDS)
    return status


def stop_with_parent(executor: Executor) -> None:
    """In a child of `run_processes`, drain if that parent is killed."""
    parent = os.environ.pop(_PARENT, None)

    def watch() -> None:
        while str(os.getppid()) == parent:
            time.sleep(_PARENT_CHECK_SECONDS)
        executor.stop()

    if parent:
        threading.Thread(target=watch, name="fairlane_parent", daemon=True).start()


def _start(command: Sequence[str]) -> subprocess.Popen[bytes]:
    # In a session of its own, or a terminal's Ctrl-C would reach it twice and end its grace period.
    # A group of its own would be stopped when a handler touched the terminal.
    environment = os.environ | {_PARENT: str(os.getpid())}
    return subprocess.Popen(
        command, env=environment, stdin=subprocess.DEVNULL, start_new_session=True
    )


def _next_pause(last: float, lived: float) -> float:
    if lived >= _SETTLED_SECONDS:
        return 0
    return min(max(2 * last, _TICK_SECONDS), _LONGEST_PAUSE_SECONDS)
