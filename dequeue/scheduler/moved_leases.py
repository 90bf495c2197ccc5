"""Leases that go along with their account: to another database, or to another tier of this one.

The source turns each into a waiting item and a row with its terms, which the mover sends ahead of
all else. The destination leases nothing of the account until it has them all.
"""

from collections.abc import Mapping
from heapq import heappush

from fairlane.dequeue.scheduler.filing import dequeue, enqueue
from fairlane.dequeue.scheduler.items import (
    current_copies,
    place_item,
    store_terms,
    take_out_early,
    write_record,
)
from fairlane.dequeue.scheduler.recovery import restore_lease
from fairlane.dequeue.scheduler.results import MOVING, free_slots
from fairlane.dequeue.scheduler.scopes import Account, Function, Running
from fairlane.dequeue.scheduler.state import State
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.records import store_payload
from fairlane.fdb_layer.rosters import ID_BYTES, MovedLease, Roster, decode_moved_lease
from fairlane.schemas.messages import pack
from fairlane.schemas.records import Copy, FunctionName, Record


def give_up_lease(state: State, function: Function, lease: Running) -> None:
    """It does not end, so the new database is the one to count it and its time."""
    entry = lease.entry
    moved = MovedLease(lease.grant.id[:ID_BYTES], lease.holder, lease.terms)
    state.tx.set(layout.MOVED_LEASES + entry.identity, pack(moved))
    free_slots(state, function, lease, MOVING)
    entry.waits, entry.filed = True, False
    enqueue(state, function, entry)


def adopt_leases(
    state: State, copies: Mapping[FunctionName, list[Copy]], leases: Mapping[bytes, bytes]
) -> None:
    """Of these copies, which are to be merged next. It adds what was known here before them."""
    stored = current_copies(state, leases)
    grants: dict[bytes, Roster] = {}
    for name, own in copies.items():
        function = state.named(name)
        for identity, copy in {function.id + layout.digest(x.record.id): x for x in own}.items():
            if identity not in leases or identity in function.leases:
                continue
            if old := stored.get(identity):
                if _has_ended(old.record, copy.record):
                    continue
                take_out_early(state, function, identity, old)
            moved = decode_moved_lease(leases[identity])
            if (grant := grants.get(moved.grant)) is None:
                # A grant may come in parts, and may return to the database that made it.
                grant_id = moved.grant + b"+" + state.rng.randbytes(8)
                grant = grants[moved.grant] = Roster(grant_id, moved.holder)
            _adopt(state, function, identity, copy, grant, moved)
            own += [old] if old else []


def await_leases(state: State, account: Account, awaiting: bool) -> None:
    if account.leases_awaited is not awaiting and not account.away:
        account.leases_awaited, state.touched_accounts[account] = awaiting, None
        state.tx.set(layout.ACCOUNTS + account.id + layout.LEASES_AWAITED, bytes([awaiting]))


def follow_tier(state: State, account: Account) -> None:
    """Count its leases under the totals of the tier that it is on."""
    for function in account.functions.values():
        for lease in function.leases.values():
            if lease.total != function.total:
                state.count_running(lease.total, -1)
                state.count_running(function.total, 1)
                lease.total, state.rosters[lease.grant] = function.total, None
                lease.grant.change_tier(lease.slot, function.total.tier)


def _has_ended(ours: Record, theirs: Record) -> bool:
    """Whether an earlier sending of the batch has brought the lease, which has ended since."""
    item, own, history = theirs.item, ours.item, ours.history
    if item is None:
        return True
    # An item that has not run here is only a repeat, even with the same stamp.
    if own and own.stamp == item.stamp and own.revision > item.revision:
        return True
    if own and own.stamp < item.stamp and own.revision:
        return True
    return history is not None and (history.stamp, history.revision) > (item.stamp, item.revision)


def _adopt(
    state: State, function: Function, identity: bytes, copy: Copy, grant: Roster, moved: MovedLease
) -> None:
    record, terms = copy.record, moved.terms
    assert record.item and copy.data is not None
    state.unsure.add(identity)
    data = store_payload(state.tx, function.id, record.item, copy.data)
    write_record(state, function, identity, record, data)
    place_item(state, function, identity, record, data)
    entry = function.waiting[identity]
    dequeue(state, function.queues[entry.queue], [entry])
    # Its holder could not renew it on the way.
    terms.expires_ms = max(terms.expires_ms, state.now_ms + terms.ttl_ms)
    slot = grant.add(identity)
    grant.tiers.append(function.total.tier)
    grant.terms[slot] = terms
    restore_lease(state, function, entry, grant, slot)
    store_terms(state, function.leases[identity])
    heappush(state.expiries, (terms.expires_ms, grant.id))
