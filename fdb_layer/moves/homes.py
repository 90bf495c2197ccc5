"""Reading many accounts' homes."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import Database, UnitOfWork, all_rows
from fairlane.fdb_layer.homes import decode_home
from fairlane.schemas.homes import Home

T = TypeVar("T")

_PAGE_ACCOUNTS = 100


def in_pages(accounts: Sequence[T]) -> Iterator[list[T]]:
    """As many accounts at a time as one transaction can change."""
    for start in range(0, len(accounts), _PAGE_ACCOUNTS):
        yield list(accounts[start : start + _PAGE_ACCOUNTS])


def all_homes(database: Database) -> Iterator[Home]:
    for rows in all_rows(database, layout.ACCOUNTS):
        yield from (decode_home(value) for key, value in rows if key[-1:] == layout.INFO)


def read_homes(unit: UnitOfWork, accounts: Sequence[bytes]) -> list[Home]:
    keys = [layout.scope_prefix(account) + layout.INFO for account in accounts]
    return [decode_home(value) for value in unit.tx.get_many(keys, snapshot=True) if value]


def unsettled_homes(database: Database) -> Iterator[Home]:
    """Those in a move or a replay."""
    for rows in all_rows(database, layout.UNSETTLED):
        accounts = [key[len(layout.UNSETTLED) :] for key, _ in rows]
        yield from database.view(lambda unit: read_homes(unit, accounts))  # noqa: B023


def left_out(database: Database) -> list[str]:
    """The accounts that a replay of the database's own topics has yet to restore."""
    return [
        home.account
        for home in unsettled_homes(database)
        if home.state == "replaying" and home.source == database.name
    ]
