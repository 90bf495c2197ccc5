"""What one database knows of an item, and the first thing that keeps it from starting."""

from collections.abc import Callable
from datetime import datetime
from functools import partial
from math import inf
from typing import Any, NamedTuple

from msgspec import Raw

from fairlane.dequeue.views.groups import view_group
from fairlane.dequeue.views.history import past_of
from fairlane.dequeue.views.items import leases_under, running_items
from fairlane.dequeue.views.sources import Origins
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.event_warnings import tier_note
from fairlane.fdb_layer.queue.function import Function
from fairlane.fdb_layer.queue.item_queue import decode_copy
from fairlane.fdb_layer.queue.items import decode_record, waiting_key
from fairlane.fdb_layer.queue.key_queue import KeyQueue
from fairlane.fdb_layer.queue.priorities import highest_due
from fairlane.fdb_layer.queue.purged import with_purge
from fairlane.fdb_layer.queue.scope import Scope
from fairlane.fdb_layer.results import read_result
from fairlane.schemas.records import FunctionName, ItemState, Record, Skip, SkipReason
from fairlane.schemas.reports import Explanation, Level, RunningItem
from fairlane.schemas.times import to_datetime

_HOLDERS = 10

# The reasons of an item that free executors would come to.
IN_LINE = ("turn", "priority")

_SKIPPED: dict[SkipReason, str] = {
    "debounce": "`{by}` is a newer debounced item of its key",
    "singleton": "its key is a singleton, and `{by}` had or took that place",
    "start_within": "it had not started in the time that `start_within` allows",
    "overlap": "its schedule's last tick, `{by}`, was still waiting or running",
}

_Say = Callable[..., Explanation]


class ItemView(NamedTuple):
    record: Record
    explanation: Explanation | None  # None if only an early reschedule, redrive or discard
    shard: str
    running: list[RunningItem]  # some of its function's, if it only waits for an executor
    origins: Origins | None = None  # if it is queued


def view_item(unit: UnitOfWork, name: FunctionName, item_id: str) -> ItemView | None:
    function = unit.function(layout.function_id(name))
    value = unit.tx.get(layout.record_key(function.id, item_id))
    if value is None:
        return None
    record = with_purge(unit, function, decode_record(value))
    say = partial(Explanation, **name._asdict(), id=item_id, **past_of(record))
    say = partial(say, **_result(unit, function, record))
    places = (x for x in record.groups if not record.item or x.stamp >= record.item.stamp)
    if place := max(places, key=lambda each: each.stamp, default=None):
        say = partial(say, group=place.group)
    say = partial(say, note=tier_note(function.account))
    explanation = _live(unit, function, record, record.item, say) if record.item else None
    if (
        explanation
        and explanation.state != "running"
        and record.item
        and record.closes(record.item)
    ):
        explanation = None  # it is purged, and waits only to be cleared
    shard = function.account.known_home.at.shard
    waits = explanation and explanation.reason in IN_LINE and _runs(unit, function)
    running = running_items(unit, function.id, _HOLDERS) if waits else []
    if explanation and explanation.state == "queued":
        origins = Origins.of(unit, function, explanation.key)
        return ItemView(record, origins.add_to(explanation), shard, running, origins)
    return ItemView(record, explanation or _ended(record, say), shard, running)


def _result(unit: UnitOfWork, function: Function, record: Record) -> dict[str, Any]:
    history = None if record.item else record.own_history
    if history is None or not history.result_size:
        return {"result_error": history.result_error or None} if history else {}
    value = read_result(unit.tx, function.id, record)
    return {"result": Raw(value)} if value else {"result_error": "its dedupe window has passed"}


def _runs(unit: UnitOfWork, function: Function) -> int:
    return function.running + unit.shared_grants.count_under(function.id)


def _ended(record: Record, say: _Say) -> Explanation | None:
    ending, mark = record.ending, record.end
    if mark is None:
        return None
    at, until = to_datetime(mark.at_ms), to_datetime(mark.until_ms)
    if isinstance(mark, Skip):
        why = _SKIPPED[mark.reason].format(by=mark.by)
        message = f"It was skipped at {_clock(at)}: {why}. Its id is taken until {_clock(until)}."
        return say(
            state=ending,
            reason=mark.reason,
            message=message,
            ended_at=at,
            skipped_by=mark.by or None,
        )
    did = "was cancelled or discarded" if ending == "cancelled" else "completed"
    message = f"It {did} at {_clock(at)}, and its id is taken until {_clock(until)}."
    if ending == "cancelled" and record.own_history is None:
        message += " An enqueue of that id until then is dropped, even if the cancel came first."
    return say(state=ending, reason=ending, message=message, ended_at=at)


