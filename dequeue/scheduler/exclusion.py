"""Applying debounce and singleton to the keys that a round has placed items in.

A key's queue lists its exclusive items. The newest that it has taken under each rule is also kept
as a record of its own, which outlasts the item and is logged, moved and swept as a marker is. So
an older event that comes late is still dropped, and a replay knows what had been decided.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import get_args

from msgspec.structs import replace

from fairlane.dequeue.scheduler.earlier_ends import EarlierEnds
from fairlane.dequeue.scheduler.exclusives import Exclusives
from fairlane.dequeue.scheduler.items import current_copies, list_exclusive, merge_copies
from fairlane.dequeue.scheduler.loading import indexed_item
from fairlane.dequeue.scheduler.purged import covering_purge, with_purge
from fairlane.dequeue.scheduler.queues import Queue
from fairlane.dequeue.scheduler.scopes import Function
from fairlane.dequeue.scheduler.skipping import Dropped, skip_items
from fairlane.dequeue.scheduler.state import State
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Span
from fairlane.fdb_layer.queues import line_prefix, queue_id
from fairlane.fdb_layer.records import decode_copy
from fairlane.fdb_layer.timers import Timer
from fairlane.schemas.exclusion import Decision, Former, Rival, decide
from fairlane.schemas.records import Copy, FunctionName, Newest, Record, Rule
from fairlane.schemas.stamps import stamp_ms

REPLACE_TIMER = b"x"

# About how many plain items one round replaces. A timer comes back for the rest.
_MOST_REPLACED = 200


@dataclass(eq=False)
class _Key:
    function: Function
    queue: Queue
    exclusives: Exclusives
    rivals: dict[str, Rival] = field(default_factory=dict)
    newest: dict[Rule, Newest] = field(default_factory=dict)
    former: list[Former] = field(default_factory=list)
    running: int = 0  # of its exclusive items

    def newest_id(self, rule: Rule) -> str:
        return f"\0{rule} {self.queue.id[layout.FUNCTION_BYTES :].hex()}"

    def singletons(self) -> list[bytes]:
        """The stamps of those whose decision depends on the key's plain items."""
        return [
            each.item.stamp
            for each in self.rivals.values()
            if each.item.rule == "replace" or (each.item.rule == "skip" and each.new)
        ]


def parse_newest_id(record_id: str) -> tuple[str, bytes]:
    """The rule and the key's digest, from `_Key.newest_id`."""
    rule, digest = record_id[1:].split()
    return rule, bytes.fromhex(digest)


def resolve_keys(state: State, *, from_events: bool = False, replaying: bool = False) -> None:
    """Only an item `from_events` is new to its key. One that a move brings was let in before."""
    keys = [
        _Key(queue.function, queue, queue.exclusives)
        for queue in state.exclusive
        if queue.exclusives and queue.exclusives.contested
    ]
    if not keys:
        return
    _read_newest(state, keys)
    _read_exclusive(state, keys, from_events, replaying)
    if singletons := [key for key in keys if key.singletons()]:
        _read_others(state, singletons, replaying)
        _read_former(state, singletons, replaying)
    _carry_out(state, {x: decide(list(x.rivals.values()), x.newest, x.former) for x in keys})
    for key in keys:
        for item in key.exclusives.passing.values():
            key.exclusives.listed.pop(item.stamp, None)
        key.exclusives.passing.clear()
        key.exclusives.joined.clear()
        key.exclusives.contested = False


