"""The sweeper's steps. Each takes entries off the index, and removes what has expired."""

from collections import defaultdict

from fairlane.dequeue.scheduler.evicting import forget_function
from fairlane.dequeue.scheduler.groups.sweeping import kept_for_groups, remove_groups
from fairlane.dequeue.scheduler.indexing import take_expired
from fairlane.dequeue.scheduler.limits import Scope
from fairlane.dequeue.scheduler.purging import is_clearing
from fairlane.dequeue.scheduler.replaced import kept_for_keys
from fairlane.dequeue.scheduler.schedules import read_schedules
from fairlane.dequeue.scheduler.state import State
from fairlane.dequeue.scheduler.workflows.sweeping import kept_for_runs
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Span, Transaction
from fairlane.fdb_layer.horizons import Horizon
from fairlane.fdb_layer.meta import Status, require_ready
from fairlane.fdb_layer.records import decode_record
from fairlane.fdb_layer.settings import rules_in
from fairlane.fdb_layer.sweep_index import decode_entries, write_entries
from fairlane.schemas.erasures import counted_epoch
from fairlane.schemas.events import LAST_MS
from fairlane.schemas.settings import refilled_ms
from fairlane.schemas.stamps import STAMP_BYTES, stamp_ms

# How long a scope that cannot go yet is left alone.
_RETRY_MS = 600_000


def sweep(state: State, horizon: Horizon, margin_ms: int, limit: int, account: bytes = b"") -> bool:
    """Take about `limit` entries of the index, or of those set aside for `account`.

    Say whether more may be due.
    """
    status = require_ready(state.tx, state.database)
    if status.snapshot_started_ms > status.snapshot_done_ms:
        return False  # it would miss a marker that events after its start still need
    if account and _is_unsettled(state, account):
        return False
    prefix = layout.SWEEP_LATER + account if account else layout.SWEEP_INDEX
    entries, more = _take_due(state.tx, prefix, horizon.of(account) - margin_ms, limit)
    if not (account or more):
        markers, more = take_expired(state, horizon.of(account) - margin_ms, limit - len(entries))
        entries = markers | entries
    state.load_accounts(map(_account_of, entries))
    due = {}
    later: dict[bytes, dict[bytes, int]] = defaultdict(dict)
    for entry, time_ms in entries.items():
        owner = _account_of(entry)
        before_ms = horizon.of(owner) - margin_ms
        if time_ms < before_ms and not _is_unsettled(state, owner):
            due[entry] = before_ms
        else:
            later[owner][entry] = time_ms
    for owner, own in later.items():
        if not _is_erased(state, owner):
            write_entries(state.tx, layout.SWEEP_LATER + owner, own, state.rng.randbytes(8))
    for key in [key for key in due if key[:1] == layout.PAYLOADS]:  # results and kept data
        state.tx.clear_range(key, layout.end_of(key))
        del due[key]
    remove_groups(state, {key: due.pop(key) for key in list(due) if key[:1] == layout.GROUPS})
    _remove_markers(state, {key: ms for key, ms in due.items() if key[:1] == layout.RECORDS})
    _remove_schedules(
        state, {key[1:]: ms for key, ms in due.items() if key[:1] == layout.SCHEDULES}
    )
    _remove_buckets(
        state,
        [
            key[1:]
            for key in due
            if len(key) == 1 + layout.KEY_QUEUE_BYTES and key[:1] == layout.KEY_QUEUES
        ],
    )
    _remove_resets(
        state, status, {key: ms for key, ms in due.items() if key[:1] in layout.SCOPE_BYTES}
    )
    _remove_functions(
        state, [layout.function_of(entry) for entry in due if entry[:1] != layout.ENVIRONMENTS]
    )
    return more


def next_set_aside(tx: Transaction, after: bytes) -> bytes | None:
    """The next account whose entries were set aside, for a move or for an event that waited."""
    begin = layout.end_of(layout.SWEEP_LATER + after) if after else b""
    rows = tx.scan(layout.under(layout.SWEEP_LATER, 1, begin), snapshot=True)
    return _account_of(rows[0][0]) if rows else None


def _account_of(key: bytes) -> bytes:
    return key[1 : 1 + layout.ACCOUNT_BYTES]


def _is_unsettled(state: State, account: bytes) -> bool:
    home = state.account(account).home
    return account == state.resuming or (home is not None and home.unsettled)


def _is_erased(state: State, node: bytes) -> bool:
    """Whether the rows that its entries name have all gone, with no later account's here."""
    account = state.account(node)
    if not account.erased or account.home is not None:
        return False
    return not state.tx.scan(layout.under(layout.NAMES + node, 1))


def _take_due(
    tx: Transaction, prefix: bytes, before_ms: int, limit: int
) -> tuple[dict[bytes, int], bool]:
    """Entries with their times. A row holds one or hundreds, so the reads start small."""
    entries: dict[bytes, int] = {}
    taken = 0
    span = Span(prefix, prefix + layout.time(max(0, before_ms)), 4)
    while True:
        rows = tx.scan(span, snapshot=True)
        for key, value in rows:
            tx.clear(key)
            own = decode_entries(value)
            entries |= dict.fromkeys(own, layout.time_at(key, len(prefix)))
            taken += len(own)
            if taken >= limit:
                return entries, True
        if len(rows) < span.limit:
            return entries, False
        span = Span(layout.after(rows[-1][0]), span.end, min(4 * span.limit, limit - taken))


