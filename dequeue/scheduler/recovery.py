"""Loading what an earlier owner had in memory. Everything else is read when it is needed."""

from collections.abc import Sequence
from heapq import heappush

from msgspec.structs import replace

from fairlane.dequeue.scheduler.aside import without_aside
from fairlane.dequeue.scheduler.aside_leases import note_leases
from fairlane.dequeue.scheduler.filing import enqueue
from fairlane.dequeue.scheduler.groups.cancelling import find_cancels
from fairlane.dequeue.scheduler.leasing import first_terms
from fairlane.dequeue.scheduler.max_queued import start_review
from fairlane.dequeue.scheduler.queues import Entry, new_entry
from fairlane.dequeue.scheduler.scopes import Function, Running
from fairlane.dequeue.scheduler.state import State
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.aside import LONGEST_RETRY_MS, read_faults
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.fdb_layer.full_accounts import read_full
from fairlane.fdb_layer.outbox import last_name
from fairlane.fdb_layer.queues import pointer_prefixes
from fairlane.fdb_layer.records import read_copies
from fairlane.fdb_layer.rosters import Roster, read_rosters
from fairlane.schemas.defaults import TierFunction
from fairlane.schemas.stamps import CLOCK_STEP_MS

_PAGE_ITEMS = 2_000


def recover(state: State) -> None:
    latest_ms = state.now_ms + LONGEST_RETRY_MS  # the clock may have stepped back
    state.aside = {
        node: replace(fault, retry_ms=min(fault.retry_ms, latest_ms))
        for node, fault in read_faults(state.tx).items()
    }
    rosters = all_rosters(state.tx)
    if state.aside:
        note_leases(state, rosters)
        rosters = without_aside(state, rosters)
    recover_from(state, rosters)


def all_rosters(tx: Transaction) -> list[Roster]:
    return read_rosters(tx, layout.LEASES) + read_rosters(tx, layout.PENDING)


def recover_from(state: State, rosters: Sequence[Roster]) -> None:
    tx = state.tx
    restore(state, rosters)
    find_cancels(state)
    state.unread = dict.fromkeys(pointer_prefixes(tx), b"")
    state.full = {node: limit for node, (_, limit) in read_full(tx).items()}
    state.outbox_name = last_name(tx)
    state.loaded_ms = state.tidied_ms = state.now_ms
    start_review(state)


def restore(state: State, rosters: Sequence[Roster], prefix: bytes = b"") -> None:
    """Put these rosters' items, or those of one account or function, in memory. Writes nothing."""
    members = [(roster, *member) for roster in rosters for member in roster.present(prefix)]
    for start in range(0, len(members), _PAGE_ITEMS):
        page = members[start : start + _PAGE_ITEMS]
        copies = read_copies(state.tx, [identity for _, _, identity in page])
        entries = {x: new_entry(x, copy.record, copy.data) for x, copy in copies.items()}
        state.load_functions(identity[: layout.FUNCTION_BYTES] for _, _, identity in page)
        state.load_queues(entry.queue for entry in entries.values())
        for roster, slot, identity in page:
            function = state.functions[identity[: layout.FUNCTION_BYTES]]
            entry = _listed(function, entries.get(identity))
            if roster.holder:
                restore_lease(state, function, entry, roster, slot)
            else:
                entry.roster, entry.slot = roster, slot
                state.pending[roster] = state.now_ms
                enqueue(state, function, entry)


def _listed(function: Function, entry: Entry | None) -> Entry:
    if entry is None or not function.exists:
        raise LookupError(f"a roster lists an item of {function.id.hex()} that is not stored")
    return entry


def restore_lease(state: State, function: Function, entry: Entry, grant: Roster, slot: int) -> None:
    assert grant.holder is not None
    terms = grant.terms.get(slot) or first_terms(grant.holder, entry.record, entry.item)
    if terms.expires_ms > state.now_ms + terms.ttl_ms + CLOCK_STEP_MS:
        terms.expires_ms = state.now_ms + terms.ttl_ms
    total = TierFunction(grant.tiers[slot], function.info.name.function)
    entry.waits = False
    function.leases[entry.identity] = Running(entry, grant, slot, grant.holder, terms, total)
    for scope in (state.queue(function, entry.queue), function, function.account):
        scope.running += 1
    state.count_running(total, 1)
    if grant.id not in state.grants:
        state.grants[grant.id] = grant
        heappush(state.expiries, (0, grant.id))
