"""Who may call: bearer tokens, and the checks that keep other sites' pages out."""

from hashlib import sha256
from hmac import compare_digest
from typing import get_args

from aiohttp import web
from msgspec import Struct

from fairlane.runtime.addresses import Address, is_loopback
from fairlane.schemas.config import Role, ServerConfig
from fairlane.schemas.errors import Denied

_EVERY_ROLE: frozenset[Role] = frozenset(get_args(Role))


class Unauthenticated(Denied):
    """No token that the service knows."""


class Caller(Struct):
    """An `admin` token has every role."""

    roles: list[Role]


class Access:
    def __init__(self, server: ServerConfig, address: Address) -> None:
        self._tokens = [
            (_digest(token.reveal()), _EVERY_ROLE if role == "admin" else frozenset([role]))
            for role, tokens in server.tokens.items()
            for token in tokens
        ]
        self._own_name = Address.of_url(server.url).host
        # Only being on this machine gives a caller its rights, and a browser here lends that out.
        self._trusts_machine = address.loopback and not self._tokens

    def admit(self, request: web.Request, needed: Role | None) -> frozenset[Role]:
        """Return the caller's roles, or raise Denied."""
        self._refuse_other_sites(request)
        if needed is None:
            return frozenset()
        if self._trusts_machine:
            return _EVERY_ROLE
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        offered = _digest(token.strip())
        roles = frozenset[Role]().union(
            *(roles for known, roles in self._tokens if compare_digest(known, offered))
        )
        if scheme.lower() != "bearer" or not roles:
            raise Unauthenticated(
                "the token is missing or unknown; send `Authorization: Bearer TOKEN`, which "
                "Fairlane's clients take from `server.token` or $FAIRLANE_TOKEN"
            )
        if needed not in roles and not ("read" in roles and request.method == "GET"):
            wanted = "`read` or `admin`" if needed == "read" else f"`{needed}`"
            raise Denied(f"this call needs a token with the {wanted} role")
        return roles

    def _refuse_other_sites(self, request: web.Request) -> None:
        headers = request.headers
        foreign = headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin")
        if self._trusts_machine and (host := headers.get("Host", "").lower()):
            name = host[1:].partition("]")[0] if host[0] == "[" else host.partition(":")[0]
            # A page can make its own name resolve to this machine, but cannot hide that name.
            if name != self._own_name and not is_loopback(name):
                raise Denied("unknown `Host`; use the one in `server.url`, or set `server.tokens`")
        if self._trusts_machine and (origin := headers.get("Origin")) is not None:
            foreign |= origin.lower().partition("://")[2] != request.host.lower()
        # A link to the dashboard may come from anywhere.
        if foreign and (request.method, request.path) != ("GET", "/"):
            raise Denied("a page from another origin may not call this service")


def _digest(token: str) -> bytes:
    """Of one length, so that a comparison's time tells nothing of a token's."""
    return sha256(token.encode(errors="surrogateescape")).digest()
