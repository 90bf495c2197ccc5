"""The HTTP client through which producers, executors and the CLI reach the services."""

import os
import re
import ssl
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar
from urllib.parse import urlsplit

import msgspec

from fairlane.runtime.http_pool import HttpPool, tls_context
from fairlane.runtime.per_process import PerProcess
from fairlane.schemas.config import ServerConfig
from fairlane.schemas.error_replies import ErrorReply
from fairlane.schemas.errors import (
    ConfigError,
    FairlaneError,
    InvalidInput,
    Unavailable,
)

T = TypeVar("T")

# Under nginx's default limit. A proxy may hang up on a larger body before its 413 can be read.
_LIST_BYTES = 1_000_000


class Oversized(InvalidInput):
    """The service, or a proxy before it, takes no request that large."""


class ServiceClient:
    """Safe to share between threads. It never retries: only a caller knows what may be repeated."""

    def __init__(self, server: ServerConfig) -> None:
        self._url = server.url.rstrip("/")
        self._headers = {
            "Content-Type": "application/json",
            "Accept-Encoding": "identity",
            "User-Agent": "fairlane",
        }
        token = server.token.reveal() if server.token else os.environ.get("FAIRLANE_TOKEN")
        if token:
            if not re.fullmatch(r"[ -~]+", token):
                raise ConfigError("the token must be printable ASCII, with no line break")
            self._headers["Authorization"] = f"Bearer {token}"
        self._authority = server.tls_ca
        self._pool = PerProcess(
            partial(HttpPool, self._url, self._headers, server.tls_ca), HttpPool.close
        )

    def call(self, method: str, path: str, body: bytes | None = None, *, timeout: float) -> bytes:
        """Return the body of a 2xx reply, or raise the error that the reply names."""
        try:
            status, reply = self._pool.get().request(method, path, body or b"", timeout)
        except ssl.SSLError as error:
            raise self._insecure(error) from None
        except OSError as error:
            raise self._unanswered(error) from None
        if 200 <= status < 300:
            return reply
        raise self._error(status, reply, urlsplit(path).path)

    async def get_async(self, path: str, *, timeout: float) -> bytes:
        """A GET that holds no thread, for long polls. Each has a connection of its own."""
        import aiohttp  # slow to import, and most programs never come here

        try:
            async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(timeout)) as session:
                reply = await session.get(
                    self._url + path,
                    headers=self._headers,
                    allow_redirects=False,
                    ssl=tls_context(self._authority) if self._authority else True,
                )
                body = await reply.read()
        except (aiohttp.ClientSSLError, ssl.SSLError) as error:
            raise self._insecure(error) from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self._unanswered(str(error) or "timed out") from None
        if 200 <= reply.status < 300:
            return body
        raise self._error(reply.status, body, urlsplit(path).path)

    def close(self) -> None:
        self._pool.close()

    def _insecure(self, cause: object) -> Unavailable:
        return Unavailable(
            f"no secure connection to {self._url} ({cause}); check `server.url` and `server.tls_ca`"
        )

    def _unanswered(self, cause: object) -> Unavailable:
        return Unavailable(
            f"no answer from {self._url} ({cause}); "
            "start `fairlane dev` or `fairlane serve`, or correct `server.url`"
        )

    def _error(self, status: int, body: bytes, path: str) -> FairlaneError:
        if status == 413:
            return Oversized(
                f"{self._url}{path} answered HTTP 413; the request is too large for the service, "
                "or for a proxy before it"
            )
        # A load balancer answers in its own words, and a newer service may have new codes.
        # Traefik's words are a 404, for as long as it has no healthy service.
        fallback = Unavailable if status >= 500 or status in (404, 408, 429) else FairlaneError
        try:
            reply = msgspec.json.decode(body, type=ErrorReply)
        except (msgspec.MsgspecError, ValueError):
            return fallback(
                f"{self._url}{path} answered HTTP {status}; "
                "check that `server.url` leads to a running Fairlane service"
            )
        return reply.exception(fallback)


def post_list(
    client: ServiceClient,
    path: str,
    name: str,
    values: Sequence[T],
    *,
    timeout: float,
    shrink: Callable[[T], T] | None = None,
) -> list[bytes]:
    """POST `{name: values}` in order, in as many requests as it takes, and return the replies.

    `shrink` gives a smaller stand-in for a value that is too large by itself.
    """
    replies = []
    waiting = [values] if values else []  # the next is last
    while waiting:
        part = waiting.pop()
        body = msgspec.json.encode({name: part})
        half = len(part) // 2
        try:
            if half and len(body) > _LIST_BYTES:
                raise Oversized
            replies.append(client.call("POST", path, body, timeout=timeout))
        except Oversized:
            if half:
                waiting += [part[half:], part[:half]]
            elif shrink:
                waiting.append([shrink(part[0])])
            else:
                raise
    return replies
