"""Keeps a record small when one group after another names its item."""

from msgspec.structs import replace

from fairlane.fdb_layer import layout
from fairlane.schemas.groups import AWAITED, THEN, Membership
from fairlane.schemas.records import Copy, Mark, Record
from fairlane.schemas.stamps import stamp_ms

_MOST_PLACES = 16


def make_room(
    function: bytes, ours: Record, theirs: Copy, window_ms: int
) -> tuple[Record, Copy, list[Copy]]:
    """Both without the places that would not fit, and a marker to hold each of those.

    Places that have ended go first. After them go the new ones, which wait from their markers.
    """
    known = {(each.group, each.index) for each in ours.groups if each.index != AWAITED}
    new = [x for x in theirs.record.groups if x.index >= 0 and (x.group, x.index) not in known]
    over = sorted((x for x in ours.groups if x.ending and x.group), key=lambda each: each.stamp)
    spilled = [*over, *new][: max(0, len(known) + len(new) - _MOST_PLACES)]
    markers = [_marker(function, ours.id, x, window_ms) for x in spilled if x.index != THEN]
    ours, record = (
        replace(side, groups=tuple(each for each in side.groups if each not in spilled))
        for side in (ours, theirs.record)
    )
    return ours, Copy(record, theirs.data), markers


def _marker(function: bytes, id: str, place: Membership, window_ms: int) -> Copy:
    place = replace(place, member=function + layout.digest(id))
    if not place.ending:
        place = replace(place, awaits=id, function=function)
    at_ms = stamp_ms(place.stamp)
    mark = Mark(at_ms + window_ms, at_ms)
    return Copy(Record(f"{place.index} {place.group}", completed=mark, groups=(place,)))
