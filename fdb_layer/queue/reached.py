"""The limits that a claim has used up, found from what it had read anyway."""

from collections import Counter
from collections.abc import Iterator

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.queue.scope import Scope
from fairlane.fdb_layer.queue.visits import Visit
from fairlane.schemas.topology import tier_of


def limits_used_up(unit: UnitOfWork, visit: Visit) -> list[tuple[Scope, int]]:
    """Scopes that have no room left after the visit, each with how many items it started."""
    return [(scope, starts) for scope, starts in _limited(unit, visit) if scope.room() == 0]


def _limited(unit: UnitOfWork, visit: Visit) -> Iterator[tuple[Scope, int]]:
    if visit.name is None or not visit.grants:
        return
    starts = sum(len(grant.leases) for grant in visit.grants.values())
    if account := unit.accounts.get(visit.function[: layout.ACCOUNT_BYTES]):
        yield account, starts
    totals = [
        x for x in unit.total_limits.loaded.values() if x.name.function == visit.name.function
    ]
    # An item of the inbox is leased without reading its account, and so without knowing its tier.
    tier = tier_of(account.known_home.at.shard) if account else None
    yield from ((total, starts) for total in totals if tier in (None, total.name.tier))
    function = unit.functions.get(visit.function)
    if function is None or not function.queued:
        return
    yield function, starts
    if function.limits_keys or function.settings.key_throttle:
        keys = Counter(x.item.key for grant in visit.grants.values() for x in grant.leases.values())
        for key, count in keys.items():
            queue = function.key_queues.get(layout.key_queue_id(function.id, key or ""))
            if queue and any(front.most for front in queue.fronts.values()):
                yield queue, count
