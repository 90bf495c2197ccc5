"""A dequeue service's calls to an owner, made for a caller and with that caller's token."""

import logging
import socket
import ssl
import time
from contextlib import suppress
from typing import NamedTuple, TypeVar

import aiohttp
import msgspec
from aiohttp import web

from fairlane.fdb_layer.owners import TERM_MS
from fairlane.runtime.addresses import Address, is_loopback
from fairlane.runtime.http_pool import tls_context
from fairlane.schemas.config import Config, ServerConfig
from fairlane.schemas.error_replies import ErrorReply
from fairlane.schemas.errors import FairlaneError, InvalidInput, Unavailable

logger = logging.getLogger("fairlane.http")

T = TypeVar("T")

# On a request that has been passed on, and goes no further. It names the process that it is for.
FORWARDED = "Fairlane-Owner"

_TIMEOUT_SECONDS = 30
_CONNECT_SECONDS = 2

# An owner that has ended is replaced sooner, so one that fails this long is alive and out of reach.
_UNREACHABLE_SECONDS = TERM_MS / 1000 + 2


class Sender(NamedTuple):
    token: str = ""  # its `Authorization` header
    meant_for: str | None = None  # the process, if another service has passed the request on

    @classmethod
    def of(cls, request: web.Request) -> "Sender":
        return cls(request.headers.get("Authorization", ""), request.headers.get(FORWARDED))


class Peer(NamedTuple):
    process: str
    url: str


class Peers:
    def __init__(self, server: ServerConfig) -> None:
        self._server = server
        self._session: aiohttp.ClientSession | None = None
        self._failing: dict[Peer, tuple[float, str]] = {}  # since when, and the last cause
        self._warn_at = 0.0

    async def call(
        self, peer: Peer, path: str, body: object, reply: type[T], token: str, wait: float = 0
    ) -> T | None:
        """None if it failed. `token` is the caller's `Authorization` header."""
        headers = {FORWARDED: peer.process, "Content-Type": "application/json"}
        # A certificate names `server.url`, and not each machine behind it.
        name = Address.of_url(self._server.url).host.rstrip(".")
        try:
            async with self._connections().post(
                peer.url + path,
                data=msgspec.json.encode(body),
                headers=headers | ({"Authorization": token} if token else {}),
                allow_redirects=False,
                server_hostname=name if peer.url.startswith("https") else None,
                timeout=aiohttp.ClientTimeout(wait + _TIMEOUT_SECONDS, connect=_CONNECT_SECONDS),
            ) as response:
                text = await response.read()
            if response.status != 200:
                raise msgspec.json.decode(text, type=ErrorReply).exception(Unavailable)
            answer = msgspec.json.decode(text, type=reply)
        except (aiohttp.ClientError, OSError, msgspec.MsgspecError, FairlaneError) as error:
            self._failed(peer, str(error) or "timed out")
            return None
        self._failing.pop(peer, None)
        return answer

    def trouble(self, peer: Peer) -> str | None:
        """Why an owner cannot be reached, once that is no longer a failover."""
        since, cause = self._failing.get(peer, (time.monotonic(), ""))
        if time.monotonic() - since < _UNREACHABLE_SECONDS:
            return None
        return (
            f"this service cannot reach {peer.url}, which owns a database ({cause}); let the "
            "services reach each other, or give that one `fairlane serve --advertise URL`"
        )

    def keep_only(self, peers: set[Peer | None]) -> None:
        self._failing = {peer: each for peer, each in self._failing.items() if peer in peers}

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    def _connections(self) -> aiohttp.ClientSession:
        if self._session is None:
            authority = self._server.tls_ca
            tls: ssl.SSLContext | bool = tls_context(authority) if authority else True
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, ssl=tls),
                cookie_jar=aiohttp.DummyCookieJar(),
            )
        return self._session

    def _failed(self, peer: Peer, cause: str) -> None:
        now = time.monotonic()
        self._failing[peer] = self._failing.get(peer, (now,))[0], cause
        if now >= self._warn_at and (trouble := self.trouble(peer)):
            logger.error("%s", trouble)
            self._warn_at = now + 30


def own_host(config: Config, listen: Address) -> str:
    """A service that listens everywhere is reached on the network that it shares with Kafka."""
    if listen.host not in ("0.0.0.0", "::"):
        return listen.host
    family = socket.AF_INET if listen.host == "0.0.0.0" else socket.AF_INET6
    for broker in (config.log.kafka or "").split(",")[:3]:
        with suppress(OSError, InvalidInput), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(Address.parse(broker.strip().rpartition("/")[2]))  # sends nothing
            if not is_loopback(host := probe.getsockname()[0]):
                return str(host)
    with suppress(OSError):
        return str(socket.getaddrinfo(socket.gethostname(), None, family)[0][4][0])
    return "127.0.0.1" if family == socket.AF_INET else "::1"
