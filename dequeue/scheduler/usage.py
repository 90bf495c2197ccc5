"""Counting usage. A round stores its runs with their ends, so each counts once or not at all.

Now and then a *lap* folds those rows into the tallies, a little in each round. It may be cut off
anywhere, since each tally says how far it has come. The same lap removes erased accounts' usage.
"""

from collections import Counter, defaultdict
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Span, Transaction
from fairlane.fdb_layer.usage import rows
from fairlane.schemas.erasures import base_after, base_of
from fairlane.schemas.messages import pack
from fairlane.schemas.usage import (
    HOUR_MS,
    KEPT_DAYS,
    Cell,
    Cells,
    Counts,
    EndedRun,
    Used,
    add_cells,
    count_runs,
)

if TYPE_CHECKING:
    from fairlane.dequeue.scheduler.state import State

# A lap begins at either. The longer that takes, the fewer cells it writes for each run.
LAP_RUNS, LAP_ROWS = 50_000, 1_000
_LAP_CELLS = 1_000  # of one tally; a lap that has found so many reads no further
_PAGE_ROWS = 10

# A tally's rows are merged at either, or in a new hour. What is over then goes to the ledger.
_TALLY_ROWS, _TALLY_BYTES = 8, 150_000
TALLY_CELLS = 1_500
_CLOSED_CELLS = 200  # at a time, since each costs a read and two writes

# A lap's work is counted in runs or cells. A round does this much, and more for each run.
_LEAST_WORK, _WORK_PER_RUN = 500, 5
_READ_WORK, _WRITE_WORK = 100, 50
_ERASURES = 100  # of one lap
_NUMBERS_PER_MS = 256