def _remove_markers(state: State, due: dict[bytes, int]) -> None:
    """A record that has an item gets another entry when that ends."""
    expired = {}
    for (key, before_ms), value in zip(due.items(), state.tx.get_many(list(due)), strict=True):
        record = decode_record(value) if value else None
        if record is None or (record.item and not record.lacks_payload):
            continue
        if record.needed_until_ms < before_ms:
            expired[key] = record
        else:
            state.sweep_index.add(key, record.needed_until_ms)
    kept = kept_for_groups(state, expired)
    kept |= kept_for_runs(state, {key: x for key, x in expired.items() if key not in kept})
    for key in kept_for_keys(state, expired):
        kept.add(key)
        state.sweep_index.add(key, state.now_ms + max(state.window_ms, _RETRY_MS))
    for key in expired:
        if key not in kept:
            state.tx.clear(key)


def _remove_schedules(state: State, due: dict[bytes, int]) -> None:
    """Those that were unscheduled. One that has changed since has a later entry."""
    for node, schedule in read_schedules(state, due).items():
        if schedule.rule is None and schedule.needed_until_ms + state.window_ms < due[node]:
            state.tx.clear(layout.SCHEDULES + node)


def _remove_resets(state: State, status: Status, due: dict[bytes, int]) -> None:
    """Remove the settings of scopes in which each has been unset.

    Their stamps keep an older value from coming back: by a late event, by the last snapshot, or
    from another database that the account has lived in. So a first look notes the time and the
    latest stamp in the entry, and the row goes once a snapshot has been taken since.
    """
    sizes = [1 + layout.SCOPE_BYTES[entry[:1]] for entry in due]
    keys = [entry[:size] + layout.SETTINGS for entry, size in zip(due, sizes, strict=True)]
    values = state.tx.get_many(keys)
    for (entry, before_ms), key, value in zip(due.items(), keys, values, strict=True):
        rules = rules_in((key, value)) if value else None
        if rules is None or rules.configured is None or rules.configured.values():
            continue
        if counted_epoch(state.account(_account_of(key)).known_home.since) != 1:
            continue
        latest = max(stamp for stamp, _ in rules.configured.fields.values())
        if not entry.startswith(key + latest):
            entry = key + latest + layout.time(state.now_ms)
        seen_ms = layout.time_at(entry, len(key) + STAMP_BYTES)
        old = stamp_ms(latest) + state.window_ms < before_ms and seen_ms < status.snapshot_done_ms
        if old and not (rules.configured.purges()[0] and is_clearing(state.tx, rules.id)):
            _unset(state, rules.id)
        else:
            state.sweep_index.add(entry, state.now_ms + max(state.window_ms, _RETRY_MS))


def _unset(state: State, node: bytes) -> None:
    state.tx.clear(layout.scope_prefix(node) + layout.SETTINGS)
    scope = state.scope(node)
    scope.configure(None)
    scope.resolve()


def _remove_buckets(state: State, nodes: list[bytes]) -> None:
    """The throttle state of keys, once it says no more than having none would."""
    state.load_functions(node[: layout.FUNCTION_BYTES] for node in nodes)
    state.load_queues(nodes)
    for node in nodes:
        queue = state.functions[node[: layout.FUNCTION_BYTES]].queues.get(node)
        if queue is None or queue.bucket is None:
            continue
        if (until_ms := _needed_until_ms(queue)) > state.now_ms:
            # No later than that, since its throttle may be removed meanwhile.
            again_ms = state.now_ms + max(state.window_ms, _RETRY_MS)
            state.sweep_index.add(layout.KEY_QUEUES + node, min(until_ms, again_ms))
        else:
            queue.bucket = None
            state.tx.clear(layout.KEY_QUEUES + node + layout.BUCKET)


def _needed_until_ms(scope: Scope) -> int:
    throttle, bucket = scope.throttle, scope.bucket
    return min(LAST_MS, refilled_ms(throttle, bucket)) if throttle and bucket else 0


def _remove_functions(state: State, nodes: list[bytes]) -> None:
    """Remove those that have no record or schedule, no settings, and no row of any key.

    Whatever keeps one now leads to an entry when it goes, so none needs looking at again.
    """
    empty = list(dict.fromkeys(nodes))
    for space in (layout.RECORDS, layout.SCHEDULES, layout.KEY_QUEUES):
        firsts = state.tx.scan_many([layout.under(space + node, 1) for node in empty])
        empty = [node for node, rows in zip(empty, firsts, strict=True) if not rows]
    state.load_functions(empty)
    for function in map(state.function, empty):
        if not function.exists or function.stored or function in state.backlogs:
            continue
        if _needed_until_ms(function) > state.now_ms:
            state.sweep_index.add(layout.FUNCTIONS + function.id, state.now_ms + _RETRY_MS)
            continue
        forget_function(state, function)
        # Not its records' range, in which a processor may be creating one.
        state.tx.clear(layout.NAMES + function.id)
        prefix = layout.FUNCTIONS + function.id
        state.tx.clear_range(prefix, layout.end_of(prefix))
