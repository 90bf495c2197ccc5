"""Checks that search would find each item that no roster lists."""

from functools import partial
from zlib import crc32

from fairlane.dequeue.audit.page import Page
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import Database, all_rows
from fairlane.fdb_layer.engines.seam import Row
from fairlane.fdb_layer.records import decode_record
from fairlane.fdb_layer.search import shelves
from fairlane.fdb_layer.search.trie import Reads, Trie

_BITS = 1 << 27
_PAGE_ROWS = 40
_MOST_COST = 5_000_000  # of one page's reads of the shelves; what is beyond it goes unjudged


class IndexCheck:
    """Looking each item up would read the index many times over. So it is read once, into a
    filter, and only what the filter lacks is looked up. That may have been listed since."""

    def __init__(self, database: Database) -> None:
        self._seen = bytearray(_BITS // 8)
        for shelf in database.engine.read(shelves.read_shelves):
            for trie in (shelf.entries, shelf.postings):
                for rows in all_rows(database, trie.base, _PAGE_ROWS):
                    for byte, bit in (_bit(x) for _, run in rows for x in trie.strings(run)):
                        self._seen[byte] |= bit

    def __call__(self, page: Page, rows: list[Row]) -> None:
        unit, suspects = page.unit, []
        page.load(layout.function_of(key) for key, _ in rows)
        for key, value in rows:
            record, identity = decode_record(value), key[1:]
            info = page.infos[layout.function_of(key)]
            home = unit.account(identity[: layout.ACCOUNT_BYTES]).home
            if not (info and home and home.state == "owner") or identity in page.unfiled:
                continue
            state, at_ms = shelves.standing(record) or ("", 0)
            # The sweeper takes a marker's entries once its window is over.
            if record.lacks_payload or not (record.item or at_ms + unit.window_ms > unit.now_ms):
                continue
            wanted = shelves.Catalog(unit.window_ms)
            wanted.add(info.name.function, identity, record)
            entries = wanted.new[state]
            if not all(
                self._seen[x] & y for x, y in map(_bit, entries + shelves.postings(entries))
            ):
                suspects.append((key, state, entries))
        if not suspects:
            return
        listed = {state: set(own) for state, own in shelves.read_listed(page.tx)[0].items()}
        reads, stored = Reads(page.tx), shelves.read_shelves(page.tx)
        catalog = shelves.Catalog(unit.window_ms)
        for key, state, entries in suspects:
            own = [shelf for shelf in stored if shelf.state == state]
            unlisted = (each for each in entries if each not in listed.get(state, ()))
            found = (any(map(partial(_is_on, reads, each), own)) for each in unlisted)
            if reads.cost < _MOST_COST and not all(found) and page.mend("unlisted", key[1:], key):
                catalog.new[state] += entries
        catalog.write(page.tx, unit.now_ms)


def _is_on(reads: Reads, entry: bytes, shelf: shelves.Shelf) -> bool:
    def has(trie: Trie, string: bytes) -> bool:
        return any(trie.descending(reads, string, string))

    postings = shelves.postings([entry])
    return has(shelf.entries, entry) and all(has(shelf.postings, each) for each in postings)


def _bit(string: bytes) -> tuple[int, int]:
    byte, bit = divmod(crc32(string) % _BITS, 8)
    return byte, 1 << bit
