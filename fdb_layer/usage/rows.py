"""The rows of usage's three tiers."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import count

import msgspec
from msgspec import Struct

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Row, Span, Transaction
from fairlane.schemas.messages import pack
from fairlane.schemas.records import FunctionName
from fairlane.schemas.usage import SUM_BYTES, Cell, Counts, Used

NUMBER_BYTES = 8
DAY_BYTES = 4
# The last byte of a ledger's key. Only the owner writes its database's own counts, and they add up.
# A copy, which a replay or a retirement has brought, has all that its cell had by then.
OWN, COPY = b"o", b"c"

TALLIES = 256
# By tally, a round's number: the tally or the ledger has its accounts' runs of all up to that.
_THROUGH = layout.TALLIES
_MOST_ROWS = 1 << 16

# An hour comes in many parts if its tally overflows. A reader must tell only the recent ones apart.
_MOST_PARTS, _RECENT_PARTS = 200, 100

decode_used = msgspec.msgpack.Decoder(Used).decode
_decode_through = msgspec.msgpack.Decoder(list[int]).decode
_decode_sheet = msgspec.msgpack.Decoder(tuple[bytes, int, int, list[bytes], bytes]).decode


class Sheet(Struct):
    """One tally's sums by subject, for one hour of one book."""

    last: int = 0  # as `Counts.last`
    sums: dict[bytes, int] = {}


Sheets = dict[tuple[bytes, int], Sheet]  # by book and hour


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
    return layout.under(layout.TALLIES + bytes([tally]), _MOST_ROWS)


def read_through(tx: Transaction) -> list[int]:
    value = tx.get(_THROUGH, snapshot=True)
    return _decode_through(value) if value else [0] * TALLIES


def write_through(tx: Transaction, through: list[int]) -> None:
    tx.set(_THROUGH, pack(through))


def written_at(key: bytes) -> int:
    """Of a tally's row: the tally's `through` once it had the row."""
    return int.from_bytes(key[2 : 2 + NUMBER_BYTES])


def add_rows(sheets: Sheets, rows: Iterable[Row]) -> Sheets:
    """Add up a tally's rows."""
    for _, value in rows:
        book, hour, last, subjects, sums = _decode_sheet(value)
        sheet = sheets.setdefault((book, hour), Sheet())
        sheet.last, own = max(last, sheet.last), sheet.sums
        for subject, at in zip(subjects, range(0, len(sums), SUM_BYTES), strict=True):
            own[subject] = own.get(subject, 0) + int.from_bytes(sums[at : at + SUM_BYTES])
    return sheets


def append_to_tally(tx: Transaction, tally: int, through: int, sheets: Sheets) -> None:
    prefix, numbers = tally_span(tally).begin + through.to_bytes(NUMBER_BYTES), count()
    for (book, hour), sheet in sheets.items():
        subjects = list(sheet.sums)
        for part in in_rows(subjects):
            sums = b"".join([sheet.sums[each].to_bytes(SUM_BYTES) for each in subjects[part]])
            value = pack((book, hour, sheet.last, subjects[part], sums))
            tx.set(prefix + next(numbers).to_bytes(2), value)


def in_rows(subjects: list[bytes]) -> list[slice]:
    """Parts that fit a row each, with a run or a sum for each subject."""
    size = layout.CHUNK_BYTES // (max(map(len, subjects), default=0) + 2 * SUM_BYTES)
    return [slice(start, start + size) for start in range(0, len(subjects), size)]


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


def _joined(parts: list[tuple[int, int, Counts]]) -> list[tuple[int, int, Counts]]:
    hours: dict[int, Counts] = defaultdict(Counts)
    for hour, _, counts in parts:
        hours[hour].add(counts)
    return [(hour, 0, counts) for hour, counts in hours.items()]
