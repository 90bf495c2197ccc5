"""The load and limits of accounts, functions and keys."""

from itertools import groupby, islice
from typing import Any

import msgspec

from fairlane.dequeue.views.items import Listed, leases_under
from fairlane.dequeue.views.sources import sources_of
from fairlane.dequeue.views.totals import Totals, totals_of
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.event_warnings import tier_note
from fairlane.fdb_layer.inbox.rows import SharedItem
from fairlane.fdb_layer.queue.account import Account
from fairlane.fdb_layer.queue.function import Function
from fairlane.fdb_layer.queue.item_queue import decode_copy
from fairlane.fdb_layer.queue.key_queue import KeyQueue
from fairlane.fdb_layer.queue.scope import Scope, rules_in
from fairlane.schemas.reports import FunctionSummary, KeySummary
from fairlane.schemas.times import to_datetime

_SEARCHED_FOR_KEYS = 8
_KEY_ITEMS = 100
_KEY_PAGE_ROWS = 300
_KEY_PAGES = 20
_SHARED_ITEMS = 2_000
_ENVIRONMENT_ROWS = 1_000


def limits_of(scope: Scope) -> dict[str, Any]:
    start_ms = scope.next_start_ms()
    return {
        "oldest_wait": None,  # the caller looks it up; see `waits.py`
        "weight": scope.settings.weight,
        "paused": scope.settings.paused,
        "paused_until": scope.paused_until(),
        "concurrency": scope.concurrency,
        "throttle": scope.throttle,
        "throttled_until": to_datetime(start_ms) if start_ms > scope.now_ms else None,
        "settings": configured.values() if (configured := scope.configured) else {},
        "inherited": scope.inherited.values,
        "sources": sources_of(scope),
    }


def account_limits(account: Account) -> dict[str, Any]:
    note = tier_note(account) if account.home else None
    return limits_of(account) | {"max_queued": account.settings.max_queued, "note": note}


def environment_settings(unit: UnitOfWork, account: bytes) -> dict[str, dict[str, Any]]:
    rows = unit.tx.scan(layout.under(layout.ENVIRONMENTS + account, _ENVIRONMENT_ROWS))
    found = (rules.configured for rules in map(rules_in, rows) if rules)
    return {each.name: each.values() for each in found if each and each.values()}


def function_page(
    unit: UnitOfWork, account: bytes, after: bytes, limit: int
) -> Listed[FunctionSummary]:
    begin = layout.after(layout.NAMES + after)
    rows = unit.tx.scan(layout.under(layout.NAMES + account, limit + 1, begin))
    nodes = {layout.function_of(key): 0 for key, _ in rows[:limit]}
    unit.load_functions(nodes)
    # The one with no name has only markers of the account's groups.
    functions = [unit.functions[node] for node in nodes if unit.functions[node].info.name.function]
    summaries = {
        function.id: FunctionSummary(
            env=function.info.name.env,
            function=function.info.name.function,
            keyed=function.info.keyed or any(_shared_keys(unit, function, _SEARCHED_FOR_KEYS)),
            **counts_of(totals_of(unit, function)),
            **limits_of(function),
        )
        for function in functions
    }
    return summaries, max(nodes) if len(rows) > limit else None


def counts_of(totals: Totals) -> dict[str, Any]:
    return {
        "queued": totals.queued,
        "running": totals.running,
        "dead": totals.dead,
        "leases_ended": totals.ended,
        "executor_time": totals.spent_ms / 1000,
    }


def _shared_keys(
    unit: UnitOfWork, function: Function, limit: int
) -> list[dict[str, list[SharedItem]]]:
    """By key, the function's first items in the inbox, and then those in shared grants."""
    found = []
    for rows in (unit.inbox, unit.shared_grants):
        keys: dict[str, list[SharedItem]] = {}
        for entry in rows.entries(islice(rows.listed_under(function.id), limit), function.id):
            if entry.item.key is not None:
                keys.setdefault(entry.item.key, []).append(entry)
        found.append(keys)
    return found


def key_page(unit: UnitOfWork, function: Function, after: bytes, limit: int) -> Listed[KeySummary]:
    """The keys that have items or settings."""
    found: dict[bytes, KeyQueue] = {}
    last = after
    for _ in range(_KEY_PAGES):
        begin = layout.end_of(layout.KEY_QUEUES + last) if last else b""
        rows = unit.tx.scan(layout.under(layout.KEY_QUEUES + function.id, _KEY_PAGE_ROWS, begin))
        groups = [
            (x, list(own)) for x, own in groupby(rows, lambda row: layout.key_queue_of(row[0]))
        ]
        more = len(rows) == _KEY_PAGE_ROWS
        if more and len(groups) > 1:
            groups.pop()  # it may be cut short
        more |= len(found) + len(groups) > limit
        for last, own in groups[: limit - len(found)]:
            found[last] = key_queue = KeyQueue(unit.tx, unit.now_ms, last, own, _KEY_PAGE_ROWS)
            key_queue.function = function.settings
        if not more or len(found) == limit:
            break
    waiting, running = _shared_keys(unit, function, _SHARED_ITEMS)
    names: dict[bytes, str | None] = {
        node: key
        for key in (*waiting, *running)
        if after < (node := layout.key_queue_id(function.id, key)) and not (more and node > last)
    }
    unit.load_key_queues({node: 0 for node in names if node not in found})
    found = dict(sorted((function.key_queues | found).items()))
    if len(found) > limit:
        found, more = dict(islice(found.items(), limit)), True
        last = max(found)
    names = {node: names.get(node) or _key_of(key_queue) for node, key_queue in found.items()}
    if any(key_queue.running and names[node] is None for node, key_queue in found.items()):
        keys = (lease.item.key for _, _, lease in leases_under(unit, function.id))
        names |= {layout.key_queue_id(function.id, key): key for key in keys if key is not None}
    summaries = {
        node: KeySummary(
            key=name,
            queued=min(_KEY_ITEMS, len(key_queue.rows) + len(waiting.get(name, ()))),
            running=key_queue.running + len(running.get(name, ())),
            **_key_limits(key_queue),
        )
        for node, key_queue in found.items()
        if (name := names[node]) is not None
    }
    return summaries, last if more else None


def one_key(unit: UnitOfWork, function: Function, key: str) -> Listed[KeySummary]:
    """Also if it has neither items nor settings, since its function's limits hold for it."""
    node = layout.key_queue_id(function.id, key)
    before = (int.from_bytes(node) - 1).to_bytes(len(node))
    found = key_page(unit, function, before, 1)[0].get(node)
    empty = KeySummary(key=key, queued=0, running=0, **_key_limits(unit.key_queue(node)))
    return {node: found or empty}, None


def _key_limits(key_queue: KeyQueue) -> dict[str, Any]:
    function = key_queue.function
    ordered = function.ordered and function.key_concurrency != 0
    for_each_key = {
        "concurrency": 1 if ordered else function.key_concurrency,
        "throttle": msgspec.to_builtins(function.key_throttle),
    }
    inherited = {name: value for name, value in for_each_key.items() if value is not None}
    return limits_of(key_queue) | {"inherited": inherited}


def _key_of(key_queue: KeyQueue) -> str | None:
    if key_queue.rows and (item := decode_copy(key_queue.rows[0][1]).record.item):
        return item.key
    return configured.name if (configured := key_queue.configured) else None
