"""Leasing items straight from the inbox, into grants that many accounts share."""

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.inbox import revisions
from fairlane.fdb_layer.inbox.filing import FILED_ITEMS, file_entries
from fairlane.fdb_layer.inbox.limits import FunctionLimits
from fairlane.fdb_layer.inbox.rows import Holder, SharedItem, Terms, in_bodies
from fairlane.fdb_layer.queue.grants import (
    NO_FUNCTION,
    Grant,
    as_grants,
    expiry_key,
    shared_grant_id,
)
from fairlane.fdb_layer.queue.scope import UNLIMITED
from fairlane.fdb_layer.queue.visits import SHORT_LEASE_MS, Claim, Visit

# A lease that lasts longer gets a grant of its own, so that shared grants stay few.
_LONGEST_SHARED_MS = 10_000


def lease_entries(unit: UnitOfWork, request: Claim) -> list[Visit]:
    """Lease the wanted entries that may start. The others go to their queues, to wait there."""
    entries = [entry for want in request.wants for entry in want.entries]
    if not entries:
        return []
    functions = FunctionLimits(unit, entries)
    # An account's entries may have different revisions, and any of them may be the current one.
    limited = functions.accounts | {
        entry.identity[: layout.ACCOUNT_BYTES]: None
        for entry in entries
        if entry.terms.concurrency is not None or entry.terms.throttled
    }
    unit.load_accounts(
        entry.identity[: layout.ACCOUNT_BYTES] for entry in entries if entry.terms.throttled
    )
    counted = [node for node in limited if node not in unit.accounts]
    row, *loads = unit.inbox.load(
        (entry.row for entry in entries),
        [layout.REVISIONS, *(layout.ACCOUNTS + node + layout.LOAD for node in counted)],
    )
    running = {
        node: int.from_bytes((load or b"")[:8], "little", signed=True)
        for node, load in zip(counted, loads, strict=True)
    }
    functions.load(lambda node: running[node] if node in running else unit.accounts[node].running)
    started: dict[bytes, int] = {}
    leased, blocked, unused = [], [], []
    for entry in filter(unit.inbox.has, entries):
        node, terms = entry.identity[: layout.ACCOUNT_BYTES], entry.terms
        count = started.get(node, 0)
        total = unit.total_limits.of(unit.defaults, terms.shard, entry.name.function)
        if total and not total.room():
            unused.append(entry)  # a total is waited for in the service's memory
        elif (
            terms.revision == revisions.of(row, node)
            and entry.item.due_ms <= unit.now_ms
            and count < _room(unit, node, terms, running)
            and functions.take(entry)
        ):
            started[node] = count + 1
            unit.inbox.remove(entry)
            entry.total = total.take(1) if total else b""
            leased.append(entry)
        else:
            blocked.append(entry)
    for node, count in started.items():
        _start(unit, node, count, node in limited)
    functions.spend()
    file_entries(unit, blocked[:FILED_ITEMS])
    visits = {
        want.function: Visit(want.function, untouched=True)
        for want in request.wants
        if want.entries
    }
    for entry in leased:
        visit = visits[entry.function]
        visit.name, visit.account_weight = entry.name, entry.terms.weight
        visit.max_attempts = entry.max_attempts
    for entry in unused + blocked[FILED_ITEMS:]:
        visit = visits[entry.function]
        visit.unused = [*visit.unused, entry]
    claimed = layout.SHARED_GRANTS + request.id
    unit.tx.conflict(claimed, layout.end_of(claimed))  # see `claim.granted`
    for reference, grant in _grant(unit, request, leased).items():
        visits[reference[: layout.FUNCTION_BYTES]].grants[reference] = grant
    return list(visits.values())


def _room(unit: UnitOfWork, node: bytes, terms: Terms, running: dict[bytes, int]) -> int:
    if node in unit.accounts:
        return unit.accounts[node].room()
    return UNLIMITED if terms.concurrency is None else terms.concurrency - running[node]


def _start(unit: UnitOfWork, node: bytes, count: int, limited: bool) -> None:
    tx, prefix = unit.tx, layout.ACCOUNTS + node
    if node in unit.accounts:
        revisions.guard(tx, node)
        unit.accounts[node].start(count)
        if limited:
            unit.accounts[node].exclude_other_leases()
        return
    # This one range covers the revision's guard and the key on which limited leases conflict.
    tx.conflict(prefix + layout.BUCKET, prefix + layout.LOAD)
    if limited:
        tx.abort_readers(prefix + layout.BUCKET)
    tx.add(prefix + layout.LOAD, count, 24)


def _grant(unit: UnitOfWork, request: Claim, entries: list[SharedItem]) -> dict[bytes, Grant]:
    until_ms = unit.now_ms + min(request.ttl_ms, _LONGEST_SHARED_MS)
    grants: dict[bytes, Grant] = {}
    for number, (packed, members, _) in enumerate(in_bodies(entries)):
        grant_id = shared_grant_id(request.id, number)
        expiry = expiry_key(until_ms, NO_FUNCTION + grant_id)
        holder = Holder(request.executor, unit.now_ms, request.ttl_ms, request.runs_alone, expiry)
        unit.shared_grants.add(grant_id, packed, holder)
        grants |= as_grants(grant_id, holder, members)
    unit.wake_scanners |= bool(grants) and request.ttl_ms < SHORT_LEASE_MS
    return grants
