"""An item's places in groups. They are part of its record, so they move and replay with it.

Fields are stored by position: add new ones at the end, with a default.
"""

from collections.abc import Iterable
from enum import IntEnum

from msgspec import Struct
from msgspec.structs import replace

MAX_GROUP_ITEMS = 1_000_000

# In place of a member's index.
THEN = -1
CANCEL = -2
AWAITED = -3  # of no group: places in other records wait for this item


class Ending(IntEnum):
    """How a member's work has ended. Where two views differ, the greater is the true one."""

    PENDING = 0
    CANCELLED = 1
    SKIPPED = 2
    COMPLETED = 3
    DEAD = 4


class Release(Struct, frozen=True, array_like=True, order=True, gc=False):
    """The end of a group, as its `then` item is told."""

    stamp: bytes  # of the `then` event that it answers
    at_ms: int
    counts: tuple[int, ...]  # by Ending


class Membership(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    group: str
    index: int
    size: int
    stamp: bytes  # of the latest event that named this place
    ending: Ending = Ending.PENDING  # for good, so a dead letter has none
    release: Release | None = None
    turns: int = 0  # deaths and redrives of the item that does its work: odd while that is dead
    awaits: str = ""  # the id of that item, if it is not the record's own
    function: bytes = b""  # and its function, if that is not the record's own
    left: bool = False  # it has stopped waiting, and its item went on
    member: bytes = b""  # the identity of its item, if that one's record had no room for it

    @property
    def awaits_group(self) -> bool:
        released = self.release is not None and self.release.stamp >= self.stamp
        return self.index == THEN and not (self.ending or released)

    @property
    def dead(self) -> bool:
        return self.turns % 2 == 1

    @property
    def counts_as(self) -> Ending:
        """A dead letter counts as dead even once it is discarded, but not once it is redriven."""
        return Ending.DEAD if self.dead and self.ending <= Ending.CANCELLED else self.ending

    def with_death(self, dead: bool) -> "Membership":
        return self if dead == self.dead else replace(self, turns=self.turns + 1)

    def leaving(self) -> "Membership":
        return replace(self, ending=Ending.CANCELLED, left=True)


Memberships = tuple[Membership, ...]


def joined(memberships: Iterable[Membership]) -> Memberships:
    """One for each place, whatever their order or repetition."""
    places: dict[tuple[str, int], Membership] = {}
    for each in memberships:
        other = places.setdefault((each.group, each.index), each)
        if other is not each:
            release = max(filter(None, (each.release, other.release)), default=None)
            latest = max(each, other, key=lambda x: (x.stamp, x.ending, x.left, x.awaits))
            turns = max(each.turns, other.turns)
            places[each.group, each.index] = replace(latest, release=release, turns=turns)
    return tuple(places[place] for place in sorted(places))