def _live(
    unit: UnitOfWork, function: Function, record: Record, item: ItemState, say: _Say
) -> Explanation:
    start_by = to_datetime(record.start_by_ms) if record.start_by_ms else None
    say = partial(say, priority=item.priority, start_by=start_by)
    if item.dead:
        return _dead(item, say)
    place = waiting_key(function.id, record, item)
    identity = function.id + layout.digest(record.id)
    if unit.tx.get(place) is None and unit.inbox.find(identity) is None:
        for _, grant, lease in leases_under(unit, function.id):
            if lease.record.id == record.id:
                cancelled, expires_at = record.closes(item), to_datetime(lease.expires_ms)
                message = f"Executor `{grant.executor}` holds it until {_clock(expires_at)}."
                return say(
                    state="running",
                    reason="cancelling" if cancelled else "running",
                    message=message + " It has been asked to stop." * cancelled,
                    executor=grant.executor,
                    started_at=to_datetime(grant.started_ms),
                    expires_at=expires_at,
                    cancelled=cancelled,
                )
        if _runs(unit, function) and not record.lacks_payload:  # among too many leases to search
            return say(state="running", reason="running", message="An executor holds it.")
    return _waiting(unit, function, record, item, partial(say, state="queued"))


def _dead(item: ItemState, say: _Say) -> Explanation:
    expired = item.expiries > 0 and (item.error or "").startswith("lease expired")
    how = f"{item.expiries} expired leases" if expired else f"{item.attempts} failed attempts"
    return say(
        state="dead",
        reason="expired" if expired else "failed",
        message=f"It is a dead letter after {how}; redrive or discard it.",
        death=item.death,
        ended_at=to_datetime(item.died_ms),
    )


def _waiting(
    unit: UnitOfWork, function: Function, record: Record, item: ItemState, say: _Say
) -> Explanation:
    home = function.account.known_home
    if home.state == "replaying" or record.lacks_payload:
        return say(reason="replaying", message="Its account is being replayed from the log.")
    if (place := record.follows) and place.awaits_group:
        group = view_group(unit, home.account, place.group)
        left, size = (group.pending, group.size) if group else (place.size, place.size)
        message = f"It runs after group `{place.group}`, and {left} of its {size} have yet to end."
        return say(reason="group", message=message)
    if record.due_ms(item) > unit.now_ms:
        due_at = to_datetime(record.due_ms(item))
        what = "Its next attempt is" if item.attempts else "It is"
        if item.rule == "debounce" and not item.revision:
            what = "It is debounced, so a newer item of its key would replace it. It is"
        return say(
            reason="not_due", message=f"{what} not due until {_clock(due_at)}.", until=due_at
        )
    if function.draining or (
        item.key is not None and function.info.copying and function.settings.ordered
    ):
        return say(reason="moving", message=f"Its account is moving to shard `{home.at.shard}`.")
    levels: dict[Level, Scope] = {
        "account": function.account,
        "environment": unit.environment(function.id[: layout.ENVIRONMENT_BYTES]),
        "function": function,
    }
    key_queue = (
        None if item.key is None else unit.key_queue(layout.key_queue_id(function.id, item.key))
    )
    if key_queue:
        levels["key"] = key_queue
    if function.info.unfiled or function.inherited.values:
        _count_shared_leases(unit, function, key_queue, item.key)
    for level, scope in levels.items():
        if scope.settings.paused:
            end = scope.paused_until()
            message = f"Its {level} is paused{f' until {_clock(end)}' if end else ''}."
            return say(reason="paused", message=message, level=level, until=end)
    if key_queue and function.settings.ordered and (behind := _ahead(unit, key_queue, item)):
        message = f"Its key runs in order, and `{behind}` has to end first."
        return say(reason="ordered", message=message, level="key", behind=behind)
    if key_queue and key_queue.running and key_queue.exclusives and key_queue.exclusives.serial:
        return _key_busy(unit, function, item, say)
    for level, scope in reversed(levels.items()):
        if scope.free_slots() == 0:
            return _full(unit, level, scope, item, say)
    level, scope = max(levels.items(), key=lambda each: each[1].next_start_ms())
    if scope.throttle and scope.next_start_ms() > unit.now_ms:
        until, throttle = to_datetime(scope.next_start_ms()), scope.throttle
        message = (
            f"Its {level} is throttled to {throttle.limit} in {throttle.period:g} s, "
            f"and can start one more at {_clock(until)}."
        )
        return say(
            reason="throttled", message=message, level=level, limit=throttle.limit, until=until
        )
    if told := _under_total(unit, function, say):
        return told
    if (highest := highest_due(unit.tx, [function]).get(function.id, -inf)) > item.priority:
        message = f"Its priority is {item.priority}, and its function has items of {highest} due."
        return say(reason="priority", message=message)
    return say(reason="turn", message="Nothing blocks it; it waits for its turn at an executor.")