def pass_cancelled(state: State, merged: Iterable[tuple[FunctionName, Copy]]) -> None:
    """An enqueue still replaces its key's items if a later cancel comes with it, or sooner."""
    replacing = {
        function.id + layout.digest(copy.record.id): (function, item)
        for name, copy in merged
        if (item := copy.record.item) and item.rule in ("debounce", "replace")
        for function in [state.named(name)]
    }
    for identity, copy in current_copies(state, replacing).items() if replacing else ():
        (function, item), record = replacing[identity], copy.record
        if record.item or record.history or record.ending != "cancelled" or record.end is None:
            continue
        if record.end.at_ms < stamp_ms(item.stamp) or covering_purge(state, function, item):
            continue
        if record.groups and record.end.until_ms == record.end.at_ms:
            continue  # `cancel_on_arrival` has kept it, or a repeat of it, out of its key
        queue = state.queue(function, queue_id(function.id, item))
        list_exclusive(state, queue, record.id, item)
        assert queue.exclusives is not None
        queue.exclusives.passing[record.id] = item


def go_on_replacing(state: State, timers: list[Timer]) -> None:
    state.load_functions(timer.subject[: layout.FUNCTION_BYTES] for timer in timers)
    state.load_queues(timer.subject for timer in timers)
    for timer in timers:
        queue = state.functions[timer.subject[: layout.FUNCTION_BYTES]].queues.get(timer.subject)
        if queue and queue.exclusives:
            queue.exclusives.contested, state.exclusive[queue] = True, None
    resolve_keys(state)


def _records(state: State, wanted: Iterable[tuple[_Key, str]]) -> list[tuple[_Key, Record]]:
    keys = {key.function.id + layout.digest(item_id): key for key, item_id in wanted}
    found = current_copies(state, keys)
    return [
        (x, with_purge(state, x.function, found[y].record)) for y, x in keys.items() if y in found
    ]


def _read_newest(state: State, keys: list[_Key]) -> None:
    rules: dict[tuple[_Key, str], Rule] = {
        (key, key.newest_id(rule)): rule
        for key in keys
        for rule in get_args(Rule)
        if key.exclusives.has(rule) or key.exclusives.has("skip")  # see `_read_former`
    }
    for key, record in _records(state, rules):
        if record.newest:
            key.newest[rules[key, record.id]] = record.newest


def _read_exclusive(state: State, keys: list[_Key], from_events: bool, replaying: bool) -> None:
    listed = ((key, each.id) for key in keys for each in key.exclusives.listed.values())
    found = [(key, record, record.item) for key, record in _records(state, listed) if record.item]
    for key, record, item in found:
        running = key.function.id + layout.digest(record.id) in key.function.leases
        key.running += running
        new = from_events and item.stamp in key.exclusives.joined
        if replaying and (admitted := key.newest.get("skip")):  # the log has the decision
            new &= admitted.id != record.id
        if not record.closes(item):
            key.rivals[record.id] = Rival(record.id, item, running, new)
    for key in keys:
        key.rivals |= {x: Rival(x, item) for x, item in key.exclusives.passing.items()}


def _read_others(state: State, keys: list[_Key], replaying: bool) -> None:
    """Add the items that are not listed, which only a singleton has to know of."""
    wanted = [*_older_waiting(state, keys), *_running(keys)]
    if replaying:  # the one that was let in may not have been filed again yet
        wanted += [(key, key.newest["skip"].id) for key in keys if "skip" in key.newest]
    unknown = dict.fromkeys(each for each in wanted if each[1] not in each[0].rivals)
    for key, record in _records(state, unknown):
        if record.item and not record.closes(record.item) and _is_of(key, record):
            key.rivals[record.id] = Rival(record.id, record.item)


def _read_former(state: State, keys: list[_Key], replaying: bool) -> None:
    """The items that may have ended while a new `skip` singleton was on its way."""
    known_ms = state.now_ms if replaying else state.loaded_ms  # since then, it has seen each end
    earlier = EarlierEnds() if replaying else state.earlier_ends
    sent = {
        key.queue.id: stamp_ms(min(key.singletons())) for key in keys if key.exclusives.has("skip")
    }
    earlier.read(state.tx, {queue: at_ms for queue, at_ms in sent.items() if at_ms <= known_ms})
    wanted = [
        (key, item_id)
        for key in keys
        if key.queue.id in sent
        for item_id in (
            state.last_ends.get(key.queue.id),
            earlier.holder(key.queue.id, sent[key.queue.id]),
            *(x.id for x in key.newest.values()),
        )
        if item_id
    ]
    for key, record in _records(state, wanted):
        history = record.own_history
        over = record.item.dead if record.item else record.ending == "completed"
        if over and history:
            key.former.append(Former(record.id, history.runs))


