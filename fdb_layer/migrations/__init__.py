"""Bringing a database from format 1 to format 2, in transactions that any process can resume."""

import logging
from collections.abc import Callable
from functools import partial

import msgspec
from msgspec import Struct

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import Database, UnitOfWork
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.fdb_layer.meta import CURRENT, MIGRATING, check_not_newer
from fairlane.fdb_layer.migrations.format2 import STEPS, move_cursors

logger = logging.getLogger(__name__)

# Told the database, the step, and how many rows that has read.
OnProgress = Callable[[str, str, int], object]


class _State(Struct, array_like=True):
    step: int = 0
    begin: bytes = b""
    rows: int = 0


_decode_state = msgspec.msgpack.Decoder(_State).decode


def migrate(database: Database, progress: OnProgress = lambda *_: None) -> None:
    """Safe to repeat, and to run from several processes at once."""
    engine = database.engine
    if not engine.read(partial(_is_old, database)):
        return
    logger.info("migrating database `%s` to format %d", database.name, layout.FORMAT_VERSION)
    state = engine.transact(partial(_begin, database))
    while state:
        progress(database.name, STEPS[state.step].title, state.rows)
        state = engine.transact(partial(_advance, database))


def _is_old(database: Database, tx: Transaction) -> bool:
    version = tx.get(layout.FORMAT)
    check_not_newer(version, database.name)
    return version not in (None, CURRENT)


def _read_state(tx: Transaction) -> _State | None:
    stored = tx.get(layout.MIGRATION)
    return _decode_state(stored) if stored else None


def _begin(database: Database, tx: Transaction) -> _State | None:
    state = _read_state(tx)
    if state is None and _is_old(database, tx):
        state = _State()
        tx.set(layout.FORMAT, MIGRATING)
        tx.set(layout.MIGRATION, msgspec.msgpack.encode(state))
        move_cursors(tx)
    return state


def _advance(database: Database, tx: Transaction) -> _State | None:
    state = _read_state(tx)
    if state is None:
        return None
    unit = UnitOfWork(database, tx)
    rows, following = STEPS[state.step].take_page(unit, state.begin)
    unit.flush()
    if following is not None:
        state = _State(state.step, following, state.rows + rows)
    elif state.step + 1 < len(STEPS):
        state = _State(state.step + 1)
    else:
        tx.clear(layout.MIGRATION)
        tx.set(layout.FORMAT, CURRENT)
        return None
    tx.set(layout.MIGRATION, msgspec.msgpack.encode(state))
    return state
