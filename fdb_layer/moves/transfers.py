"""The source's side of a move between databases: what goes in a batch, and its later removal.

Once the owner has let go of the account, nothing changes its rows. So after the leases,
each batch takes from the front of what is left, and from the key queues that are due.
"""

from collections import defaultdict
from itertools import chain, islice
from typing import NamedTuple

import msgspec
from msgspec import Struct

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.engines.seam import Row, Span
from fairlane.fdb_layer.moves.key_order import add_older_items
from fairlane.fdb_layer.queues import (
    Info,
    decode_info,
    decode_name,
    key_pointer,
    key_pointers,
    split_key_pointer,
)
from fairlane.fdb_layer.records import decode_copy, decode_record, decode_schedule, fill_payloads
from fairlane.fdb_layer.settings import (
    SCOPE_ROWS,
    Fields,
    add_backlog,
    fields_in,
    rules_in,
    rules_of,
    settings_in,
)
from fairlane.fdb_layer.shard_totals import ShardTotals, add_to_shard
from fairlane.schemas.messages import PART_BYTES, PART_FUNCTIONS, MoveBatch, Part, pack
from fairlane.schemas.records import Copy
from fairlane.schemas.routes import Assignment

_BATCH_ROWS = 250  # other accounts wait for the round that merges a batch
_LEAST_ROWS = 10  # of one function
_MAX_AWAITED = 500
_DUE_KEY_QUEUES = 200  # of one batch; the transfer's row lists them
_DUE_ROWS = 2 * SCOPE_ROWS  # of one of them
_NOT_URGENT = (layout.DEAD, layout.NEW_MARKERS, layout.SCHEDULES)  # the order is stored


class StoredFunction(NamedTuple):
    id: bytes
    info: Info
    fields: Fields


class Covered(Struct, array_like=True):
    """What a batch holds of one function."""

    function: bytes
    ends: list[bytes]  # one for each of `_spaces`; empty if it holds all that was left
    queued: int = 0
    dead: int = 0
    key_queues: list[bytes] = []  # the last key taken from each key queue that went ahead
    children: list[bytes] = []  # the pointers of those that have no due work left
    indexed: list[bytes] = []  # see `add_older_items`


class Transfer(Struct, omit_defaults=True):
    to: Assignment
    id: bytes
    sequence: int = 0
    cursor: bytes = b""  # where the pass over markers, environments or functions goes on
    passed: bool = False  # the pass over markers, or after the switch environments, is over
    announced: bool = False
    in_order: bool = False  # whether each batch has brought the oldest items of `ordered` keys
    copied: int = 0
    # About the last batch:
    sent_ms: int = 0  # 0 once its receipt has been acted on
    resend_ms: int = 0
    received: bool = False
    next_cursor: bytes | None = None  # None if it ends the pass
    covered: list[Covered] = []
    records: int = 0
    leases_end: bytes = b""
    final: bool = False


_decode_transfer = msgspec.msgpack.Decoder(Transfer).decode


def read_transfer(unit: UnitOfWork, account: bytes) -> Transfer | None:
    value = unit.tx.get(layout.TRANSFERS + account)
    return _decode_transfer(value) if value else None


def write_transfer(unit: UnitOfWork, account: bytes, transfer: Transfer) -> None:
    unit.tx.set(layout.TRANSFERS + account, pack(transfer))


def function_page(
    unit: UnitOfWork, account: bytes, begin: bytes
) -> tuple[list[StoredFunction], bytes]:
    """Some of an account's functions, and where the next page begins: nowhere after the last."""
    rows = unit.tx.scan(layout.under(layout.NAMES + account, PART_FUNCTIONS, begin), snapshot=True)
    nodes = [key[len(layout.NAMES) :] for key, _ in rows]
    following = layout.after(rows[-1][0]) if len(rows) == PART_FUNCTIONS else b""
    return _read_functions(unit, nodes), following


def _read_functions(unit: UnitOfWork, nodes: list[bytes]) -> list[StoredFunction]:
    spans = [
        Span(layout.FUNCTIONS + x, layout.FUNCTIONS + x + layout.ITEMS, SCOPE_ROWS) for x in nodes
    ]
    fields = map(fields_in, nodes, unit.tx.scan_many(spans))
    return [
        StoredFunction(x, decode_info(own[layout.INFO]), own)
        for x, own in zip(nodes, fields, strict=True)
    ]


