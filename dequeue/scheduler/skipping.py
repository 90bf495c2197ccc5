"""Ending items as `skipped`. A skip acts as a cancel does, and says why and for which item."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from fairlane.dequeue.scheduler.groups.waiting import mark_awaited
from fairlane.dequeue.scheduler.items import merge_copies
from fairlane.dequeue.scheduler.state import State
from fairlane.fdb_layer import layout
from fairlane.schemas.records import Copy, FunctionName, Record, Skip, SkipReason
from fairlane.schemas.stamps import stamp_ms


class Dropped(NamedTuple):
    name: FunctionName
    id: str
    stamp: bytes  # of its enqueue, which need not have been stored
    reason: SkipReason
    by: str = ""


def skip_items(state: State, dropped: Iterable[Dropped]) -> None:
    """End these items, and tell the log. One that is running is asked to stop."""
    markers: dict[FunctionName, list[Copy]] = defaultdict(list)
    for name, item_id, stamp, reason, by in dropped:
        at_ms = max(state.now_ms, stamp_ms(stamp))  # as in `ending_mark`
        skip = Skip(at_ms + state.window_ms, at_ms, reason, by)
        markers[name].append(Copy(Record(item_id, skipped=skip)))
    stand_ins = set()
    for record in merge_copies(state, markers) if markers else ():
        if record.item is None:  # a running one is counted when its lease ends
            state.count_skip(record)
        stand_ins |= {each.awaits for each in record.groups if each.awaits}
    if stand_ins:  # at once, since each may itself be skipped in the next round
        skips = ((name, x.record.skipped) for name, own in markers.items() for x in own)
        mark_awaited(
            state,
            {
                layout.function_id(name) + layout.digest(skip.by): None
                for name, skip in skips
                if skip and skip.by in stand_ins
            },
        )
