"""The sweeper's transactions. Each takes entries off the index, and removes what has expired."""

from collections import defaultdict

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.engines.seam import Span, Transaction
from fairlane.fdb_layer.groups.sweeping import kept_for_groups, remove_groups
from fairlane.fdb_layer.horizons import Horizon
from fairlane.fdb_layer.meta import Status, require_ready
from fairlane.fdb_layer.moves.transfers import remove_function
from fairlane.fdb_layer.queue.function import Function
from fairlane.fdb_layer.queue.items import decode_record
from fairlane.fdb_layer.queue.purging import is_clearing
from fairlane.fdb_layer.queue.schedules import read_schedules
from fairlane.fdb_layer.queue.scope import rules_in
from fairlane.fdb_layer.sweep_index import decode_entries, write_entries
from fairlane.schemas.erasures import counted_epoch
from fairlane.schemas.settings import refilled_ms
from fairlane.schemas.stamps import STAMP_BYTES, stamp_ms

_KEY_ROWS = 1_000

# How long a scope that cannot go yet is left alone.
_RETRY_MS = 600_000


def sweep(
    unit: UnitOfWork, horizon: Horizon, margin_ms: int, limit: int, account: bytes = b""
) -> bool:
    """Take about `limit` entries of the index, or of those set aside for `account`.

    Say whether more may be due.
    """
    status = require_ready(unit.tx, unit.database.name)
    if status.snapshot_started_ms > status.snapshot_done_ms:
        return False  # it would miss a marker that events after its start still need
    unit.tx.conflict(layout.STATUS)
    if account and _is_unsettled(unit, account):
        return False
    prefix = layout.SWEEP_LATER + account if account else layout.SWEEP_INDEX
    entries, more = _take_due(unit.tx, prefix, horizon.of(account) - margin_ms, limit)
    unit.load_accounts(map(_account_of, entries))
    due = {}
    later: dict[bytes, dict[bytes, int]] = defaultdict(dict)
    for entry, time_ms in entries.items():
        owner = _account_of(entry)
        before_ms = horizon.of(owner) - margin_ms
        if time_ms < before_ms and not _is_unsettled(unit, owner):
            due[entry] = before_ms
        else:
            later[owner][entry] = time_ms
    for owner, own in later.items():
        if not _is_erased(unit, owner):
            write_entries(unit.tx, layout.SWEEP_LATER + owner, own, unit.database.rng.randbytes(8))
    for key in [key for key in due if key[:1] == layout.PAYLOADS]:  # results
        unit.tx.clear(key)
        del due[key]
    remove_groups(unit, {key: due.pop(key) for key in list(due) if key[:1] == layout.GROUPS})
    _remove_markers(unit, {key: ms for key, ms in due.items() if key[:1] == layout.RECORDS})
    _remove_schedules(unit, {key[1:]: ms for key, ms in due.items() if key[:1] == layout.SCHEDULES})
    _remove_resets(
        unit, status, {key: ms for key, ms in due.items() if key[:1] in layout.SCOPE_BYTES}
    )
    _remove_functions(
        unit, [layout.function_of(entry) for entry in due if entry[:1] != layout.ENVIRONMENTS]
    )
    return more


def next_set_aside(tx: Transaction, after: bytes) -> bytes | None:
    """The next account whose entries were set aside, for a move or for an event that waited."""
    begin = layout.end_of(layout.SWEEP_LATER + after) if after else b""
    rows = tx.scan(layout.under(layout.SWEEP_LATER, 1, begin), snapshot=True)
    return _account_of(rows[0][0]) if rows else None


def _account_of(key: bytes) -> bytes:
    return key[1 : 1 + layout.ACCOUNT_BYTES]


def _is_unsettled(unit: UnitOfWork, account: bytes) -> bool:
    home = unit.account(account).home
    return home is not None and home.unsettled


def _is_erased(unit: UnitOfWork, node: bytes) -> bool:
    """Whether the rows that its entries name have all gone, with no later account's here."""
    account = unit.account(node)
    if not account.erased or account.home is not None:
        return False
    return not unit.tx.scan(layout.under(layout.NAMES + node, 1))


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
            tx.conflict(key)
            tx.clear(key)
            own = decode_entries(value)
            entries |= dict.fromkeys(own, layout.time_at(key, len(prefix)))
            taken += len(own)
            if taken >= limit:
                return entries, True
        if len(rows) < span.limit:
            return entries, False
        span = Span(layout.after(rows[-1][0]), span.end, min(4 * span.limit, limit - taken))


