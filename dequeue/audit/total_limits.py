"""Checks the running count of each `total_concurrency` against the leases that name it."""

from collections import Counter

from fairlane.dequeue.audit.page import Page
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Row
from fairlane.fdb_layer.queue.grants import decode_grant
from fairlane.fdb_layer.queue.total_limits import add_running

_MAX_GRANTS = 10_000


def check_total_limits(page: Page, rows: list[Row]) -> None:
    loads = [(key, value) for key, value in rows if key[-1:] == layout.LOAD]
    if not loads:
        return
    grants = page.tx.scan(layout.under(layout.GRANTS, _MAX_GRANTS), snapshot=True)
    if len(grants) == _MAX_GRANTS:
        page.unjudged.append(b"")
        return
    shared = page.unit.shared_grants
    leases = Counter(entry.total for entry in shared.entries_of(list(shared.load_all())))
    for _, value in grants:
        grant = decode_grant(value)
        leases[grant.total] += len(grant.leases)
    for key, value in loads:
        total = key[len(layout.TOTAL_LIMITS) : -1]
        error = leases[total] - layout.read_counters(value, 1)[0]
        if error and page.mend("wrong_total_running", b"", key):
            add_running(page.tx, total, error)
            page.unit.wake_scanners = True
