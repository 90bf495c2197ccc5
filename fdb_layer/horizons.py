"""Horizons: times before which no event is still to be applied, so that older markers can go."""

from contextlib import suppress

import msgspec
from msgspec import Struct

from fairlane.fdb_layer import held, layout
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.fdb_layer.meta import read_cursors, require_ready
from fairlane.schemas.decoding import decode_json
from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.events import LAST_MS
from fairlane.schemas.messages import HeldEvent, pack
from fairlane.schemas.stamps import Cursors, stamp_ms

_STORED_ACCOUNTS = 2_000  # so that a horizon fits a row
_HELD_ROWS = 200

_SNAPSHOT = layout.HORIZONS + b"snapshot"
_PEERS = layout.HORIZONS + b"database/"


class _Addressed(Struct):
    """All that is assumed of an event from a later release."""

    account: str


class Horizon(Struct, array_like=True):
    """One time for everyone, and earlier ones for the accounts that have an event waiting."""

    everyone_ms: int = LAST_MS
    accounts: dict[bytes, int] = {}

    def of(self, account: bytes) -> int:
        return min(self.everyone_ms, self.accounts.get(account, LAST_MS))

    def wait_for(self, account: bytes, time_ms: int) -> None:
        self.accounts[account] = min(time_ms, self.accounts.get(account, LAST_MS))

    def wait_for_held(self, event: HeldEvent) -> None:
        with suppress(InvalidInput):  # an event that names no account can meet no marker
            account = decode_json(event.text, _Addressed).account
            self.wait_for(layout.account_id(account), stamp_ms(event.stamp))

    def include(self, other: "Horizon") -> None:
        self.everyone_ms = min(self.everyone_ms, other.everyone_ms)
        for account, time_ms in other.accounts.items():
            self.wait_for(account, time_ms)

    def shortened(self) -> "Horizon":
        """No later for any account, and small enough to store."""
        oldest = sorted(self.accounts.items(), key=lambda pair: pair[1])
        rest = (time_ms for _, time_ms in oldest[_STORED_ACCOUNTS:])
        return Horizon(min([self.everyone_ms, *rest]), dict(oldest[:_STORED_ACCOUNTS]))


class Position(Struct, array_like=True):
    """Of a database's events before `cursors`, only those that `horizon` covers can still act."""

    cursors: Cursors = {}
    horizon: Horizon = msgspec.field(default_factory=Horizon)
    lasting: bool = True  # False while a snapshot is being taken, whose held events are not known


_decode_horizon = msgspec.msgpack.Decoder(Horizon).decode
_decode_position = msgspec.msgpack.Decoder(Position).decode


def read_position(tx: Transaction, database: str) -> Position:
    """Not yet complete: `include_held` must follow."""
    status = require_ready(tx, database)
    stored = tx.get(_SNAPSHOT, snapshot=True)
    horizon = _decode_horizon(stored) if stored else Horizon()
    if not stored and status.snapshot_held_ms is not None:
        horizon.everyone_ms = status.snapshot_held_ms
    lasting = status.snapshot_started_ms <= status.snapshot_done_ms
    return Position(read_cursors(tx), horizon, lasting)


def include_held(tx: Transaction, horizon: Horizon, begin: bytes) -> bytes:
    """Take in a page of held events. Return where the next begins, or nothing after the last."""
    page = held.read_held(tx, b"", _HELD_ROWS, begin)
    for _, event in page:
        horizon.wait_for_held(event)
    return layout.end_of(page[-1][0]) if page else b""


def write_snapshot_horizon(tx: Transaction, horizon: Horizon) -> None:
    """Of the held events in the last snapshot, which a replay would hold and forward again."""
    tx.set(_SNAPSHOT, pack(horizon.shortened()))


def read_peer(tx: Transaction, peer: str) -> Position:
    """Where another database was when it last answered this one's sweeper."""
    stored = tx.get(_PEERS + peer.encode(), snapshot=True)
    return _decode_position(stored) if stored else Position()


def write_peer(tx: Transaction, peer: str, position: Position) -> None:
    tx.set(_PEERS + peer.encode(), pack(Position(position.cursors, position.horizon.shortened())))