def _remove_markers(unit: UnitOfWork, due: dict[bytes, int]) -> None:
    """A record that has been written since, and must stay, has a later entry or will get one."""
    expired = {}
    for (key, before_ms), value in zip(due.items(), unit.tx.get_many(list(due)), strict=True):
        record = decode_record(value) if value else None
        if (
            record
            and (not record.item or record.lacks_payload)
            and record.needed_until_ms < before_ms
        ):
            expired[key] = record
    kept = kept_for_groups(unit, expired)
    for key in expired:
        if key not in kept:
            unit.tx.clear(key)


def _remove_schedules(unit: UnitOfWork, due: dict[bytes, int]) -> None:
    """Those that were unscheduled. One that has changed since has a later entry."""
    for node, state in read_schedules(unit, due).items():
        if state.rule is None and state.needed_until_ms + unit.window_ms < due[node]:
            unit.tx.clear(layout.SCHEDULES + node)


def _remove_resets(unit: UnitOfWork, status: Status, due: dict[bytes, int]) -> None:
    """Remove the settings of scopes in which each has been unset.

    Their stamps keep an older value from coming back: by a late event, by the last snapshot, or
    from another database that the account has lived in. So a first look notes the time and the
    latest stamp in the entry, and the row goes once a snapshot has been taken since.
    """
    sizes = [1 + layout.SCOPE_BYTES[entry[:1]] for entry in due]
    keys = [entry[:size] + layout.SETTINGS for entry, size in zip(due, sizes, strict=True)]
    values = unit.tx.get_many(keys)
    for (entry, before_ms), key, value in zip(due.items(), keys, values, strict=True):
        rules = rules_in((key, value)) if value else None
        if rules is None or rules.configured is None or rules.configured.values():
            continue
        if counted_epoch(unit.account(_account_of(key)).known_home.since) != 1:
            continue
        latest = max(stamp for stamp, _ in rules.configured.fields.values())
        if not entry.startswith(key + latest):
            entry = key + latest + layout.time(unit.now_ms)
        seen_ms = layout.time_at(entry, len(key) + STAMP_BYTES)
        old = stamp_ms(latest) + unit.window_ms < before_ms and seen_ms < status.snapshot_done_ms
        if old and not (rules.configured.purges()[0] and is_clearing(unit, rules.id)):
            unit.tx.clear(key)
        else:
            unit.sweep_index.add(entry, unit.now_ms + max(unit.window_ms, _RETRY_MS))


def _remove_functions(unit: UnitOfWork, nodes: list[bytes]) -> None:
    """Remove those that have no record or schedule, and no settings of their own or on any key.

    Whatever keeps one now leads to an entry when it goes, so none needs looking at again.
    """
    tx = unit.tx
    spans = {node: layout.under(layout.RECORDS + node, 1) for node in nodes}
    firsts = tx.scan_many(list(spans.values()), snapshot=True)
    empty = {node: 0 for node, rows in zip(spans, firsts, strict=True) if not rows}
    unit.load_functions(empty)
    schedules = tx.scan_many([layout.under(layout.SCHEDULES + node, 1) for node in empty])
    for node, scheduled in zip(empty, schedules, strict=True):
        function = unit.functions[node]
        if scheduled or not function.exists or function.configured:
            continue
        if _remembers_starts(function):
            unit.sweep_index.add(function.prefix, unit.now_ms + _RETRY_MS)
            continue
        if function.info.tailored:
            rows = tx.scan(layout.under(layout.KEY_QUEUES + node, _KEY_ROWS))
            if any(key[1 + layout.KEY_QUEUE_BYTES :] == layout.SETTINGS for key, _ in rows):
                continue
            if len(rows) == _KEY_ROWS:  # throttle state, which leases remove
                unit.sweep_index.add(function.prefix, unit.now_ms + _RETRY_MS)
                continue
        tx.conflict(spans[node].begin, spans[node].end)
        tx.conflict(function.prefix, layout.end_of(function.prefix))
        remove_function(unit, function)


def _remembers_starts(function: Function) -> bool:
    """Whether a throttle that it inherits has state which is still needed."""
    throttle, bucket = function.throttle, function.bucket
    if throttle and bucket and refilled_ms(throttle, bucket) > function.now_ms:
        return True
    if function.settings.key_throttle is None:
        return False
    # A key with no items has a pointer for the time when its throttle has refilled.
    spans = [span._replace(reverse=True) for span in function.first_children(1)]
    pages = function.tx.scan_many(spans, snapshot=True)
    return any(layout.split_child(key)[0] > function.now_ms for rows in pages for key, _ in rows)
