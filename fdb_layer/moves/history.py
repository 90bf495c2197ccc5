"""Ended moves. Each account's are in its home, and an index finds the database's latest."""

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.moves.homes import read_homes
from fairlane.schemas.homes import Home, PastMove

_INDEXED_MS = 30 * 86_400_000


def set_home_and_index(unit: UnitOfWork, home: Home) -> None:
    """Store a home whose history may have gained an ended move."""
    account = layout.account_id(home.account)
    unit.set_home(home)
    if ended_ms := max((move.ended_ms for move in home.history), default=0):
        unit.tx.set(layout.ENDED_MOVES + layout.time(ended_ms) + account, b"")
        oldest = layout.time(max(0, unit.now_ms - _INDEXED_MS))
        unit.tx.clear_range(layout.ENDED_MOVES, layout.ENDED_MOVES + oldest)


def latest_moves(unit: UnitOfWork, limit: int) -> list[tuple[str, PastMove]]:
    """The ended moves of the accounts that had the last `limit`, each with its account."""
    rows = unit.tx.scan(layout.under(layout.ENDED_MOVES, limit)._replace(reverse=True))
    homes = read_homes(unit, list({key[-layout.ACCOUNT_BYTES :] for key, _ in rows}))
    return [(home.account, move) for home in homes for move in home.history if move.ended_ms]