def pack_markers(unit: UnitOfWork, account: bytes, transfer: Transfer, batch: MoveBatch) -> None:
    span = layout.under(layout.RECORDS + account, _BATCH_ROWS, transfer.cursor)
    rows = unit.tx.scan(span, snapshot=True)
    transfer.next_cursor = _following(rows, span)
    markers: dict[bytes, list[Copy]] = defaultdict(list)
    room = PART_BYTES
    for key, value in rows:
        record = decode_record(value)
        if record.item is None:
            node = layout.function_of(key)
            room -= len(value) + record.data_size
            if room < 0 or (node not in markers and len(markers) == PART_FUNCTIONS):
                transfer.next_cursor = key
                break
            markers[node].append(Copy(record))
    fill_payloads(unit.tx, ((node, copy) for node, own in markers.items() for copy in own))
    names = unit.tx.get_many([layout.NAMES + node for node in markers], snapshot=True)
    batch.parts = [
        Part(decode_name(name or b""), copies=copies)
        for name, copies in zip(names, markers.values(), strict=True)
    ]


def pack_rules(unit: UnitOfWork, account: bytes, transfer: Transfer, batch: MoveBatch) -> None:
    span = layout.under(layout.ENVIRONMENTS + account, _BATCH_ROWS, transfer.cursor)
    rows = unit.tx.scan(span, snapshot=True)
    transfer.next_cursor = _following(rows, span)
    batch.rules = [
        rules_of(account, unit.account(account).fields),
        *filter(None, map(rules_in, rows)),
    ]


