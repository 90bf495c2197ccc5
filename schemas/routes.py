"""Where things are: an account's assignment, and a database's topics."""

from typing import Literal, NamedTuple, get_args

from msgspec import Struct

Lane = Literal["events", "bulk", "moves", "outcomes", "rejected"]
LANES: tuple[Lane, ...] = get_args(Lane)

# What producers write to.
EVENT_LANES: tuple[Lane, ...] = ("events", "bulk")

# What processors consume, most urgent first.
INPUT_LANES: tuple[Lane, ...] = ("events", "moves", "bulk")


class Topic(NamedTuple):
    database: str
    lane: Lane

    def name(self, namespace: str) -> str:
        return f"{namespace}.{self.database}.{self.lane}"


class Assignment(Struct, frozen=True):
    """An account's place. `epoch` starts at 1, and rises with each move and erase."""

    shard: str
    database: str
    epoch: int  # a 64-bit integer that only rises


def address_of(database: str) -> Assignment:
    """What a forward names if its events are for every database. The shard is made up."""
    return Assignment("defaults-0", database, 1)
