"""A customer's token: a JWT that names one account."""

from collections.abc import Sequence
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from fairlane.schemas.config import ServerConfig
from fairlane.schemas.decoding import describe
from fairlane.schemas.errors import ConfigError, Denied, InvalidInput
from fairlane.schemas.events import DEFAULT_ENV
from fairlane.schemas.fields import Name
from fairlane.schemas.limits import MAX_NAME_BYTES

_ALGORITHM = "HS256"  # never the one that a token names for itself
_MAX_CHARS = 8_000  # services and proxies refuse a longer header
_CLOCK_SECONDS = 5  # by which its maker's clock may be ahead


class Unauthenticated(Denied):
    """No token that the service knows."""


class Customer(Struct, frozen=True, omit_defaults=True):
    """A token's claims. Times are seconds since 1970."""

    account: Name = msgspec.field(name="sub")
    audience: str = msgspec.field(name="aud")
    issued: Annotated[float, Meta(ge=0)] = msgspec.field(name="iat")
    expires: float = msgspec.field(name="exp")
    publish: tuple[Name, ...] = ()  # functions
    env: Name = DEFAULT_ENV  # of those functions


def make_token(
    server: ServerConfig,
    namespace: str,
    account: str,
    ttl: float,
    publish: Sequence[str],
    env: str,
    now: float,
) -> str:
    import jwt

    if server.signing_key is None:
        raise ConfigError("a token needs `server.signing_key`; make one with: openssl rand -hex 32")
    if isinstance(publish, str):
        raise InvalidInput("`publish` must be a list of functions")
    if not ttl:
        raise InvalidInput("`ttl` must be more than 0")
    names = [("account", account), ("env", env), *(("publish", each) for each in publish)]
    for field, name in names:
        if (
            not isinstance(name, str)
            or not 0 < len(name.encode(errors="replace")) <= MAX_NAME_BYTES
        ):
            raise InvalidInput(f"`{field}`: a name is text of 1 to {MAX_NAME_BYTES} bytes")
    customer = Customer(account, _audience(namespace), now, now + ttl, tuple(publish), env)
    key = server.signing_key.reveal()
    token = jwt.encode(msgspec.to_builtins(customer), key, _ALGORITHM)
    if len(token) > _MAX_CHARS:
        raise InvalidInput("`publish` names more functions than fit in a request's header")
    return token


def read_token(server: ServerConfig, namespace: str, token: str, now: float) -> Customer:
    import jwt

    assert server.signing_key is not None
    try:
        claims = jwt.decode(
            token.encode(errors="replace"),
            server.signing_key.reveal(),
            [_ALGORITHM],
            audience=_audience(namespace),
            # PyJWT would cut the times to whole seconds.
            options={"verify_exp": False, "verify_iat": False},
        )
        customer = msgspec.convert(claims, Customer)
    except jwt.InvalidTokenError:
        raise Unauthenticated("the token is unknown, or was not signed for this service") from None
    except msgspec.ValidationError as error:
        raise Unauthenticated(f"the token's claims: {describe(error, Customer, 'claim')}") from None
    if not now < customer.expires:
        raise Unauthenticated("the token has expired; get a new one")
    if customer.issued > now + _CLOCK_SECONDS:  # it would outlast an erase
        raise Unauthenticated("the token is dated in the future; check its maker's clock")
    return customer


def _audience(namespace: str) -> str:
    return f"fairlane:{namespace}"
