"""Reading usage, in as many transactions as it takes, and copying it to another database.

Counts only go from RUNS to TALLIES to the LEDGER, and are read in that order. A tally's `through`
then says which rounds and which parts of the ledger it already stands for, so none counts twice.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from heapq import merge
from itertools import chain, groupby, islice
from operator import itemgetter
from typing import Any

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import Database, UnitOfWork
from fairlane.fdb_layer.engines.seam import Row, Span, Transaction
from fairlane.fdb_layer.usage import rows
from fairlane.schemas.erasures import base_after
from fairlane.schemas.usage import (
    HOUR_MS,
    KEPT_DAYS,
    Cell,
    Cells,
    Counts,
    add_cells,
    cell_of,
    counts_of,
    subject_start,
    sum_of,
)

_RUN_ROWS = 200
_LEDGER_ROWS = 2_000
_TALLIES = 16
_COPIED_CELLS = 500
_SOUGHT_TALLIES = 8  # for more, looking for their accounts in a row takes longer than decoding it

# Runs a read: in a transaction of its own, or in the caller's.
Read = Callable[[Callable[[Transaction], Any]], Any]
# The cells of one row of the ledger, under its key.
KeyedCells = tuple[bytes, Cells]


def recent_cells(read: Read, accounts: Collection[str] | None) -> tuple[Cells, dict[int, int]]:
    """What the ledger lacks, of those accounts or of all. And their tallies' `through`."""
    # By tally, what the wanted subjects begin with.
    wanted: dict[int, tuple[bytes, ...]] = {}
    for account in accounts or ():
        tally = rows.tally_of(account)
        wanted[tally] = (*wanted.get(tally, ()), bytes([tally]) + subject_start(account))
    if accounts is None:
        wanted = dict.fromkeys(range(rows.TALLIES), (b"",))
    sought = [*chain(*wanted.values())] if len(wanted) <= _SOUGHT_TALLIES else [b""]

    def may_have(row: Row) -> bool:
        return any(start in row[1] for start in sought)

    def read_tallies(some: list[int], tx: Transaction) -> tuple[list[int], list[list[Row]]]:
        return rows.read_through(tx), tx.scan_many(list(map(rows.tally_span, some)), snapshot=True)

    journal = list(filter(may_have, _scan(read, layout.under(layout.RUNS, _RUN_ROWS))))
    sheets: rows.Sheets = {}
    through: dict[int, int] = {}
    cells: Cells = {}
    for start in range(0, len(wanted), _TALLIES):
        numbers, pages = read(partial(read_tallies, some := list(wanted)[start : start + _TALLIES]))
        for tally, page in zip(some, pages, strict=True):
            through[tally] = numbers[tally]
            _add_sheets(cells, rows.add_rows({}, filter(may_have, page)), wanted)
    for _, value in journal:
        used = rows.decode_used(value)
        sheet = sheets.setdefault((used.book, used.hour), rows.Sheet())
        sheet.last, sums = used.number, sheet.sums
        for subject, run in zip(used.subjects, used.runs, strict=True):
            if through.get(subject[0], used.number) < used.number:
                sums[subject] = sums.get(subject, 0) + sum_of(run)
    _add_sheets(cells, sheets, wanted)
    return cells, through


def _add_sheets(cells: Cells, sheets: rows.Sheets, wanted: dict[int, tuple[bytes, ...]]) -> None:
    for place, sheet in sheets.items():
        own = (each for each in sheet.sums.items() if each[0].startswith(wanted[each[0][0]]))
        add_cells(cells, ((cell_of(x, *place), counts_of(y, sheet.last)) for x, y in own))


def read_usage(
    database: Database, hours: range, account: str | None = None
) -> Iterator[KeyedCells]:
    """In the order of the ledger's keys."""
    read = database.engine.read
    first = max(hours.start, database.clock.now_ms() // HOUR_MS - 24 * KEPT_DAYS)
    hours = range(first, hours.stop)
    cells, through = recent_cells(read, None if account is None else {account})
    recent: dict[bytes, Cells] = defaultdict(dict)
    for cell, counts in cells.items():
        recent[rows.day_key(cell)][cell] = counts
    stored = read(rows.stored_days)
    days = range(max(stored.start, first // 24), min(stored.stop, -(-hours.stop // 24)))
    base = 0
    if account is None:
        begin, end = map(rows.day_prefix, (days.start, days.stop))
        ledger = _scan(read, Span(begin, end, _LEDGER_ROWS))
    else:
        node = layout.account_id(account)
        # A name's next owner sees nothing of the last, even before that has all been removed.
        base = base_after(database.view(lambda unit: unit.account(node).erased))
        spans = (layout.under(rows.day_prefix(day) + node, _LEDGER_ROWS) for day in days)
        ledger = (row for span in spans for row in _scan(read, span))
    both = merge(((key + rows.OWN, b"") for key in sorted(recent)), ledger)
    for key, found in groupby(both, lambda row: row[0][:-1]):
        own, copied = recent.get(key, {}), Cells()
        for full_key, value in filter(itemgetter(1), found):
            day = rows.decode_day(value)
            seen = through[rows.tally_of(day.name.account)]
            parts = (
                (Cell(day.name, day.base, day.book, x), z) for x, y, z in day.hours if y <= seen
            )
            add_cells(own if full_key.endswith(rows.OWN) else copied, parts)
        cells = latest([own, copied])
        yield key, {x: y for x, y in cells.items() if x.hour in hours and x.base >= base}


def latest(copies: Iterable[Cells]) -> Cells:
    cells: Cells = {}
    for each in copies:
        cells |= {x: max(y, cells.get(x, y)) for x, y in each.items()} if cells else each
    return cells


def all_cells(database: Database, first_hour: int = 0) -> Iterator[tuple[Cell, Counts]]:
    for _, cells in read_usage(database, range(first_hour, 1 << 32)):
        yield from cells.items()


def store_copies(database: Database, cells: Iterable[tuple[Cell, Counts]]) -> bool:
    """Say whether there were any. Safe to repeat, and while other databases have the same cells."""

    def store(page: list[tuple[Cell, Counts]], unit: UnitOfWork) -> None:
        nodes = {cell: layout.account_id(cell.name.account) for cell, _ in page}
        unit.load_accounts(nodes.values())
        kept = (x for x in page if x[0].base >= base_after(unit.account(nodes[x[0]]).erased))
        rows.write_ledger(unit.tx, rows.COPY, kept)

    remaining, any_stored = iter(cells), False
    while page := list(islice(remaining, _COPIED_CELLS)):
        database.change(partial(store, page))
        any_stored = True
    return any_stored


def _scan(read: Read, span: Span) -> Iterator[Row]:
    while span.begin < span.end and (page := read(partial(_page, span))):
        yield from page
        if len(page) < span.limit:
            return
        span = span._replace(begin=layout.after(page[-1][0]))


def _page(span: Span, tx: Transaction) -> list[Row]:
    return tx.scan(span, snapshot=True)
