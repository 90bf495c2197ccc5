"""The steps of a round, in their order.

An owner calls `take_in` with the arrivals, `results.settle`, `catch_up`, then grants leases, and
calls `finish`. It commits the round's rows, and only then answers anyone.
"""

from collections.abc import Callable

from fairlane.dequeue.scheduler.arrivals import apply_arrival
from fairlane.dequeue.scheduler.aside import keep_arrivals, split_arrival
from fairlane.dequeue.scheduler.evicting import is_overfull, tidy
from fairlane.dequeue.scheduler.expiry import Deadline, expire, next_expiry_ms, revoke_some
from fairlane.dequeue.scheduler.filing import (
    file_old_items,
    keep_new_items,
    next_filing_ms,
    write_backlogs,
)
from fairlane.dequeue.scheduler.finding import find_due_functions, rotate_functions, runs_short
from fairlane.dequeue.scheduler.indexing import list_new_items
from fairlane.dequeue.scheduler.items import load_queues
from fairlane.dequeue.scheduler.loading import review_keys
from fairlane.dequeue.scheduler.max_queued import list_full_accounts, review_accounts
from fairlane.dequeue.scheduler.moves import (
    follow_homes,
    hand_back,
    is_handing_back,
    let_go,
    next_packing_ms,
)
from fairlane.dequeue.scheduler.readiness import next_wake_ms, update, update_queues, wake_due
from fairlane.dequeue.scheduler.resuming import next_retry_ms, resume
from fairlane.dequeue.scheduler.shares.offers import Shares
from fairlane.dequeue.scheduler.spares import piece_id
from fairlane.dequeue.scheduler.state import State
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.arrivals import Arrival, Front, arrival_in, sequence_of
from fairlane.fdb_layer.engines.seam import Row
from fairlane.fdb_layer.outbox import name_after
from fairlane.fdb_layer.queues import waiting_key
from fairlane.fdb_layer.round_rows import RoundRows

_MOST_ITEMS = 2_000  # of one round's arrivals
_TRIP_BYTES = 25_000  # so that a step with many reads, one after another, holds up no lease
_READ_PER_WRITTEN = 10  # bytes, for the same cost
_RUN_READ_BYTES = 200


def cost(state: State, rows: RoundRows) -> int:
    """Of the round so far, in bytes to write."""
    rosters = sum(roster.size for roster in state.rosters)
    reads = _RUN_READ_BYTES * state.run_reads + rows.scanned // _READ_PER_WRITTEN
    return rows.size + rosters + reads + _TRIP_BYTES * rows.trips


def take_in(state: State, front: Front, room: Callable[[], Callable[[], bool]]) -> bool:
    """Say whether more is left. `room` starts the step's limits, and returns their test."""
    tx, items = state.tx, 0
    state.unsure.read(front.sequence)
    if front.notices:
        state.book.noticed = True
        nodes = {key[1 : 1 + layout.ACCOUNT_BYTES]: None for key in front.notices}
        follow_homes(state, [node for node in nodes if node not in state.aside])
        for key in front.notices:
            tx.clear(key)
    arrivals, applied = list[tuple[Arrival, list[Row]]](), 0
    kept: dict[bytes, dict[bytes, Arrival]] = {}  # by its first row, for accounts that are aside
    for rows in front.arrivals:
        if items >= _MOST_ITEMS or (items and is_overfull(state)):
            break
        arrival = arrival_in(rows)
        if state.aside:
            arrival, kept[rows[0][0]] = split_arrival(state, arrival)
        arrivals.append((arrival, rows))
        items += len(arrival.created) + 2 * len(arrival.rules) + 2 * len(arrival.parts)
        items += sum(len(part.copies) for part in arrival.parts)
    if len(arrivals) > 1:
        _read_ahead(state, [arrival for arrival, _ in arrivals])
    has_room = room()  # only now, or a slow read would leave room for one arrival in each round
    for arrival, rows in arrivals:
        if applied and not has_room():
            break
        apply_arrival(state, arrival)
        keep_arrivals(state, rows[0][0], kept.get(rows[0][0], {}))
        state.groups.flush(state.timers, state.sweep_index)
        for key, _ in rows:
            tx.clear(key)
        applied += 1
    if applied < len(front.arrivals):
        sequence = sequence_of(front.arrivals[applied][0][0])
    elif front.more:
        sequence = sequence_of(front.arrivals[-1][0][0]) if front.arrivals else 0
    else:
        sequence = front.sequence
    state.unsure.applied(sequence)
    return front.more or applied < len(front.arrivals)


def _read_ahead(state: State, arrivals: list[Arrival]) -> None:
    """For all at once. Many small arrivals would each wait for reads of their own."""
    created = [each for arrival in arrivals for each in arrival.created]
    parts = [(layout.function_id(x.name), x) for arrival in arrivals for x in arrival.parts]
    state.load_functions(
        [*(x.identity[: layout.FUNCTION_BYTES] for x in created), *(node for node, _ in parts)]
    )
    ids = ((node, copy.record.id) for node, part in parts for copy in part.copies)
    keys = [layout.record_key(node, x) for node, id in ids for x in (id, piece_id(id, 0))]
    for each in created if state.unsure.all else ():
        node, record = each.identity[: layout.FUNCTION_BYTES], each.copy.record
        if record.item:
            keys += (layout.RECORDS + each.identity, waiting_key(node, record, record.item))
    state.tx.prefetch(keys)
    keyed = (x for x in created if (item := x.copy.record.item) and item.key is not None)
    items = [
        (state.function(x.identity[: layout.FUNCTION_BYTES]), x.copy.record.item) for x in keyed
    ]
    load_queues(state, (each for each in items if each[0].exists))


def catch_up(state: State, shares: Shares, deadline: Deadline | None) -> None:
    """Do what the time calls for. With no `deadline`, no lease expires."""
    resume(state, shares)
    if deadline:
        expire(state, deadline)
    hand_back(state)
    revoke_some(state)
    wake_due(state)
    find_due_functions(state)
    rotate_functions(state)
    review_keys(state)
    review_accounts(state)
    update(state, shares)


def finish(state: State, shares: Shares) -> None:
    """Write all that the round has gathered."""
    tx = state.tx
    list_new_items(state)
    keep_new_items(state)
    file_old_items(state)
    update_queues(state)
    for queue in state.exclusive:
        if queue.exclusives:
            queue.exclusives.write(tx)
    write_backlogs(state)
    list_full_accounts(state)
    state.book.write(state)
    tidy(state, shares)
    let_go(state)
    update(state, shares)
    for roster in state.rosters:
        roster.write(tx)
    state.groups.flush(state.timers, state.sweep_index)
    nonce = state.rng.randbytes(8)
    state.catalog.write(tx, state.now_ms)
    state.sweep_index.write(tx, nonce)
    state.wait_index.write(tx, nonce)
    state.outbox_name = name_after(state.outbox_name, layout.time(state.now_ms) + nonce)
    state.outbox.write(tx, state.outbox_name)


def is_behind(state: State) -> bool:
    """Whether another round would do more, with no time passing."""
    return bool(
        state.revoking
        or state.book.erasing
        or state.reviews
        or state.resuming
        or state.unoffered
        or any(runs_short(state, node) for node in state.overflowing)
        or state.full_review is not None
        or is_handing_back(state)
    )


def next_round_ms(state: State, expiring: bool) -> int | None:
    times = [next_wake_ms, next_filing_ms, next_packing_ms, next_retry_ms]
    times += [next_expiry_ms] if expiring else []
    return min((at_ms for each in times if (at_ms := each(state)) is not None), default=None)
