"""The values that the fields of events take, each with its bounds."""

from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta, Struct

from fairlane.schemas.groups import MAX_GROUP_ITEMS
from fairlane.schemas.limits import (
    MAX_DELAY_SECONDS,
    MAX_NAME_BYTES,
    MAX_PRIORITY,
    MAX_TAGS,
)

Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_BYTES)]
Tags = Annotated[tuple[Name, ...], Meta(max_length=MAX_TAGS)]
Seconds = Annotated[float, Meta(ge=0, le=MAX_DELAY_SECONDS)]
Period = Annotated[float, Meta(ge=0.001, le=MAX_DELAY_SECONDS)]
Moment = Annotated[datetime, Meta(tz=True)]
Count = Annotated[int, Meta(ge=0, le=10**9)]
Positive = Annotated[int, Meta(ge=1, le=10**9)]
Priority = Annotated[int, Meta(ge=-MAX_PRIORITY, le=MAX_PRIORITY)]
NoLimit = Literal["none"]
Overlap = Literal["allow", "skip"]
CatchUp = Literal["latest", "all", "none"]
TraceParent = Annotated[
    str, Meta(pattern="^[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}$", max_length=55)
]

_GROUP_ID_BYTES = MAX_NAME_BYTES - 16  # leaves room to make its members' ids from it


class Throttle(Struct, frozen=True, forbid_unknown_fields=True):
    """No window of `period` seconds has more than `limit + burst` starts."""

    limit: Positive  # starts in each period
    period: Annotated[float, Meta(ge=0.001, le=366 * 86_400)] = 1  # in seconds
    burst: Positive = 1  # starts that may come at once


class Backoff(Struct, frozen=True, forbid_unknown_fields=True):
    """A retry waits about `base` seconds, doubling with each attempt up to `max`."""

    base: Seconds = 1  # seconds before the first retry
    max: Seconds = 3600  # the most seconds before any retry


class GroupPlace(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Makes an enqueue one of a group's `size` members, or the item that runs after them."""

    id: Name  # the group's id
    size: Annotated[int, Meta(ge=0, le=MAX_GROUP_ITEMS)]  # how many members it has
    index: Count | None = None  # which member this is, from 0
    then: bool = False  # whether this is the item that runs after them

    def __post_init__(self) -> None:
        if (size := len(self.id.encode())) > _GROUP_ID_BYTES:
            raise ValueError(f"a group's `id` is {size} bytes; the limit is {_GROUP_ID_BYTES}")
        if self.then == (self.index is not None):
            raise ValueError("give `index` for a member, or else `then`")
        if self.index is not None and self.index >= self.size:
            raise ValueError("`index` counts from 0, and must be less than `size`")
