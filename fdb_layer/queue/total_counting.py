"""Counts the leases that were already running when a `total_concurrency` was set."""

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.inbox.filing import FILED_ITEMS, split_grants
from fairlane.fdb_layer.inbox.rows import TAG_BYTES
from fairlane.fdb_layer.queue.grants import decode_grant, write_grant
from fairlane.fdb_layer.queue.total_limits import add_running
from fairlane.schemas.defaults import TierFunction

# Shared grants come first, since they are counted by splitting them into ordinary ones.
FIRST_PAGE = layout.SHARED_GRANTS

_PAGE_ROWS = 100


def begin_counting(unit: UnitOfWork, name: TierFunction) -> None:
    unit.tx.set(_uncounted_key(name), b"")


def count_page(unit: UnitOfWork, begin: bytes) -> bytes | None:
    """Return where the next page begins. After the last, the totals let leases start again."""
    if begin.startswith(layout.SHARED_GRANTS):
        return _split_page(unit, begin)
    tx = unit.tx
    rows = tx.scan(layout.under(layout.GRANTS, _PAGE_ROWS, begin), snapshot=True)
    unit.load_functions({layout.function_of(key): 0 for key, _ in rows})
    for key, value in rows:
        # While anything of a function runs, it keeps the shard that it started on.
        info = unit.functions[layout.function_of(key)].info
        name = TierFunction.on(info.shard, info.name.function)
        if name not in unit.defaults.counted or (grant := decode_grant(value)).total:
            continue
        grant.total = layout.total_id(*name)
        tx.conflict(key)
        write_grant(tx, key[len(layout.GRANTS) :], grant)
        add_running(tx, grant.total, len(grant.leases))
    if len(rows) == _PAGE_ROWS:
        return layout.after(rows[-1][0])
    for name in unit.defaults.totals:
        tx.clear(_uncounted_key(name))
    unit.wake_scanners = True
    return None


def _split_page(unit: UnitOfWork, begin: bytes) -> bytes:
    found = unit.tx.scan(layout.under(layout.SHARED_GRANTS, _PAGE_ROWS, begin), snapshot=True)
    unit.shared_grants.note(found)
    rows, room = [], FILED_ITEMS
    for key, tags in found:
        room -= len(tags) // TAG_BYTES
        if room < 0:
            break
        rows.append(key[len(layout.SHARED_GRANTS) :])
    limited = {name.function for name in unit.defaults.counted}
    entries = unit.shared_grants.entries_of(rows)
    split_grants(
        unit, (x.function + x.row for x in entries if x.name.function in limited and not x.total)
    )
    if len(rows) == len(found) < _PAGE_ROWS:
        return layout.GRANTS
    return layout.after(layout.SHARED_GRANTS + rows[-1])


def _uncounted_key(name: TierFunction) -> bytes:
    return layout.TOTAL_LIMITS + layout.total_id(*name) + layout.UNCOUNTED
