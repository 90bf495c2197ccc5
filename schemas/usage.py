"""What usage is counted in. Fields are stored by position: add new ones at the end.

Each owner keeps a *book* of its own, and numbers the rounds that it enters there. Counts only rise,
so of two copies of a cell the later has all that the earlier has, wherever each is kept.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec
from msgspec import Struct

from fairlane.schemas.erasures import base_of
from fairlane.schemas.records import FunctionName

HOUR_MS = 3_600_000
KEPT_DAYS = 400

# A run is one number: its milliseconds, shifted by two bits that say how it ended.
UNFINISHED, COMPLETED, DEAD = range(3)
HOW_BITS = 2

# A sum of runs is one number too, so that counting a run is one addition. From its lowest bits on,
# it has the runs, the completions, the deaths and the milliseconds.
SUM_BYTES = 20
_BITS = 32
_ONE_RUN = (1, 1 + (1 << _BITS), 1 + (1 << 2 * _BITS))

# A *subject* is a function and its account's `Home.since`, packed. Only a reader unpacks one.
# A byte of the account's id comes first.
pack_subject = msgspec.msgpack.Encoder().encode
_unpack_subject = msgspec.msgpack.Decoder(tuple[FunctionName, int]).decode


class Used(Struct, tag_field="type", tag="Used"):
    """The runs that one round has ended. It is a row, and a message on `outcomes`."""

    book: bytes
    number: int
    hour: int
    subjects: list[bytes]
    runs: list[int]


class Cell(NamedTuple):
    """What is counted for."""

    name: FunctionName
    base: int  # of its account's epochs, which tells an erased account from its successor
    book: bytes
    hour: int


class Counts(Struct, array_like=True, order=True, gc=False):
    last: int = 0  # the number of the last round that they include
    runs: int = 0
    completed: int = 0
    dead: int = 0
    held_ms: int = 0

    def add(self, other: "Counts") -> None:
        self.last = max(self.last, other.last)
        self.runs += other.runs
        self.completed += other.completed
        self.dead += other.dead
        self.held_ms += other.held_ms


Cells = dict[Cell, Counts]


def sum_of(run: int) -> int:
    return _ONE_RUN[run & 3] + (run >> HOW_BITS << 3 * _BITS)


def subject_start(account: str) -> bytes:
    """What the account's subjects begin with, after the byte of its id."""
    return pack_subject((FunctionName(account, "", ""), 0))[:-3]  # each of the rest is one byte


def cell_of(subject: bytes, book: bytes, hour: int) -> Cell:
    name, since = _unpack_subject(subject[1:])
    return Cell(name, base_of(since), book, hour)


def counts_of(total: int, last: int) -> Counts:
    mask = (1 << _BITS) - 1
    return Counts(
        last, total & mask, total >> _BITS & mask, total >> 2 * _BITS & mask, total >> 3 * _BITS
    )


def cells_in(used: Used) -> Iterator[tuple[Cell, Counts]]:
    """One for each run."""
    for subject, run in zip(used.subjects, used.runs, strict=True):
        yield cell_of(subject, used.book, used.hour), counts_of(sum_of(run), used.number)


def add_cells(cells: Cells, more: Iterable[tuple[Cell, Counts]]) -> None:
    for cell, counts in more:
        if (ours := cells.setdefault(cell, counts)) is not counts:
            ours.add(counts)
