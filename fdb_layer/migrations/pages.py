"""A migration's steps each go through one key space, a page to a transaction."""

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import Database, UnitOfWork
from fairlane.fdb_layer.engines.seam import Row, Transaction
from fairlane.fdb_layer.sweep_index import SweepIndex
from fairlane.fdb_layer.wait_index import WaitIndex

_PAGE_ROWS = 500


class Page(UnitOfWork):
    def __init__(self, database: Database, tx: Transaction) -> None:
        super().__init__(database, tx)
        self.sweep_index = SweepIndex(self.window_ms)
        self.wait_index = WaitIndex()

    def flush(self) -> None:
        super().flush()
        nonce = self.database.rng.randbytes(8)
        self.sweep_index.write(self.tx, nonce)
        self.wait_index.write(self.tx, nonce)


class Step(NamedTuple):
    title: str
    space: bytes
    convert: Callable[[Page, list[Row]], None]
    by_scope: bool = False  # `convert` needs only the first row of each scope
    most_rows: int | None = None
    most_bytes: int = 1_000_000  # a page ends with the row that passes this

    def take_page(self, page: Page, begin: bytes) -> tuple[int, bytes | None]:
        """How many rows it took, and where the next page begins: None after the last."""
        limit = min(_PAGE_ROWS, self.most_rows or _PAGE_ROWS)
        found = page.tx.scan(layout.under(self.space, limit, begin), snapshot=True)
        sizes = accumulate((len(value) for _, value in found), initial=0)
        rows = [row for row, size in zip(found, sizes, strict=False) if size < self.most_bytes]
        if rows:
            self.convert(page, rows)
        if len(rows) == len(found) < limit:
            return len(rows), None
        if self.by_scope:
            return len(rows), layout.end_of(rows[-1][0][: 1 + layout.SCOPE_BYTES[self.space]])
        return len(rows), layout.after(rows[-1][0])