def _under_total(unit: UnitOfWork, function: Function, say: _Say) -> Explanation | None:
    shard, name = function.account.known_home.at.shard, function.info.name.function
    total = unit.total_limits.of(unit.defaults, shard, name)
    if total is None or total.room():
        return None
    shared = f"The accounts of tier `{total.name.tier}` take turns by weight under a"
    if total.throttle is None or total.counting or total.free_slots() == 0:
        message = f"{shared} `total_concurrency` of {total.concurrency} ({total.running} running)."
        return say(reason="concurrency", message=message, level="total", limit=total.concurrency)
    until, throttle = to_datetime(total.next_start_ms()), total.throttle
    message = (
        f"{shared} `total_throttle` of {throttle.limit} in {throttle.period:g} s, "
        f"which can start one more at {_clock(until)}."
    )
    return say(
        reason="throttled", message=message, level="total", limit=throttle.limit, until=until
    )


def _key_busy(unit: UnitOfWork, function: Function, item: ItemState, say: _Say) -> Explanation:
    holders = running_items(unit, function.id, _HOLDERS, item.key)
    behind = holders[0].id if holders else None
    message = "Its key has a debounced or singleton item, and so runs one item at a time"
    message += f"; `{behind}` has to end first." if behind else "."
    return say(reason="key_busy", message=message, level="key", behind=behind, holders=holders)


def _count_shared_leases(
    unit: UnitOfWork, function: Function, key_queue: KeyQueue | None, key: str | None
) -> None:
    """The next claim will count these against the function's new limits."""
    grants = unit.shared_grants
    entries = grants.entries(grants.listed_under(function.id), function.id)
    function.running += len(entries)
    if key_queue:
        key_queue.running += sum(entry.item.key == key for entry in entries)


def _ahead(unit: UnitOfWork, key_queue: KeyQueue, item: ItemState) -> str | None:
    if key_queue.running:
        holders = running_items(unit, key_queue.id[: layout.FUNCTION_BYTES], 1, item.key)
        return holders[0].id if holders else None
    function, first = key_queue.id[: layout.FUNCTION_BYTES], key_queue.first()
    value = unit.tx.get(first) if first else None
    records = [decode_copy(value).record] if value else []
    entries = unit.inbox.entries(unit.inbox.listed_under(function), function)
    records += [entry.record for entry in entries if entry.item.key == item.key]
    earlier = [(x.item.stamp, x.id) for x in records if x.item and x.item.stamp < item.stamp]
    return min(earlier)[1] if earlier else None


def _full(unit: UnitOfWork, level: Level, scope: Scope, item: ItemState, say: _Say) -> Explanation:
    key = item.key if level == "key" else None
    holders = running_items(unit, scope.id[: layout.FUNCTION_BYTES], _HOLDERS, key)
    message = f"Its {level} is at its concurrency limit of {scope.concurrency}"
    if holders:
        message += f"; `{holders[0].id}` on executor `{holders[0].executor}` holds a slot"
    elif scope.concurrency:
        message += ", counting items that still run in the database that it is moving from"
    return say(
        reason="concurrency",
        message=message + ".",
        level=level,
        limit=scope.concurrency,
        holders=holders,
    )


def _clock(moment: datetime) -> str:
    return moment.isoformat(timespec="seconds")
