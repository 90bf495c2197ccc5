"""The load and limits of accounts, functions and keys."""

from collections import Counter
from datetime import datetime
from itertools import groupby
from typing import Any

import msgspec

from fairlane.dequeue.scheduler.limits import Scope
from fairlane.dequeue.scheduler.queues import Entry, Queue
from fairlane.dequeue.scheduler.scopes import Function
from fairlane.dequeue.views.items import Listed
from fairlane.dequeue.views.look import Look, look_at
from fairlane.dequeue.views.sources import sources_of
from fairlane.dequeue.views.totals import Totals, totals_of
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.event_warnings import tier_note
from fairlane.fdb_layer.records import read_copies
from fairlane.fdb_layer.settings import rules_in
from fairlane.schemas.reports import FunctionSummary, KeySummary
from fairlane.schemas.times import to_datetime

_SEARCHED_FOR_KEYS = 8
_KEY_ITEMS = 100
_KEY_PAGE_ROWS = 300
_KEY_PAGES = 20
_ENVIRONMENT_ROWS = 1_000


def paused_until(scope: Scope) -> datetime | None:
    """When its pause ends, if it does so by itself."""
    configured = None if scope.inherited.settings.paused else scope.configured
    until_ms = configured.paused_until_ms() if configured else None
    return None if until_ms is None else to_datetime(until_ms)


def limits_of(scope: Scope, now_ms: int) -> dict[str, Any]:
    start_ms = scope.next_start_ms()
    return {
        "oldest_wait": None,  # the caller looks it up; see `waits.py`
        "weight": scope.settings.weight,
        "paused": scope.settings.paused,
        "paused_until": paused_until(scope),
        "concurrency": scope.concurrency,
        "throttle": scope.throttle,
        "throttled_until": to_datetime(start_ms) if start_ms > now_ms else None,
        "settings": configured.values() if (configured := scope.configured) else {},
        "inherited": scope.inherited.values,
        "sources": sources_of(scope),
    }


def account_limits(unit: UnitOfWork, node: bytes) -> dict[str, Any]:
    account = look_at(unit).account(node)
    note = tier_note(unit.account(node)) if account.home else None
    return limits_of(account, unit.now_ms) | {
        "max_queued": account.settings.max_queued,
        "note": note,
    }


def environment_settings(unit: UnitOfWork, account: bytes) -> dict[str, dict[str, Any]]:
    rows = unit.tx.scan(layout.under(layout.ENVIRONMENTS + account, _ENVIRONMENT_ROWS))
    found = (rules.configured for rules in map(rules_in, rows) if rules)
    return {each.name: each.values() for each in found if each and each.values()}


def function_page(
    unit: UnitOfWork, account: bytes, after: bytes, limit: int
) -> Listed[FunctionSummary]:
    begin = layout.after(layout.NAMES + after)
    rows = unit.tx.scan(layout.under(layout.NAMES + account, limit + 1, begin))
    look, nodes = look_at(unit), [layout.function_of(key) for key, _ in rows[:limit]]
    look.load_functions(nodes)
    # The one with no name has only markers of the account's groups.
    functions = [each for each in map(look.function, nodes) if each.info.name.function]
    totals, keyed = totals_of(unit, nodes), _keyed_in_rosters(look, functions)
    summaries = {
        function.id: FunctionSummary(
            env=function.info.name.env,
            function=function.info.name.function,
            keyed=function.info.keyed or function.id in keyed,
            **counts_of(totals[function.id]),
            **limits_of(function, unit.now_ms),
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


def _keyed_in_rosters(look: Look, functions: list[Function]) -> set[bytes]:
    """Those that have stored no key, but have one among a few of their items."""
    identities = [
        identity
        for function in functions
        if not function.info.keyed
        for roll in (look.pending_roll, look.lease_roll)
        for identity in roll.identities(function.id)[:_SEARCHED_FOR_KEYS]
    ]
    return {
        identity[: layout.FUNCTION_BYTES]
        for identity, copy in read_copies(look.tx, identities).items()
        if (item := copy.record.item) and item.key is not None
    }


def key_page(unit: UnitOfWork, function: Function, after: bytes, limit: int) -> Listed[KeySummary]:
    """The keys that have items or settings."""
    look = look_at(unit)
    queued, last = _filed_keys(unit, function, after, limit)
    look.load_items(function)
    queued.update(each.queue for each in function.waiting.values() if not each.filed)
    running = {lease.entry.queue: lease.entry for lease in function.leases.values()}
    nodes = sorted(
        node
        for node in {*queued, *running}
        if node != function.id and after < node and not (last and node > last)
    )
    if len(nodes) > limit:
        nodes, last = nodes[:limit], nodes[limit - 1]
    look.load_queues(nodes)
    queues = [look.queue(function, node) for node in nodes]
    # An item has its key's name, and those that are far off have not been read.
    look.read_lines([(x, min(x.lines), 1) for x in queues if x.lines and not _an_entry(x)])
    summaries = {}
    for node, queue in zip(nodes, queues, strict=True):
        entry, configured = _an_entry(queue) or running.get(node), queue.configured
        if name := entry.item.key if entry else configured and configured.name:
            count, limits = min(_KEY_ITEMS, queued[node]), _key_limits(queue, unit.now_ms)
            summaries[node] = KeySummary(key=name, queued=count, running=queue.running, **limits)
    return summaries, last


def _an_entry(queue: Queue) -> Entry | None:
    return next((entry for line in queue.lines.values() for entry in line.entries), None)


def _filed_keys(
    unit: UnitOfWork, function: Function, after: bytes, limit: int
) -> tuple[Counter[bytes], bytes | None]:
    """The keys that have rows, with how many items were seen; and the last, if there are more."""
    found, last = Counter[bytes](), after
    for _ in range(_KEY_PAGES):
        begin = layout.end_of(layout.KEY_QUEUES + last) if last else b""
        rows = unit.tx.scan(layout.under(layout.KEY_QUEUES + function.id, _KEY_PAGE_ROWS, begin))
        groups = [
            (node, sum(map(layout.is_item, keys)))
            for node, keys in groupby((key for key, _ in rows), layout.key_queue_of)
        ]
        more = len(rows) == _KEY_PAGE_ROWS
        if more and len(groups) > 1:
            groups.pop()  # it may be cut short
        more |= len(found) + len(groups) > limit
        for last, count in groups[: limit - len(found)]:
            found[last] = count
        if not more or len(found) == limit:
            break
    return found, last if more else None


def one_key(unit: UnitOfWork, function: Function, key: str) -> Listed[KeySummary]:
    """Also if it has neither items nor settings, since its function's limits hold for it."""
    node = layout.key_queue_id(function.id, key)
    before = (int.from_bytes(node) - 1).to_bytes(len(node))
    found = key_page(unit, function, before, 1)[0].get(node)
    limits = _key_limits(look_at(unit).queue(function, node), unit.now_ms)
    return {node: found or KeySummary(key=key, queued=0, running=0, **limits)}, None


def _key_limits(queue: Queue, now_ms: int) -> dict[str, Any]:
    function = queue.function.settings
    ordered = function.ordered and function.key_concurrency != 0
    for_each_key = {
        "concurrency": 1 if ordered else function.key_concurrency,
        "throttle": msgspec.to_builtins(function.key_throttle),
    }
    inherited = {name: value for name, value in for_each_key.items() if value is not None}
    return limits_of(queue, now_ms) | {"inherited": inherited}
