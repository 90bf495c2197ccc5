"""Keeps the wait index short, by correcting the entries that leases have left behind."""

from functools import partial
from typing import NamedTuple

from fairlane.fdb_layer import layout, wait_index
from fairlane.fdb_layer.database import Database
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.fdb_layer.wait_index import Entry, Line

_YOUNG_MS = 2_000  # most items have left by then, so that one look at their queue is the last
_PAGE_ROWS = 200
_PAGE_ENTRIES = 500


class _Page(NamedTuple):
    keys: list[bytes]
    old: list[list[Entry]]
    new: list[list[Entry]]
    more: bool

    @property
    def worthwhile(self) -> bool:
        """Whether so much of it was outdated that the next page should follow at once."""
        old = {entry for row in self.old for entry in row}
        kept = old.intersection(entry for row in self.new for entry in row)
        return self.more and (2 * len(kept) < len(old) or 2 * len(self.new) < len(self.old))


class WaitIndexCleaner:
    """Safe to run twice at once, and to stop at any point."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._cursor = b""

    def step(self) -> bool:
        """Clean the front, which every reader passes, and one page of a lap over the rest.

        Returns whether to go on at once.
        """
        front = self._clean(b"")
        if front.worthwhile or not front.more:
            return front.worthwhile
        page = self._clean(max(self._cursor, layout.after(front.keys[-1])))
        self._cursor = layout.after(page.keys[-1]) if page.more else b""
        return page.worthwhile

    def _clean(self, begin: bytes) -> _Page:
        database = self._database
        page = database.engine.read(partial(_read_page, begin, database.clock.now_ms()))
        if sorted(page.old) != page.new:
            database.transact(partial(_replace, page, database.rng.randbytes(8)))
        return page


def _read_page(begin: bytes, now_ms: int, tx: Transaction) -> _Page:
    rows = wait_index.read_rows(tx, begin, now_ms - _YOUNG_MS, _PAGE_ROWS)
    old: list[list[Entry]] = []
    entries: dict[Line, int] = {}
    for _, value in rows:
        old.append(wait_index.decode_entries(value))
        for since_ms, line in old[-1]:
            entries[line] = min(since_ms, entries.get(line, since_ms))
        if len(entries) >= _PAGE_ENTRIES:
            break
    due = [line for line, since_ms in entries.items() if since_ms <= now_ms]
    heads = wait_index.read_heads(tx, due)
    for line in due:
        if line in heads:
            entries[line] = heads[line].ready_ms
        else:
            del entries[line]
    # Apart, so that what is not due yet leaves the part of the index that is read.
    now = {line: since_ms for line, since_ms in entries.items() if since_ms <= now_ms}
    later = {line: since_ms for line, since_ms in entries.items() if since_ms > now_ms}
    new = wait_index.in_rows(now) + wait_index.in_rows(later)
    more = len(old) < len(rows) or len(rows) == _PAGE_ROWS
    return _Page([key for key, _ in rows[: len(old)]], old, new, more)


def _replace(page: _Page, nonce: bytes, tx: Transaction) -> None:
    """It needs no conflict: an item that has come since the read has an entry of its own."""
    for key in page.keys:
        tx.clear(key)
    wait_index.write_rows(tx, page.new, nonce)
