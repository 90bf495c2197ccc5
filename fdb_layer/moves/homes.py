"""Reading many accounts' homes."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.arrivals import read_applied, read_sequence
from fairlane.fdb_layer.aside import read_faults
from fairlane.fdb_layer.database import Database, UnitOfWork, all_rows
from fairlane.fdb_layer.homes import decode_home
from fairlane.schemas.homes import Home

T = TypeVar("T")

_PAGE_ACCOUNTS = 100


class KnownHomes:
    """Tells which homes the owner has learned of, with all that was handed to it before them."""

    def __init__(self, database: Database) -> None:
        self._engine = database.engine
        # By account: its last home, and the arrivals' sequence number from just after that.
        self._seen: dict[str, tuple[Home, int]] = {}

    def among(self, homes: Sequence[Home]) -> list[Home]:
        """Of homes that have just been read. It forgets any other."""
        seen, self._seen = self._seen, {}
        if not homes:
            return []
        sequence, applied, aside = self._engine.read(
            lambda tx: (read_sequence(tx), read_applied(tx), read_faults(tx))
        )
        homes = [home for home in homes if layout.account_id(home.account) not in aside]
        for home in homes:
            old, since = seen.get(home.account, (None, 0))
            # A database that has been rebuilt counts from 0 again.
            self._seen[home.account] = home, min(since, sequence) if old == home else sequence
        return [home for home in homes if self._seen[home.account][1] <= applied]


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
