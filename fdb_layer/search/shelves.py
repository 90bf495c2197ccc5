"""Entries, the shelves that hold them, and the terms that lead to them.

An *entry* is a time, an identity and a *label*: the digest of its function's name, or of a tag or
group. It only says that the item was in some state from that time, so a reader checks the record.

A *shelf* has the entries of one state that were listed in one period, in one trie. A second trie
has its *postings*: a term, and a time at which an entry has that term. The terms of an entry are
its account, its id and its label. A shelf's postings go when its last entry does.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import msgspec

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.fdb_layer.search.trie import Trie
from fairlane.schemas.messages import pack
from fairlane.schemas.records import Record
from fairlane.schemas.stamps import stamp_ms

TERM_BYTES = 5
PLACE_BYTES = layout.TIME_BYTES + layout.IDENTITY_BYTES  # an entry without its label
ENTRY_BYTES = PLACE_BYTES + TERM_BYTES

# The state of a marker that holds an item's place in a group, since its own record is full.
SPILLED = "spilled"

LIVE = ("queued", "dead", SPILLED)  # their entries have no time at which they expire
_CODES = {"queued": b"q", "dead": b"d", "completed": b"c", "cancelled": b"x", "skipped": b"s"}
_CODES[SPILLED] = b"g"
_STATES = {code: state for state, code in _CODES.items()}

_NAMED = layout.SHELVES + b"\0"  # + state + the end of its period -> nothing
_LIVE_PERIOD_MS = 86_400_000
_LEAST_PERIOD_MS = 60_000
_ALL = 1 << 20

# Rounds' entries are shelved together, once they are so many or fill so many rows.
BATCH_ENTRIES, BATCH_ROWS = 4_000, 50
_ROW_ENTRIES = 1_800
_SPLIT_BYTES = 400_000  # of one transaction

_decode_listed = msgspec.msgpack.Decoder(tuple[str, bytes]).decode


class Shelf(NamedTuple):
    state: str
    end_ms: int

    @property
    def name(self) -> bytes:
        return _CODES[self.state] + layout.time(self.end_ms)

    @property
    def entries(self) -> Trie:
        return Trie(layout.SHELVES + self.name + b"e", ENTRY_BYTES, 2 * layout.TIME_BYTES)

    @property
    def postings(self) -> Trie:
        return Trie(layout.SHELVES + self.name + b"p", TERM_BYTES + layout.TIME_BYTES, TERM_BYTES)


@lru_cache(maxsize=1 << 12)
def function_label(function: str) -> bytes:
    return layout.digest(f"function {function}", TERM_BYTES)


def tag_label(tag: str) -> bytes:
    return layout.digest(f"tag {tag}", TERM_BYTES)


def group_label(group: str) -> bytes:
    return layout.digest(f"group {group}", TERM_BYTES)


def standing(record: Record) -> tuple[str, int] | None:
    """Its state and since when, taking it for queued if it runs. None if it never had an item."""
    if item := record.item:
        if item.dead:
            return "dead", item.died_ms
        history = record.own_history
        ran_ms = history.runs[-1].ended_ms if history and history.runs else 0
        return "queued", max(stamp_ms(item.stamp), ran_ms)
    if record.groups and (place := record.groups[0]).member:
        return SPILLED, stamp_ms(place.stamp)
    if record.completed and not (record.cancelled or record.skipped):
        return "completed", record.completed.at_ms
    return (record.ending or "", end.at_ms) if (end := record.end) else None


def read_shelves(tx: Transaction) -> list[Shelf]:
    rows = tx.scan(layout.under(_NAMED, _ALL), snapshot=True)
    at = len(_NAMED)
    return [Shelf(_STATES[key[at : at + 1]], layout.time_at(key, at + 1)) for key, _ in rows]


def remove_shelf(tx: Transaction, shelf: Shelf) -> None:
    tx.clear(_NAMED + shelf.name)
    tx.clear_range(layout.SHELVES + shelf.name, layout.end_of(layout.SHELVES + shelf.name))


def read_listed(tx: Transaction) -> tuple[dict[str, list[bytes]], int]:
    """By state, the entries that are on no shelf yet; and how many rows they fill."""
    rows = tx.scan(layout.under(layout.LISTED, _ALL), snapshot=True)
    entries: dict[str, list[bytes]] = defaultdict(list)
    for _, value in rows:
        state, run = _decode_listed(value)
        entries[state] += (run[at : at + ENTRY_BYTES] for at in range(0, len(run), ENTRY_BYTES))
    return entries, len(rows)


class Catalog:
    """The index as its one writer has it: the owner, or a migration."""

    def __init__(self, window_ms: int) -> None:
        self.new: dict[str, list[bytes]] = defaultdict(list)  # by state; not stored yet
        self._period_ms = max(_LEAST_PERIOD_MS, window_ms // 2)
        self._listed: dict[str, list[bytes]] = defaultdict(list)
        self._rows: int | None = None  # of LISTED, once that has been read
        self._crowded: dict[tuple[Trie, bytes], None] = {}  # one that is forgotten is met again

    def add(self, function: str, identity: bytes, record: Record) -> bool:
        """Say whether it is listed as an item. An account's own function has no name, and none."""
        if (found := standing(record)) is None or not (function or found[0] == SPILLED):
            return False
        entries, place = self.new[found[0]], found[1].to_bytes(layout.TIME_BYTES) + identity
        entries.append(place + function_label(function))
        if record.tags or record.groups:
            entries += (place + tag_label(tag) for tag in record.tags)
            entries += (place + group_label(each.group) for each in record.groups if each.group)
        return bool(function)

    def write(self, tx: Transaction, now_ms: int) -> None:
        """Store the new entries, in a row of their own until there are enough for the shelves."""
        if self.new:
            rows, waiting = self._read(tx), [*self._listed.values(), *self.new.values()]
            if rows >= BATCH_ROWS or sum(map(len, waiting)) >= BATCH_ENTRIES:
                self.shelve(tx, now_ms)
        for state, entries in self.new.items():
            self._listed[state] += entries
            for start in range(0, len(entries), _ROW_ENTRIES):
                self._rows = number = self._read(tx) + 1
                run = b"".join(entries[start : start + _ROW_ENTRIES])
                tx.set(layout.LISTED + number.to_bytes(2), pack((state, run)))
        self.new.clear()
        room = _SPLIT_BYTES
        while self._crowded and room > 0:
            trie, node = next(iter(self._crowded))
            del self._crowded[trie, node]
            crowded, size = trie.split(tx, node)
            self._note(trie, crowded)
            room -= size

    def shelve(self, tx: Transaction, now_ms: int) -> None:
        if self._read(tx):
            tx.clear_range(layout.LISTED, layout.end_of(layout.LISTED))
        for state in _CODES:
            if entries := self._listed.pop(state, []) + self.new.pop(state, []):
                period_ms = _LIVE_PERIOD_MS if state in LIVE else self._period_ms
                shelf = Shelf(state, now_ms - now_ms % period_ms + period_ms)
                tx.set(_NAMED + shelf.name, b"")
                distinct = list(dict.fromkeys(sorted(entries)))
                self._note(shelf.entries, shelf.entries.add(tx, distinct))
                self._note(shelf.postings, shelf.postings.add(tx, postings(distinct)))
        self._rows = 0

    def _read(self, tx: Transaction) -> int:
        if self._rows is None:
            self._listed, self._rows = read_listed(tx)
        return self._rows

    def _note(self, trie: Trie, crowded: Iterable[bytes]) -> None:
        self._crowded |= {(trie, node): None for node in crowded}


def postings(entries: list[bytes]) -> list[bytes]:
    time, id = layout.TIME_BYTES, layout.TIME_BYTES + layout.FUNCTION_BYTES
    found: set[bytes] = set()
    for start in (time, id, PLACE_BYTES):
        stop = start + TERM_BYTES
        found.update([each[start:stop] + each[:time] for each in entries])
    return sorted(found)
