"""Completing leases straight from their shared grants."""

from collections import defaultdict
from collections.abc import Sequence

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.inbox import revisions
from fairlane.fdb_layer.inbox.rows import SharedItem, tag_of
from fairlane.fdb_layer.queue.grants import Settlement, is_shared, receipt_of
from fairlane.schemas.history import new_run
from fairlane.schemas.messages import pack
from fairlane.schemas.records import Record, completed, ending_mark, history_after

_ONE_ENDED = layout.counters(0, 1)
_ONE_MS = layout.counters(0, 0, 1)


def complete_shared(unit: UnitOfWork, settlements: Sequence[Settlement]) -> set[int]:
    """Take the completions that need nothing but their shared grant, and return their places."""
    # Any other result, or a value, splits its function's leases off the shared grant, in order.
    split = {
        reference
        for reference, _, result in settlements
        if result is None or result.outcome != "complete" or result.has_values
    }
    wanted = [
        (place, reference, reference[layout.FUNCTION_BYTES :], item)
        for place, (reference, item, _) in enumerate(settlements)
        if is_shared(reference) and reference not in split
    ]
    if not wanted:
        return set()
    grants, tx = unit.shared_grants, unit.tx
    (revised,) = grants.load((row for _, _, row, _ in wanted), [layout.REVISIONS], bodies=True)
    ended: dict[bytes, tuple[SharedItem, list[Record]]] = {}
    loads: dict[bytes, int] = defaultdict(int)
    done = set()
    for place, reference, row, item in wanted:
        function = reference[: layout.FUNCTION_BYTES]
        identity = function + item
        entry = grants.entry(row, tag_of(identity))
        if (
            entry is None
            or entry.identity != identity
            or entry.terms.revision != revisions.of(revised, function)
        ):
            continue
        grants.remove(entry)
        unit.total_limits.end(entry.total)
        state, holder = entry.item, grants.holder(row)
        mark = ending_mark(state, unit.now_ms, unit.window_ms)
        run = new_run(holder.started_ms, unit.now_ms, holder.executor, "complete")
        history = history_after(entry.record, state, run)
        record = completed(entry.record, mark, receipt_of(reference, "complete"), history)
        key = layout.RECORDS + identity
        tx.set(key, pack(record))
        unit.sweep_index.add(key, mark.until_ms)
        ended.setdefault(function, (entry, []))[1].append(record)
        spent_ms = run.ended_ms - run.started_ms
        loads[function] += _ONE_ENDED + spent_ms * _ONE_MS
        unit.leases_ended += 1
        unit.spent_ms += spent_ms
        done.add(place)
    accounts: dict[bytes, int] = defaultdict(int)
    for function, (entry, records) in ended.items():
        account = function[: layout.ACCOUNT_BYTES]
        # Only its account has counted a shared lease as running.
        tx.add(layout.FUNCTIONS + function + layout.LOAD, loads[function], 24)
        accounts[account] += loads[function] - len(records)
        unit.outbox.add_records(entry.name, entry.terms.since, records)
        if entry.terms.concurrency is not None:
            unit.freed.add(account)
    for account, load in accounts.items():
        revisions.guard(tx, account)
        tx.add(layout.ACCOUNTS + account + layout.LOAD, load, 24)
    return done
