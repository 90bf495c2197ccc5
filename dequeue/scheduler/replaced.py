"""Keeping a key's record of its newest item while an older one may come back to be dropped for it.

That is a debounced item that was running when the newer one came, or a `replace` singleton that
was a dead letter then. Either can outlast the dedupe window.
"""

from collections.abc import Iterable, Mapping

from fairlane.dequeue.scheduler.exclusion import parse_newest_id
from fairlane.dequeue.scheduler.scopes import Function
from fairlane.dequeue.scheduler.state import State
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.queues import queue_id
from fairlane.fdb_layer.records import decode_record
from fairlane.schemas.records import Record

# Dead letters have no index by key. With more than these, a function keeps all its keys' records.
_MOST_DEAD = 50


def kept_for_keys(state: State, markers: Mapping[bytes, Record]) -> set[bytes]:
    """The keys of those that must stay."""
    found = [
        (key, layout.function_of(key), *parse_newest_id(record.id), record.newest.stamp)
        for key, record in markers.items()
        if record.newest
    ]
    state.load_functions(node for _, node, *_ in found)
    state.load_queues(node + digest for _, node, rule, digest, _ in found if rule == "debounce")
    replacing = {state.function(node): None for _, node, rule, *_ in found if rule == "replace"}
    dead = _oldest_dead(state, (x for x in replacing if 0 < x.dead <= _MOST_DEAD))
    kept = set()
    for key, node, rule, digest, stamp in found:
        function = state.function(node)
        if rule == "replace":
            needed = function.dead > _MOST_DEAD or dead.get(node + digest, stamp) < stamp
        else:
            queue = function.queues.get(node + digest)
            listed = queue.exclusives.listed if queue and queue.exclusives else {}
            needed = rule == "debounce" and any(each < stamp for each in listed)
        if needed:
            kept.add(key)
    return kept


def _oldest_dead(state: State, functions: Iterable[Function]) -> dict[bytes, bytes]:
    """By key queue, the first stamp among its dead `replace` singletons."""
    nodes = [function.id for function in functions]
    pages = state.tx.scan_many([layout.under(layout.DEAD + node, _MOST_DEAD) for node in nodes])
    oldest: dict[bytes, bytes] = {}
    for node, rows in zip(nodes, pages, strict=True):
        for _, value in rows:
            if (item := decode_record(value).item) and item.rule == "replace":
                queue = queue_id(node, item)
                oldest[queue] = min(item.stamp, oldest.get(queue, item.stamp))
    return oldest
