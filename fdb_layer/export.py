"""Reading a database's live state for a snapshot, a page at a time."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import groupby

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import Database, UnitOfWork
from fairlane.fdb_layer.moves.erasures import all_erasures
from fairlane.fdb_layer.moves.homes import all_homes
from fairlane.fdb_layer.queue import held
from fairlane.fdb_layer.queue.function import decode_name
from fairlane.fdb_layer.queue.grants import grants_under
from fairlane.fdb_layer.queue.item_queue import decode_copy
from fairlane.fdb_layer.queue.items import decode_record, fill_payloads, waiting_key
from fairlane.fdb_layer.queue.schedules import decode_schedule
from fairlane.fdb_layer.queue.scope import rules_in
from fairlane.schemas.messages import PART_BYTES, Erased, Homed, OutcomeMessage, Part, SnapshotPart
from fairlane.schemas.records import Copy, merge

_PAGE_ROWS = 500
_HELD_ROWS = 200
_RECORD_BYTES = 200
_SCHEDULE_ROWS = 200

_Page = tuple[list[SnapshotPart], bytes | None]


def export(database: Database, snapshot: bytes) -> Iterator[OutcomeMessage]:
    """Each message fits a record. Held events come before items, which is what they become."""
    yield from map(Homed, all_homes(database))
    yield from map(Erased, all_erasures(database))
    for read in (_held_page, _rules_page, _schedules_page, _records_page):
        begin: bytes | None = b""
        while begin is not None:
            parts, begin = database.view(partial(read, snapshot=snapshot, begin=begin))
            yield from parts


def _held_page(unit: UnitOfWork, snapshot: bytes, begin: bytes) -> _Page:
    page = held.read_held(unit.tx, b"", _HELD_ROWS, begin)
    parts = [SnapshotPart(snapshot, held=[event]) for _, event in page]
    return parts, layout.end_of(page[-1][0]) if page else None


def _rules_page(unit: UnitOfWork, snapshot: bytes, begin: bytes) -> _Page:
    """Goes through the scopes of each space in turn, and steps over the items behind a scope."""
    begin = begin or layout.ACCOUNTS
    space = begin[:1]
    size, following = _SCOPES[space]
    rows = unit.tx.scan(layout.under(space, _PAGE_ROWS, begin), snapshot=True)
    found = [rules for row in rows if len(row[0]) == size + 2 and (rules := rules_in(row))]
    parts = []
    for node, own in groupby(found, lambda rules: rules.id[: layout.FUNCTION_BYTES]):
        part = _new_part(unit, snapshot, node)
        if len(node) < layout.FUNCTION_BYTES:
            part.rules = list(own)
        else:
            part.parts[0].rules = list(own)
        parts.append(part)
    if len(rows) < _PAGE_ROWS:
        return parts, following
    last = rows[-1][0]
    return parts, layout.end_of(last[: size + 1]) if len(last) > size + 2 else layout.after(last)


_SCOPES = {
    layout.ACCOUNTS: (layout.ACCOUNT_BYTES, layout.ENVIRONMENTS),
    layout.ENVIRONMENTS: (layout.ENVIRONMENT_BYTES, layout.FUNCTIONS),
    layout.FUNCTIONS: (layout.FUNCTION_BYTES, layout.KEY_QUEUES),
    layout.KEY_QUEUES: (layout.KEY_QUEUE_BYTES, None),
}


def _schedules_page(unit: UnitOfWork, snapshot: bytes, begin: bytes) -> _Page:
    rows = unit.tx.scan(layout.under(layout.SCHEDULES, _SCHEDULE_ROWS, begin), snapshot=True)
    unit.load_functions({layout.function_of(key): 0 for key, _ in rows})
    parts = []
    for key, value in rows:
        function = unit.functions[layout.function_of(key)]
        home = function.account.known_home
        part = Part(function.info.name, schedules=[decode_schedule(value)])
        parts.append(SnapshotPart(snapshot, home.account, home.since, parts=[part]))
    return parts, layout.after(rows[-1][0]) if len(rows) == _SCHEDULE_ROWS else None


def _records_page(unit: UnitOfWork, snapshot: bytes, begin: bytes) -> _Page:
    tx = unit.tx
    rows = tx.scan(layout.under(layout.RECORDS, _PAGE_ROWS, begin), snapshot=True)
    following = layout.after(rows[-1][0]) if len(rows) == _PAGE_ROWS else None
    copies: list[tuple[bytes, Copy]] = []
    room = PART_BYTES
    for key, value in rows:
        stored = decode_record(value)
        room -= len(value) + _RECORD_BYTES + stored.data_size
        if room < 0:
            following = key
            break
        if not stored.lacks_payload:
            # The merge drops a running item that has been cancelled.
            copies.append((layout.function_of(key), Copy(merge(stored, stored))))
    live = [
        (node, copy, waiting_key(node, copy.record, item))
        for node, copy in copies
        if (item := copy.record.item)
    ]
    running: dict[bytes, dict[str, Copy]] = defaultdict(dict)
    values = tx.get_many([key for _, _, key in live], snapshot=True)
    for (node, copy, _), body in zip(live, values, strict=True):
        if body is not None:
            copy.data = decode_copy(body).data
        elif entry := unit.inbox.find(node + layout.digest(copy.record.id)):
            copy.data = entry.data
        else:
            running[node][copy.record.id] = copy
    for node, wanted in running.items():
        for _, grant in grants_under(unit, node):
            for lease in grant.leases.values():
                if lease.record.id in wanted:
                    wanted.pop(lease.record.id).data = lease.data
    # What is neither waiting nor running has been handed to another database.
    copies = [(node, copy) for node, copy in copies if copy.record.id not in running.get(node, ())]
    fill_payloads(tx, copies)
    unit.load_accounts(node[: layout.ACCOUNT_BYTES] for node, _ in copies)
    parts = []
    for node, own in groupby(copies, lambda pair: pair[0]):
        parts.append(_new_part(unit, snapshot, node))
        parts[-1].parts[0].copies = [copy for _, copy in own]
    return parts, following


def _new_part(unit: UnitOfWork, snapshot: bytes, node: bytes) -> SnapshotPart:
    home = unit.account(node[: layout.ACCOUNT_BYTES]).known_home
    part = SnapshotPart(snapshot, home.account, home.since)
    if len(node) == layout.FUNCTION_BYTES:
        part.parts = [Part(decode_name(unit.tx.get(layout.NAMES + node, snapshot=True) or b""))]
    return part
