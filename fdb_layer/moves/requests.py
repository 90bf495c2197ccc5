"""Asking for a move: it is noted in the account's home, where the mover finds it."""

from collections.abc import Sequence

from msgspec.structs import replace

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.arrivals import Arrival
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.meta import read_topology
from fairlane.fdb_layer.moves.history import set_home_and_index
from fairlane.schemas.erasures import counted_epoch
from fairlane.schemas.events import Move
from fairlane.schemas.homes import Home, MoveRequest
from fairlane.schemas.placement import target_shard
from fairlane.schemas.reports import PlannedMove
from fairlane.schemas.stamps import stamp_ms
from fairlane.schemas.topology import UNKNOWN, tier_of


def request_move(unit: UnitOfWork, event: Move, stamp: bytes) -> None:
    home = unit.account(layout.account_id(event.account)).known_home
    if event.epoch is not None:
        _force(unit, home, event)
        return
    if stamp <= home.last_move:
        return
    preferred = [home.at.shard, *([home.request.shard] if home.request else [])]
    topology = read_topology(unit.tx) or UNKNOWN
    shard = target_shard(unit.database.config, topology, event.account, event.to, preferred)
    home = replace(home, last_move=stamp)
    if shard != home.at.shard:
        if home.request and home.request.shard != shard:
            home = home.without_request("replaced", unit.now_ms)
        home = replace(home, request=MoveRequest(shard, event.force, stamp_ms(stamp)))
    elif event.force and home.state not in ("owner", "preparing"):
        home = _forced(unit, home)  # a move that waits behind this one still follows it
    else:
        state = "owner" if home.state == "preparing" else home.state
        home = replace(home.without_request("called_off", unit.now_ms), state=state, force=False)
    set_home_and_index(unit, home)


def _force(unit: UnitOfWork, home: Home, event: Move) -> None:
    """Force the one move that the event names, unless that has ended or been replaced."""

    def named(shard: str, epoch: int) -> bool:
        return event.epoch == counted_epoch(epoch) and event.to in (shard, tier_of(shard))

    if home.request and named(home.request.shard, home.at.epoch + 1):
        unit.set_home(replace(home, request=replace(home.request, force=True)))
    elif home.state in ("rehoming", "incoming", "replaying") and named(
        home.at.shard, home.at.epoch
    ):
        unit.set_home(_forced(unit, home))


def _forced(unit: UnitOfWork, home: Home) -> Home:
    """End the leases that have come along. Those that are still to come end as they arrive."""
    if home.state in ("incoming", "catching_up") and not home.force:
        unit.arrivals.append(Arrival(revoked=[layout.account_id(home.account)]))
    return replace(home, force=True)


def may_rebalance(home: Home, rested_ms: int) -> bool:
    """Not if it has moved since `rested_ms`, or been told to stay where it is."""
    return not home.unsettled and max(home.moved_ms, stamp_ms(home.last_move)) <= rested_ms


def request_planned_moves(unit: UnitOfWork, moves: Sequence[PlannedMove]) -> list[PlannedMove]:
    """Return those that still apply.

    They are not events and have no stamp, so an operator's `move` outranks them even if it was
    published first and is still in the log.
    """
    rested_ms = unit.now_ms - unit.database.config.rebalance.cool_down.ms
    unit.load_accounts(layout.account_id(move.account) for move in moves)
    topology, asked = read_topology(unit.tx) or UNKNOWN, []
    for move in moves:
        home = unit.account(layout.account_id(move.account)).home
        if home and not home.departed and home.at.shard == move.source:
            if may_rebalance(home, rested_ms) and topology.is_open(move.to):
                request = MoveRequest(move.to, force=False, asked_ms=unit.now_ms)
                home = unit.set_home(replace(home, request=request))
            if home.request and home.request.shard == move.to:
                asked.append(move)
    return asked
