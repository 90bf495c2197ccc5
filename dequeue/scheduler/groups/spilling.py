"""Keeps a record small when one group after another names its item."""

from msgspec.structs import replace

from fairlane.schemas.groups import THEN, Ending
from fairlane.schemas.records import Copy, Mark, Record
from fairlane.schemas.stamps import stamp_ms

_MOST_PLACES = 16


def make_room(ours: Record, theirs: Copy, window_ms: int) -> tuple[Record, Copy, list[Copy]]:
    """Both without the places that would not fit, and a marker to stand in for each of those.

    Places that have ended go first. After them go the new ones, which then count as skipped.
    """
    known = {(each.group, each.index) for each in ours.groups}
    new = [each for each in theirs.record.groups if (each.group, each.index) not in known]
    over = sorted((each for each in ours.groups if each.ending), key=lambda each: each.stamp)
    spilled = [*over, *new][: max(0, len(known) + len(new) - _MOST_PLACES)]
    stand_ins = []
    for each in spilled:
        if each.index != THEN:
            at_ms = stamp_ms(each.stamp)
            place = replace(each, ending=each.ending or Ending.SKIPPED)
            mark = Mark(at_ms + window_ms, at_ms)
            stand_ins.append(
                Copy(Record(f"{each.index} {each.group}", completed=mark, groups=(place,)))
            )
    ours, record = (
        replace(side, groups=tuple(each for each in side.groups if each not in spilled))
        for side in (ours, theirs.record)
    )
    return ours, Copy(record, theirs.data), stand_ins
