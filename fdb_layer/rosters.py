"""Rosters: the lists by which an owner finds again the items that it holds only in memory.

A round writes one for the waiting items that it has not filed, and one for each grant of leases.
The list of identities never changes. A second, small row says which of them have gone since.
"""

from collections.abc import Iterator
from itertools import groupby

import msgspec
from msgspec import Struct

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Row, Transaction
from fairlane.fdb_layer.unreadable import decoding
from fairlane.schemas.messages import pack

ID_BYTES = 14
MOST_MEMBERS = 500

_MEMBERS, _CHANGES = b"\x00", b"\x01"
_FEW_ROWS, _PAGE_ROWS = 50, 5_000
_ROW_BYTES, _TERMS_BYTES = 250, 50  # about what each counts towards a transaction's limit


class Holder(Struct, frozen=True, array_like=True, gc=False):
    """Whom a grant's leases went to."""

    executor: str
    started_ms: int
    ttl_ms: int
    runs_alone: bool  # whether it heeds a lease's `alone`


class Terms(Struct, array_like=True, gc=False):
    """A lease as it stands. It is stored only once it differs from what its grant implies."""

    expires_ms: int
    ttl_ms: int
    due_ms: int  # when it was leased; a reschedule since then is for its next run
    scheduled: bytes
    alone: bool = False  # its holder has said that it runs nothing else


class MovedLease(Struct, array_like=True, gc=False):
    """A lease on its way to another database."""

    grant: bytes  # as its token has it
    holder: Holder
    terms: Terms


class _Members(Struct, array_like=True):
    identities: bytes
    holder: Holder | None
    tiers: list[str]
    ready: list[int] = []


class _Changes(Struct, array_like=True):
    gone: bytearray
    terms: dict[int, Terms]


decode_moved_lease = msgspec.msgpack.Decoder(MovedLease).decode
_decode_members = msgspec.msgpack.Decoder(_Members).decode
_decode_changes = msgspec.msgpack.Decoder(_Changes).decode


class Roster:
    """With a `holder` it is a grant, and has the tier under which each lease counts."""

    __slots__ = (
        *("gone", "holder", "id", "left", "members", "ready", "retiered", "stored", "terms"),
        "tiers",
    )

    def __init__(self, id: bytes, holder: Holder | None = None) -> None:
        self.id = id
        self.holder = holder
        self.members: list[bytes] = []
        self.tiers: list[str] = []
        self.ready: list[int] = []  # since when each waiting member has been due, for reports
        self.gone = bytearray()
        self.terms: dict[int, Terms] = {}
        self.left = 0
        self.stored = self.retiered = False

    def add(self, identity: bytes) -> int:
        """Until it is stored. Returns the member's slot."""
        self.members.append(identity)
        self.gone.append(0)
        self.left += 1
        return len(self.gone) - 1

    def remove(self, slot: int) -> None:
        self.gone[slot] = 1
        self.left -= 1
        self.terms.pop(slot, None)

    def change_tier(self, slot: int, tier: str) -> None:
        self.tiers[slot], self.retiered = tier, True

    def present(self, prefix: bytes = b"") -> list[tuple[int, bytes]]:
        """The slots and identities of those that have not gone."""
        return [
            (slot, identity)
            for slot, identity in enumerate(self.members)
            if not self.gone[slot] and identity.startswith(prefix)
        ]

    @property
    def size(self) -> int:
        """About what it takes to write a change."""
        return _ROW_BYTES + len(self.gone) + _TERMS_BYTES * len(self.terms)

    def write(self, tx: Transaction) -> None:
        prefix = (layout.LEASES if self.holder else layout.PENDING) + self.id
        if not self.left:
            if self.stored:
                # Not the whole prefix: the id of a grant that has moved goes on from it.
                tx.clear_range(prefix, layout.after(prefix + _CHANGES))
            return
        if self.retiered or not self.stored:
            members = _Members(b"".join(self.members), self.holder, self.tiers, self.ready)
            tx.set(prefix + _MEMBERS, pack(members))
        if self.stored or self.terms or self.left < len(self.gone):
            tx.set(prefix + _CHANGES, pack(_Changes(self.gone, self.terms)))
        self.stored, self.retiered = True, False


def read_rosters(tx: Transaction, space: bytes, prefix: bytes = b"") -> list[Roster]:
    """Of PENDING or LEASES. With a `prefix`, at least those that have members under it."""
    return list(_rosters(_rows(tx, space, _PAGE_ROWS), prefix))


def is_any_listed(tx: Transaction, space: bytes, prefix: bytes) -> bool:
    """It reads no further than it must, since a backlog's rosters take megabytes."""
    return any(x.present(prefix) for x in _rosters(_rows(tx, space, _FEW_ROWS), prefix))


def _rosters(rows: Iterator[Row], prefix: bytes) -> Iterator[Roster]:
    size = layout.IDENTITY_BYTES
    for id, own in groupby(rows, lambda row: row[0][1:-1]):
        (key, value), *rest = own
        if not (key.endswith(_MEMBERS) and prefix in value):
            continue
        with decoding(f"the roster in row {key.hex()}"):
            members = _decode_members(value)
        roster, packed = Roster(id, members.holder), members.identities
        roster.members = [packed[at : at + size] for at in range(0, len(packed), size)]
        roster.tiers, roster.ready, roster.stored = members.tiers, members.ready, True
        roster.gone = bytearray(len(roster.members))
        for key, value in rest:
            with decoding(f"the roster in row {key.hex()}"):
                changes = _decode_changes(value)
            roster.gone, roster.terms = changes.gone, changes.terms
        roster.left = roster.gone.count(0)
        yield roster


def _rows(tx: Transaction, space: bytes, count: int) -> Iterator[Row]:
    """In pages, since each of a round's reads has a time limit."""
    begin = b""
    while True:
        yield from (rows := tx.scan(layout.under(space, count, begin), snapshot=True))
        if len(rows) < count:
            return
        begin, count = layout.after(rows[-1][0]), min(4 * count, _PAGE_ROWS)


def listed_under(tx: Transaction, space: bytes, prefix: bytes = b"") -> list[bytes]:
    """The identities of an account's or a function's pending items, or of its running ones."""
    return [x for roster in read_rosters(tx, space, prefix) for _, x in roster.present(prefix)]
