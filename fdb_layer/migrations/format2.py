"""The steps from format 1 to format 2. Apart from the cursors, its rows stay as they are."""

import msgspec

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Row, Transaction
from fairlane.fdb_layer.migrations.pages import Page, Step
from fairlane.fdb_layer.settings import rules_in
from fairlane.schemas.records import Record

_MAX_CURSORS = 100_000
_OLD_CURSORS = b"r"  # the key space in which format 1 kept them

decode_bare_record = msgspec.msgpack.Decoder(Record).decode  # both formats store no payload with it


def move_cursors(tx: Transaction) -> None:
    for key, value in tx.scan(layout.under(_OLD_CURSORS, _MAX_CURSORS)):
        tx.set(layout.CURSORS + key[len(_OLD_CURSORS) :], value)
    tx.clear_range(_OLD_CURSORS, layout.end_of(_OLD_CURSORS))


def _index_markers(page: Page, rows: list[Row]) -> None:
    for key, value in rows:
        record = decode_bare_record(value)
        if record.item is None or record.lacks_payload:
            page.sweep_index.add(key, record.needed_until_ms)


def _index_functions(page: Page, rows: list[Row]) -> None:
    for key, _ in rows:
        page.sweep_index.add(layout.scope_prefix(layout.function_of(key)), page.now_ms)


def _index_unset(page: Page, rows: list[Row]) -> None:
    """Scopes whose settings have all been unset. Settings are a scope's first row."""
    for key, value in rows:
        size = 1 + layout.SCOPE_BYTES[key[:1]]
        rules = rules_in((key, value)) if key[size:] == layout.SETTINGS else None
        if rules and rules.configured and not rules.configured.values():
            page.sweep_index.add(key[:size], page.now_ms)


def _index_waits(page: Page, rows: list[Row]) -> None:
    for key, _ in rows:
        if layout.is_item(key):
            page.wait_index.add(key)


# Their order is stored. Format 2 had a seventh, which added up totals that format 3 replaces.
STEPS = (
    Step("indexing markers", layout.RECORDS, _index_markers),
    Step("indexing functions", layout.NAMES, _index_functions),
    Step("indexing environments", layout.ENVIRONMENTS, _index_unset, by_scope=True),
    Step("indexing keys", layout.KEY_QUEUES, _index_unset, by_scope=True),
    Step("indexing waiting items", layout.FUNCTIONS, _index_waits),
    Step("indexing waiting items with keys", layout.KEY_QUEUES, _index_waits),
)
