"""The destination's side of a move: applying the messages on the `moves` topic."""

from msgspec.structs import replace

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.intake import arrive
from fairlane.fdb_layer.landing import hand_over
from fairlane.fdb_layer.moves.erasures import accepts_epoch, keep_for_successor
from fairlane.fdb_layer.moves.history import set_home_and_index
from fairlane.fdb_layer.moves.transfers import read_transfer, write_transfer
from fairlane.schemas.homes import Home
from fairlane.schemas.messages import Fence, MoveBatch, Receipt


def take_move_batch(unit: UnitOfWork, batch: MoveBatch) -> Receipt | None:
    """Return what to tell the source once this has committed. With nothing, it will send again."""
    if not accepts_epoch(unit, layout.account_id(batch.account), batch.to.epoch):
        return None
    home = unit.account(layout.account_id(batch.account)).home
    home = home or unit.set_home(Home(batch.account, "gone", batch.origin, since=0))
    if home.at.epoch < batch.to.epoch:
        if home.state != "gone":
            return None  # its last stay here is still being cleared away
        if batch.switched:
            home = arrive(unit, batch.account, batch.to)
        else:
            hand_over(unit, [], batch.parts)
    elif home.state == "replaying":
        return None
    arriving = home.state == "incoming" and home.at == batch.to
    if arriving and not batch.switched:
        # These markers were sent before the switch. After a replay they can arrive later than the
        # forwarded event that made the account `incoming`.
        hand_over(unit, [], batch.parts)
    elif arriving and _is_next(unit, batch):
        _unpack(unit, home, batch)
    return Receipt(batch.account, batch.transfer, batch.sequence)


def take_receipt(unit: UnitOfWork, receipt: Receipt) -> None:
    account = unit.account(layout.account_id(receipt.account))
    transfer = read_transfer(unit, account.id)
    if not transfer or not transfer.sent_ms:
        return
    if (transfer.id, transfer.sequence) == (receipt.transfer, receipt.sequence):
        transfer.received = True
        write_transfer(unit, account.id, transfer)
        unit.tx.add(layout.MOVE_SIGNAL, 1)


def take_fence(unit: UnitOfWork, fence: Fence) -> None:
    home = unit.account(layout.account_id(fence.account)).home
    gone = Home(fence.account, "gone", fence.to, 0, source=unit.database.name)
    if not accepts_epoch(unit, layout.account_id(fence.account), fence.to.epoch):
        keep_for_successor(unit, gone)
        return
    if home is None:
        unit.set_home(gone)
        return
    # Compare with the epoch at which the account came here. A later move may have raised the
    # home's epoch without reaching the log, and the replay that sent the fence never saw that.
    epoch = home.at.epoch if home.vacated else home.since
    if epoch < fence.to.epoch or (home.at == fence.to and home.state == "gone"):
        unit.set_home(
            Home(fence.account, "fenced", fence.to, home.since, source=unit.database.name)
        )


def _is_next(unit: UnitOfWork, batch: MoveBatch) -> bool:
    key = layout.LAST_BATCH + layout.account_id(batch.account)
    last, this = unit.tx.get(key) or b"", batch.transfer + batch.sequence.to_bytes(8)
    if last.startswith(batch.transfer) and last >= this:
        return False
    if batch.final:
        unit.tx.clear(key)
    else:
        unit.tx.set(key, this)
    return True


def _unpack(unit: UnitOfWork, home: Home, batch: MoveBatch) -> None:
    done = () if batch.awaited is None else sorted({*(home.awaited or ())} - {*batch.awaited})
    copying = dict.fromkeys(done, False)
    parts, force = [*batch.leased, *batch.parts], home.force
    copying |= {layout.function_id(x.name): not x.last for x in parts}
    if batch.last_move > home.last_move:
        home = replace(home.without_request("replaced", unit.now_ms), last_move=batch.last_move)
    if batch.final:
        # Not `owner` yet: its last items are among the arrivals, which news of a home overtakes.
        home = home.arrived(unit.now_ms, batch.history)
        set_home_and_index(unit, replace(home, state="catching_up", source=None, awaited=None))
    else:
        unit.set_home(replace(home, source=batch.origin.database, awaited=batch.awaited))
    first, account = len(unit.arrivals), layout.account_id(batch.account)
    hand_over(unit, batch.rules, parts, copying=copying)
    leases = dict(batch.leases)
    for arrival in unit.arrivals[first:] if leases else ():
        identities = (
            layout.function_id(part.name) + layout.digest(copy.record.id)
            for part in arrival.parts
            for copy in part.copies
        )
        arrival.leases = {x: leases.pop(x) for x in identities if x in leases}
        arrival.awaiting = {account: True}
    unit.arrivals[-1].in_order = [layout.function_id(x.name) for x in parts if x.in_order]
    unit.arrivals[-1].awaiting = {account: bool(batch.running)}
    unit.arrivals[-1].revoked = [account] if force and batch.leases else []
