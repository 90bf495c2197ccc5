"""Reading a database's live state for a snapshot, a page at a time."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby, islice

from fairlane.fdb_layer import held, layout
from fairlane.fdb_layer.arrivals import arrival_in, read_chunked
from fairlane.fdb_layer.aside import ARRIVAL
from fairlane.fdb_layer.database import Database, UnitOfWork
from fairlane.fdb_layer.moves.erasures import all_erasures
from fairlane.fdb_layer.moves.homes import all_homes
from fairlane.fdb_layer.queues import decode_name, waiting_key
from fairlane.fdb_layer.records import decode_copy, decode_schedule, fill_payloads
from fairlane.fdb_layer.rosters import listed_under
from fairlane.fdb_layer.settings import rules_in
from fairlane.fdb_layer.usage.reading import all_cells
from fairlane.schemas.merging import merge
from fairlane.schemas.messages import PART_BYTES, Erased, Homed, OutcomeMessage, Part, SnapshotPart
from fairlane.schemas.records import Copy

_PAGE_ROWS = 500
_HELD_ROWS = 200
_RECORD_BYTES = 200
_SCHEDULE_ROWS = 200
_USAGE_CELLS = 500

_Page = tuple[list[SnapshotPart], bytes | None]


def export(
    database: Database, snapshot: bytes, apply_arrivals: Callable[[Database], None]
) -> Iterator[OutcomeMessage]:
    """Each message fits a record. Held events come before items, which is what they become.

    In between, `apply_arrivals` waits for the events that are neither, since the owner has them.
    Those that it keeps for an account that is set aside come before items too.
    """
    yield from map(Homed, all_homes(database))
    yield from map(Erased, all_erasures(database))
    yield from _parts(database, snapshot, _held_page)
    apply_arrivals(database)
    for read in (_kept_page, _rules_page, _schedules_page, _records_page):
        yield from _parts(database, snapshot, read)
    cells = all_cells(database)
    while page := list(islice(cells, _USAGE_CELLS)):
        yield SnapshotPart(snapshot, usage=page)


def _parts(
    database: Database, snapshot: bytes, read: Callable[..., _Page]
) -> Iterator[SnapshotPart]:
    begin: bytes | None = b""
    while begin is not None:
        parts, begin = database.view(partial(read, snapshot=snapshot, begin=begin))
        yield from parts


def _held_page(unit: UnitOfWork, snapshot: bytes, begin: bytes) -> _Page:
    page = held.read_held(unit.tx, b"", _HELD_ROWS, begin)
    parts = [SnapshotPart(snapshot, held=[event]) for _, event in page]
    return parts, layout.end_of(page[-1][0]) if page else None


def _kept_page(unit: UnitOfWork, snapshot: bytes, begin: bytes) -> _Page:
    values, room = read_chunked(unit.tx, layout.KEPT, begin), PART_BYTES
    parts: list[SnapshotPart] = []
    for rows in values:
        if room < 0:
            return parts, rows[0][0]
        node, kind = (
            rows[0][0][1 : 1 + layout.ACCOUNT_BYTES],
            rows[0][0][1 + layout.ACCOUNT_BYTES :],
        )
        if not kind.startswith(ARRIVAL) or (home := unit.account(node).home) is None:
            continue
        arrival = arrival_in(rows)
        created = [(x.identity[: layout.FUNCTION_BYTES], x.copy) for x in arrival.created]
        fill_payloads(unit.tx, created)
        room -= sum(copy.record.data_size for _, copy in created)
        # One thing to a part, so that each fits a record.
        own = [Part(x.name, copies=[x.copy]) for x in arrival.created]
        for part in arrival.parts:
            own += [Part(part.name, rules=[x]) for x in part.rules]
            own += [Part(part.name, copies=[x]) for x in part.copies]
            own += [Part(part.name, schedules=[x]) for x in part.schedules]
        new = partial(SnapshotPart, snapshot, home.account, home.since)
        parts += [new(rules=[x]) for x in arrival.rules] + [new(parts=[x]) for x in own]
    return parts, layout.after(values[-1][-1][0]) if values else None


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
    parts = []
    for key, value in rows:
        parts.append(_new_part(unit, snapshot, layout.function_of(key)))
        parts[-1].parts[0].schedules = [decode_schedule(value)]
    return parts, layout.after(rows[-1][0]) if len(rows) == _SCHEDULE_ROWS else None


def _records_page(unit: UnitOfWork, snapshot: bytes, begin: bytes) -> _Page:
    tx = unit.tx
    rows = tx.scan(layout.under(layout.RECORDS, _PAGE_ROWS, begin), snapshot=True)
    following = layout.after(rows[-1][0]) if len(rows) == _PAGE_ROWS else None
    copies: list[tuple[bytes, Copy]] = []
    room = PART_BYTES
    for key, value in rows:
        row = decode_copy(value)
        stored = row.record
        room -= len(value) + _RECORD_BYTES + stored.data_size
        if room < 0:
            following = key
            break
        if not stored.lacks_payload:
            # The merge drops a running item that has been cancelled.
            record = merge(stored, stored)
            copies.append(
                (layout.function_of(key), Copy(record, row.data if record.item else None))
            )
    copies = _placed(unit, copies)
    fill_payloads(tx, copies)
    parts = []
    for node, own in groupby(copies, lambda pair: pair[0]):
        parts.append(_new_part(unit, snapshot, node))
        parts[-1].parts[0].copies = [copy for _, copy in own]
    return parts, following


def _placed(unit: UnitOfWork, copies: list[tuple[bytes, Copy]]) -> list[tuple[bytes, Copy]]:
    """Without the items that have no place here.

    One has been handed to another database, or its arrival is still to come, and a replay finds
    it among the events.
    """
    tx = unit.tx
    unit.load_accounts(node[: layout.ACCOUNT_BYTES] for node, _ in copies)
    live = {
        node + layout.digest(copy.record.id): waiting_key(node, copy.record, item)
        for node, copy in copies
        if (item := copy.record.item)
    }
    rows = tx.get_many(list(live.values()), snapshot=True)
    unplaced = {identity for identity, row in zip(live, rows, strict=True) if row is None}
    for space in (layout.LEASES, layout.PENDING):
        if unplaced:
            unplaced.difference_update(listed_under(tx, space))
    return [(x, copy) for x, copy in copies if x + layout.digest(copy.record.id) not in unplaced]


def _new_part(unit: UnitOfWork, snapshot: bytes, node: bytes) -> SnapshotPart:
    home = unit.account(node[: layout.ACCOUNT_BYTES]).known_home
    part = SnapshotPart(snapshot, home.account, home.since)
    if len(node) == layout.FUNCTION_BYTES:
        part.parts = [Part(decode_name(unit.tx.get(layout.NAMES + node, snapshot=True) or b""))]
    return part
