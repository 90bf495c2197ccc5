"""Bringing a database to the current format, in transactions that any process can resume.

The first raises the format row, which each write of format 2's release reads, and so shuts that
release out. The last lets this one in.
"""

import logging
from collections.abc import Callable
from functools import partial

import msgspec
from msgspec import Struct

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import Database
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.fdb_layer.meta import CURRENT, MIGRATING, check_not_newer
from fairlane.fdb_layer.migrations import format2, format3
from fairlane.fdb_layer.migrations.pages import Page
from fairlane.schemas.messages import pack

logger = logging.getLogger(__name__)

# Told the database, the step, and how many rows that has read.
OnProgress = Callable[[str, str, int], object]

_STEPS = (*format2.STEPS, *format3.STEPS)

# Where format 2's release keeps its place. It goes on for as long as it finds that row.
_FORMAT_2_MIGRATION = b"!migration"


class _State(Struct, array_like=True):
    step: int = 0
    begin: bytes = b""
    rows: int = 0


_decode_state = msgspec.msgpack.Decoder(_State).decode


def migrate(database: Database, progress: OnProgress = lambda *_: None) -> None:
    """Safe to repeat, and to run from several processes at once."""
    engine = database.engine
    if not engine.read(partial(_old_version, database)):
        return
    logger.info("migrating database `%s` to format %d", database.name, layout.FORMAT_VERSION)
    state = engine.transact(partial(_begin, database))
    while state:
        progress(database.name, _STEPS[state.step].title, state.rows)
        state = engine.transact(partial(_advance, database))


def _old_version(database: Database, tx: Transaction) -> bytes | None:
    version = tx.get(layout.FORMAT)
    check_not_newer(version, database.name)
    return None if version == CURRENT else version


def _read_state(tx: Transaction, key: bytes = layout.MIGRATION) -> _State | None:
    stored = tx.get(key)
    return _decode_state(stored) if stored else None


def _begin(database: Database, tx: Transaction) -> _State | None:
    version = _old_version(database, tx)
    if version in (None, MIGRATING):
        return _read_state(tx)
    state = _State() if version == b"1" else _read_state(tx, _FORMAT_2_MIGRATION)
    if state is None or state.step >= len(format2.STEPS):
        state = _State(len(format2.STEPS))
    format2.move_cursors(tx)
    format3.remove_general_rows(tx)
    tx.clear(_FORMAT_2_MIGRATION)
    tx.set(layout.FORMAT, MIGRATING)
    tx.set(layout.MIGRATION, pack(state))
    return state


def _advance(database: Database, tx: Transaction) -> _State | None:
    """A step that has no rows takes no transaction of its own."""
    state = _read_state(tx) if _old_version(database, tx) else None
    if state is None:
        return None
    page, rows = Page(database, tx), 0
    while not rows and state.step < len(_STEPS):
        rows, begin = _STEPS[state.step].take_page(page, state.begin)
        state = _State(state.step, begin, state.rows + rows) if begin else _State(state.step + 1)
    page.flush()
    if state.step == len(_STEPS):
        tx.clear(layout.MIGRATION)
        tx.set(layout.FORMAT, CURRENT)
        return None
    tx.set(layout.MIGRATION, pack(state))
    return state
