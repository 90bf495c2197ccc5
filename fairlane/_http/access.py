"""Who may call: bearer tokens, and the checks that keep other sites' pages out."""

import time
from hashlib import sha256
from hmac import compare_digest
from typing import get_args

from aiohttp import web
from msgspec import Struct

from fairlane._http.tokens import Customer, Unauthenticated, read_token
from fairlane.runtime.addresses import Address, is_loopback
from fairlane.schemas.config import Role, ServerConfig
from fairlane.schemas.errors import Denied

_EVERY_ROLE: frozenset[Role] = frozenset(get_args(Role))


class Caller(Struct):
    """An `admin` token has every role."""

    roles: list[Role]  # what the token may do


class Access:
    def __init__(self, server: ServerConfig, address: Address, namespace: str) -> None:
        self._server, self._namespace = server, namespace
        self._tokens = [
            (_digest(token.reveal()), _EVERY_ROLE if role == "admin" else frozenset([role]))
            for role, tokens in server.tokens.items()
            for token in tokens
        ]
        self._own_name = Address.of_url(server.url).host
        # Only being on this machine gives a caller its rights, and a browser here lends that out.
        self._trusts_machine = address.loopback and not self._tokens

    def admit(self, request: web.Request, needed: Role | None) -> frozenset[Role] | Customer:
        """Return the caller's roles, or the customer that it is. Else raise Denied."""
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        token = token.strip() if scheme.lower() == "bearer" else ""
        offered = _digest(token)
        roles = frozenset[Role]().union(
            *(roles for known, roles in self._tokens if compare_digest(known, offered))
        )
        # Even on a trusted machine, so that a page has the same rights in development.
        customer = bool(needed and token and not roles and self._server.signing_key)
        self._refuse_other_sites(request, customer)
        if needed is None:
            return frozenset()
        if customer:
            return read_token(self._server, self._namespace, token, time.time())
        if self._trusts_machine:
            return _EVERY_ROLE
        if not roles:
            raise Unauthenticated(
                "the token is missing or unknown; send `Authorization: Bearer TOKEN`, which "
                "Fairlane's clients take from `server.token` or $FAIRLANE_TOKEN"
            )
        if needed not in roles and not ("read" in roles and request.method == "GET"):
            wanted = "`read` or `admin`" if needed == "read" else f"`{needed}`"
            raise Denied(f"this call needs a token with the {wanted} role")
        return roles

    def cors_headers(self, request: web.Request) -> dict[str, str]:
        """For a route that customers may call. Empty unless the page is of a listed origin."""
        origin = request.headers.get("Origin", "")
        if origin not in self._server.origins:
            return {}
        return {
            "Access-Control-Allow-Origin": origin,
            "Access-Control-Allow-Headers": "Authorization, Content-Type",
            "Access-Control-Expose-Headers": "Retry-After",
            "Access-Control-Max-Age": "7200",
            "Vary": "Origin",
        }

    def _refuse_other_sites(self, request: web.Request, customer: bool) -> None:
        headers = request.headers
        foreign = headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin")
        if self._trusts_machine and (host := headers.get("Host", "").lower()):
            name = host[1:].partition("]")[0] if host[0] == "[" else host.partition(":")[0]
            # A page can make its own name resolve to this machine, but cannot hide that name.
            if name != self._own_name and not is_loopback(name):
                raise Denied("unknown `Host`; use the one in `server.url`, or set `server.tokens`")
        origin = headers.get("Origin")
        listed = origin in self._server.origins
        # Behind a proxy `Host` may not be the page's, so the browser's own word goes first.
        unsaid = "Sec-Fetch-Site" not in headers
        if origin is not None and (self._trusts_machine or ((customer or listed) and unsaid)):
            foreign |= origin.lower().partition("://")[2] != request.host.lower()
        # A link to the dashboard may come from anywhere.
        if foreign and not (customer and listed) and (request.method, request.path) != ("GET", "/"):
            raise Denied(
                "a page from another origin may call this service only with a customer's token, "
                "and only if its origin is in `server.origins`"
            )


def _digest(token: str) -> bytes:
    """Of one length, so that a comparison's time tells nothing of a token's."""
    return sha256(token.encode(errors="surrogateescape")).digest()
