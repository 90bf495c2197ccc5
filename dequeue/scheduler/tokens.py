"""A lease's token names its database, its function, its grant and its item."""

from typing import NamedTuple

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.rosters import ID_BYTES
from fairlane.schemas.leases import Result

# A status that only services see. Its `error` names the database that the account has gone to.
MOVED = "moved"


class Settlement(NamedTuple):
    identity: bytes
    grant: bytes
    result: Result | None  # None for an expiry


def token_of(database: str, identity: bytes, grant: bytes) -> str:
    function, item = identity[: layout.FUNCTION_BYTES], identity[layout.FUNCTION_BYTES :]
    return f"{database}.{function.hex()}{grant.hex()}.{item.hex()}"


def readdressed(token: str, database: str) -> str:
    return f"{database}.{token.partition('.')[2]}"


def parse_token(token: str) -> tuple[str, bytes, bytes] | None:
    """The database, the identity and the grant."""
    try:
        database, first, last = token.split(".")
        both, item = bytes.fromhex(first), bytes.fromhex(last)
    except ValueError:
        return None
    identity, grant = both[: layout.FUNCTION_BYTES] + item, both[layout.FUNCTION_BYTES :]
    whole = len(identity) == layout.IDENTITY_BYTES and len(grant) == ID_BYTES
    return (database, identity, grant) if whole else None
