"""Applying debounce and singleton to the keys that a transaction has filed items in.

A key's queue lists its exclusive items. The newest that it has taken under each rule is also kept
as a record of its own, which outlasts the item and is logged, moved and swept as a marker is. So
an older event that comes late is still dropped, and a replay knows what had been decided.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from msgspec.structs import replace

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.queue.exclusives import Exclusives
from fairlane.fdb_layer.queue.function import Function
from fairlane.fdb_layer.queue.grants import grants_under
from fairlane.fdb_layer.queue.item_queue import decode_copy
from fairlane.fdb_layer.queue.items import decode_record, merge_copies, waiting_key
from fairlane.fdb_layer.queue.key_queue import KeyQueue
from fairlane.fdb_layer.queue.purged import with_purge
from fairlane.fdb_layer.queue.skipping import Dropped, skip_items
from fairlane.fdb_layer.timers import Timer
from fairlane.schemas.exclusion import Decision, Rival, decide
from fairlane.schemas.records import Copy, FunctionName, Newest, Record, Rule
from fairlane.schemas.stamps import stamp_ms

REPLACE_TIMER = b"x"

# About how many plain items one transaction replaces. A timer comes back for the rest.
_MOST_REPLACED = 200


@dataclass(eq=False)
class _Key:
    function: Function
    queue: KeyQueue
    exclusives: Exclusives
    rivals: dict[str, Rival] = field(default_factory=dict)
    newest: dict[Rule, Newest] = field(default_factory=dict)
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


def resolve_keys(unit: UnitOfWork, *, from_events: bool = False, replaying: bool = False) -> None:
    """Only an item `from_events` is new to its key. One that a move brings was let in before."""
    keys = [
        _Key(function, queue, queue.exclusives)
        for function in unit.functions.values()
        for queue in function.key_queues.values()
        if queue.exclusives and queue.exclusives.contested
    ]
    if not keys:
        return
    _read_newest(unit, keys)
    _read_exclusive(unit, keys, from_events, replaying)
    if singletons := [key for key in keys if key.singletons()]:
        _read_others(unit, singletons, replaying)
    _carry_out(unit, {key: decide(list(key.rivals.values()), key.newest) for key in keys})
    for key in keys:
        key.exclusives.joined.clear()
        key.exclusives.contested = False


def go_on_replacing(unit: UnitOfWork, timers: list[Timer]) -> None:
    functions = {timer.subject: timer.subject[: layout.FUNCTION_BYTES] for timer in timers}
    unit.load_functions(dict.fromkeys(functions.values(), 0))
    nodes = {node: 0 for node, function in functions.items() if unit.functions[function].exists}
    unit.load_key_queues(nodes)
    for node in nodes:
        if exclusives := unit.key_queue(node).exclusives:
            exclusives.contested = True
    resolve_keys(unit)


def _records(
    unit: UnitOfWork, wanted: Iterable[tuple[_Key, str]], *, snapshot: bool = False
) -> list[tuple[_Key, Record]]:
    wanted = list(wanted)
    rows = [layout.record_key(key.function.id, item_id) for key, item_id in wanted]
    values = unit.tx.get_many(rows, snapshot=snapshot)
    return [
        (key, with_purge(unit, key.function, decode_record(x)))
        for (key, _), x in zip(wanted, values, strict=True)
        if x
    ]


def _read_newest(unit: UnitOfWork, keys: list[_Key]) -> None:
    rules: dict[tuple[_Key, str], Rule] = {
        (key, key.newest_id(each.rule)): each.rule
        for key in keys
        for each in key.exclusives.listed.values()
    }
    for key, record in _records(unit, rules):
        if record.newest:
            key.newest[rules[key, record.id]] = record.newest


def _read_exclusive(unit: UnitOfWork, keys: list[_Key], from_events: bool, replaying: bool) -> None:
    listed = ((key, each.id) for key in keys for each in key.exclusives.listed.values())
    found = [(key, record, record.item) for key, record in _records(unit, listed) if record.item]
    rows = unit.tx.get_many([waiting_key(key.function.id, x, item) for key, x, item in found])
    for (key, record, item), row in zip(found, rows, strict=True):
        key.running += row is None
        new = from_events and item.stamp in key.exclusives.joined
        if replaying and (admitted := key.newest.get("skip")):  # the log has the decision
            new &= admitted.id != record.id
        if not record.closes(item):
            key.rivals[record.id] = Rival(record.id, item, row is None, new)


def _read_others(unit: UnitOfWork, keys: list[_Key], replaying: bool) -> None:
    """Add the items that are not listed, which only a singleton has to know of."""
    wanted = [*_older_waiting(unit, keys), *_elsewhere(unit, keys)]
    if replaying:  # the one that was let in may not have been filed again yet
        wanted += [(key, key.newest["skip"].id) for key in keys if "skip" in key.newest]
    unknown = dict.fromkeys(each for each in wanted if each[1] not in each[0].rivals)
    for key, record in _records(unit, unknown, snapshot=True):
        if record.item and not record.closes(record.item) and _is_of(key, record):
            key.rivals[record.id] = Rival(record.id, record.item)


def _older_waiting(unit: UnitOfWork, keys: list[_Key]) -> Iterator[tuple[_Key, str]]:
    """Some that wait in the key's queue, and came before its last singleton."""
    spans = []
    for key in keys:
        replaced = _MOST_REPLACED // len(keys) if key.exclusives.has("replace") else 0
        limit = len(key.exclusives.listed) + 1 + replaced
        spans += key.queue.older_than(max(key.singletons()), limit)
    pages = unit.tx.scan_many(spans, snapshot=True)
    indexed = []
    for key, span, rows, index in zip(keys, spans[::2], pages[::2], pages[1::2], strict=True):
        yield from ((key, decode_copy(value).record.id) for _, value in rows)
        indexed += [(key, key.queue.indexed_item(row)) for row in index]
        if span.limit in (len(rows), len(index)) and key.exclusives.has("replace"):
            unit.timers.set(REPLACE_TIMER, unit.now_ms, key.queue.id)
    values = unit.tx.get_many([place for _, place in indexed], snapshot=True)
    for (key, _), value in zip(indexed, values, strict=True):
        if value:
            yield key, decode_copy(value).record.id


