"""Reading many dead letters, without their payloads."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from fairlane.dequeue.views.look import look_at
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import Database, UnitOfWork
from fairlane.fdb_layer.records import decode_copy
from fairlane.schemas.failures import error_group
from fairlane.schemas.records import FunctionName

_PAGE_ROWS = 1_000


class Death(NamedTuple):
    key: bytes
    name: FunctionName
    id: str
    death: str
    died_ms: int
    error: str  # its group


def deaths(database: Database, node: bytes) -> Iterator[Death]:
    """Those under a node, in the order of their keys. Each page is a transaction of its own."""
    begin = b""
    while True:
        page = database.view(partial(_page, node=node, begin=begin))
        yield from page
        if len(page) < _PAGE_ROWS:
            return
        begin = layout.after(page[-1].key)


def _page(unit: UnitOfWork, node: bytes, begin: bytes) -> list[Death]:
    rows = unit.tx.scan(layout.under(layout.DEAD + node, _PAGE_ROWS, begin), snapshot=True)
    names = look_at(unit).names(layout.function_of(key) for key, _ in rows)
    return [
        Death(
            key,
            names[layout.function_of(key)],
            record.id,
            item.death or "",
            item.died_ms,
            error_group(item.error),
        )
        for key, value in rows
        if (item := (record := decode_copy(value).record).item)
    ]
