"""Passing over the events of an account that floods a partition, and finding them again.

The log is read at its head, where only the accounts with few events are applied. An account with
many is left *behind*, with a cursor of its own, and catches up from there in the log's order.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import msgspec
from msgspec import Raw, Struct

from fairlane.ingest.log.seam import Log, LogRecord
from fairlane.processors.reading import (
    BYTES_PER_WEIGHT,
    Chunk,
    Reader,
    record_size,
    transaction_weight,
)
from fairlane.schemas.errors import InvalidInput, Unavailable
from fairlane.schemas.event_json import split_record
from fairlane.schemas.limits import MAX_FLOODING_ACCOUNTS, MAX_NAME_BYTES
from fairlane.schemas.messages import FORWARD_PREFIX
from fairlane.schemas.stamps import Cursor, PartitionCursors

# Accounts are weighed in batches of this size, so that a long backlog makes no small one a flood.
_BATCH_BYTES = 256 << 10
# An account with more than this in one batch is left behind. A small event weighs 1.
_FLOOD_WEIGHT = 32
# Unless the whole batch is within this many times that, and so no more work than one of its turns.
_LIGHT_BATCH_FLOODS = 4

# What is kept in memory for each of them. The rest is read from the log again.
_PAGE_BYTES = 2 << 20

_UNREADABLE = (ValueError, msgspec.MsgspecError, RecursionError)


class _Outline(Struct, gc=False):
    """As much of an event, valid or not, as says whose it is and what it weighs."""

    account: str = ""
    data: Raw = Raw()


class _Forwarded(Struct, gc=False):
    event: _Outline


class _Forward(Struct):
    events: list[_Forwarded]


_decode_outlines = msgspec.json.Decoder(list[_Outline] | _Outline).decode
_decode_outline = msgspec.json.Decoder(_Outline).decode
_decode_forward = msgspec.json.Decoder(_Forward).decode

_Outlined = tuple[LogRecord, list[_Outline]]


class _Part(NamedTuple):
    record: LogRecord
    indexes: frozenset[int] | None = None  # of the events to read, if not all


class _Page(NamedTuple):
    """One account's view of the offsets from `start` until `end`."""

    start: int
    end: int
    parts: Sequence[_Part]

    def size(self) -> int:
        return sum(record_size(part.record) for part in self.parts)


class Floods:
    """Reads one partition by turns. It holds only copies of the log, so it needs no lock."""

    def __init__(self, log: Log, reader: Reader) -> None:
        self._log = log
        self._reader = reader
        self._pages: dict[str, _Page] = {}
        self.passing_over = False  # whether the head last had a flood, and little else

    def read_head(
        self, records: Sequence[LogRecord], cursors: PartitionCursors
    ) -> Iterable[tuple[Chunk, PartitionCursors]]:
        """The events of the accounts that are not behind, and the cursors after each chunk."""
        head, outlined = cursors.head, _outline(records)
        behind, batches = dict(cursors.behind), _batches(outlined)
        for account in chain.from_iterable(map(_floods, batches)):
            if account not in behind and len(behind) < MAX_FLOODING_ACCOUNTS:
                behind[account] = head
                self._pages[account] = _Page(head.offset, head.offset, ())
        for account in behind:
            page = self._pages.get(account)
            if page and head.offset <= page.end:
                self._pages[account] = _extended(page, batches, account)
        parts = _select(outlined, lambda account: account not in behind)
        weight = 0
        for chunk in self._chunks(parts, head, small=False):
            weight += chunk.weight
            yield chunk, PartitionCursors(chunk.end, behind)
        self.passing_over = bool(behind) and weight <= transaction_weight(small=True)

    def load(self, cursors: PartitionCursors) -> _Page:
        """What the account whose turn it is needs next."""
        account, cursor = next(iter(cursors.behind.items()))
        page = self._pages.get(account)
        if page is None or not page.start <= cursor.offset < page.end:
            reader = self._reader
            records = self._log.read(reader.topic, reader.partition, cursor.offset, _PAGE_BYTES)
            if not records:
                raise Unavailable(f"the log has not returned offset {cursor.offset} again")
            parts = _select(_outline(records), account.__eq__)
            page = self._pages[account] = _Page(cursor.offset, records[-1].offset + 1, parts)
        return page

    def read_behind(self, cursors: PartitionCursors, small: bool) -> tuple[Chunk, PartitionCursors]:
        """One turn of the first account that is behind. It then goes last, or has caught up."""
        (account, cursor), *others = cursors.behind.items()
        head, page = cursors.head, self.load(cursors)
        parts = [part for part in page.parts if cursor.offset <= part.record.offset <= head.offset]
        if parts and parts[-1].record.offset == head.offset:
            record, indexes = parts.pop()
            if head.index:
                before = frozenset(range(head.index))
                parts.append(_Part(record, before if indexes is None else before & indexes))
        chunk = next(iter(self._chunks(parts, cursor, small)), Chunk(cursor))
        rest = [part for part in page.parts if part.record.offset >= chunk.end.offset]
        read_all = not parts or chunk.end.offset > parts[-1].record.offset
        if read_all and (page.end, 0) >= (head.offset, head.index):
            self._pages.pop(account, None)
            return chunk, PartitionCursors(head, dict(others))
        self._pages[account] = _Page(chunk.end.offset, page.end, rest)
        return chunk, PartitionCursors(head, dict([*others, (account, chunk.end)]))

    def _chunks(self, parts: Sequence[_Part], cursor: Cursor, small: bool) -> Iterable[Chunk]:
        only = {record.offset: indexes for record, indexes in parts if indexes is not None}
        return self._reader.chunks((part.record for part in parts), cursor, small, only)


