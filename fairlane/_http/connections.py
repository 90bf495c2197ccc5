"""Accepts connections, and closes those whose clients keep the service waiting."""

import asyncio
import logging
import socket
import ssl
import time
from collections.abc import Callable
from contextlib import suppress

from aiohttp import web

logger = logging.getLogger("fairlane.http")

_PATIENCE_SECONDS = 75.0
# Between requests. A proxy must close first, or it may send a request just as the connection
# closes. Google's balancers keep one for ten minutes, and Envoy for an hour.
IDLE_SECONDS = 3700.0
_WARN_AGAIN_SECONDS = 60
_ACCEPT_AGAIN_SECONDS = 0.1


class _Socket(socket.socket):
    """Reports its end, which asyncio does not when that comes during a TLS handshake."""

    on_close: Callable[[int], None]

    def close(self) -> None:
        self.on_close(self.fileno())
        super().close()


class Connections:
    """At most `most` of them, so that clients cannot use up the process's file descriptors.

    A connection is either served, from a whole request until its reply begins, or waits for its
    client: for a handshake, a request or a body, or to have a reply read. Only the second kind
    is ever closed, when it has waited too long or a new connection needs its place. One whose
    reply has all been sent is idle, and may wait far longer.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._open: dict[int, _Socket] = {}  # by file descriptor
        self._waiting_since: dict[int, float] = {}  # the longest wait first
        self._idle_since: dict[int, float] = {}  # taken from those, once out of patience
        self._replying: dict[int, asyncio.Transport] = {}  # those whose request has been answered
        self._never_served: dict[int, None] = {}  # the oldest first
        self._warn_at = 0.0

    def serving(self, request: web.BaseRequest) -> None:
        descriptor = _descriptor(request)
        self._end_wait(descriptor)
        self._never_served.pop(descriptor, None)

    def waiting(self, request: web.BaseRequest, *, replying: bool = False) -> None:
        if (descriptor := _descriptor(request)) in self._open:
            self._end_wait(descriptor)
            self._waiting_since[descriptor] = time.monotonic()
            if replying and request.transport:
                self._replying[descriptor] = request.transport

    async def accept(
        self, listener: socket.socket, server: web.Server, tls: ssl.SSLContext | None
    ) -> None:
        """Until cancelled."""
        loop = asyncio.get_running_loop()

        async def connect(client: _Socket) -> None:
            try:
                await loop.connect_accepted_socket(server, client, ssl=tls)
            except OSError:
                client.close()

        listener.setblocking(False)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(_when_overdue(self._waiting_since, _PATIENCE_SECONDS, self._give_up))
            tasks.create_task(_when_overdue(self._idle_since, IDLE_SECONDS, self._close))
            while True:
                try:
                    accepted, _ = await loop.sock_accept(listener)
                except OSError as error:
                    self._warn(f"cannot accept a connection: {error.strerror}")
                    await asyncio.sleep(_ACCEPT_AGAIN_SECONDS)
                    continue
                if self._make_room():
                    tasks.create_task(connect(self._adopt(accepted)))
                else:
                    accepted.close()
                await asyncio.sleep(0)  # or a full backlog would be taken before any is closed

    def _make_room(self) -> bool:
        if len(self._open) >= self._most:
            self._warn(f"{self._most} connections are open, the most that `ulimit -n` leaves")
            if not (waiting := self._idle_since or self._waiting_since):
                return False
            # A flood of silent connections displaces its own, and not those of working clients.
            flooded = len(self._never_served) > self._most // 4
            self._close(next(iter(self._never_served if flooded else waiting)))
        return True

    def _adopt(self, accepted: socket.socket) -> _Socket:
        client = _Socket(accepted.family, accepted.type, socket.IPPROTO_TCP, accepted.detach())
        client.on_close = self._forget
        self._open[client.fileno()] = client
        self._waiting_since[client.fileno()] = time.monotonic()
        self._never_served[client.fileno()] = None
        return client

    def _give_up(self, descriptor: int) -> None:
        transport = self._replying.get(descriptor)
        if transport and not transport.is_closing() and not transport.get_write_buffer_size():
            del self._waiting_since[descriptor]
            self._idle_since[descriptor] = time.monotonic()
        else:
            self._close(descriptor)

    def _close(self, descriptor: int) -> None:
        """Its transport then finds it ended, and frees the descriptor."""
        with suppress(OSError):
            self._open[descriptor].shutdown(socket.SHUT_RDWR)
        self._forget(descriptor)

    def _forget(self, descriptor: int) -> None:
        self._open.pop(descriptor, None)
        self._never_served.pop(descriptor, None)
        self._end_wait(descriptor)

    def _end_wait(self, descriptor: int) -> None:
        for table in (self._waiting_since, self._idle_since, self._replying):
            table.pop(descriptor, None)

    def _warn(self, message: str) -> None:
        if time.monotonic() >= self._warn_at:
            self._warn_at = time.monotonic() + _WARN_AGAIN_SECONDS
            logger.warning("%s", message)


async def _when_overdue(
    waits: dict[int, float], seconds: float, act: Callable[[int], None]
) -> None:
    """`waits` has the longest first, and `act` takes its descriptor out."""
    while True:
        now = time.monotonic()
        descriptor, since = next(iter(waits.items()), (-1, now))
        if now - since >= seconds:
            act(descriptor)
        else:
            await asyncio.sleep(since + seconds - now)


def _descriptor(request: web.BaseRequest) -> int:
    client = request.get_extra_info("socket")
    return int(client.fileno()) if client else -1
