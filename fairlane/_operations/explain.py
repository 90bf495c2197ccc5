"""Explains one item's state, from whichever databases know of it."""

from collections.abc import Sequence
from functools import partial, reduce
from math import inf

from msgspec.structs import replace

from fairlane._operations.fanout import Fanout
from fairlane.dequeue.fairness.pool import PoolFilter
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import Database
from fairlane.fdb_layer.views.explain import IN_LINE, ItemView, view_item
from fairlane.fdb_layer.views.items import held_page
from fairlane.schemas.errors import NotFound
from fairlane.schemas.events import Enqueue
from fairlane.schemas.limits import MAX_WAIT_SECONDS
from fairlane.schemas.records import FunctionName, merge
from fairlane.schemas.reports import Explanation
from fairlane.schemas.stamps import stamp_ms
from fairlane.schemas.times import to_datetime

# An executor with a free slot asks again as soon as its longest poll ends.
_QUIET_SECONDS = MAX_WAIT_SECONDS + 30
_BUSY_SECONDS = 5  # an open poll would have taken an item that has been due for this long
_HELD_PAGES = 50

Pools = Sequence[tuple[PoolFilter, int]]  # each with when it last asked


def explain_item(fanout: Fanout, name: FunctionName, id: str, pools: Pools | None) -> Explanation:
    read = partial(view_item, name=name, item_id=id)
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
            f"environment `{name.env}`: it was never enqueued, has not yet been read from the "
            "log, or ended before the dedupe window"
        )
    if seen.explanation.reason not in IN_LINE or pools is None:
        return seen.explanation
    return _without_a_turn(seen, seen.explanation, name, pools, fanout.backend.clock.now_ms())


def _without_a_turn(
    seen: ItemView, told: Explanation, name: FunctionName, pools: Pools, now_ms: int
) -> Explanation:
    """Tell an item that waits for its turn from one that no executor is asking for."""
    quiet_ms = min(
        (now_ms - ms for pool, ms in pools if pool.admits(name, seen.shard)), default=inf
    )
    asked = (
        f"No executor has asked this service for function `{name.function}` in environment "
        f"`{name.env}` on shard `{seen.shard}` in the last"
    )
    if quiet_ms > _QUIET_SECONDS * 1000 and not seen.running:
        message = f"{asked} {_QUIET_SECONDS} s; start one, or see whether they are all busy."
        return replace(told, reason="no_executor", message=message)
    since_ms = now_ms - _BUSY_SECONDS * 1000
    if quiet_ms < _BUSY_SECONDS * 1000 or (told.due_at and told.due_at > to_datetime(since_ms)):
        return told
    message = f"{asked} {_BUSY_SECONDS} s: their slots are all taken, or they have stopped."
    if oldest := min(seen.running, key=lambda each: each.started_at, default=None):
        seconds = (to_datetime(now_ms) - oldest.started_at).total_seconds()
        message += f" `{oldest.id}` has run on `{oldest.executor}` for {seconds:.0f} s."
    message += " If handlers hang, give them a `timeout`."
    return replace(told, reason="executors_busy", message=message, holders=seen.running)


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
