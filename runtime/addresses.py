"""Hosts and ports."""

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


@lru_cache(64)  # A service asks about the `Host` of every request.
def is_loopback(host: str) -> bool:
    """Asks no resolver: what another name resolves to is up to whoever owns it."""
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False
