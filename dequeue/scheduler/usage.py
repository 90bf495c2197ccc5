"""Counting usage. A round stores its runs with their ends, so each counts once or not at all.

Now and then a *lap* folds those rows into the tallies, a little in each round. It may be cut off
anywhere, since each tally says how far it has come. The same lap removes erased accounts' usage.
"""

from collections import Counter
from collections.abc import Generator, Iterator
from itertools import islice
from operator import itemgetter
from typing import TYPE_CHECKING

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Row, Span, Transaction
from fairlane.fdb_layer.usage import rows
from fairlane.fdb_layer.usage.rows import Sheet, Sheets
from fairlane.schemas.erasures import base_after
from fairlane.schemas.messages import pack
from fairlane.schemas.usage import (
    HOUR_MS,
    KEPT_DAYS,
    Cell,
    Counts,
    Used,
    cell_of,
    counts_of,
    sum_of,
)

if TYPE_CHECKING:
    from fairlane.dequeue.scheduler.state import State

# A lap begins at either. The longer that takes, the fewer cells it writes for each run.
LAP_RUNS, LAP_ROWS = 50_000, 1_000
_LAP_CELLS = 1_000  # of one tally; a lap that has found so many reads no further
_LAP_SHEETS = 8  # likewise
_PAGE_ROWS = 10
_READ_TALLIES = 16

# A tally's rows are merged at either, or in a new hour. What is over then goes to the ledger.
_TALLY_ROWS, _TALLY_BYTES = 8, 150_000
TALLY_CELLS = 1_500
_CLOSED_CELLS = 200  # at a time, since each costs a read and two writes

# A lap's work is counted in runs or cells. A round does this much, and more for each run.
_LEAST_WORK, _WORK_PER_RUN = 500, 5
_ROW_WORK, _READ_WORK, _WRITE_WORK = 10, 100, 50
_ERASURES = 100  # of one lap
# While leases run, an erase waits this long after a lap of so many runs, which read most tallies.
_REST_MS, _BUSY_RUNS = 10_000, 200
_NUMBERS_PER_MS = 256


