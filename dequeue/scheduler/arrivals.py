"""Applying what processors, moves and replays have handed over."""

from collections import defaultdict
from itertools import chain

from fairlane.dequeue.scheduler.exclusion import pass_cancelled, resolve_keys
from fairlane.dequeue.scheduler.expiry import revoke
from fairlane.dequeue.scheduler.forcing import end_forced
from fairlane.dequeue.scheduler.groups.cancelling import cancel_on_arrival, note_cancels
from fairlane.dequeue.scheduler.items import current_copies, load_queues, merge_copies, place_item
from fairlane.dequeue.scheduler.moved_leases import adopt_leases, await_leases
from fairlane.dequeue.scheduler.results import drop_ended_leases
from fairlane.dequeue.scheduler.schedules import merge_schedules
from fairlane.dequeue.scheduler.settings import adopt_all, follow_settings
from fairlane.dequeue.scheduler.state import State
from fairlane.dequeue.scheduler.workflows.mailboxes import admit_signals
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.arrivals import Arrival, Created
from fairlane.fdb_layer.records import INLINE_BYTES, clear_payload, fill_payloads
from fairlane.schemas.records import Copy, FunctionName


def apply_arrival(state: State, arrival: Arrival) -> None:
    """Settings first, so that no item of the arrival starts ahead of them."""
    parts, created = arrival.parts, arrival.created
    state.load_functions(
        [each.identity[: layout.FUNCTION_BYTES] for each in created]
        + [layout.function_id(part.name) for part in parts]
        + list(arrival.copying)
    )
    copies: dict[FunctionName, list[Copy]] = defaultdict(list)
    for part in parts:
        state.named(part.name)
        copies[part.name] += part.copies
    adopt_all(state, [*arrival.rules, *(each for part in parts for each in part.rules)])
    merge_schedules(state, parts, replaying=arrival.replaying)
    if copies:  # before any item, which a purge may end together with its signals
        admit_signals(state, copies, limit=arrival.from_events and not arrival.replaying)
    merged = _admit(state, created)
    if arrival.leases:
        adopt_leases(state, copies, arrival.leases)
    if copies:
        note_cancels(state, copies)
        if arrival.from_events:
            cancel_on_arrival(state, copies)
        if arrival.replaying:
            drop_ended_leases(state, copies)
        merge_copies(state, copies, replaying=arrival.replaying)
    if (copies or merged) and arrival.from_events and not arrival.replaying:
        others = ((part.name, copy) for part in parts for copy in part.copies)
        pass_cancelled(state, chain(((x.name, x.copy) for x in created), others))
    resolve_keys(state, from_events=arrival.from_events, replaying=arrival.replaying)
    if copies:  # only now, since a lease's end decides the keys too, and takes no item for new
        end_forced(state, copies)
    for node, copying in arrival.copying.items():
        function, in_order = state.functions[node], node in arrival.in_order
        if function.exists and (function.info.copying or copying):
            function.update(state.tx, copying=copying, in_order=in_order)
            follow_settings(state, function)
    for node, awaiting in arrival.awaiting.items():
        await_leases(state, state.account(node), awaiting)
    for node in arrival.revoked:
        revoke(state, state.account(node))


def _admit(state: State, created: list[Created]) -> bool:
    """Queue new items, whose records are stored. Say whether something may have ended any."""
    unsure, functions = state.unsure, state.functions
    doubtful = unsure.all or bool(unsure)
    fresh, merged = [], []
    for each in created:
        function = functions[each.identity[: layout.FUNCTION_BYTES]]
        if not function.exists:
            state.named(each.name)
        record = each.copy.record
        purged = function.account.purged_within
        # A purge or a group's cancel may have ended it before it came.
        ended = record.groups or (purged and record.item and record.item.stamp <= purged)
        if ended or (doubtful and (unsure.all or each.identity in unsure)):
            merged.append(each)
        else:
            fresh.append((function, each))
    load_queues(state, ((function, each.copy.record.item) for function, each in fresh))
    for function, each in fresh:
        place_item(state, function, each.identity, each.copy.record, each.copy.data)
    if merged:
        _merge_created(state, merged)
    return bool(merged)


def _merge_created(state: State, created: list[Created]) -> None:
    places = [
        (x.identity[: layout.FUNCTION_BYTES], x.identity, x.copy.record.item) for x in created
    ]
    fill_payloads(state.tx, ((x.identity[: layout.FUNCTION_BYTES], x.copy) for x in created))
    copies: dict[FunctionName, list[Copy]] = defaultdict(list)
    for each in created:
        copies[each.name].append(each.copy)
    cancel_on_arrival(state, copies)
    merge_copies(state, copies, arriving=True)
    # The processor has stored each large payload, but the owner may have replaced its record.
    large = [
        (x, identity, item) for x, identity, item in places if item and item.size > INLINE_BYTES
    ]
    kept = current_copies(state, [identity for _, identity, _ in large])
    for function, identity, item in large:
        if (ours := kept[identity].record.item) is None or ours.stamp != item.stamp:
            clear_payload(state.tx, function, item)
