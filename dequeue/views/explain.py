"""What one database knows of an item, and the first thing that keeps it from starting."""

from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from msgspec import Raw

from fairlane.dequeue.scheduler.limits import Scope
from fairlane.dequeue.scheduler.loading import load_oldest
from fairlane.dequeue.scheduler.purged import covering_purge, with_purge
from fairlane.dequeue.scheduler.queues import Queue
from fairlane.dequeue.scheduler.scopes import Function
from fairlane.dequeue.views.groups import why_then_waits
from fairlane.dequeue.views.history import past_of
from fairlane.dequeue.views.items import leases_under, running_items
from fairlane.dequeue.views.look import Look, look_at
from fairlane.dequeue.views.owners import is_arriving, is_owned
from fairlane.dequeue.views.sources import Origins
from fairlane.dequeue.views.usage import paused_until
from fairlane.dequeue.views.workflows import mailbox_note, parent_of, why_parked
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.event_warnings import tier_note
from fairlane.fdb_layer.order_waits import read_order_wait
from fairlane.fdb_layer.queues import filed_ms, queue_id
from fairlane.fdb_layer.records import decode_record
from fairlane.fdb_layer.results import read_result
from fairlane.schemas.records import FunctionName, ItemState, Record, Skip, SkipReason
from fairlane.schemas.reports import Explanation, Level, RunningItem
from fairlane.schemas.times import to_datetime

_HOLDERS = 10

# The reasons of an item that free executors would come to.
IN_LINE = ("turn", "priority")
TURN = "Nothing blocks it; it waits for its turn at an executor."

_SKIPPED: dict[SkipReason, str] = {
    "debounce": "`{by}` is a newer debounced item of its key",
    "singleton": "its key is a singleton, and `{by}` had or took that place",
    "start_within": "it had not started in the time that `start_within` allows",
    "overlap": "`{by}`, another tick of its schedule, was waiting or running",
}

_Say = Callable[..., Explanation]


class ItemView(NamedTuple):
    record: Record
    explanation: Explanation | None  # None if only an early reschedule, redrive or discard
    shard: str
    owned: bool  # whether its database has an owner
    running: list[RunningItem]  # some of its function's, if it only waits for an executor
    origins: Origins | None = None  # if it is queued


def view_item(unit: UnitOfWork, name: FunctionName, identity: bytes) -> ItemView | None:
    value = unit.tx.get(layout.RECORDS + identity)
    if value is None:
        return None
    record, owned = decode_record(value), is_owned(unit)
    if owned and is_arriving(unit, identity, record):
        return None  # so that an item which has been explained is in every count and list too
    look = look_at(unit)
    function = look.named(name)  # which has no rows until the owner has applied its first item
    record = with_purge(look, function, record)
    say = partial(Explanation, **name._asdict(), id=record.id, **past_of(record))
    say = partial(say, **_result(unit, function, record), parent=parent_of(record))
    since = record.item.stamp if record.item else b""
    places = (x for x in record.groups if x.group and x.stamp >= since)
    if place := max(places, key=lambda each: each.stamp, default=None):
        say = partial(say, group=place.group)
    note = mailbox_note(unit.tx, identity) if record.journal else None
    say = partial(say, note=note or tier_note(unit.account(function.account.id)))
    explanation = _live(unit, function, record, record.item, say) if record.item else None
    if (
        explanation
        and explanation.state != "running"
        and record.item
        and record.closes(record.item)
    ):
        explanation = None  # it is purged, and waits only to be cleared
    shard = function.account.known_home.at.shard
    waits = explanation and explanation.reason in IN_LINE
    running = running_items(unit, function.id, _HOLDERS) if waits else []
    if explanation and explanation.state == "queued":
        origins = Origins.of(look, function, explanation.key)
        return ItemView(record, origins.add_to(explanation), shard, owned, running, origins)
    return ItemView(record, explanation or _ended(record, say), shard, owned, running)


def _result(unit: UnitOfWork, function: Function, record: Record) -> dict[str, Any]:
    history = None if record.item else record.own_history
    if history is None or not history.result_size:
        return {"result_error": history.result_error or None} if history else {}
    value = read_result(unit.tx, function.id, record)
    return {"result": Raw(value)} if value else {"result_error": "its dedupe window has passed"}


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
    for lease in leases_under(unit, function.id + layout.digest(record.id)):
        cancelled, expires_at = record.closes(item), to_datetime(lease.expires_ms)
        message = f"Executor `{lease.holder.executor}` holds it until {_clock(expires_at)}."
        return say(
            state="running",
            reason="cancelling" if cancelled else "running",
            message=message + " It has been asked to stop." * cancelled,
            executor=lease.holder.executor,
            started_at=to_datetime(lease.holder.started_ms),
            expires_at=expires_at,
            cancelled=cancelled,
        )
    return _waiting(unit, function, record, item, partial(say, state="queued"))


