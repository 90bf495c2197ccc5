"""What format 2 stored and format 3 does not. Structs leave out unneeded last fields."""

import msgspec
from msgspec import Struct

from fairlane.schemas.records import FunctionName, Record

GRANTS = b"g"  # function + grant id -> Grant
# Each of these pairs has many accounts' items: a list of the tags of those still there, and a Body.
INBOX, INBOX_BODIES = b"l", b"b"
SHARED_GRANTS, SHARED_GRANT_BODIES = b"L", b"B"
EXPIRIES = b"x"
ENDINGS = b"F"
CARRIED = b"T"
TAG_BYTES = 16

# Prefixes of single rows: signals, the maintenance lease, and what the inbox and reviews kept.
GENERAL_ROWS = (
    *(b"!duty", b"!work", b"!notices", b"!review"),
    *(b"qrevisions", b"qmax_queued", b"qinbox"),
)

# Fields of a scope. Those after them, up to its items, were about its pointers.
LOAD = b"\x03"  # three counters: running, leases ended, executor milliseconds
POINTER_LEASE = b"\x05"


class Info(Struct, array_like=True):
    name: FunctionName
    shard: str  # on which its running items began
    keyed: bool = False
    copying: bool = False
    review: bytes | None = None
    tailored: bool = False
    unfiled: bool = False
    defaults: bytes = b""
    priorities: tuple[int, ...] = ()


class Leased(Struct, array_like=True):
    record: Record  # as it was when leased
    data: bytes | None
    expires_ms: int
    alone: bool = False


class Grant(Struct, array_like=True):
    executor: str
    started_ms: int
    ttl_ms: int
    expires_ms: int
    leases: dict[bytes, Leased]  # by digest of the item's id
    alone_from: int = 0  # 0 if the holder cannot run an item alone


class AccountTerms(Struct, array_like=True):
    revision: bytes
    shard: str


class SharedItem(Struct, array_like=True):
    identity: bytes
    name: FunctionName
    record: Record
    data: bytes
    terms: AccountTerms


class Holder(Struct, array_like=True):
    executor: str
    started_ms: int
    ttl_ms: int
    runs_alone: bool


class Body(Struct, array_like=True):
    entries: dict[bytes, SharedItem]  # by tag
    holder: Holder | None = None

    def listed(self, tags: bytes) -> list[SharedItem]:
        return [self.entries[tags[at : at + TAG_BYTES]] for at in range(0, len(tags), TAG_BYTES)]


decode_info = msgspec.msgpack.Decoder(Info).decode
decode_grant = msgspec.msgpack.Decoder(Grant).decode
decode_body = msgspec.msgpack.Decoder(Body).decode
