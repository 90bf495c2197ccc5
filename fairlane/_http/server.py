"""Listening: which addresses are allowed, TLS, and an event loop on a thread of the supervisor."""

import asyncio
import logging
import resource
import socket
import ssl
import threading
from collections.abc import Iterable
from contextlib import suppress

from aiohttp import web
from aiohttp.http import HttpProcessingError

from fairlane._http.access import Access
from fairlane._http.app import logger, make_app
from fairlane._http.connections import IDLE_SECONDS, Connections
from fairlane._http.handlers import Parts
from fairlane._http.peers import own_host
from fairlane._http.route import Route
from fairlane.runtime.addresses import Address
from fairlane.runtime.supervisor import Supervisor
from fairlane.schemas.config import Config, ServerConfig
from fairlane.schemas.errors import ConfigError, FairlaneError

_BACKLOG = 1024
# The parts of the limit on open files that connections may take. The log's and the databases'
# clients need the rest.
_SERVICE_FILES = 3 / 4
_PROBE_FILES = 1 / 16
_DRAIN_SECONDS = 12  # outlasts a write to the log


class _NoMalformedRequests(logging.Filter):
    """aiohttp would log the line that it could not parse, and that line may hold a token."""

    def filter(self, record: logging.LogRecord) -> bool:
        error = record.exc_info[1] if record.exc_info else None
        return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


logger.addFilter(_NoMalformedRequests())


class Listener:
    """Binds at once, so that a port in use stops a process before it has started anything."""

    def __init__(
        self, server: ServerConfig, address: Address, tls: ssl.SSLContext | None = None
    ) -> None:
        self.url = f"{'https' if tls else 'http'}://{address}"
        self._address = address
        self._server = server
        self._tls = tls
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        try:
            self._socket = socket.create_server(address, family=family, backlog=_BACKLOG)
        except (OSError, TypeError) as error:
            cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
            raise FairlaneError(
                f"cannot listen on {address}: {cause}; stop what holds it, or choose another "
                "address with `server.url`, `--listen` or `--metrics`"
            ) from None

    @classmethod
    def for_services(cls, server: ServerConfig, listen: Address | None) -> "Listener":
        address = listen or Address.of_url(server.url)
        # The URL too, since it may be that of a proxy in front of a loopback address.
        for exposed in (address, Address.of_url(server.url)):
            if not exposed.loopback and not any(server.tokens.values()):
                raise ConfigError(
                    f"refusing to serve {exposed} with no tokens: anyone who reaches it would be "
                    "an admin. Set `server.tokens`, or use 127.0.0.1"
                )
        # With `listen`, the URL may be that of a proxy which ends TLS.
        if listen is None and server.url.startswith("https") != (server.tls_cert is not None):
            raise ConfigError(
                "an https `server.url` and `server.tls_cert` go together; "
                "behind a proxy, give `--listen`"
            )
        tls = _tls_context(server)
        if not address.loopback and tls is None:
            logger.warning("tokens reach %s unencrypted unless a proxy ends TLS", address)
        return cls(server, address, tls)

    def own_url(self, config: Config) -> str:
        """Where other services are likely to reach this one."""
        address = Address(own_host(config, self._address), self._address.port)
        return f"{'https' if self._tls else 'http'}://{address}"

    def start(self, routes: Iterable[Route], parts: Parts, supervisor: Supervisor) -> None:
        """Serve until the supervisor halts. Callers who come early wait in the socket's backlog."""
        supervisor.start("http", lambda: asyncio.run(self._serve(routes, parts, supervisor.halted)))

    def close(self) -> None:
        self._socket.close()

    async def _serve(self, routes: Iterable[Route], parts: Parts, halted: threading.Event) -> None:
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        connections = Connections(int(files * (_SERVICE_FILES if parts.roles else _PROBE_FILES)))
        namespace = parts.backend.config.namespace if parts.roles else ""
        app = make_app(routes, parts, Access(self._server, self._address, namespace), connections)
        if "dequeue" in parts.roles:
            from fairlane._http.forwarding import Forwarder

            parts.forwarder = Forwarder(parts.dequeue)

            async def end_polls(_: web.Application) -> None:
                parts.forwarder.end_polls()

            app.on_shutdown.append(end_polls)
            app.on_cleanup.append(lambda _: parts.forwarder.close())
        if "admin" in parts.roles:
            from fairlane._http.waiters import Waiters

            parts.waiters = Waiters(parts.operations, parts.backend)

            async def end_waits(_: web.Application) -> None:
                parts.waiters.close()

            app.on_shutdown.append(end_waits)
        runner = web.AppRunner(
            app,
            handler_cancellation=True,  # ends the long poll of a client that has gone
            access_log=None,
            logger=logger,
            keepalive_timeout=IDLE_SECONDS,
            auto_decompress=False,
            shutdown_timeout=_DRAIN_SECONDS,
        )
        await runner.setup()
        assert runner.server is not None
        accepting = asyncio.create_task(connections.accept(self._socket, runner.server, self._tls))
        accepting.add_done_callback(lambda _: halted.set())
        try:
            await asyncio.to_thread(halted.wait)
            accepting.cancel()
            with suppress(asyncio.CancelledError):
                await accepting
        finally:
            self.close()  # callers are refused at once, and try another service
            await runner.cleanup()


def _tls_context(server: ServerConfig) -> ssl.SSLContext | None:
    if server.tls_cert is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(server.tls_cert, server.tls_key, password="")  # never prompt
    except OSError as error:
        raise ConfigError(
            f"`server.tls_cert` and `server.tls_key` must be a PEM certificate and its "
            f"unencrypted key: {error.strerror}"
        ) from None
    return context
