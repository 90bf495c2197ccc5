"""Arrivals: the line in which all other processes hand their changes to a database's owner.

A transaction files its arrivals under the sequence number that it read, and raises that without
a conflict. So what was committed before it began lies ahead of it. The owner reads from the
front and removes what it applies, so it cannot skip a row that was slow to commit.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import msgspec
from msgspec import Struct

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Row, Span, Transaction
from fairlane.fdb_layer.unreadable import decoding
from fairlane.schemas.messages import Part, Rules, pack
from fairlane.schemas.records import Copy, FunctionName

_SEQUENCE_BYTES = 8
_READ_ROWS = 40
_SMALL_ROWS, _SMALL_BYTES = 200, 500_000  # it reads on until it has either
_MOST_CHUNKS = 1 << 16
_NOTICES = 500


class Created(Struct, array_like=True, gc=False):
    """An item whose record the processor has just written."""

    identity: bytes
    name: FunctionName
    copy: Copy


class Arrival(Struct, omit_defaults=True):
    """The owner applies it whole, in one round."""

    created: list[Created] = []
    rules: list[Rules] = []  # of accounts and environments
    parts: list[Part] = []
    from_events: bool = False  # its items are new to their keys; a move's were let in before
    replaying: bool = False
    copying: dict[bytes, bool] = {}  # by function: whether a move has brought only some items
    in_order: list[bytes] = []  # those of them that it leaves with the oldest items of each key
    leases: dict[bytes, bytes] = {}  # as `MoveBatch.leases`, for those of its parts that run
    awaiting: dict[bytes, bool] = {}  # by account: whether a move has yet to bring some leases
    revoked: list[bytes] = []  # accounts whose leases are to end now


class Front(NamedTuple):
    """What an owner has to take in next, as one snapshot shows it."""

    sequence: int
    defaults: bytes  # their version
    notices: list[bytes]  # the keys of their rows
    arrivals: list[list[Row]]  # each one's rows
    more: bool

    @property
    def more_notices(self) -> bool:
        return len(self.notices) == _NOTICES


decode_arrival = msgspec.msgpack.Decoder(Arrival).decode


def write_arrivals(tx: Transaction, arrivals: Sequence[Arrival], nonce: bytes) -> None:
    """The nonce begins with the time."""
    prefix = layout.ARRIVALS + read_sequence(tx).to_bytes(_SEQUENCE_BYTES) + nonce
    tx.add(layout.SEQUENCE, 1)
    for number, arrival in enumerate(arrivals):
        value = pack(arrival)
        # The last chunk is short, even empty, which is how a reader knows that it has them all.
        for chunk, start in enumerate(range(0, len(value) + 1, layout.CHUNK_BYTES)):
            key = prefix + number.to_bytes(2) + chunk.to_bytes(2)
            tx.set(key, value[start : start + layout.CHUNK_BYTES])


def read_front(tx: Transaction) -> Front:
    """Notices come ahead of all arrivals, so that no pile of work delays a fence."""
    spans = [layout.under(layout.NOTICES, _NOTICES), layout.under(layout.ARRIVALS, _READ_ROWS)]
    spans += [Span(key, layout.after(key), 1) for key in (layout.SEQUENCE, layout.DEFAULTS_VERSION)]
    notices, rows, sequence, defaults = tx.scan_many(spans, snapshot=True)
    more = len(rows) == _READ_ROWS
    # Slow rounds must take more, or small arrivals could come faster than they are read.
    while more and len(rows) < _SMALL_ROWS and sum(len(x) for _, x in rows) < _SMALL_BYTES:
        span = layout.under(layout.ARRIVALS, _READ_ROWS, layout.after(rows[-1][0]))
        rows += (page := tx.scan(span, snapshot=True))
        more = len(page) == _READ_ROWS
    more |= len(notices) == _NOTICES
    if len(notices) == _NOTICES:
        rows = []
    elif rows and len(rows[-1][1]) == layout.CHUNK_BYTES:
        last = rows[-1][0]
        rows += tx.scan(layout.under(last[:-2], _MOST_CHUNKS, layout.after(last)), snapshot=True)
    return Front(
        layout.read_counters(sequence[0][1] if sequence else None, 1)[0],
        defaults[0][1] if defaults else b"",
        [key for key, _ in notices],
        [list(own) for _, own in groupby(rows, lambda row: row[0][:-2])],
        more,
    )


def arrival_in(rows: list[Row]) -> Arrival:
    with decoding(f"the arrival in row {rows[0][0].hex()}"):
        return decode_arrival(b"".join(value for _, value in rows))


def read_chunked(tx: Transaction, space: bytes, begin: bytes) -> list[list[Row]]:
    """The rows of each of the next few values in ARRIVALS or KEPT."""
    rows = tx.scan(layout.under(space, _READ_ROWS, begin))
    if rows:
        rows += tx.scan(layout.under(rows[-1][0][:-2], _MOST_CHUNKS, layout.after(rows[-1][0])))
    return [list(own) for _, own in groupby(rows, lambda row: row[0][:-2])]


def sequence_of(key: bytes) -> int:
    return int.from_bytes(key[1 : 1 + _SEQUENCE_BYTES])


def read_sequence(tx: Transaction) -> int:
    """Every arrival that has been committed has a lower one."""
    return layout.read_counters(tx.get(layout.SEQUENCE, snapshot=True), 1)[0]


def read_unapplied(tx: Transaction) -> tuple[int, int | None]:
    """At most how many transactions' arrivals wait for the owner, and since when."""
    rows = tx.scan(layout.under(layout.ARRIVALS, 1), snapshot=True)
    if not rows:
        return 0, None
    key = rows[0][0]
    return read_sequence(tx) - sequence_of(key), layout.time_at(key, 1 + _SEQUENCE_BYTES)


def read_applied(tx: Transaction) -> int:
    """The owner has applied every arrival that was committed under a lower sequence number."""
    rows = tx.scan(layout.under(layout.ARRIVALS, 1), snapshot=True)
    return sequence_of(rows[0][0]) if rows else read_sequence(tx)
