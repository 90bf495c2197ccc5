"""A group's rows: its header, its counters, a seat for each member, and its waiting `then`."""

from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.schemas.groups import Ending, Membership

HEADER = b"\x00"
COUNTS = b"\x01"  # the number of seats with each Ending
SEATS = b"\x02"  # + index -> Seat
THENS = b"\x03"  # + identity -> Seat, while that item waits for the group

GROUP_TIMER = b"g"

# A short dedupe window must not cut one slow publish into two groups.
_LEAST_SPAN_MS = 600_000


class Header(Struct, frozen=True, array_like=True):
    size: int = 0
    first_ms: int = 0  # the times of its first and last event, other than a cancel
    last_ms: int = 0
    cancelled_ms: int = 0
    touched_ms: int = 0  # it is kept for a span from then, at least
    cursor: int | None = None  # members from this index on may not have seen the cancel
    put_off: int | None = None  # the first member that the cancel has to come back to
    id: str = ""
    listed: bool = False  # whether it has a row in INCOMPLETE
    given_up: bool = False  # the members that it lacks can no longer come
    then: tuple[bytes, str] | None = None  # the function and id of its latest `then`, for reports

    def is_over_by(self, time_ms: int, span_ms: int) -> bool:
        """Whether an event of this time begins a new group with the same id."""
        return time_ms > self.last_ms + span_ms

    def began_after(self, time_ms: int, span_ms: int) -> bool:
        """Whether an event of this time was for an earlier group with the same id."""
        return time_ms < self.first_ms - span_ms

    def is_cancelled(self, span_ms: int) -> bool:
        return self.cancelled_ms > 0 and not self.began_after(self.cancelled_ms, span_ms)

    def with_event(self, time_ms: int, size: int, span_ms: int) -> "Header":
        if self.is_over_by(time_ms, span_ms):
            return Header(
                size, time_ms, time_ms, self.cancelled_ms, self.touched_ms, listed=self.listed
            )
        first_ms, last_ms = min(self.first_ms, time_ms), max(self.last_ms, time_ms)
        return replace(self, size=max(self.size, size), first_ms=first_ms, last_ms=last_ms)


class Seat(Struct, frozen=True, array_like=True, gc=False):
    stamp: bytes
    ending: Ending
    function: bytes
    id: str
    turns: int = 0
    final: bool = False

    @classmethod
    def of(cls, place: Membership, function: bytes, id: str) -> "Seat":
        return cls(place.stamp, place.counts_as, function, id, place.turns, bool(place.ending))

    @property
    def identity(self) -> bytes:
        return self.function + layout.digest(self.id)

    @property
    def is_workflows(self) -> bool:
        """Whether it is a `then` that wakes a run, which makes the members in its own time."""
        return self.id.startswith("\0")

    @property
    def is_open(self) -> bool:
        """Whether its member is pending, or a dead letter that may be redriven."""
        return not self.final and self.ending in (Ending.PENDING, Ending.DEAD)

    @property
    def progress(self) -> tuple[bytes, bool, int, Ending]:
        """Of two views of a seat, the greater is the later."""
        return self.stamp, not self.is_open, self.turns, self.ending


decode_header = msgspec.msgpack.Decoder(Header).decode
decode_seat = msgspec.msgpack.Decoder(Seat).decode


class Standing(NamedTuple):
    """How far a group has come."""

    header: Header
    counts: list[int]  # by Ending. Members that have yet to arrive are pending.
    live: int  # members that have arrived, and not ended
    missing: int  # those that have not arrived

    @property
    def finished(self) -> bool:
        return self.header.last_ms > 0 and not self.counts[Ending.PENDING]


def span_ms(window_ms: int) -> int:
    return max(window_ms, _LEAST_SPAN_MS)


def group_prefix(account: bytes, group: str) -> bytes:
    return layout.GROUPS + account[: layout.ACCOUNT_BYTES] + layout.digest(group)


def seat_key(prefix: bytes, index: int) -> bytes:
    return prefix + SEATS + index.to_bytes(4)


def then_key(prefix: bytes, identity: bytes) -> bytes:
    return prefix + THENS + identity


def incomplete_key(prefix: bytes) -> bytes:
    return layout.INCOMPLETE + prefix[len(layout.GROUPS) :]


def first_then(tx: Transaction, prefix: bytes) -> Seat | None:
    """Of those that wait for the group."""
    found = tx.scan(layout.under(prefix + THENS, 1), snapshot=True)
    return decode_seat(found[0][1]) if found else None


def read_headers(tx: Transaction, prefixes: list[bytes], snapshot: bool) -> dict[bytes, Header]:
    values = tx.get_many([prefix + HEADER for prefix in prefixes], snapshot=snapshot)
    return {prefix: decode_header(x) for prefix, x in zip(prefixes, values, strict=True) if x}


def read_standing(tx: Transaction, prefix: bytes, span: int, settled: bool) -> Standing | None:
    """A snapshot read. Unless the account is `settled`, missing members may be on their way."""
    value, counters = tx.get_many([prefix + HEADER, prefix + COUNTS], snapshot=True)
    if value is None:
        return None
    header, counts = decode_header(value), layout.read_counters(counters, len(Ending))
    live, missing = counts[Ending.PENDING], header.size - sum(counts)
    # Those of a cancelled group are cancelled as they arrive, so it need not wait for them.
    closed = settled and (header.given_up or header.is_cancelled(span))
    counts[Ending.CANCELLED if closed else Ending.PENDING] += missing
    return Standing(header, counts, live, missing)
