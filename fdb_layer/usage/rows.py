"""The rows of usage's three tiers."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Row, Span, Transaction
from fairlane.schemas.messages import pack
from fairlane.schemas.records import FunctionName
from fairlane.schemas.usage import Cell, Cells, Counts, Used, add_cells

T = TypeVar("T")

NUMBER_BYTES = 8
DAY_BYTES = 4
# The last byte of a ledger's key. Only the owner writes its database's own counts, and they add up.
# A copy, which a replay or a retirement has brought, has all that its cell had by then.
OWN, COPY = b"o", b"c"

_MOST_CHUNKS = 1 << 16

decode_used = msgspec.msgpack.Decoder(Used).decode
_decode_cells = msgspec.msgpack.Decoder(list[tuple[Cell, Counts]]).decode


class Tally(NamedTuple):
    through: int  # it, or the ledger, has its accounts' runs of all rounds up to this number
    rows: list[Row]

    def cells(self) -> Cells:
        cells: Cells = {}
        for _, value in self.rows:
            add_cells(cells, _decode_cells(value))
        return cells


class Day(Struct, array_like=True):
    """A row of the ledger: one function's day in one book."""

    name: FunctionName
    base: int
    book: bytes
    hours: list[tuple[int, int, Counts]]  # each hour, its tally's `through` as it came, its counts


decode_day = msgspec.msgpack.Decoder(Day).decode


def runs_key(number: int) -> bytes:
    return layout.RUNS + number.to_bytes(NUMBER_BYTES)


def number_of(key: bytes) -> int:
    return int.from_bytes(key[len(layout.RUNS) :])


def tally_of(account: str) -> int:
    return layout.account_id(account)[0]


def tally_span(tally: int) -> Span:
    return layout.under(layout.TALLIES + bytes([tally]), _MOST_CHUNKS)


def read_tallies(tx: Transaction, wanted: Sequence[int]) -> list[Tally]:
    pages = tx.scan_many(list(map(tally_span, wanted)), snapshot=True)
    return [Tally(through_of(rows[-1][0]) if rows else 0, rows) for rows in pages]


def through_of(key: bytes) -> int:
    return int.from_bytes(key[2 : 2 + NUMBER_BYTES])


def append_to_tally(tx: Transaction, tally: int, through: int, cells: Cells) -> None:
    prefix = tally_span(tally).begin + through.to_bytes(NUMBER_BYTES)
    for number, part in enumerate(in_rows(list(cells.items()))):
        tx.set(prefix + number.to_bytes(2), pack(part))


def in_rows(items: list[T]) -> Iterator[list[T]]:
    """Parts that fit a row each. Even nothing fills one."""
    if len(pack(items)) <= layout.CHUNK_BYTES - 1_000:
        yield items
    else:
        yield from in_rows(items[: len(items) // 2])
        yield from in_rows(items[len(items) // 2 :])


def day_prefix(day: int) -> bytes:
    return layout.LEDGER + max(0, day).to_bytes(DAY_BYTES)


def day_key(cell: Cell) -> bytes:
    """Without its last byte. An erased account's rows of a day lie ahead of its successor's."""
    function, size = layout.function_id(cell.name), layout.ACCOUNT_BYTES
    rest = cell.base.to_bytes(8) + function[size:] + cell.book
    return day_prefix(cell.hour // 24) + function[:size] + rest


def stored_days(tx: Transaction) -> range:
    whole = layout.under(layout.LEDGER, 1)
    ends = tx.scan_many([whole, whole._replace(reverse=True)], snapshot=True)
    days = [int.from_bytes(key[1 : 1 + DAY_BYTES]) for rows in ends for key, _ in rows]
    return range(days[0], days[-1] + 1) if days else range(0)


def write_ledger(
    tx: Transaction, kind: bytes, cells: Iterable[tuple[Cell, Counts]], through: int = 0
) -> None:
    by_row: dict[bytes, list[tuple[Cell, Counts]]] = defaultdict(list)
    for cell, counts in cells:
        by_row[day_key(cell) + kind].append((cell, counts))
    for (key, new), value in zip(by_row.items(), tx.get_many(list(by_row)), strict=True):
        day = decode_day(value) if value else Day(*new[0][0][:3], [])
        day.hours += ((cell.hour, through, counts) for cell, counts in new)
        if kind == COPY:
            day.hours = list({each[0]: each for each in sorted(day.hours)}.values())
        elif len(day.hours) > _MOST_PARTS:
            day.hours = _joined(day.hours[:-_RECENT_PARTS]) + day.hours[-_RECENT_PARTS:]
        tx.set(key, pack(day))


# An hour comes in many parts if its tally overflows. A reader must tell only the recent ones apart.
_MOST_PARTS, _RECENT_PARTS = 200, 100


def _joined(parts: list[tuple[int, int, Counts]]) -> list[tuple[int, int, Counts]]:
    hours: dict[int, Counts] = defaultdict(Counts)
    for hour, _, counts in parts:
        hours[hour].add(counts)
    return [(hour, 0, counts) for hour, counts in hours.items()]