def _outline(records: Iterable[LogRecord]) -> list[_Outlined]:
    return [(record, _outlines_in(record.value or b"")) for record in records]


def _outlines_in(value: bytes) -> list[_Outline]:
    """In the order in which `Reader` numbers them. What names no account has the empty name."""
    try:
        if value.startswith(FORWARD_PREFIX):
            return [each.event for each in _decode_forward(value).events]
        found = _decode_outlines(value)
        return found if isinstance(found, list) else [found]
    except _UNREADABLE:
        pass
    try:
        return [_outline_of(text) for text in split_record(value)]
    except InvalidInput:
        return []


def _outline_of(text: bytes | Raw) -> _Outline:
    try:
        return _decode_outline(text)
    except _UNREADABLE:
        return _Outline()


def _batches(outlined: Iterable[_Outlined]) -> list[list[_Outlined]]:
    batches: list[list[_Outlined]] = []
    room = 0
    for each in outlined:
        size = record_size(each[0])
        if size > room:
            batches.append([])
            room = _BATCH_BYTES
        batches[-1].append(each)
        room -= size
    return batches


def _extended(page: _Page, batches: Iterable[list[_Outlined]], account: str) -> _Page:
    """With as many of the batches that follow it as it has room for."""
    for batch in batches:
        if page.size() >= _PAGE_BYTES:
            break
        if new := [each for each in batch if each[0].offset >= page.end]:
            parts = [*page.parts, *_select(new, account.__eq__)]
            page = _Page(page.start, new[-1][0].offset + 1, parts)
    return page


def _floods(outlined: Sequence[_Outlined]) -> list[str]:
    """The heaviest first."""
    weights: Counter[str] = Counter()
    for _, outlines in outlined:
        for each in outlines:
            weights[each.account] += 1 + len(each.data) // BYTES_PER_WEIGHT
    # Records of over half a batch come one at a time, however many of them follow.
    half_full = sum(record_size(record) for record, _ in outlined) > _BATCH_BYTES // 2
    if weights.total() <= _LIGHT_BATCH_FLOODS * _FLOOD_WEIGHT and not half_full:
        return []
    return [
        account
        for account, weight in weights.most_common(MAX_FLOODING_ACCOUNTS)
        if weight > _FLOOD_WEIGHT and 0 < len(account.encode()) <= MAX_NAME_BYTES
    ]


def _select(outlined: Iterable[_Outlined], wanted: Callable[[str], bool]) -> list[_Part]:
    """The wanted accounts' events. An empty record stands for each run of the other records.

    It has their latest time, since a stamp depends on the times of all the records before it.
    """
    parts: list[_Part] = []
    passed_ms: int | None = None
    for record, outlines in outlined:
        accounts = {each.account for each in outlines} or {""}
        own = set(filter(wanted, accounts))
        if not own:
            if passed_ms is not None:
                parts.pop()
            passed_ms = max(passed_ms or 0, record.time_ms)
            parts.append(_Part(LogRecord(record.offset, passed_ms, b"[]")))
            continue
        passed_ms = None
        indexes = (index for index, each in enumerate(outlines) if each.account in own)
        parts.append(_Part(record, None if own == accounts else frozenset(indexes)))
    return parts
