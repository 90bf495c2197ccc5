"""Runs each isolated job in a child process, which can crash or be killed at no cost to others."""

import math
import os
import select
import signal
import socket
import struct
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection

import msgspec

from fairlane.executor.child import (
    FORK,
    NUMBER,
    PROGRESS,
    QUIT,
    STEPS,
    kill_group,
    start_fork_server,
)
from fairlane.executor.handlers import Timeout
from fairlane.executor.jobs import Batch, Job
from fairlane.executor.lifespan import LifespanSource
from fairlane.executor.registration import Handler
from fairlane.executor.workflows.channel import StepSender
from fairlane.schemas.errors import FairlaneError
from fairlane.schemas.leases import Result

_TICK_MS = 50
_LIFESPAN_EXIT_SECONDS = 4.0

_decode_result = msgspec.json.Decoder(Result).decode
_decode_results = msgspec.json.Decoder(list[Result]).decode


class Crash(Exception):
    """The error of a run whose process died."""


class _Child:
    def __init__(self, pid: int, jobs: int, cancels: int) -> None:
        self.pid = pid
        self.jobs = Connection(jobs)
        self.cancels = Connection(cancels)
        self._poller = select.poll()
        self._poller.register(jobs, select.POLLIN)
        for descriptor in (jobs, cancels):
            os.set_inheritable(descriptor, False)

    def has_spoken(self, within_ms: float) -> bool:
        """Whether it has answered or died."""
        return bool(self._poller.poll(within_ms))


class ChildPool:
    """Threads may share it. It forks a child whenever none is idle."""

    def __init__(self, handlers: Mapping[str, Handler], lifespan: LifespanSource | None) -> None:
        self._server_pid, self._control = start_fork_server(handlers, lifespan)
        self._lock = threading.Lock()
        self._idle: list[_Child] = []

    def run(self, job: Job, steps: StepSender) -> Result:
        """Block until the job ends or has a verdict. Raises only if no child can be started."""
        child = self._take(job)
        if child is None:
            return job.released()
        try:
            child.jobs.send_bytes(msgspec.json.encode([each.lease for each in job.members]))
            answer = self._wait(child, job, steps)
            if isinstance(answer, Result):
                return answer
            results = _decode_results(answer)
        except (EOFError, OSError, msgspec.MsgspecError):
            return job.failed(Crash(f"its process {self._end(child)}"), traceback=False)
        if any((each.error or "").startswith("MemoryError") for each in results):
            self._end(child)  # It may still hold the memory, and the next item would fail for it.
        else:
            self._idle.append(child)
        if isinstance(job, Batch):
            job.own_results = {each.token: each for each in results}
        return results[0]

    def close(self) -> None:
        """Let idle children leave their lifespans, and kill whatever is left after that."""
        idle, self._idle = self._idle, []
        for child in idle:
            with suppress(OSError):
                child.jobs.send_bytes(b"")
        deadline = time.monotonic() + _LIFESPAN_EXIT_SECONDS
        for child in idle:
            child.has_spoken(max(0, deadline - time.monotonic()) * 1000)
            child.jobs.close()
            child.cancels.close()
        with self._lock, self._control, suppress(OSError):
            self._control.sendall(NUMBER.pack(QUIT))
        with suppress(ChildProcessError):
            os.waitpid(self._server_pid, 0)

    def _take(self, job: Job) -> _Child | None:
        with suppress(IndexError):
            while (child := self._idle.pop()).has_spoken(0):
                self._end(child)  # It died while idle, which is not this job's fault.
            return child
        pid, descriptors = self._ask(FORK)
        child = _Child(pid, *descriptors)
        while not child.has_spoken(_TICK_MS):
            if job.verdict:
                self._end(child)
                return None
        try:
            error = child.jobs.recv_bytes().decode()
        except (EOFError, OSError):
            raise FairlaneError(f"a child process {self._end(child)} as it started") from None
        if error:
            self._end(child)
            raise FairlaneError(f"the lifespan failed in a child process: {error}")
        return child

    def _wait(self, child: _Child, job: Job, steps: StepSender) -> Result | bytes:
        """Return the child's results, or one result if it had to be killed."""
        handler, told = job.handler, set()
        deadline = time.monotonic() + (handler.timeout or math.inf)
        while True:
            if child.has_spoken(_TICK_MS):
                message = child.jobs.recv_bytes()
                if message.startswith(STEPS):
                    (status,) = steps.send([_decode_result(message.removeprefix(STEPS))])
                    child.cancels.send_bytes(
                        STEPS + msgspec.json.encode((status, steps.stopping()))
                    )
                elif message.startswith(PROGRESS):
                    token, _, progress = message.removeprefix(PROGRESS).decode().partition(" ")
                    for member in job.members:
                        if member.lease.token == token:
                            member.item.save_progress(msgspec.json.decode(progress))
                else:
                    return message
            if job.verdict or job.must_stop():
                self._end(child)
                return job.released()
            if time.monotonic() >= deadline:
                self._end(child)
                return job.failed(Timeout.after(handler.timeout), traceback=False)
            for member in job.members:
                if member.item.cancelled and member not in told:
                    told.add(member)
                    child.cancels.send_bytes(member.lease.token.encode())

    def _end(self, child: _Child) -> str:
        """Kill it, unless it has died, and say how it ended."""
        kill_group(child.pid)  # The pid is still its own, since it has not been reaped.
        child.jobs.close()
        child.cancels.close()
        code, _ = self._ask(child.pid)
        if code >= 0:
            return f"exited with status {code}"
        hint = ", perhaps for lack of memory" if code == -signal.SIGKILL else ""
        return f"was ended by signal {-code} ({signal.strsignal(-code)}){hint}"

    def _ask(self, number: int) -> tuple[int, list[int]]:
        with self._lock, suppress(OSError, struct.error):
            self._control.sendall(NUMBER.pack(number))
            message, descriptors, _, _ = socket.recv_fds(self._control, NUMBER.size, 2)
            return NUMBER.unpack(message)[0], descriptors
        raise FairlaneError("the process that forks children for `isolate` has ended")
