"""Moving items out of shared rows, into their functions' own queues and grants."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.inbox.rows import Listed, SharedItem
from fairlane.fdb_layer.queue.grants import is_shared, stored_as_grants, write_grant
from fairlane.fdb_layer.queue.items import file_item, load_key_queues

# So that the transaction is short, even if each item has a key queue of its own.
FILED_ITEMS = 250


def file_entries(unit: UnitOfWork, entries: Sequence[SharedItem]) -> None:
    """Put those that are still in the inbox into their queues."""
    unit.inbox.load(entry.row for entry in entries)
    entries = [entry for entry in entries if unit.inbox.has(entry)]
    _load(unit, entries)
    for entry in entries:
        unit.inbox.remove(entry)
        file_item(unit, unit.functions[entry.function], entry.record, entry.data)


def file_rows(unit: UnitOfWork, rows: Sequence[bytes]) -> None:
    file_entries(unit, unit.inbox.entries_of(rows))


def split_grants(unit: UnitOfWork, references: Iterable[bytes]) -> None:
    """Give these functions' leases in these shared grants a grant of their own.

    It has the same reference, so the tokens that executors hold stay valid.
    """
    wanted: dict[bytes, set[bytes]] = defaultdict(set)
    for reference in filter(is_shared, references):
        wanted[reference[layout.FUNCTION_BYTES :]].add(reference[: layout.FUNCTION_BYTES])
    unit.shared_grants.load(wanted)
    rows = [row for row in wanted if unit.shared_grants.lists[row]]
    entries = unit.shared_grants.entries_of(rows)
    _split(unit, [entry for entry in entries if entry.function in wanted[entry.row]])


def split_rows(unit: UnitOfWork, rows: Sequence[bytes]) -> None:
    _split(unit, unit.shared_grants.entries_of(rows))


def file_some(unit: UnitOfWork, node: bytes) -> bool:
    """Take some of an account's or a function's items out of shared rows. False if it has none."""
    waiting = unit.inbox.entries(_first_rows(unit.inbox.listed_under(node)), node)[:FILED_ITEMS]
    file_entries(unit, waiting)
    running = unit.shared_grants.entries(_first_rows(unit.shared_grants.listed_under(node)), node)
    _split(unit, running)
    return bool(waiting or running)


def _first_rows(listed: Iterable[Listed]) -> list[Listed]:
    """All that the first rows have, since a function's leases in one row are split together."""
    rows: dict[bytes, list[Listed]] = defaultdict(list)
    for each in listed:
        if each.row not in rows and sum(map(len, rows.values())) + 4 * len(rows) >= FILED_ITEMS:
            break
        rows[each.row].append(each)
    return [each for own in rows.values() for each in own]


def _split(unit: UnitOfWork, entries: Sequence[SharedItem]) -> None:
    _load(unit, entries)
    for reference, grant in stored_as_grants(unit, entries).items():
        function = unit.functions[reference[: layout.FUNCTION_BYTES]]
        if unit.shared_grants.holder(reference[layout.FUNCTION_BYTES :]).runs_alone:
            grant.alone_from = function.alone_from
        grant.expires_ms = 0  # it has no expiry entry of its own yet
        write_grant(unit.tx, reference, grant)
        # Their account has counted them since they were leased.
        function.count_running(len(grant.leases))
        keys = Counter(lease.item.key for lease in grant.leases.values())
        for key, count in keys.items():
            if key is not None:
                key_queue = unit.key_queue(layout.key_queue_id(function.id, key))
                key_queue.count_running(count)
                key_queue.stale = True
        unit.wake_scanners = True
    for entry in entries:
        unit.shared_grants.remove(entry)


def _load(unit: UnitOfWork, entries: Sequence[SharedItem]) -> None:
    unit.load_functions({entry.function: 0 for entry in entries})
    load_key_queues(unit, ((unit.functions[entry.function], entry.item) for entry in entries))