def _dead(item: ItemState, say: _Say) -> Explanation:
    expired = item.expiries > 0 and (item.error or "").startswith("lease expired")
    how = f"{item.expiries} expired leases" if expired else f"{item.attempts} failed attempts"
    if not (expired or item.attempts):
        how = "no run, as its group was only partly published"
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
        return say(reason="group", message=why_then_waits(unit, home.account, place))
    if (due_ms := filed_ms(record, item)) > unit.now_ms:
        if parked := record.parked:
            return say(**why_parked(parked, due_ms))
        due_at = to_datetime(due_ms)
        what = "Its next attempt is" if item.attempts else "It is"
        if item.rule == "debounce" and not item.revision:
            what = "It is debounced, so a newer item of its key would replace it. It is"
        return say(
            reason="not_due", message=f"{what} not due until {_clock(due_at)}.", until=due_at
        )
    look = look_at(unit)
    look.count_leases(function)
    key_queue = None
    if item.key is not None:
        look.load_items(function)
        key_queue = look.queue(function, queue_id(function.id, item))
    if home.departed or (key_queue and key_queue.ordered and function.info.lacks_older):
        return say(reason="moving", message=f"Its account is moving to shard `{home.at.shard}`.")
    scopes: dict[Level, Scope | None] = {
        "account": function.account,
        "environment": function.environment,
        "function": function,
        "key": key_queue,
    }
    levels = {level: scope for level, scope in scopes.items() if scope}
    for level, scope in levels.items():
        if scope.settings.paused:
            end = paused_until(scope)
            message = f"Its {level} is paused{f' until {_clock(end)}' if end else ''}."
            return say(reason="paused", message=message, level=level, until=end)
    if _is_behind_purged(look, function, item):
        message = "Purged items are ahead of it in its queue, and are still being cleared."
        return say(reason="purging", message=message)
    if key_queue and key_queue.ordered and (behind := _ahead(unit, key_queue, item)):
        message = f"Its key runs in order, and `{behind}` has to end first."
        return say(reason="ordered", message=message, level="key", behind=behind)
    wait = read_order_wait(unit.tx, function.id) if key_queue and key_queue.ordered else None
    if wait and wait.stamp < item.stamp:
        message = "Its key runs in order, and an earlier event may be on its way: " + (
            f"database `{wait.database}` has yet to apply one of its function."
            if wait.database
            else "the log cannot be read."
        )
        return say(reason="earlier_event", message=message, level="key")
    if key_queue and key_queue.running and key_queue.exclusives and key_queue.exclusives.serial:
        return _key_busy(unit, function, item, say)
    for level, scope in reversed(levels.items()):
        if scope.full:
            return _full(unit, level, scope, item, say)
    for scope in levels.values():
        scope.follow_clock(unit.now_ms)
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
    if told := _under_total(look, function, say):
        return told
    if (highest := look.due_priority(function)) is not None and highest > item.priority:
        message = f"Its priority is {item.priority}, and its function has items of {highest} due."
        return say(reason="priority", message=message)
    return say(reason="turn", message=TURN)


def _is_behind_purged(look: Look, function: Function, item: ItemState) -> bool:
    if not function.account.purged_within:
        return False
    look.load_items(function)
    lines = look.queue(function, queue_id(function.id, item)).lines
    firsts = (
        x.entries[0] for priority, x in lines.items() if x.entries and priority >= item.priority
    )
    return any(covering_purge(look, function, x.item) and x.due_ms <= look.now_ms for x in firsts)


def _under_total(look: Look, function: Function, say: _Say) -> Explanation | None:
    total = look.total(function)
    if total is None or total.room(look.now_ms):
        return None
    shared = f"The accounts of tier `{total.name.tier}` take turns by weight under a"
    if total.throttle is None or total.full:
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


def _ahead(unit: UnitOfWork, key_queue: Queue, item: ItemState) -> str | None:
    if key_queue.running:
        leases = key_queue.function.leases.values()
        return next(x.entry.record.id for x in leases if x.entry.queue == key_queue.id)
    load_oldest(look_at(unit), [key_queue])
    oldest = key_queue.oldest()
    return oldest.record.id if oldest and oldest.item.stamp < item.stamp else None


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
