"""Inbox rows and shared grants, as one transaction sees them.

Each is a pair of rows. Its body holds the items and never changes. Its list has a short tag for
each item that is still there, and shrinks until both are removed. The lists are few and small
enough to be read all at once, which is how an account's items are found.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec
from msgspec import Raw, Struct

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Row, Transaction
from fairlane.schemas.messages import pack
from fairlane.schemas.records import FunctionName, ItemState, Record

TAG_BYTES = 16
_ACCOUNT_TAG_BYTES = 8

# A list is rewritten whenever an item leaves, and a body is read whole for one result.
_ROW_ITEMS = 128
_ROW_BYTES = 32_000

# What the inbox may hold, in units of 256 bytes. Every dequeue service keeps it in memory. A row
# counts as at least a 2,000th of it, so that a scan of all the lists stays short.
INBOX_ROOM = 64_000
_SIZE_UNIT = 256
_LEAST_SIZE = 32

ALL_ROWS = 1 << 20


class Terms(Struct, frozen=True, array_like=True, gc=False):
    """All that a lease must know of an account. It holds while the account's revision does."""

    revision: bytes
    shard: str
    since: int
    weight: float
    concurrency: int | None
    throttled: bool
    # Enqueues up to this stamp may be purged or erased, and must not take the short path.
    void_until: bytes = b""


class SharedItem(Struct, array_like=True, gc=False):
    identity: bytes  # its record's key without the space: the function's id, then the id's digest
    name: FunctionName
    record: Record
    data: bytes
    terms: Terms
    max_attempts: int  # its function's
    row: bytes = b""  # the id of the row that it was read from
    total: bytes = b""  # once leased, as `Grant.total`

    @property
    def function(self) -> bytes:
        return self.identity[: layout.FUNCTION_BYTES]

    @property
    def item(self) -> ItemState:
        if self.record.item is None:
            raise LookupError(f"the shared row of `{self.record.id}` has no item")
        return self.record.item


class Holder(Struct, frozen=True, array_like=True):
    """Whose a shared grant is."""

    executor: str
    started_ms: int
    ttl_ms: int
    runs_alone: bool
    expiry_key: bytes


class Body(Struct, array_like=True):
    entries: dict[bytes, Raw]  # by tag
    holder: Holder | None = None


class Listed(NamedTuple):
    row: bytes
    tag: bytes


_decode_body = msgspec.msgpack.Decoder(Body).decode
_decode_entry = msgspec.msgpack.Decoder(SharedItem).decode


def tag_of(identity: bytes) -> bytes:
    """Eight bytes of the account's id, four of the function's and four of the item's."""
    return (
        identity[:_ACCOUNT_TAG_BYTES]
        + identity[layout.FUNCTION_BYTES - 4 : layout.FUNCTION_BYTES + 4]
    )


def tag_prefix(node: bytes) -> bytes:
    """What the tags of an account's or a function's items start with, or one item's whole tag."""
    return tag_of(node) if len(node) >= layout.FUNCTION_BYTES else node[:_ACCOUNT_TAG_BYTES]


def tags_in(value: bytes) -> list[bytes]:
    return [value[start : start + TAG_BYTES] for start in range(0, len(value), TAG_BYTES)]


def in_bodies(
    entries: Iterable[SharedItem],
) -> Iterator[tuple[dict[bytes, Raw], list[SharedItem], int]]:
    """Split entries into what fits one row each, with its size in bytes."""
    packed: dict[bytes, Raw] = {}
    members: list[SharedItem] = []
    size = 0
    for entry in entries:
        tag, value = tag_of(entry.identity), pack(entry)
        if size >= _ROW_BYTES or len(members) == _ROW_ITEMS or tag in packed:
            yield packed, members, size
            packed, members, size = {}, [], 0
        packed[tag] = Raw(value)
        members.append(entry)
        size += len(value)
    if members:
        yield packed, members, size


def drop_departed_entries(tx: Transaction, bodies: Iterable[Row], account: bytes) -> None:
    """Remove from bodies what is left of an account that no list has any more."""
    prefix = tag_prefix(account)
    for key, value in bodies:
        if account in value:
            body = _decode_body(value)
            body.entries = {
                tag: entry
                for tag, entry in body.entries.items()
                if not (tag.startswith(prefix) and account in bytes(entry))
            }
            tx.conflict(key)
            tx.set(key, pack(body))


