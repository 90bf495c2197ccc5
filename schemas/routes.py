"""Where things are: an account's assignment, and a database's topics."""

from typing import Literal, NamedTuple, get_args

from msgspec import Struct

Lane = Literal["events", "bulk", "moves", "outcomes", "rejected"]
LANES: tuple[Lane, ...] = get_args(Lane)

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
