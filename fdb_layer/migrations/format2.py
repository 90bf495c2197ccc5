"""The steps from format 1 to format 2. Apart from the cursors, its rows stay as they are."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from fairlane.fdb_layer import layout, shard_totals
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.fdb_layer.records import decode_record
from fairlane.fdb_layer.settings import rules_in

_PAGE_ROWS = 1_000
_MAX_CURSORS = 100_000
_OLD_CURSORS = b"r"  # the key space in which format 1 kept them

# How many rows were read, and where the next page begins: None after the last.
_Page = tuple[int, bytes | None]


class MigrationStep(NamedTuple):
    title: str
    take_page: Callable[[UnitOfWork, bytes], _Page]  # from a key; empty for the first page


def move_cursors(tx: Transaction) -> None:
    for key, value in tx.scan(layout.under(_OLD_CURSORS, _MAX_CURSORS)):
        tx.set(layout.CURSORS + key[len(_OLD_CURSORS) :], value)
    tx.clear_range(_OLD_CURSORS, layout.end_of(_OLD_CURSORS))


def _index_markers(unit: UnitOfWork, begin: bytes) -> _Page:
    rows = unit.tx.scan(layout.under(layout.RECORDS, _PAGE_ROWS, begin), snapshot=True)
    for key, value in rows:
        record = decode_record(value)
        if record.item is None or record.lacks_payload:
            unit.sweep_index.add(key, record.needed_until_ms)
    return len(rows), layout.after(rows[-1][0]) if len(rows) == _PAGE_ROWS else None


def _index_functions(unit: UnitOfWork, begin: bytes) -> _Page:
    rows = unit.tx.scan(layout.under(layout.NAMES, _PAGE_ROWS, begin), snapshot=True)
    for key, _ in rows:
        unit.sweep_index.add(layout.scope_prefix(layout.function_of(key)), unit.now_ms)
    return len(rows), layout.after(rows[-1][0]) if len(rows) == _PAGE_ROWS else None


def _index_unset(space: bytes, unit: UnitOfWork, begin: bytes) -> _Page:
    """Scopes whose settings have all been unset."""
    size = 1 + layout.SCOPE_BYTES[space]
    rows = unit.tx.scan(layout.under(space, _PAGE_ROWS, begin), snapshot=True)
    for key, value in rows:
        rules = rules_in((key, value)) if key[size:] == layout.SETTINGS else None
        if rules and rules.configured and not rules.configured.values():
            unit.sweep_index.add(key[:size], unit.now_ms)
    # Settings are a scope's first row, so the rest of the last scope can be passed over.
    return len(rows), layout.end_of(rows[-1][0][:size]) if len(rows) == _PAGE_ROWS else None


def _index_waits(space: bytes, unit: UnitOfWork, begin: bytes) -> _Page:
    rows = unit.tx.scan(layout.under(space, _PAGE_ROWS, begin), snapshot=True)
    for key, _ in rows:
        if layout.is_item(key):
            unit.wait_index.add(key)
    return len(rows), layout.after(rows[-1][0]) if len(rows) == _PAGE_ROWS else None


def _add_up_accounts(unit: UnitOfWork, begin: bytes) -> _Page:
    sums, rows, following = shard_totals.count_page(unit.tx, begin)
    shard_totals.add(unit.tx, sums)
    return rows, following


STEPS = (
    MigrationStep("indexing markers", _index_markers),
    MigrationStep("indexing functions", _index_functions),
    MigrationStep("indexing environments", partial(_index_unset, layout.ENVIRONMENTS)),
    MigrationStep("indexing keys", partial(_index_unset, layout.KEY_QUEUES)),
    MigrationStep("indexing waiting items", partial(_index_waits, layout.FUNCTIONS)),
    MigrationStep("indexing waiting items with keys", partial(_index_waits, layout.KEY_QUEUES)),
    MigrationStep("adding up accounts", _add_up_accounts),
)
