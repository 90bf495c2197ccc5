"""The processes behind `isolate`: a fork server, and the children that it forks to run handlers.

The fork server is forked before the executor starts its threads or its lifespan, so every child is
a clean copy of the program, and nothing is pickled or imported again. It runs no handler, so it is
always able to kill the children when the executor has died.
"""

import asyncio
import gc
import os
import select
import signal
import socket
import struct
import sys
import threading
import traceback
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import msgspec

from fairlane.executor import signals
from fairlane.executor.context import TaskFactory
from fairlane.executor.handlers import Item, error_text, logger, progress_listeners
from fairlane.executor.inherited import Descriptors
from fairlane.executor.jobs import Batch, Job
from fairlane.executor.lifespan import Lifespan, LifespanSource
from fairlane.executor.reconnecting import Clients
from fairlane.executor.registration import Handler
from fairlane.executor.workflows.channel import Relay
from fairlane.executor.workflows.tasks import Threads
from fairlane.schemas.leases import Lease, Result, ResultStatus

# The fork server is sent FORK, QUIT or a pid to reap. It answers with a pid or an exit code.
NUMBER = struct.Struct("q")
FORK, QUIT = 0, -1

# Starts a child's message that has a token, a space and that item's progress, and not results.
PROGRESS = b"progress "
# Starts its message with a workflow's `step` result, and the answer, which comes among the cancels.
STEPS = b"steps "

_PARENT_CHECK_MS = 200

_decode_answer = msgspec.json.Decoder(tuple[ResultStatus, bool]).decode
_decode_leases = msgspec.json.Decoder(list[Lease]).decode


_CUT_CONNECTIONS = (
    "a child process cannot use a connection that was opened before the executor started; if "
    "`%s` comes from such a connection, open it in the lifespan"
)


def start_fork_server(
    handlers: Mapping[str, Handler], lifespan: LifespanSource | None
) -> tuple[int, socket.socket]:
    """Return its pid, and the socket that controls it, once it shares no connection."""
    control, theirs = _socket_pair()
    executor_pid, collecting = os.getpid(), gc.isenabled()
    clients, descriptors = Clients(), Descriptors()

    def main() -> None:
        control.close()
        # With no terminal of its own, no child can be stopped for touching the program's.
        os.setsid()
        descriptors.cut(clients.pipes, [theirs.fileno(), *clients.wakeups])
        if collecting:
            gc.enable()
        theirs.sendall(b"!")
        _serve_forks(theirs, executor_pid, serve_jobs)

    def serve_jobs(jobs: Connection, cancels: Connection) -> None:
        descriptors.reopen_files()
        clients.reconnect()
        _Child(handlers, jobs, cancels, descriptors).serve(lifespan)

    gc.disable()  # A finalizer in the fork could write to a connection that is not yet cut.
    try:
        with theirs:
            pid = _fork(main)
    finally:
        if collecting:
            gc.enable()
    control.recv(1)
    return pid, control


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for each in pair:
        each.setblocking(True)  # whatever `socket.setdefaulttimeout` says
    return pair