def _older_waiting(state: State, keys: list[_Key]) -> Iterator[tuple[_Key, str]]:
    """Some that wait in the key's queue, and came before its last singleton."""
    spans, filed = [], []
    for key in keys:
        queue, stamp, replaces = key.queue, max(key.singletons()), key.exclusives.has("replace")
        limit = len(key.exclusives.listed) + 1 + replaces * _MOST_REPLACED // len(keys)
        # Those that are on time lie in the order of their stamps. The others are indexed so.
        on_time = stamp[: layout.TIME_BYTES] + stamp
        first = queue.lines[0].entries[:limit] if 0 in queue.lines else []
        for older in (
            [entry for entry in first if entry.position < on_time],
            [entry for entry in (queue.off_time or [])[:limit] if entry.item.stamp < stamp],
        ):
            yield from ((key, entry.record.id) for entry in older)
            if len(older) == limit and replaces:
                state.timers.set(REPLACE_TIMER, state.now_ms, queue.id)
        if queue.partly_read:
            line, order = line_prefix(queue.id, 0), layout.ORDER + queue.id
            spans += [Span(line, line + on_time, limit), Span(order, order + stamp, limit)]
            filed.append(key)
    pages = state.tx.scan_many(spans)
    indexed = []
    for key, span, rows, index in zip(filed, spans[::2], pages[::2], pages[1::2], strict=True):
        yield from ((key, decode_copy(value).record.id) for _, value in rows)
        indexed += [(key, indexed_item(key.queue.id, row)) for row in index]
        if span.limit in (len(rows), len(index)) and key.exclusives.has("replace"):
            state.timers.set(REPLACE_TIMER, state.now_ms, key.queue.id)
    values = state.tx.get_many([place for _, place in indexed])
    for (key, _), value in zip(indexed, values, strict=True):
        if value:
            yield key, decode_copy(value).record.id


def _running(keys: list[_Key]) -> Iterator[tuple[_Key, str]]:
    """Those that run, if any is not listed."""
    wanted = {key.queue.id: key for key in keys if key.queue.running > key.running}
    for function in dict.fromkeys(key.function for key in wanted.values()):
        for lease in function.leases.values():
            if key := wanted.get(lease.entry.queue):
                yield key, lease.entry.record.id


def _is_of(key: _Key, record: Record) -> bool:
    return record.item is not None and queue_id(key.function.id, record.item) == key.queue.id


def _carry_out(state: State, decisions: dict[_Key, Decision]) -> None:
    copies: dict[FunctionName, list[Copy]] = defaultdict(list)
    dropped = []
    for key, decision in decisions.items():
        name, ended = key.function.info.name, key.exclusives.passing
        drops = (each for each in decision.drops if each.rival.id not in ended)
        dropped += [Dropped(name, x.id, x.item.stamp, why, by) for x, why, by in drops]
        if decision.hastened and decision.hastened.id in ended:
            decision.hastened = None
        for rule, newest in decision.newest.items():
            kept = replace(newest, until_ms=stamp_ms(newest.stamp) + state.window_ms)
            copies[name].append(Copy(Record(key.newest_id(rule), newest=kept)))
        if hastened := decision.hastened:
            copies[name].append(Copy(Record(hastened.id, hastened.item)))
        # A replay meets outcomes before events, and so learns of these before any rival.
        if told := [Record(x.id, x.item) for x in (hastened, decision.admitted) if x]:
            state.outbox.add_records(name, key.function.account.known_home.since, told)
    if copies:
        merge_copies(state, copies)
    skip_items(state, dropped)