class Book:
    """An owner's. Numbers rise from owner to owner, and with the clock in case rows are lost."""

    def __init__(self) -> None:
        self.subjects: list[bytes] = []  # of this round's runs
        self.runs: list[int] = []
        self.noticed = True  # whether an erase may have come since it last looked
        self.erasing = False
        self._id = b""
        self._number = self._unfolded_runs = self._unfolded_rows = self._busy_ms = 0
        self._lap: Iterator[int] | None = None

    def write(self, state: "State") -> None:
        """As a round ends."""
        work = _LEAST_WORK + _WORK_PER_RUN * len(self.runs)
        if self.noticed:
            resting = bool(state.grants) and 0 <= state.now_ms - self._busy_ms < _REST_MS
            self.erasing = not resting and bool(state.tx.scan(layout.under(layout.ERASED_USAGE, 1)))
            self.noticed = resting
        if self.runs:
            for part in rows.in_rows(self.subjects):
                hour = state.now_ms // HOUR_MS
                used = Used(*self._next(state), hour, self.subjects[part], self.runs[part])
                state.tx.set(rows.runs_key(used.number), pack(used))
                state.outbox.add(used)
            self._unfolded_runs += len(self.runs)
            self.subjects, self.runs = [], []
        due = self.erasing or self._unfolded_runs >= LAP_RUNS or self._unfolded_rows >= LAP_ROWS
        if due and self._lap is None:
            self._lap = self._run_lap(state)
        while self._lap and work > 0:
            if (done := next(self._lap, None)) is None:
                self._lap = None
            work -= done or 0

    def _next(self, state: "State") -> tuple[bytes, int]:
        """The book's id, and the number for a new row."""
        if not self._id:
            self._id, whole = state.rng.randbytes(8), layout.under(layout.RUNS, _PAGE_ROWS)
            left = state.tx.scan(whole._replace(reverse=True))
            self._number = rows.number_of(left[0][0]) if left else 0
            self._unfolded_rows = LAP_ROWS if len(left) == _PAGE_ROWS else 0
        self._number = max(self._number + 1, state.now_ms * _NUMBERS_PER_MS)
        self._unfolded_rows += 1
        return self._id, self._number

    def _run_lap(self, state: "State") -> Iterator[int]:
        """Yields how much work it has done. Each step may be in another round."""
        erasures = state.tx.scan(layout.under(layout.ERASED_USAGE, _ERASURES))
        erased = _bases(state.tx, [key[1 : 1 + layout.ACCOUNT_BYTES] for key, _ in erasures])
        # An empty row ends the lap, and stays to tell the next owner of the last number.
        last = Used(*self._next(state), 0, [], [])
        state.tx.set(rows.runs_key(last.number), pack(last))
        busy = self._unfolded_runs >= _BUSY_RUNS
        self._unfolded_runs = self._unfolded_rows = 0
        folded = rows.read_through(state.tx)
        found, through = yield from _gather(state, last.number, folded)
        erased = erased if through == last.number else {}
        erasing = {node[0] for node in erased}
        due = [x for x, y in enumerate(found) if (y or x in erasing) and folded[x] < through]
        for tally, stored in _tallies(state, due):
            own = {node: base for node, base in erased.items() if node[0] == tally}
            work, folded[tally] = _fold(state, tally, stored, through, found[tally], own), through
            rows.write_through(state.tx, folded)
            yield work
        for node, base in erased.items():
            yield _erase_from_ledger(state.tx, node, base)
        tx = state.tx
        tx.clear_range(layout.RUNS, rows.runs_key(through))
        tx.clear_range(layout.LEDGER, rows.day_prefix(state.now_ms // HOUR_MS // 24 - KEPT_DAYS))
        for key, _ in erasures if erased else ():
            tx.clear(key)
        if through < last.number:
            self._unfolded_rows = LAP_ROWS
        if busy and erased and len(erasures) < _ERASURES:
            self._busy_ms = state.now_ms
        self.noticed = True


def _gather(
    state: "State", until: int, folded: list[int]
) -> Generator[int, None, tuple[list[Sheets], int]]:
    """For each tally, the runs that it lacks; and the last number read."""
    sums: dict[tuple[bytes, int], list[dict[bytes, int]]] = {}  # by book and hour, then by tally
    lasts, through = {}, until
    for used in _rounds(state, until):
        place, number = (used.book, used.hour), used.number
        own = sums.get(place) or sums.setdefault(place, [{} for _ in folded])
        lasts[place] = number
        for subject, run in zip(used.subjects, used.runs, strict=True):
            if folded[tally := subject[0]] < number:
                own[tally][subject] = own[tally].get(subject, 0) + sum_of(run)
        if max(map(len, own)) >= _LAP_CELLS or len(sums) >= _LAP_SHEETS:
            through = number
            break
        yield _ROW_WORK + len(used.runs)
    return [
        {place: Sheet(lasts[place], own[tally]) for place, own in sums.items() if own[tally]}
        for tally in range(rows.TALLIES)
    ], through


def _rounds(state: "State", until: int) -> Iterator[Used]:
    span = Span(layout.RUNS, layout.after(rows.runs_key(until)), _PAGE_ROWS)
    while page := state.tx.scan(span):
        yield from (rows.decode_used(value) for _, value in page)
        span = span._replace(begin=layout.after(page[-1][0]))


def _tallies(state: "State", numbers: list[int]) -> Iterator[tuple[int, list[Row]]]:
    """Several to a read. They stay true from round to round, since only the lap writes them."""
    for start in range(0, len(numbers), _READ_TALLIES):
        some = numbers[start : start + _READ_TALLIES]
        yield from zip(some, state.tx.scan_many(list(map(rows.tally_span, some))), strict=True)


def _fold(
    state: "State",
    tally: int,
    stored: list[Row],
    through: int,
    new: Sheets,
    erased: dict[bytes, int],
) -> int:
    tx, hour = state.tx, state.now_ms // HOUR_MS
    span, closed = rows.tally_span(tally), []
    if erased or (stored and _is_untidy(stored, hour)):
        tx.clear_range(span.begin, span.end)
        rows.add_rows(new, stored)
        if erased:
            _drop_erased(new, erased)
        closed = _take_oldest(new, hour)
        rows.write_ledger(tx, rows.OWN, closed, through)
        _add_to_totals(tx, closed)
    rows.append_to_tally(tx, tally, through, new)
    return _READ_WORK + sum(len(each.sums) for each in new.values()) + _WRITE_WORK * len(closed)


def _is_untidy(stored: list[Row], hour: int) -> bool:
    begun = rows.written_at(stored[0][0]) // _NUMBERS_PER_MS // HOUR_MS
    size = sum(len(value) for _, value in stored)
    return begun < hour or len(stored) >= _TALLY_ROWS or size >= _TALLY_BYTES


def _drop_erased(sheets: Sheets, erased: dict[bytes, int]) -> None:
    for place, sheet in sheets.items():
        for subject in list(sheet.sums):
            cell = cell_of(subject, *place)
            if cell.base < erased.get(layout.account_id(cell.name.account), 0):
                del sheet.sums[subject]


def _take_oldest(sheets: Sheets, hour: int) -> list[tuple[Cell, Counts]]:
    """Some of those whose hours are over, and any that the tally has no room for."""
    over = sum(len(sheet.sums) for place, sheet in sheets.items() if place[1] < hour)
    excess = sum(len(sheet.sums) for sheet in sheets.values()) - TALLY_CELLS
    oldest = ((x, y) for x in sorted(sheets, key=itemgetter(1)) for y in list(sheets[x].sums))
    return [
        (cell_of(subject, *place), counts_of(sheets[place].sums.pop(subject), sheets[place].last))
        for place, subject in islice(oldest, max(excess, min(over, _CLOSED_CELLS)))
    ]


def _add_to_totals(tx: Transaction, closed: list[tuple[Cell, Counts]]) -> None:
    """The counters of accounts and functions follow the ledger, for as long as those are here."""
    changes = Counter[bytes]()
    bases = _bases(tx, list({layout.account_id(cell.name.account): None for cell, _ in closed}))
    for cell, counts in closed:
        function = layout.function_id(cell.name)
        if cell.base >= bases[account := function[: layout.ACCOUNT_BYTES]]:
            for node in (function, account):
                changes[node] += layout.counters(counts.runs, counts.held_ms)
    infos = tx.get_many([layout.scope_prefix(node) + layout.INFO for node in changes])
    for (node, change), info in zip(changes.items(), infos, strict=True):
        if info:
            tx.add(layout.scope_prefix(node) + layout.USAGE, change, 16)


def _bases(tx: Transaction, accounts: list[bytes]) -> dict[bytes, int]:
    """A cell with a lower one is of an account that has been erased."""
    stamps = tx.get_many([layout.ACCOUNTS + node + layout.ERASED for node in accounts])
    return {node: base_after(x or b"") for node, x in zip(accounts, stamps, strict=True)}


def _erase_from_ledger(tx: Transaction, node: bytes, base: int) -> int:
    days = rows.stored_days(tx)
    for day in days:
        prefix = rows.day_prefix(day) + node
        tx.clear_range(prefix, prefix + base.to_bytes(8))
    return _READ_WORK + _WRITE_WORK * len(days)
