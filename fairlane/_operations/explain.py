"""Explains one item's state, from whichever databases know of it."""

from functools import partial, reduce

from msgspec.structs import replace

from fairlane._operations.holdups import Holdups
from fairlane.dequeue.views.aside import view_with_fault
from fairlane.dequeue.views.explain import ItemView
from fairlane.dequeue.views.items import held_page
from fairlane.dequeue.views.workflows import timeline
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import Database
from fairlane.schemas.errors import NotFound
from fairlane.schemas.events import Enqueue
from fairlane.schemas.merging import merge
from fairlane.schemas.records import FunctionName
from fairlane.schemas.reports import Explanation
from fairlane.schemas.stamps import stamp_ms
from fairlane.schemas.times import to_datetime

_HELD_PAGES = 50


def explain_item(holdups: Holdups, name: FunctionName, id: str) -> Explanation:
    fanout = holdups.fanout
    read = partial(
        view_with_fault, name=name, identity=layout.function_id(name) + layout.digest(id)
    )
    _, sides, missing = fanout.follow(name.account, read)
    seen = _truest([side.found for side in sides.values() if side.found and side.holds])
    if seen is None:
        held = fanout.each(partial(_held, name=name, id=id), sides)
        if explanation := next(filter(None, held.values()), None):
            return explanation
        # It may have left the holding area since the first look.
        again = fanout.each(lambda database: database.view(read), sides)
        seen = _truest([each for each in again.values() if each])
    if seen is None or seen.explanation is None:
        if missing:
            raise fanout.unavailable(missing)
        raise NotFound(
            f"function `{name.function}` of account `{name.account}` has no item `{id}` in "
            f"environment `{name.env}`: it was never enqueued, has not yet been applied from the "
            "log, or ended before the dedupe window"
        )
    explanation = holdups.explain(seen, seen.explanation)
    if journal := seen.record.journal:
        steps = partial(timeline, function=layout.function_id(name), id=id, journal=journal)
        timelines = filter(None, fanout.each(steps, sides).values())
        explanation = replace(explanation, steps=max(timelines, key=len, default=[]))
    return explanation


def _truest(views: list[ItemView]) -> ItemView | None:
    """During a move both sides may know the item. The merge says whose view will last."""
    told = [each for each in views if each.explanation]
    if not told:
        return None
    merged = reduce(merge, (each.record for each in told))

    def rank(each: ItemView) -> tuple[bool, ...]:
        explanation = each.explanation
        return (
            explanation is not None and explanation.state == "running",
            each.record.item == merged.item,
            each.record.ending == merged.ending,
            explanation is not None and explanation.reason != "moving",
        )

    return max(told, key=rank)


def _held(database: Database, name: FunctionName, id: str) -> Explanation | None:
    begin = b""
    for _ in range(_HELD_PAGES):
        page = partial(held_page, node=layout.function_id(name), begin=begin)
        events, begin = database.view(page)
        for stamp, event in events:
            if isinstance(event, Enqueue) and (event.id or stamp.hex()) == id:
                return Explanation(
                    **name._asdict(),
                    id=id,
                    state="queued",
                    reason="held",
                    message=f"Database `{database.name}` holds its event until the account's move "
                    "or replay has caught up, or the metadata's database can say where it lives.",
                    key=event.key,
                    enqueued_at=to_datetime(stamp_ms(stamp)),
                )
        if not begin:
            break
    return None
