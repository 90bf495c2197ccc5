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


class Ending(IntEnum):
    """How a member first ended. Where two views differ, the greater is the true one."""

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
    ending: Ending = Ending.PENDING
    release: Release | None = None

    @property
    def awaits_group(self) -> bool:
        released = self.release is not None and self.release.stamp >= self.stamp
        return self.index == THEN and not (self.ending or released)


Memberships = tuple[Membership, ...]


def joined(memberships: Iterable[Membership]) -> Memberships:
    """One for each place, whatever their order or repetition."""
    places: dict[tuple[str, int], Membership] = {}
    for each in memberships:
        other = places.setdefault((each.group, each.index), each)
        release = max(filter(None, (each.release, other.release)), default=None)
        latest = max(each, other, key=lambda one: (one.stamp, one.ending))
        places[each.group, each.index] = replace(latest, release=release)
    return tuple(places[place] for place in sorted(places))


def ended(memberships: Memberships, ending: Ending) -> Memberships:
    return tuple(each if each.ending else replace(each, ending=ending) for each in memberships)
