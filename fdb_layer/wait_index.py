"""The index of waiting work by age, which finds the longest waits without reading every account.

An entry says that a queue may have an item that has been ready since some time. A transaction that
puts items in queues writes one row of entries, and a lease never touches them. So an entry may be
too early or left over, but is never too late: readers check it against its queue.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Row, Span, Transaction
from fairlane.schemas.messages import pack
from fairlane.schemas.stamps import STAMP_BYTES, stamp_ms

ROW_ENTRIES = 250
_BACKDATED_ROWS = 100

Line = tuple[bytes, int]  # a queue's id and a priority, whose items lie in due order
Entry = tuple[int, Line]

decode_entries = msgspec.msgpack.Decoder(list[Entry]).decode


class Head(NamedTuple):
    """The item of a line that is ready first."""

    ready_ms: int
    value: bytes  # a Copy


class WaitIndex:
    """Gathers one transaction's entries."""

    def __init__(self) -> None:
        self._entries: dict[Line, int] = {}

    def add(self, key: bytes) -> None:
        """`key` is that of an item in a queue."""
        end = 1 + layout.SCOPE_BYTES[key[:1]]
        line = key[1:end], layout.priority_at(key, end + len(layout.ITEMS))
        since_ms = ready_ms(key)
        if since_ms <= self._entries.get(line, since_ms):
            self._entries[line] = since_ms

    def write(self, tx: Transaction, nonce: bytes) -> None:
        write_rows(tx, in_rows(self._entries), nonce)


def ready_ms(key: bytes) -> int:
    """An item that was due before it was enqueued has waited only since then."""
    return max(_due_ms(key), stamp_ms(key[-STAMP_BYTES:]))


def in_rows(entries: Mapping[Line, int]) -> list[list[Entry]]:
    ordered = sorted((since_ms, line) for line, since_ms in entries.items())
    return [ordered[start : start + ROW_ENTRIES] for start in range(0, len(ordered), ROW_ENTRIES)]


def write_rows(tx: Transaction, rows: Iterable[list[Entry]], nonce: bytes) -> None:
    """Each row goes under its earliest time."""
    for number, row in enumerate(rows):
        tx.set(layout.WAITS + layout.time(row[0][0]) + nonce + number.to_bytes(2), pack(row))


def read_rows(tx: Transaction, begin: bytes, until_ms: int, limit: int) -> list[Row]:
    end = layout.WAITS + layout.time(max(0, until_ms + 1))
    begin = max(begin, layout.WAITS)
    return tx.scan(Span(begin, end, limit), snapshot=True) if begin < end else []


def read_heads(tx: Transaction, lines: Sequence[Line]) -> dict[Line, Head]:
    """Of those lines that have items."""
    spans = [
        Span(*layout.band_range(layout.scope_prefix(node) + layout.ITEMS, priority), 1)
        for node, priority in lines
    ]
    heads = {}
    for line, span, rows in zip(lines, spans, tx.scan_many(spans, snapshot=True), strict=True):
        if rows and _due_ms(rows[0][0]) < ready_ms(rows[0][0]):
            rows += _behind_backdated(tx, span, ready_ms(rows[0][0]))
        if rows:
            heads[line] = min(Head(ready_ms(key), value) for key, value in rows)
    return heads


def _behind_backdated(tx: Transaction, line: Span, since_ms: int) -> list[Row]:
    """An item enqueued with a due time in the past goes ahead of others that have waited longer."""
    span = Span(line.begin, line.begin + layout.time(since_ms), _BACKDATED_ROWS)
    return tx.scan(span, snapshot=True)


def _due_ms(key: bytes) -> int:
    return layout.time_at(key, len(key) - STAMP_BYTES - layout.TIME_BYTES)