def _elsewhere(unit: UnitOfWork, keys: list[_Key]) -> Iterator[tuple[_Key, str]]:
    """Those that run, or are still in the inbox. Few keys have any, so few need this search."""
    searched: dict[Function, dict[bytes, _Key]] = defaultdict(dict)
    for key in keys:
        if key.queue.running > key.running or key.function.info.unfiled:
            searched[key.function][key.queue.id] = key
    for function, own in searched.items():
        grants = grants_under(unit, function.id)
        leased = (lease.record for _, grant in grants for lease in grant.leases.values())
        running = _of_keys(function, own, leased)
        if function.info.unfiled:
            entries = unit.inbox.entries(unit.inbox.listed_under(function.id), function.id)
            yield from (*running, *_of_keys(function, own, (entry.record for entry in entries)))
        else:
            yield from islice(running, sum(key.queue.running for key in own.values()))


def _of_keys(
    function: Function, keys: dict[bytes, _Key], records: Iterable[Record]
) -> Iterator[tuple[_Key, str]]:
    for record in records:
        if key := keys.get(_key_queue_of(function, record)):
            yield key, record.id


def _is_of(key: _Key, record: Record) -> bool:
    return _key_queue_of(key.function, record) == key.queue.id


def _key_queue_of(function: Function, record: Record) -> bytes:
    name = record.item.key if record.item else None
    return b"" if name is None else layout.key_queue_id(function.id, name)


def _carry_out(unit: UnitOfWork, decisions: dict[_Key, Decision]) -> None:
    copies: dict[FunctionName, list[Copy]] = defaultdict(list)
    dropped = []
    for key, decision in decisions.items():
        name = key.function.info.name
        dropped += [Dropped(name, x.id, x.item.stamp, why, by) for x, why, by in decision.drops]
        for rule, newest in decision.newest.items():
            kept = replace(newest, until_ms=stamp_ms(newest.stamp) + unit.window_ms)
            copies[name].append(Copy(Record(key.newest_id(rule), newest=kept)))
        if hastened := decision.hastened:
            copies[name].append(Copy(Record(hastened.id, hastened.item)))
        # A replay meets outcomes before events, and so learns of these before any rival.
        if told := [Record(x.id, x.item) for x in (hastened, decision.admitted) if x]:
            unit.outbox.add_records(name, key.function.account.known_home.since, told)
    if copies:
        merge_copies(unit, copies)
    skip_items(unit, dropped)