class Book:
    """An owner's. Numbers rise from owner to owner, and with the clock in case rows are lost."""

    def __init__(self) -> None:
        self.runs: list[EndedRun] = []  # of this round
        self.noticed = True  # whether an erase may have come since it last looked
        self.erasing = False
        self._id = b""
        self._number = self._unfolded_runs = self._unfolded_rows = 0
        self._lap: Iterator[int] | None = None

    def write(self, state: "State") -> None:
        """As a round ends."""
        work = _LEAST_WORK + _WORK_PER_RUN * len(self.runs)
        if self.noticed:
            self.erasing = bool(state.tx.scan(layout.under(layout.ERASED_USAGE, 1)))
            self.noticed = False
        if self.runs:
            for runs in rows.in_rows(self.runs):
                used = Used(*self._next(state), state.now_ms // HOUR_MS, runs)
                state.tx.set(rows.runs_key(used.number), pack(used))
                state.outbox.add(used)
            self._unfolded_runs += len(self.runs)
            self.runs = []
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
        nodes = [key[1 : 1 + layout.ACCOUNT_BYTES] for key, _ in erasures]
        stamps = state.tx.get_many([layout.ACCOUNTS + node + layout.ERASED for node in nodes])
        erased = {node: base_after(x or b"") for node, x in zip(nodes, stamps, strict=True)}
        # An empty row ends the lap, and stays to tell the next owner of the last number.
        last = Used(*self._next(state), 0, [])
        state.tx.set(rows.runs_key(last.number), pack(last))
        self._unfolded_runs = self._unfolded_rows = 0
        folded: dict[int, int] = {}
        found, through = yield from _gather(state, last.number, folded)
        erased = erased if through == last.number else {}
        for tally in sorted({*found, *(node[0] for node in erased)}):
            if folded.get(tally, 0) < through:
                yield _fold(state, tally, through, found.pop(tally, {}), erased)
        for node, base in erased.items():
            yield _erase_from_ledger(state.tx, node, base)
        tx = state.tx
        tx.clear_range(layout.RUNS, rows.runs_key(through))
        tx.clear_range(layout.LEDGER, rows.day_prefix(state.now_ms // HOUR_MS // 24 - KEPT_DAYS))
        for key, _ in erasures if erased else ():
            tx.clear(key)
        if through < last.number:
            self._unfolded_rows = LAP_ROWS
        self.noticed = True


def _gather(
    state: "State", until: int, folded: dict[int, int]
) -> Generator[int, None, tuple[dict[int, Cells], int]]:
    """By tally, the runs that it lacks; and the last number read. It fills in `folded`."""
    found: dict[int, Cells] = defaultdict(dict)
    span = Span(layout.RUNS, layout.after(rows.runs_key(until)), _PAGE_ROWS)
    while page := state.tx.scan(span):
        work = _READ_WORK
        for key, value in page:
            used, by_tally = rows.decode_used(value), defaultdict[int, list[EndedRun]](list)
            for run in used.runs:
                by_tally[layout.account_id(run[0][0])[0]].append(run)
            unknown = [tally for tally in by_tally if tally not in folded]
            lasts = (rows.tally_span(x)._replace(limit=1, reverse=True) for x in unknown)
            for tally, last in zip(unknown, state.tx.scan_many(list(lasts)), strict=True):
                folded[tally] = rows.through_of(last[0][0]) if last else 0
            for tally, runs in by_tally.items():
                if folded[tally] < used.number:
                    count_runs(found[tally], used, runs)
            if any(len(found[tally]) >= _LAP_CELLS for tally in by_tally):
                return found, used.number
            yield work + len(used.runs)
            span, work = span._replace(begin=layout.after(key)), 0
    return found, until


def _fold(state: "State", number: int, through: int, new: Cells, erased: dict[bytes, int]) -> int:
    tx, hour = state.tx, state.now_ms // HOUR_MS
    [tally] = rows.read_tallies(tx, [number])
    erasing = any(node[0] == number for node in erased)
    closed = []
    if erasing or (tally.rows and _is_untidy(tally, hour)):
        add_cells(new, tally.cells().items())
        span = rows.tally_span(number)
        tx.clear_range(span.begin, span.end)
        for cell in list(new) if erasing else ():
            if cell.base < erased.get(layout.account_id(cell.name.account), 0):
                del new[cell]
        over = min(_CLOSED_CELLS, sum(cell.hour < hour for cell in new))
        oldest = sorted(new, key=lambda cell: cell.hour)[: max(over, len(new) - TALLY_CELLS)]
        closed = [(cell, new.pop(cell)) for cell in oldest]
        rows.write_ledger(tx, rows.OWN, closed, through)
        _add_to_totals(state, closed)
    rows.append_to_tally(tx, number, through, new)
    return _READ_WORK + len(new) + _WRITE_WORK * len(closed)


def _is_untidy(tally: rows.Tally, hour: int) -> bool:
    begun = rows.through_of(tally.rows[0][0]) // _NUMBERS_PER_MS // HOUR_MS
    size = sum(len(value) for _, value in tally.rows)
    return begun < hour or len(tally.rows) >= _TALLY_ROWS or size >= _TALLY_BYTES


def _add_to_totals(state: "State", closed: list[tuple[Cell, Counts]]) -> None:
    """The counters of accounts and functions follow the ledger, for as long as those are here."""
    changes = Counter[bytes]()
    state.load_accounts(layout.account_id(cell.name.account) for cell, _ in closed)
    for cell, counts in closed:
        function = layout.function_id(cell.name)
        account = state.account(function[: layout.ACCOUNT_BYTES])
        if not account.away and base_of(account.known_home.since) == cell.base:
            for node in (function, account.id):
                changes[node] += layout.counters(counts.runs, counts.held_ms)
    infos = state.tx.get_many([layout.scope_prefix(node) + layout.INFO for node in changes])
    for (node, change), info in zip(changes.items(), infos, strict=True):
        if info:
            state.tx.add(layout.scope_prefix(node) + layout.USAGE, change, 16)


def _erase_from_ledger(tx: Transaction, node: bytes, base: int) -> int:
    days = rows.stored_days(tx)
    for day in days:
        prefix = rows.day_prefix(day) + node
        tx.clear_range(prefix, prefix + base.to_bytes(8))
    return _READ_WORK + _WRITE_WORK * len(days)
