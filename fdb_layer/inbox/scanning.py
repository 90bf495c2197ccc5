"""What a scanner reads of the inbox."""

from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.engines.seam import Row, Span
from fairlane.fdb_layer.inbox.filing import FILED_ITEMS
from fairlane.fdb_layer.inbox.rows import ALL_ROWS, INBOX_ROOM, TAG_BYTES, SharedItem, size_of

# An item that has waited this long is part of a backlog, and makes room by going to its queue.
LONGEST_WAIT_MS = 30_000

_READ_SIZE = INBOX_ROOM // 16


class InboxScan(NamedTuple):
    lists: dict[bytes, bytes]
    entries: list[SharedItem]  # of rows that were not known
    more: bool  # whether there are further rows that are not known


def lists_since(time_ms: int) -> Span:
    return layout.under(layout.INBOX, ALL_ROWS, layout.INBOX + layout.time(max(0, time_ms)))


def read_new_rows(unit: UnitOfWork, lists: Iterable[Row], known: Container[bytes]) -> InboxScan:
    unit.inbox.note(lists)
    new = [row for row in unit.inbox.lists if row not in known]
    room, count = _READ_SIZE, 0
    while count < len(new) and room > 0:
        room -= size_of(new[count])
        count += 1
    return InboxScan(unit.inbox.lists, unit.inbox.entries_of(new[:count]), count < len(new))


def overdue_rows(lists: dict[bytes, bytes], now_ms: int) -> Sequence[bytes]:
    """The oldest rows that have waited too long, as many as one transaction can file."""
    rows, room = [], FILED_ITEMS
    for row, tags in lists.items():
        room -= len(tags) // TAG_BYTES
        if room < 0 or layout.time_at(row, 0) > now_ms - LONGEST_WAIT_MS:
            break
        rows.append(row)
    return rows
