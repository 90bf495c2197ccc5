"""Stamps: an event's time and its place in the log, as bytes that sort in that order."""

from hashlib import blake2b
from typing import Any, Self
from zlib import crc32

from msgspec import Struct

from fairlane.schemas.events import Event
from fairlane.schemas.routes import Assignment

STAMP_BYTES = 22
# A stored time that is further ahead of the clock than this shows that the clock has stepped back.
CLOCK_STEP_MS = 1_000
_CHECKED_BYTES = 4_096  # a long record is fingerprinted once for each of its transactions


class Cursor(Struct, frozen=True, array_like=True, order=True):
    """The next event to read in a partition, and the partition's running maximum time."""

    offset: int = 0
    index: int = 0
    time_ms: int = 0

    @property
    def reached(self) -> int:
        """The first offset of which nothing has been read."""
        return self.offset + bool(self.index)

    def is_before(self, other: "Cursor") -> bool:
        """Two cursors of one place may differ in their times."""
        return (self.offset, self.index) < (other.offset, other.index)


class Fingerprint(Struct, frozen=True, array_like=True):
    """Tells a record from another that was given the same offset after the log had lost it."""

    offset: int
    time_ms: int
    checksum: int

    @classmethod
    def of(cls, offset: int, time_ms: int, value: bytes | None) -> Self:
        return cls(offset, time_ms, crc32((value or b"")[:_CHECKED_BYTES]))


# Keyed by `partition_id`.
Cursors = dict[bytes, Cursor]


class PartitionCursors(Struct, frozen=True, omit_defaults=True):
    """All before `head` has been applied, except that an account in `behind` has its own cursor.

    Some later events may have been applied too.
    """

    head: Cursor = Cursor()
    behind: dict[str, Cursor] = {}  # in the order of their turns
    last: Fingerprint | None = None  # of the last record that has been read

    def of(self, account: str) -> Cursor:
        """No event of the account before it is still to be applied."""
        return self.behind.get(account, self.head)

    @property
    def lowest(self) -> Cursor:
        """The partition's cursor: no event before it is still to be applied."""
        return min(self.behind.values(), default=self.head)


class Stamped(Struct, gc=False):
    stamp: bytes
    event: Event
    bulk: bool = False
    via: Assignment | None = None  # what the database that forwarded it knew
    past: bytes | None = None  # a packed Copy: its item's runs before an erase that it overtook
    rows: Any = None  # what an enqueue would write, once `fdb_layer/landing.py` has prepared that


def partition_id(topic_id: bytes, partition: int) -> bytes:
    """Name a partition by its topic's id, so that a recreated topic starts afresh."""
    return blake2b(topic_id, digest_size=5).digest() + partition.to_bytes(2)


def record_stamp(time_ms: int, partition: bytes, offset: int) -> bytes:
    """What the stamps of a record's events start with; three bytes of array index follow."""
    return time_ms.to_bytes(6) + partition + offset.to_bytes(6)


def stamp_place(stamp: bytes) -> tuple[int, int, int]:
    """The partition's number, the record's offset and the event's index."""
    return int.from_bytes(stamp[11:13]), int.from_bytes(stamp[13:19]), int.from_bytes(stamp[19:])


def stamp_ms(stamp: bytes) -> int:
    return int.from_bytes(stamp[:6])
