"""Plans moves from the load that is measured over a window."""

import time

from fairlane._operations.fanout import Fanout
from fairlane.dequeue.maintenance.rebalancer import Meter, plan, shard_loads, start_moves
from fairlane.schemas.reports import RebalancePlan


def rebalance(fanout: Fanout, apply: bool, window: float) -> RebalancePlan:
    backend = fanout.backend
    meters = {name: Meter(database) for name, database in backend.databases.items()}
    if window:
        fanout.each(lambda database: meters[database.name].read())
        time.sleep(window)
    measured = fanout.each(lambda database: meters[database.name].read())
    loads = [load for own in measured.values() for load in own]
    moves = plan(backend.config, loads)
    if apply:
        moves = start_moves(backend, moves)
    return RebalancePlan(
        shards=shard_loads(backend.config, loads),
        moves=moves,
        applied=apply,
        unreachable=list(fanout.errors),
    )
