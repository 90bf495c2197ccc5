"""The audit of one live database.

Each space is read in pages, and a page is judged only against what its own transaction reads. So a
fault is a state that was really committed, whatever else is going on.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import NamedTuple

import msgspec

from fairlane.dequeue.audit import counters, exclusives, groups, items, pointers, schedules
from fairlane.dequeue.audit.page import Check, Fault, Page, begin_repair
from fairlane.dequeue.audit.search import IndexCheck
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.arrivals import (
    arrival_in,
    read_chunked,
    read_front,
    read_sequence,
    sequence_of,
)
from fairlane.fdb_layer.aside import read_faults, retry_all
from fairlane.fdb_layer.assignments import decode_assignment
from fairlane.fdb_layer.database import Database, UnitOfWork
from fairlane.fdb_layer.engines.seam import Row, Span
from fairlane.schemas.errors import Unavailable

MESSAGES = {
    "ownerless": "items are stored for an account or a function that does not live here",
    "unreadable": "a row cannot be decoded, or one that it refers to",
    "lost_item": "an item is neither waiting, dead nor leased, or has lost its only record",
    "lost_payload": "an item's payload is missing or cut short",
    "no_record": "an item has no record, so events cannot find it",
    "wrong_record": "an item disagrees with its record",
    "leased_twice": "an item is in two places at once, so it could run twice",
    "stray_member": "an item that is not stored is listed as running or pending",
    "unlisted": "an item is missing from the index, so search would not find it",
    "no_name": "a function is missing from its account's list",
    "no_pointer": "a function has work, but no pointer leads to it in time",
    "no_child_pointer": "a key has work, but no pointer leads to it in time",
    "stray_pointer": "a pointer is unknown to its queue, so it would never be cleared",
    "wrong_order": "the index that keeps a key in order disagrees with its items",
    "wrong_exclusive": "a key's list of debounced and singleton items disagrees with its items",
    "no_timer": "a schedule has no timer, so it would never tick again",
    "wrong_member": "a group's rows disagree with a member or its `then`, so it would end wrongly",
    "lost_member": "a group waits for a member that has no record; cancel its `then`",
    "wrong_group_count": "a group's counts disagree with its members",
    "stalled_group": "a group has ended, but has no timer to start its `then`",
    "stalled_move": "a move is missing from the mover's list",
    "wrong_count": "the counters disagree with the items or functions that they count",
    "wrong_totals": "a shard's totals, which metrics show, disagree with its accounts",
}


def _check_assignments(_: Page, rows: list[Row]) -> None:
    """Only that they can be read. They are compared once every database has been audited."""
    for row in rows:
        decode_assignment(row[1])


# Each space with its page size. What a later check relies on is repaired by an earlier one.
_WALKS: Sequence[tuple[bytes, int, Sequence[Check]]] = (
    (layout.POINTERS, 500, [pointers.check_stray_functions]),
    (layout.KEY_POINTERS, 500, [pointers.check_stray_keys]),
    (layout.ORDER, 500, [pointers.check_order_index]),
    (
        layout.FUNCTIONS,
        500,
        [items.check_names, items.check_waiting, pointers.check_function_pointers],
    ),
    (layout.DEAD, 500, [items.check_waiting]),
    (
        layout.KEY_QUEUES,
        300,
        [
            items.check_waiting,
            exclusives.check_lists,
            exclusives.check_listed,
            pointers.check_ordered,
            pointers.check_key_pointers,
            pointers.check_function_pointers,
        ],
    ),
    (layout.LEASES, 8, [items.check_rosters]),
    (layout.PENDING, 8, [items.check_rosters]),
    (layout.RECORDS, 200, [items.check_records, groups.check_places]),
    (layout.GROUPS, 200, [groups.check_seats, groups.check_counts, groups.check_timers]),
    (layout.SCHEDULES, 200, [schedules.check_timers]),
    (layout.ASSIGNMENTS, 1_000, [_check_assignments]),
    (layout.NAMES, 50, [counters.count_functions]),
    (layout.ACCOUNTS, 100, [pointers.check_unsettled, counters.count_accounts]),
)

_ID_BYTES = {
    layout.Owner.ACCOUNT: layout.ACCOUNT_BYTES,
    layout.Owner.FUNCTION: layout.FUNCTION_BYTES,
}

_MENDS_AT_ONCE = 20
_UNFILED_AT_ONCE = 2_000


class Found(NamedTuple):
    code: str
    node: bytes
    repaired: bool


class Audit:
    def __init__(self, database: Database, repair: bool) -> None:
        self.found: Counter[Found] = Counter()
        self.unjudged: dict[bytes, None] = {}
        self.functions = 0
        self.items = 0
        self._database = database
        self._repair = repair
        self._unfiled: dict[bytes, bytes] = {}

    def run(self) -> None:
        for space, size, checks in _WALKS:
            begin = b""
            if space == layout.RECORDS:
                checks = [*checks, IndexCheck(self._database)]
            while True:
                span = layout.under(space, size, begin)
                rows, page, faults = self._database.view(partial(_read, span, checks))
                self._note(page, faults)
                self.functions += len(rows) if space == layout.NAMES else 0
                if len(rows) < size:
                    break
                begin = layout.after(rows[-1][0])
        try:
            self._judge(items.check_listed_once)
            self._find_unfiled()
            self._database.engine.read(lambda tx: list(map(arrival_in, read_front(tx).arrivals)))
        except msgspec.DecodeError:
            self.found[Found("unreadable", b"", False)] += 1
        # The shards' totals are compared with the accounts' counters, so those must be right.
        if not self.unjudged and all(each.repaired for each in self.found):
            self._recount("wrong_totals", counters.SHARDS)
        if self._repair and self._database.engine.read(read_faults):
            self._database.change(self._retry_accounts)

    def _retry_accounts(self, unit: UnitOfWork) -> None:
        begin_repair(unit, self._database.rng.randbytes(8))
        retry_all(unit.tx)

    def _note(self, page: Page, faults: dict[Check, list[Fault]]) -> None:
        self.items += page.items
        self.unjudged |= dict.fromkeys(page.unjudged)
        self._unfiled |= page.unfiled
        for check, found in faults.items():
            for start in range(0, len(found), _MENDS_AT_ONCE):
                some = found[start : start + _MENDS_AT_ONCE]
                mended = self._repair and self._mend(check, some)
                self.found.update(Found(x.code, x.node, mended and x.mendable) for x in some)
        for node in page.to_recount:
            if not self._recount("wrong_count", node):
                self.unjudged[node] = None

    def _recount(self, code: str, node: bytes) -> bool:
        """Say whether the counters held still for it."""
        recount = counters.recount(self._database, node)
        if recount.errors:
            repaired = self._repair and counters.correct(self._database, node, recount)
            self.found[Found(code, node, repaired)] += len(recount.errors)
        return recount.whole

    def _find_unfiled(self) -> None:
        """An item that is in no queue is in a roster, or its arrival is still to be applied.

        An arrival is committed with its record. So one that is not found now has been applied.
        """
        read, unfiled = self._database.engine.read, self._unfiled
        if not unfiled:
            return
        for identity in read(items.in_rosters):
            unfiled.pop(identity, None)
        last, begin = read(read_sequence), b""
        while unfiled and sequence_of(begin) <= last:
            if not (arrivals := read(partial(read_chunked, space=layout.ARRIVALS, begin=begin))):
                break
            for rows in arrivals:
                for created in arrival_in(rows).created:
                    unfiled.pop(created.identity, None)
            begin = layout.after(arrivals[-1][-1][0])
        aside = read(read_faults)  # their arrivals are kept elsewhere
        left = (each for each in unfiled.items() if each[0][: layout.ACCOUNT_BYTES] not in aside)
        while some := dict(islice(left, _UNFILED_AT_ONCE)):
            self._judge(partial(items.check_unfiled, some))

    def _judge(self, check: Callable[[Page], None]) -> None:
        """For a check that walks no space, and mends nothing."""

        def look(unit: UnitOfWork) -> list[Fault]:
            check(page := Page(unit))
            return page.faults

        self.found.update(Found(x.code, x.node, False) for x in self._database.view(look))

    def _mend(self, check: Check, faults: list[Fault]) -> bool:
        keys = sorted({fault.row for fault in faults if fault.mendable})

        def mend(unit: UnitOfWork) -> None:
            begin_repair(unit, self._database.rng.randbytes(8))
            found = zip(keys, unit.tx.get_many(keys), strict=True)
            check(Page(unit, mending=True), [(key, x) for key, x in found if x is not None])

        # Rows that change too fast to be mended must not end the audit of the others.
        with suppress(Unavailable):
            if keys:
                self._database.change(mend)
            return True
        return False


def _read(
    span: Span, checks: Sequence[Check], unit: UnitOfWork
) -> tuple[list[Row], Page, dict[Check, list[Fault]]]:
    rows, page = unit.tx.scan(span, snapshot=True), Page(unit)
    faults = {}
    for check in checks:
        try:
            check(page, rows)
        except msgspec.DecodeError:
            page.faults = []
            _check_each(check, page, rows)
        faults[check], page.faults = page.faults, []
    return rows, page, faults


def _check_each(check: Check, page: Page, rows: list[Row]) -> None:
    for row in rows:
        try:
            check(page, [row])
        except msgspec.DecodeError:
            size = _ID_BYTES.get(layout.SPACES[row[0][:1]].owner, 0)
            page.report("unreadable", row[0][1 : 1 + size], row[0])