def pack_functions(
    unit: UnitOfWork, account: bytes, transfer: Transfer, batch: MoveBatch, room: int
) -> None:
    """Give each function a share of the batch, so that none waits for another's backlog."""
    functions, transfer.next_cursor = function_page(unit, account, transfer.cursor)
    quota = max(_LEAST_ROWS, _BATCH_ROWS // max(1, len(functions)))
    spans = [Span(*space, quota) for function in functions for space in _spaces(function)]
    pages = iter(unit.tx.scan_many(spans, snapshot=True))
    key_queues = max(1, _DUE_KEY_QUEUES // max(1, len(functions)))
    for function in functions:
        if room < PART_BYTES // 2:
            transfer.next_cursor = layout.NAMES + function.id
            break
        own = [next(pages) for _ in _spaces(function)]
        due = _due_key_queues(unit, function, own[1], quota, key_queues)
        part, covered, room = _take_front(function, own, due, quota, room)
        if transfer.in_order and not part.last and _is_ordered(unit, function, transfer.to):
            cut = [layout.key_queue_of(key) for key in (covered.ends[1], *covered.key_queues)]
            older = add_older_items(unit.tx, part, cut, room)
            part.in_order = transfer.in_order = older is not None
            covered.indexed, room = older or ([], room)
        batch.parts.append(part)
        transfer.covered.append(covered)
    fill_payloads(
        unit.tx,
        ((layout.function_id(part.name), copy) for part in batch.parts for copy in part.copies),
    )
    limit = _MAX_AWAITED + PART_FUNCTIONS + 1
    left = unit.tx.scan(layout.under(layout.NAMES + account, limit), snapshot=True)
    done = {covered.function for covered in transfer.covered if not covered.ends}
    awaited = [node for key, _ in left if (node := key[len(layout.NAMES) :]) not in done]
    batch.awaited = awaited if len(awaited) <= _MAX_AWAITED else None
    batch.final = not left


def remove_covered(unit: UnitOfWork, transfer: Transfer) -> None:
    """Remove what the destination has committed."""
    functions = _read_functions(unit, [covered.function for covered in transfer.covered])
    for function, covered in zip(functions, transfer.covered, strict=True):
        if covered.ends:
            # A batch that format 1 sent has ends for only the first four.
            for (begin, _), end in zip(_spaces(function), covered.ends, strict=False):
                unit.tx.clear_range(begin, end)
            for key in covered.key_queues:
                unit.tx.clear_range(
                    layout.scope_prefix(layout.key_queue_of(key)), layout.after(key)
                )
            for key in covered.indexed:
                unit.tx.clear_range(layout.ORDER + layout.key_queue_of(key), layout.after(key))
            for key in covered.children:
                unit.tx.clear(key)
            _uncount(unit, function.id, covered.queued, covered.dead)
        else:
            remove_function(unit, function.id)


def remove_function(unit: UnitOfWork, function: bytes) -> None:
    prefix = layout.FUNCTIONS + function
    backlog, pointer = unit.tx.get_many([prefix + layout.BACKLOG, prefix + layout.POINTER])
    _uncount(unit, function, *layout.read_counters(backlog, 2))
    if pointer:
        unit.tx.clear(pointer)
    for space in layout.spaces_to_clear(layout.Owner.FUNCTION):
        unit.tx.clear_range(space + function, layout.end_of(space + function))


def _uncount(unit: UnitOfWork, function: bytes, filed: int, dead: int) -> None:
    if filed or dead:
        account = unit.account(function[: layout.ACCOUNT_BYTES])
        for node in (function, account.id):
            add_backlog(unit.tx, node, -filed, -dead)
        shard = account.fields.get(layout.BOOKED, b"").decode()
        add_to_shard(unit.tx, shard, ShardTotals(-filed, -dead))


def _is_ordered(unit: UnitOfWork, function: StoredFunction, at: Assignment) -> bool:
    inherited = unit.defaults.inherited(at.shard, function.info.name.function)
    return settings_in(function.fields.get(layout.SETTINGS), inherited).ordered


def _following(rows: list[Row], span: Span) -> bytes | None:
    return layout.after(rows[-1][0]) if len(rows) == span.limit else None


def _spaces(function: StoredFunction) -> list[tuple[bytes, bytes]]:
    """Ranges, each copied from its front. A key queue's settings sort before its items.

    Each priority of its own queue is one, or its due items would wait behind far-off plain ones.
    """
    items = layout.FUNCTIONS + function.id + layout.ITEMS
    prefixes = [each + function.id for each in (layout.KEY_QUEUES, *_NOT_URGENT)]
    plain, *ranked = (layout.band_range(items, x) for x in (0, *function.info.priorities))
    return [plain, *((prefix, layout.end_of(prefix)) for prefix in prefixes), *ranked]


def _due_key_queues(
    unit: UnitOfWork, function: StoredFunction, front: list[Row], quota: int, limit: int
) -> dict[bytes, list[Row]]:
    """By pointer, the first rows of key queues that have due work but lie beyond `front`."""
    if len(front) < quota:
        return {}
    spans = [
        key_pointers(function.id, each, b"", limit)._replace(
            end=key_pointer(function.id, each, unit.now_ms + 1)
        )
        for each in sorted((0, *function.info.priorities), reverse=True)
    ]
    scopes: dict[bytes, bytes] = {}
    for key, _ in islice(chain(*unit.tx.scan_many(spans, snapshot=True)), limit):
        scopes.setdefault(layout.scope_prefix(split_key_pointer(key)[1]), key)
    # Those before `front` are gone, and have no rows: only their pointers are left to remove.
    first, last = (
        layout.scope_prefix(layout.key_queue_of(key)) for key, _ in (front[0], front[-1])
    )
    children = {scope: key for scope, key in scopes.items() if not first <= scope <= last}
    due = layout.ITEMS + layout.time(unit.now_ms + 1)
    spans = [
        # Items with a priority sort last, and only the front of a key queue can be taken.
        layout.under(scope, _DUE_ROWS)
        if layout.priority_at(child, len(layout.KEY_POINTERS + function.id))
        else Span(scope, scope + due, _DUE_ROWS)
        for scope, child in children.items()
    ]
    return dict(zip(children.values(), unit.tx.scan_many(spans, snapshot=True), strict=True))


def _take_front(
    function: StoredFunction,
    pages: list[list[Row]],
    due: dict[bytes, list[Row]],
    quota: int,
    room: int,
) -> tuple[Part, Covered, int]:
    part = Part(function.info.name, [rules_of(function.id, function.fields)])
    covered = Covered(function.id, [begin for begin, _ in _spaces(function)])
    ahead: dict[bytes, bytes] = {}
    # The queues take turns, since any may have the work that is due.
    rows = sorted(
        (row[0].startswith(_NOT_URGENT), place, space, row)
        for space, page in enumerate([list(chain(*due.values())), *pages], -1)
        for place, row in enumerate(page)
    )
    taken = 0
    # Due keys have room of their own, or they would push others that are due out of the front.
    for _, _, space, (key, value) in rows[: quota + min(quota, sum(map(len, due.values())))]:
        copy, size = None, len(value)
        if key.startswith(layout.SCHEDULES):
            pass  # it is no item
        elif (
            not key.startswith(layout.KEY_QUEUES)
            or key[1 + layout.KEY_QUEUE_BYTES :] >= layout.ITEMS
        ):
            copy = decode_copy(value)
        item = copy.record.item if copy else None
        if copy and copy.data is None:
            size += copy.record.data_size
        if size > room:
            break
        room -= size
        taken += 1
        if space < 0:
            ahead[layout.key_queue_of(key)] = key
        else:
            covered.ends[space] = layout.after(key)
        if copy:
            part.copies.append(copy)
        elif key.startswith(layout.SCHEDULES):
            part.schedules.append(decode_schedule(value))
        elif len(key) == layout.KEY_QUEUE_BYTES + 2 and (rules := rules_in((key, value))):
            part.rules.append(rules)
        if item:
            covered.dead += item.dead
            covered.queued += not item.dead
    covered.key_queues = list(ahead.values())
    covered.children = [
        child
        for child, own in due.items()
        if not own or (len(own) < _DUE_ROWS and own[-1][0] in covered.key_queues)
    ]
    if taken == len(rows) < quota:
        part.last, covered.ends = True, []
    return part, covered, room
