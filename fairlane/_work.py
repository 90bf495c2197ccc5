"""`fairlane work`: finding the user's executor, measuring it, and running several copies."""

import importlib
import logging
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Generator, Iterator, Sequence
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


def run_processes(commands: Sequence[Sequence[str]], reload: bool = False) -> int:
    """Keep a process running for each command until a signal, and return the exit status.

    With `reload`, restart them when a Python file under the working folder changes.
    """
    children: dict[int, subprocess.Popen[bytes]] = {}
    outdated: set[int] = set()  # the places of those that drain for a reload
    started = dict.fromkeys(range(len(commands)), 0.0)
    restart_at, pauses = started.copy(), started.copy()
    received: list[int] = []
    stopping, status = False, 0
    with (
        signals.handling(_STOPPING + _PASSED_ON, received.append),
        closing(_ticks(reload)) as ticks,
    ):
        while children or not stopping:
            changed = next(ticks)
            now = time.monotonic()
            while received:
                number = received.pop(0)
                stopping |= number in _STOPPING
                for child in children.values():
                    child.send_signal(signal.SIGTERM if number == signal.SIGHUP else number)
            if changed and not stopping:
                logger.info("%s has changed; reloading", changed)
                restart_at = dict.fromkeys(restart_at, 0.0)
                for place in children.keys() - outdated:
                    children[place].terminate()
                outdated.update(children)
            for place, command in enumerate(commands):
                if place not in children:
                    if not stopping and now >= restart_at[place]:
                        children[place], started[place] = _start(command, reload), now
                elif (code := children[place].poll()) is not None:
                    pid, lived = children.pop(place).pid, now - started[place]
                    if stopping:
                        status = status or max(code, 0)
                    elif place in outdated:
                        outdated.remove(place)
                    elif reload and lived < _SETTLED_SECONDS:  # as for a syntax error
                        restart_at[place] = math.inf
                        logger.error("executor %d ended with status %d; save to retry", pid, code)
                    else:
                        pauses[place] = _next_pause(pauses[place], lived)
                        restart_at[place] = now + pauses[place]
                        logger.error("executor %d ended with status %d; restarting", pid, code)
    return status


def _ticks(watching: bool) -> Generator[str | None, None, None]:
    """After each short pause, a source file that has changed, or None."""
    while not watching:
        time.sleep(_TICK_SECONDS)
        yield None
    import watchfiles

    logging.getLogger("watchfiles").setLevel(logging.WARNING)
    is_source, tick_ms = watchfiles.PythonFilter(), round(_TICK_SECONDS * 1000)
    # Given the filter, it would yield nothing for as long as a log or a database is being written.
    for changes in watchfiles.watch(
        os.getcwd(),
        watch_filter=None,
        debounce=3 * tick_ms,
        rust_timeout=tick_ms,
        yield_on_timeout=True,
        ignore_permission_denied=True,
    ):
        yield next((path for change, path in changes if is_source(change, path)), None)


def stop_with_parent(executor: Executor) -> None:
    """In a child of `run_processes`, drain if that parent is killed."""
    parent = os.environ.pop(_PARENT, None)

    def watch() -> None:
        while str(os.getppid()) == parent:
            time.sleep(_PARENT_CHECK_SECONDS)
        executor.stop()

    if parent:
        threading.Thread(target=watch, name="fairlane_parent", daemon=True).start()


def _start(command: Sequence[str], reload: bool) -> subprocess.Popen[bytes]:
    # In a session of its own, or a terminal's Ctrl-C would reach it twice and end its grace period.
    # A group of its own would be stopped when a handler touched the terminal.
    environment = os.environ | {_PARENT: str(os.getpid())}
    if reload:  # cached bytecode hides an edit of the same length within the same second
        environment["PYTHONDONTWRITEBYTECODE"] = "1"
    return subprocess.Popen(
        command, env=environment, stdin=subprocess.DEVNULL, start_new_session=True
    )


def _next_pause(last: float, lived: float) -> float:
    if lived >= _SETTLED_SECONDS:
        return 0
    return min(max(2 * last, _TICK_SECONDS), _LONGEST_PAUSE_SECONDS)
