"""Hosts and ports."""

from contextlib import suppress
from functools import lru_cache
from ipaddress import ip_address
from typing import NamedTuple
from urllib.parse import urlsplit

from fairlane.schemas.errors import InvalidInput


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = text.rpartition(":")
        if not (host and port.isdecimal() and len(port) <= 5 and 0 < int(port) < 65_536):
            raise InvalidInput(f"`{text[:100]}` is not HOST:PORT, such as 127.0.0.1:7480")
        return cls(host.strip("[]"), int(port))

    @classmethod
    def of_url(cls, url: str) -> "Address":
        parts = urlsplit(url)
        return cls(parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80))

    @property
    def loopback(self) -> bool:
        return is_loopback(self.host)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def service_url(text: str) -> str:
    """The address of one service, which is no wildcard."""
    with suppress(ValueError):
        url = urlsplit(text)
        plain = url.username is None and not (url.query or url.fragment) and url.port != 0
        wildcard = url.hostname in (None, "0.0.0.0", "::")
        if url.scheme in ("http", "https") and plain and not wildcard:
            return url.geturl().rstrip("/")
    raise InvalidInput("it must be a URL that others can reach, such as http://10.0.0.5:7480")


@lru_cache(64)  # A service asks about the `Host` of every request.
def is_loopback(host: str) -> bool:
    """Asks no resolver: what another name resolves to is up to whoever owns it."""
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False