def _fork(main: Callable[[], None]) -> int:
    """Return the pid of a child that runs `main`, and then exits."""
    _flush()  # or the child would write the same buffered text again
    if pid := os.fork():
        return pid
    try:
        main()
        _flush()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def kill_group(pid: int) -> None:
    """Kill a child and whatever it has started."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _serve_forks(
    control: socket.socket, executor_pid: int, serve_jobs: Callable[[Connection, Connection], None]
) -> None:
    asyncio._set_running_loop(None)
    children: set[int] = set()
    poller = select.poll()
    poller.register(control, select.POLLIN)

    def child_main(ours: list[socket.socket], theirs: list[socket.socket]) -> None:
        os.setpgid(0, 0)
        for each in (control, *theirs):
            each.close()
        serve_jobs(*(Connection(each.detach()) for each in ours))

    # A supervisor may signal every process of a service. The executor decides when these end.
    with signals.handling(signals.STOP_SIGNALS, lambda _: None), suppress(ConnectionError):
        try:
            # The socket alone would not tell: another fork of the executor may hold it open.
            while os.getppid() == executor_pid:
                if not poller.poll(_PARENT_CHECK_MS):
                    continue
                message = control.recv(NUMBER.size)
                (number,) = NUMBER.unpack(message) if message else (QUIT,)
                if number == QUIT:
                    break
                if number == FORK:
                    children.add(_fork_child(control, child_main))
                else:
                    code = os.waitstatus_to_exitcode(os.waitpid(number, 0)[1])
                    children.remove(number)
                    control.sendall(NUMBER.pack(code))
        finally:
            for pid in children:
                kill_group(pid)
            for pid in children:
                os.waitpid(pid, 0)


def _fork_child(
    control: socket.socket, main: Callable[[list[socket.socket], list[socket.socket]], None]
) -> int:
    pairs = _socket_pair(), _socket_pair()
    ours, theirs = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    pid = _fork(partial(main, ours, theirs))
    with suppress(OSError):  # It has done so itself, or has died.
        os.setpgid(pid, pid)
    with suppress(ConnectionError):  # The executor has died, and the caller must kill this child.
        socket.send_fds(control, [NUMBER.pack(pid)], [each.fileno() for each in theirs])
    for each in ours + theirs:
        each.close()
    return pid


class _Child:
    """Runs one job at a time, on its main thread."""

    def __init__(
        self,
        handlers: Mapping[str, Handler],
        jobs: Connection,
        cancels: Connection,
        inherited: Descriptors,
    ) -> None:
        self._handlers = handlers
        self._inherited = inherited
        self._has_failed = False
        self._jobs = jobs
        self._cancels = cancels
        self._members: list[Job] = []
        self._cancelled: set[str] = set()
        self._runner = asyncio.Runner()
        self._sending = threading.Lock()
        self._pid = os.getpid()
        self._relay, threads = Relay(self._send_steps), Threads()
        for each in handlers.values():
            self._relay.short_wait = each.channel.short_wait if each.channel else 0
            each.channel, each.threads = self._relay, threads

    def serve(self, source: LifespanSource | None) -> None:
        # The executor learns of a crash when this socket closes, so no other process may hold it.
        os.register_at_fork(after_in_child=self._jobs.close)
        threading.Thread(target=self._hear_cancels, name="fairlane_cancels", daemon=True).start()
        progress_listeners.clear()  # the executor's, whose threads are not here
        progress_listeners.add(self._send_progress)
        TaskFactory.on(self._runner.get_loop())
        lifespan = Lifespan(source, self._handlers.values())
        with signals.default_signals_in_children():
            try:
                self._runner.run(lifespan.open())
            except BaseException as error:
                logger.exception("the lifespan failed in a child process")
                self._jobs.send_bytes(error_text(error).encode())
                return
            with suppress(EOFError, ConnectionError):
                self._jobs.send_bytes(b"")
                while message := self._jobs.recv_bytes():
                    results = self._run(_decode_leases(message))
                    with self._sending:
                        self._members = []
                        self._jobs.send_bytes(results)
            self._runner.run(lifespan.close())

    def _run(self, leases: list[Lease]) -> bytes:
        handler = self._handlers[leases[0].function]
        self._members = members = [Job(handler, lease) for lease in leases]
        self._mark_cancelled()
        job = Batch(members) if handler.batch_size else members[0]
        results = job.results(job.run(self._drive, self._runner.get_loop()))
        self._cancelled.clear()
        error = next((each.error for each in results if each.error), None)
        if error and not (self._has_failed or error.startswith(("Retry", "Fatal"))):
            self._has_failed = True
            if self._inherited.any_still_cut():
                logger.warning(_CUT_CONNECTIONS, error)
        _flush()  # A later run may be killed.
        return msgspec.json.encode(results)

    def _send_progress(self, item: Item) -> None:
        """At once, so that the executor has it even if this process dies next."""
        if os.getpid() == self._pid:
            with self._sending:
                if any(member.item is item for member in self._members):
                    self._jobs.send_bytes(PROGRESS + f"{item.token} {item._saved}".encode())

    def _send_steps(self, result: Result) -> None:
        with self._sending:
            self._jobs.send_bytes(STEPS + msgspec.json.encode(result))

    def _drive(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return self._runner.run(coroutine, context=copy_context())

    def _hear_cancels(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                message = self._cancels.recv_bytes()
                if message.startswith(STEPS):
                    self._relay.answered(*_decode_answer(message.removeprefix(STEPS)))
                else:
                    self._cancelled.add(message.decode())
                    self._mark_cancelled()
        kill_group(os.getpid())  # The executor has gone.

    def _mark_cancelled(self) -> None:
        for member in self._members:
            if member.lease.token in self._cancelled:
                member.item.cancelled = True


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):  # It may be closed, or None.
            stream.flush()
