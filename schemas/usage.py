"""What usage is counted in. Fields are stored by position: add new ones at the end.

Each owner keeps a *book* of its own, and numbers the rounds that it enters there. Counts only rise,
so of two copies of a cell the later has all that the earlier has, wherever each is kept.
"""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct

from fairlane.schemas.erasures import base_of
from fairlane.schemas.records import FunctionName

HOUR_MS = 3_600_000
KEPT_DAYS = 400

UNFINISHED, COMPLETED, DEAD = range(3)

# The function, its account's `Home.since`, how the run ended, and the milliseconds that it took.
EndedRun = tuple[FunctionName, int, int, int]


class Used(Struct, tag_field="type", tag="Used"):
    """The runs that one round has ended. It is a row, and a message on `outcomes`."""

    book: bytes
    number: int
    hour: int
    runs: list[EndedRun]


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


def count_runs(cells: Cells, used: Used, runs: Iterable[EndedRun]) -> None:
    """Of that round."""
    book, hour, number = used.book, used.hour, used.number
    for name, since, how, held_ms in runs:
        # A plain tuple finds a cell as well, and is much quicker to make.
        cell = name, base_of(since), book, hour
        if (counts := cells.get(cell)) is None:  # type: ignore[call-overload]
            counts = cells[Cell._make(cell)] = Counts()
        counts.runs += 1
        counts.held_ms += held_ms
        if number > counts.last:
            counts.last = number
        if how == COMPLETED:
            counts.completed += 1
        elif how == DEAD:
            counts.dead += 1


def add_cells(cells: Cells, more: Iterable[tuple[Cell, Counts]]) -> None:
    for cell, counts in more:
        if (ours := cells.setdefault(cell, counts)) is not counts:
            ours.add(counts)
