"""Which functions have an item that would start if an executor asked for it."""

from collections.abc import Sequence

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.queue.function import Function
from fairlane.fdb_layer.queue.item_queue import Queue

_KEYS = 20  # of each priority; the line of keys leaves out most of those that are blocked


def startable_names(unit: UnitOfWork, nodes: Sequence[bytes]) -> set[str]:
    """Of these functions, by their queues. An item in the inbox counts once it has been filed."""
    unit.load_functions(dict.fromkeys(nodes, 1))
    names: set[str] = set()
    for function in (unit.functions[node] for node in nodes):
        if (
            function.exists
            and function.info.name.function not in names
            and _can_start(unit, function)
        ):
            names.add(function.info.name.function)
    return names


def _can_start(unit: UnitOfWork, function: Function) -> bool:
    if not (function.account.room() and function.room()):
        return False
    shard, name = function.account.known_home.at.shard, function.info.name.function
    total = unit.total_limits.of(unit.defaults, shard, name)
    if total and not total.room():
        return False
    if unit.environment(function.id[: layout.ENVIRONMENT_BYTES]).settings.paused:
        return False
    if _has_due(function):
        return True
    pages = unit.tx.scan_many(function.first_children(_KEYS), snapshot=True)
    keys = {layout.key_queue_of_child(child): 1 for page in pages for child, _ in page}
    unit.load_key_queues(keys)
    return any(queue.room() and _has_due(queue) for queue in map(unit.key_queue, keys))


def _has_due(queue: Queue) -> bool:
    first = queue.first()
    return first is not None and queue.due_of(first) <= queue.now_ms
