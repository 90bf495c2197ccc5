"""Learning at once that an item has ended, whichever process ends it."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import reduce

from fairlane._operations.fanout import Fanout
from fairlane.dequeue.views.owners import is_owned
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import Database
from fairlane.fdb_layer.records import decode_record
from fairlane.processors.backend import Backend
from fairlane.schemas.errors import NotFound
from fairlane.schemas.merging import merge
from fairlane.schemas.records import FunctionName, Record


def watch_item(
    backend: Backend, name: FunctionName, id: str, changed: Callable[[], object], watches: ExitStack
) -> bool:
    """Whether the item has ended. If not, `changed` hears of changes until `watches` ends."""
    fanout = Fanout(backend)
    key = layout.record_key(layout.function_id(name), id)
    names = None  # a new account may be placed in any database
    with suppress(NotFound):
        sides = fanout.follow(name.account, lambda unit: unit.tx.get(key)).sides
        if _has_ended([side.found for side in sides.values() if side.holds]):
            return True
        names = list(sides) or None

    def watch(database: Database) -> bytes | None:
        watches.callback(database.engine.notify(key, changed))
        if not database.view(is_owned):  # a cancel or a skip ends an item with no service running
            watches.callback(database.engine.notify(layout.SEQUENCE, changed))
            backend.apply_arrivals(database)
        return database.engine.read(lambda tx: tx.get(key))

    return _has_ended(list(fanout.each(watch, names).values()))


def _has_ended(values: list[bytes | None]) -> bool:
    records: list[Record] = [decode_record(value) for value in values if value]
    if not records:
        return False
    record = reduce(merge, records)
    return record.item.dead if record.item else record.end is not None
