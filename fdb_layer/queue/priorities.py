"""Finding the priority that a function serves next. A claim takes items of that one alone."""

from collections.abc import Iterable

from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.fdb_layer.queue.function import Function


def highest_due(tx: Transaction, functions: Iterable[Function]) -> dict[bytes, int]:
    """For those that have used priorities, the highest that has due work in a queue with room."""
    ranked = [function for function in functions if function.info.priorities]
    due = [
        (function.id, priority)
        for function in ranked
        for priority, key in function.heads().items()
        if function.due_of(key) <= function.now_ms
    ]
    keyed = [(each, priority) for each in ranked if each.serves_keys for priority in each.fronts]
    spans = [each.children(1, each.now_ms, priority=priority) for each, priority in keyed]
    pages = tx.scan_many(spans, snapshot=True) if spans else []
    due += [
        (each.id, priority) for (each, priority), rows in zip(keyed, pages, strict=True) if rows
    ]
    return dict(sorted(due))
