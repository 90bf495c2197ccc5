"""Taking back leases that have run out, and those that a move or a replay revokes."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import islice

from fairlane.dequeue.scheduler.results import REVOKED, end_leases
from fairlane.dequeue.scheduler.scopes import Account, Running
from fairlane.dequeue.scheduler.state import State
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.rosters import ID_BYTES, Roster
from fairlane.schemas.erasures import base_after
from fairlane.schemas.events import LAST_MS

_MOST_LEASES = 100  # of one round
_SPARE_GRANTS = 1_000

# When a lease may be taken back, given its expiry and its length. An outage puts that off.
Deadline = Callable[[int, int], int]


def expire(state: State, deadline: Deadline) -> None:
    heap, expired = state.expiries, list[Running]()
    later = {}
    while heap and heap[0][0] <= state.now_ms and len(expired) < _MOST_LEASES:
        grant = state.grants.get(heappop(heap)[1])
        if grant is None or grant.id in later:
            continue
        later[grant.id] = LAST_MS
        for lease in leases_of(state, grant):
            at_ms = deadline(lease.terms.expires_ms, lease.terms.ttl_ms)
            if at_ms <= state.now_ms and len(expired) < _MOST_LEASES:
                expired.append(lease)
            else:
                later[grant.id] = min(at_ms, later[grant.id])
    for grant_id, at_ms in later.items():
        heappush(heap, (at_ms, grant_id))
    if expired:
        end_leases(state, expired, None)
        state.expired += len(expired)
    if len(heap) > 2 * len(state.grants) + _SPARE_GRANTS:
        heap[:] = sorted(each for each in heap if each[1] in state.grants)


def next_expiry_ms(state: State) -> int | None:
    heap = state.expiries
    while heap and heap[0][1] not in state.grants:
        heappop(heap)
    return heap[0][0] if heap else None


def revoke(state: State, account: Account) -> None:
    """Have its leases taken back, at no cost to their items. If it lives here, those it brought.

    An item that has overtaken its account's erase runs to its end, or it would run twice.
    """
    home = account.home
    spared = account.erased if home and home.at.epoch < base_after(account.erased) else b"\xff"
    for function in account.functions.values():
        state.revoking |= {
            lease: None
            for lease in function.leases.values()
            if lease.entry.item.stamp <= spared and (account.away or len(lease.grant.id) > ID_BYTES)
        }


def revoke_some(state: State) -> None:
    if leases := list(islice(state.revoking, _MOST_LEASES)):
        for lease in leases:
            del state.revoking[lease]
        end_leases(state, leases, REVOKED)


def leases_of(state: State, grant: Roster) -> list[Running]:
    functions = state.functions
    return [functions[x[: layout.FUNCTION_BYTES]].leases[x] for _, x in grant.present()]
