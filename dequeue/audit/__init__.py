"""The audit of one live database.

Each space is read in pages, and a page is judged only against what its own transaction reads. So a
fault is a state that was really committed, whatever else is going on.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from fairlane.dequeue.audit import counters, exclusives, items, pointers, schedules, shared
from fairlane.dequeue.audit.page import Check, Fault, Page
from fairlane.dequeue.audit.total_limits import check_total_limits
from fairlane.dequeue.audit.totals import check_totals
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import Database, UnitOfWork
from fairlane.fdb_layer.engines.seam import Row, Span
from fairlane.schemas.errors import Unavailable

MESSAGES = {
    "ownerless": "items are stored for an account or a function that does not live here",
    "lost_item": "an item has a record, but is neither waiting, dead nor leased",
    "lost_payload": "an item's payload is missing or cut short",
    "no_record": "an item has no record, so events cannot find it",
    "wrong_record": "an item disagrees with its record",
    "leased_twice": "a leased item is also waiting or in another lease",
    "no_expiry": "a lease has no expiry entry, so it would never come back",
    "stray_expiry": "an expiry entry has no lease",
    "no_name": "a function is missing from its account's list",
    "no_pointer": "a function has work and room, but no pointer leads to it in time",
    "no_child_pointer": "a key has work and room, but no pointer leads to it in time",
    "stray_pointer": "a pointer is unknown to its queue, so it would never be cleared",
    "wrong_order": "the index that keeps a key in order disagrees with its items",
    "wrong_exclusive": "a key's list of debounced and singleton items disagrees with its items",
    "no_timer": "a schedule has no timer, so it would never tick again",
    "stalled_move": "a move is missing from the mover's list",
    "wrong_running": "a count of running items disagrees with the leases",
    "wrong_total_running": "the count under a `total_concurrency` disagrees with the leases",
    "wrong_inbox_size": "the inbox's size disagrees with its rows",
    "wrong_count": "the counters disagree with the items or functions that they count",
    "wrong_totals": "a shard's totals, which metrics show, disagree with its accounts",
}

# Each space with its page size. What a later check relies on is repaired by an earlier one.
_WALKS: Sequence[tuple[bytes, int, Sequence[Check]]] = (
    (layout.FUNCTIONS, 500, [items.check_names, items.check_waiting]),
    (layout.DEAD, 500, [items.check_waiting]),
    (layout.GRANTS, 10, [items.check_grants]),
    (layout.INBOX, 4, [shared.check_inbox]),
    (layout.SHARED_GRANTS, 4, [shared.check_shared_grants]),
    (layout.COUNTERS, 10, [shared.check_inbox_size]),
    (layout.TOTAL_LIMITS, 1_000, [check_total_limits]),
    (layout.EXPIRIES, 100, [items.check_expiries]),
    (layout.RECORDS, 200, [items.check_records]),
    (layout.SCHEDULES, 200, [schedules.check_timers]),
    (layout.POINTERS, 500, [pointers.check_strays]),
    (layout.CHILDREN, 500, [pointers.check_strays]),
    (layout.ORDER, 500, [pointers.check_order_index]),
    (
        layout.KEY_QUEUES,
        300,
        [
            items.check_waiting,
            exclusives.check_lists,
            exclusives.check_listed,
            pointers.check_ordered,
            counters.check_keys_running,
            pointers.check_key_queues,
        ],
    ),
    (
        layout.NAMES,
        50,
        [counters.check_running, counters.count_small_functions, pointers.check_functions],
    ),
    (layout.ACCOUNTS, 100, [pointers.check_unsettled, counters.count_small_accounts]),
)

_MENDS_AT_ONCE = 20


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

    def run(self) -> None:
        for space, size, checks in _WALKS:
            begin = b""
            while True:
                span = layout.under(space, size, begin)
                rows, page, faults = self._database.view(partial(_read, span, checks))
                self._note(page, faults)
                self.functions += len(rows) if space == layout.NAMES else 0
                if len(rows) < size:
                    break
                begin = layout.after(rows[-1][0])
        # The shards' totals are compared with the accounts' counters, so those must be right.
        if all(each.repaired for each in self.found) and (
            wrong := check_totals(self._database, self._repair)
        ):
            self.found[Found("wrong_totals", b"", self._repair)] = wrong

    def _note(self, page: Page, faults: dict[Check, list[Fault]]) -> None:
        self.items += page.items
        self.unjudged |= dict.fromkeys(page.unjudged)
        for check, found in faults.items():
            for start in range(0, len(found), _MENDS_AT_ONCE):
                some = found[start : start + _MENDS_AT_ONCE]
                mended = self._repair and self._mend(check, some)
                self.found.update(Found(x.code, x.node, mended and x.mendable) for x in some)
        for node in page.to_recount:
            recount = counters.recount(self._database, node)
            if recount is None:
                self.unjudged[node] = None
            elif any(recount.error):
                repaired = self._repair and counters.correct(self._database, node, recount)
                self.found[Found("wrong_count", node, repaired)] += 1

    def _mend(self, check: Check, faults: list[Fault]) -> bool:
        keys = sorted({fault.row for fault in faults if fault.mendable})

        def mend(unit: UnitOfWork) -> None:
            unit.tx.conflict(layout.REPAIR)
            unit.tx.set(layout.REPAIR, self._database.rng.randbytes(8))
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
        check(page, rows)
        faults[check], page.faults = page.faults, []
    return rows, page, faults
