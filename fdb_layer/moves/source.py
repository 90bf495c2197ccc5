"""The state machine of a move, as its source takes it one transaction at a time."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.moves import erasures, transfers
from fairlane.fdb_layer.moves.history import set_home_and_index
from fairlane.fdb_layer.moves.leases import has_leases, pack_leases
from fairlane.fdb_layer.moves.transfers import Transfer
from fairlane.fdb_layer.receipts import keep_receipts_of
from fairlane.fdb_layer.rosters import is_any_listed
from fairlane.schemas.homes import Home
from fairlane.schemas.messages import PART_BYTES, MoveBatch, pack
from fairlane.schemas.routes import Assignment

# A batch is sent again only in case it or its receipt was never published.
_RESEND_MS = 2_000
_MAX_RESEND_MS = 30_000

_FILED = b"filed"


class Step(NamedTuple):
    busy: bool = False  # whether another step would do more right now
    awaits_owner: bool = False  # or would after its next round
    batch: MoveBatch | None = None  # to be published
    announce: Assignment | None = None  # to be given to the metadata service
    later_than: bytes = b""  # an erase's stamp: the events after it are to be held again
    erased: bool = False  # the account has gone for good


def advance(unit: UnitOfWork, account: bytes) -> Step:
    """Only once the owner has learned of the home as it stands."""
    home = unit.account(account).known_home
    if home.request and home.state in ("owner", "preparing"):
        database = unit.database.config.shards().get(home.request.shard)
        if database is None:  # the shard has left the configuration
            abandoned = home.without_request("abandoned", unit.now_ms)
            set_home_and_index(unit, replace(abandoned, state="owner"))
            return Step()
        to = Assignment(home.request.shard, database, home.at.epoch + 1)
        if database == unit.database.name:
            _switch(unit, replace(home, state="rehoming"), to)
        elif home.state == "owner":
            unit.set_home(replace(home, state="preparing"))
        else:
            return _with_transfer(unit, home, to, _prepare)
        return Step(busy=True)
    if home.state == "gone":  # since it was listed
        return Step()
    if home.departed and (
        is_any_listed(unit.tx, layout.LEASES, account) or not _is_filed(unit, account)
    ):
        # An erase waits for a job that has overtaken it, however long that runs.
        return Step(awaits_owner=home.state == "leaving")
    if home.state == "fenced":
        return _remove(unit, home)
    if home.state not in ("rehoming", "leaving"):
        return Step()
    return _with_transfer(unit, home, home.at, _rehome if home.state == "rehoming" else _leave)


def note_announced(unit: UnitOfWork, account: bytes, at: Assignment) -> None:
    transfer = transfers.read_transfer(unit, account)
    if transfer and transfer.to == at:
        transfer.announced = True
        transfers.write_transfer(unit, account, transfer)


def resend_now(unit: UnitOfWork, account: bytes) -> None:
    """For a batch that is known not to have been published."""
    if transfer := transfers.read_transfer(unit, account):
        transfer.resend_ms = 0
        transfers.write_transfer(unit, account, transfer)


def _is_filed(unit: UnitOfWork, account: bytes) -> bool:
    """Whether the owner has filed all its items. That then holds until its home changes."""
    tx = unit.tx
    if tx.get(layout.UNSETTLED + account) == _FILED:
        return True
    if is_any_listed(tx, layout.PENDING, account):
        return False
    tx.set(layout.UNSETTLED + account, _FILED)
    return True


def _with_transfer(
    unit: UnitOfWork, home: Home, to: Assignment, work: Callable[[UnitOfWork, Home, Transfer], Step]
) -> Step:
    account = unit.account(layout.account_id(home.account))
    transfer = transfers.read_transfer(unit, account.id)
    before = pack(transfer)
    if transfer is None or transfer.to != to:
        transfer = Transfer(to, unit.database.rng.randbytes(8))
    step = work(unit, home, transfer)
    if account.known_home.unsettled and pack(transfer) != before:
        transfers.write_transfer(unit, account.id, transfer)
    if account.known_home.at == to and not transfer.announced:
        return step._replace(announce=to)
    return step


def _switch(unit: UnitOfWork, home: Home, to: Assignment) -> None:
    force = home.request is not None and home.request.force
    home = home.without_request("completed", ended_ms=0)
    unit.set_home(replace(home, at=to, force=force, moved_ms=unit.now_ms))


def _rehome(unit: UnitOfWork, home: Home, transfer: Transfer) -> Step:
    """One owner has both shards, so nothing is left to do but to tell the metadata."""
    if transfer.announced:
        set_home_and_index(unit, replace(home.arrived(unit.now_ms), state="owner"))
    return Step()


def _prepare(unit: UnitOfWork, home: Home, transfer: Transfer) -> Step:
    if transfer.received:
        _act_on_receipt(unit, transfer)
    if transfer.passed:
        # Filing them afterwards would lengthen the pause.
        if not _is_filed(unit, account := layout.account_id(home.account)):
            return Step(awaits_owner=True)
        transfer.passed, transfer.resend_ms, transfer.in_order = False, 0, True
        _switch(unit, replace(home, state="leaving"), transfer.to)
        unit.tx.set(layout.UNSETTLED + account, _FILED)
        return Step(busy=True)
    if transfer.sent_ms and unit.now_ms < transfer.resend_ms:
        return Step()
    batch = _empty_batch(unit, home, transfer)
    transfers.pack_markers(unit, layout.account_id(home.account), transfer, batch)
    # The last is sent even if empty: its receipt is the destination's consent.
    if transfer.next_cursor is not None and not batch.parts:
        transfer.cursor, transfer.sent_ms = transfer.next_cursor, 0
        return Step(busy=True)
    return _send(unit, transfer, batch)


def _leave(unit: UnitOfWork, home: Home, transfer: Transfer) -> Step:
    account = unit.account(layout.account_id(home.account))
    if transfer.received and transfer.final:
        if transfer.announced:
            unit.set_home(replace(home, state="gone", force=False))
        return Step()
    if transfer.received:
        _act_on_receipt(unit, transfer)
    if transfer.sent_ms and unit.now_ms < transfer.resend_ms:
        return Step()
    batch = _empty_batch(unit, home, transfer)
    batch.switched, batch.last_move = True, home.last_move
    # Settings, then leases, then the rest. The first batch of most accounts has some of each.
    transfer.next_cursor = None
    if not transfer.passed:
        transfers.pack_rules(unit, account.id, transfer, batch)
    room = PART_BYTES - len(pack(batch.rules))
    if transfer.next_cursor is None:
        transfer.leases_end, room = pack_leases(unit.tx, account.id, batch, room)
    batch.running = int(has_leases(unit.tx, account.id, transfer.leases_end))
    if transfer.next_cursor is None and not batch.running:
        transfers.pack_functions(unit, account.id, transfer, batch, room)
    if batch.final:
        batch.history = home.history
    return _send(unit, transfer, batch)


def _empty_batch(unit: UnitOfWork, home: Home, transfer: Transfer) -> MoveBatch:
    transfer.covered, transfer.leases_end = [], b""
    origin = Assignment(home.at.shard, unit.database.name, transfer.to.epoch - 1)
    return MoveBatch(home.account, origin, transfer.to, transfer.id, transfer.sequence + 1)


def _send(unit: UnitOfWork, transfer: Transfer, batch: MoveBatch) -> Step:
    transfer.sent_ms = transfer.sent_ms or unit.now_ms
    waited_ms = unit.now_ms - transfer.sent_ms
    transfer.resend_ms = unit.now_ms + min(_MAX_RESEND_MS, _RESEND_MS + waited_ms)
    transfer.sequence, transfer.final = batch.sequence, batch.final
    keep_receipts_of(unit.tx, unit.now_ms, batch.parts)
    transfer.records = sum(len(part.copies) for part in batch.parts)
    return Step(batch=batch)


def _act_on_receipt(unit: UnitOfWork, transfer: Transfer) -> None:
    transfers.remove_covered(unit, transfer)
    if end := transfer.leases_end:
        unit.tx.clear_range(end[: len(layout.MOVED_LEASES) + layout.ACCOUNT_BYTES], end)
    transfer.cursor = transfer.next_cursor or b""
    transfer.passed |= not transfer.cursor.startswith((layout.RECORDS, layout.ENVIRONMENTS))
    transfer.copied += transfer.records
    transfer.received, transfer.sent_ms, transfer.covered = False, 0, []


def _remove(unit: UnitOfWork, home: Home) -> Step:
    account = layout.account_id(home.account)
    if unit.account(account).being_erased and (stamp := erasures.awaited_events(unit, account)):
        return Step(busy=True, later_than=stamp)
    functions, following = transfers.function_page(unit, account, b"")
    for function in functions:
        transfers.remove_function(unit, function.id)
    if not unit.account(account).being_erased:
        if not following:
            unit.set_home(replace(home, state="gone"))
    elif not functions:
        erasures.remove_rest(unit, account)
        return Step(busy=True, erased=True)
    return Step(busy=True)