class SharedRows:
    """Reads are snapshot reads. Removing an item conflicts with any other change of its row."""

    def __init__(self, tx: Transaction, lists: bytes, bodies: bytes) -> None:
        self.tx = tx
        self.lists: dict[bytes, bytes] = {}  # by row id; empty if the row is gone
        self._list_space = lists
        self._body_space = bodies
        self._bodies: dict[bytes, Body] = {}
        self._complete = False
        self._changed: dict[bytes, None] = {}

    def load(
        self, rows: Iterable[bytes], also: Sequence[bytes] = (), *, bodies: bool = False
    ) -> list[bytes | None]:
        """Load lists, and return the values of the keys in `also`, in one round trip."""
        rows = dict.fromkeys(rows)
        unlisted = [row for row in rows if row not in self.lists]
        unread = [row for row in rows if row not in self._bodies] if bodies else []
        keys = [self._list_space + row for row in unlisted]
        keys += [self._body_space + row for row in unread]
        values = iter(self.tx.get_many([*keys, *also], snapshot=True))
        for row, value in zip(unlisted, values, strict=False):
            self.lists[row] = value or b""
        for row, value in zip(unread, values, strict=False):
            if value:
                self._bodies[row] = _decode_body(value)
        return list(values)

    def note(self, found: Iterable[Row]) -> None:
        """Take in lists that a range read has returned."""
        for key, value in found:
            self.lists.setdefault(key[1:], value)

    def load_all(self) -> dict[bytes, bytes]:
        if not self._complete:
            self._complete = True
            self.note(self.tx.scan(layout.under(self._list_space, ALL_ROWS), snapshot=True))
        return self.lists

    def listed_under(self, node: bytes) -> Iterator[Listed]:
        """The items of an account or a function, or one item."""
        prefix = tag_prefix(node)
        for row, value in [each for each in self.load_all().items() if prefix in each[1]]:
            start = value.find(prefix)
            while start >= 0:
                if start % TAG_BYTES == 0:
                    yield Listed(row, value[start : start + TAG_BYTES])
                start = value.find(prefix, start + 1)

    def counts_by_account(self) -> Counter[bytes]:
        """By `tag_prefix`."""
        return Counter(
            value[start : start + _ACCOUNT_TAG_BYTES]
            for value in self.load_all().values()
            for start in range(0, len(value), TAG_BYTES)
        )

    def count_under(self, node: bytes) -> int:
        prefix = tag_prefix(node)
        return sum(value.count(prefix) for value in self.load_all().values())

    def entries(self, listed: Iterable[Listed], node: bytes = b"") -> list[SharedItem]:
        """Tags can be alike by chance, so this leaves out what is not really under `node`."""
        listed = list(listed)
        self.load((each.row for each in listed), bodies=True)
        found = (self.entry(*each) for each in listed)
        return [entry for entry in found if entry and entry.identity.startswith(node)]

    def entries_of(self, rows: Sequence[bytes]) -> list[SharedItem]:
        self.load(rows, bodies=True)
        return self.entries(Listed(row, tag) for row in rows for tag in tags_in(self.lists[row]))

    def entry(self, row: bytes, tag: bytes) -> SharedItem | None:
        """Of a row that is loaded with its body."""
        body = self._bodies.get(row)
        value = body.entries.get(tag) if body and tag in self.lists[row] else None
        if value is None:
            return None
        entry = _decode_entry(value)
        entry.row = row
        return entry

    def find(self, identity: bytes) -> SharedItem | None:
        return next(iter(self.entries(self.listed_under(identity), identity)), None)

    def has(self, entry: SharedItem) -> bool:
        return tag_of(entry.identity) in self.lists[entry.row]

    def remove(self, entry: SharedItem) -> None:
        self.lists[entry.row] = self.lists[entry.row].replace(tag_of(entry.identity), b"")
        self._changed[entry.row] = None

    def flush(self) -> None:
        for row in self._changed:
            key = self._list_space + row
            self.tx.conflict(key)
            if value := self.lists[row]:
                self.tx.set(key, value)
            else:
                self.tx.clear(key)
                self.tx.clear(self._body_space + row)
                self._emptied(row)

    def _write(self, row: bytes, body: Body) -> None:
        self._bodies[row], self.lists[row] = body, b"".join(body.entries)
        self.tx.set(self._body_space + row, pack(body))
        self.tx.set(self._list_space + row, self.lists[row])

    def _emptied(self, row: bytes) -> None:
        raise NotImplementedError


class Inbox(SharedRows):
    """Due items that wait. A row's id is its time, a nonce, its number and its size."""

    def __init__(self, tx: Transaction) -> None:
        super().__init__(tx, layout.INBOX, layout.INBOX_BODIES)
        self._growth = 0

    def add(self, entries: Iterable[SharedItem], name: bytes) -> None:
        for number, (packed, _, size) in enumerate(in_bodies(entries)):
            units = max(_LEAST_SIZE, size // _SIZE_UNIT)
            self._write(name + number.to_bytes(2) + units.to_bytes(2), Body(packed))
            self._growth += units

    def flush(self) -> None:
        super().flush()
        if self._growth:
            self.tx.add(layout.INBOX_SIZE, self._growth)

    def _emptied(self, row: bytes) -> None:
        self._growth -= size_of(row)


def size_of(inbox_row: bytes) -> int:
    return int.from_bytes(inbox_row[-2:])


class SharedGrants(SharedRows):
    """Items that run. A row's id is a grant id."""

    def __init__(self, tx: Transaction) -> None:
        super().__init__(tx, layout.SHARED_GRANTS, layout.SHARED_GRANT_BODIES)

    def add(self, row: bytes, packed: dict[bytes, Raw], holder: Holder) -> None:
        self._write(row, Body(packed, holder))
        self.tx.set(holder.expiry_key, layout.time(holder.ttl_ms))

    def holder(self, row: bytes) -> Holder:
        holder = self._bodies[row].holder
        if holder is None:
            raise LookupError(f"the shared grant {row.hex()} has no holder")
        return holder

    def _emptied(self, row: bytes) -> None:
        self.tx.clear(self.holder(row).expiry_key)
