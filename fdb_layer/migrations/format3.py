"""The steps from format 2 to format 3. Queues, dead letters, payloads and homes stay as they are.

Each step removes the rows that it converts, or passes over them once, in the same transaction.
"""

from collections.abc import Mapping
from hashlib import blake2b

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.account_names import follow_home
from fairlane.fdb_layer.engines.seam import Row, Transaction
from fairlane.fdb_layer.migrations import format2_rows as old
from fairlane.fdb_layer.migrations.format2 import decode_bare_record
from fairlane.fdb_layer.migrations.pages import Page, Step
from fairlane.fdb_layer.queues import (
    Info,
    decode_name,
    key_pointer,
    key_pointers,
    line_span,
    pointer_key,
    split_key_pointer,
    waiting_key,
)
from fairlane.fdb_layer.records import INLINE_BYTES, decode_copy, read_copies
from fairlane.fdb_layer.rosters import Holder, Roster, Terms
from fairlane.fdb_layer.search.shelves import Catalog
from fairlane.fdb_layer.settings import add_backlog, settings_in
from fairlane.fdb_layer.shard_totals import ShardTotals, add_to_shard
from fairlane.schemas.messages import pack
from fairlane.schemas.records import Copy, Record
from fairlane.schemas.stamps import STAMP_BYTES
from fairlane.schemas.topology import tier_of


def _convert_records(page: Page, rows: list[Row]) -> None:
    """A waiting item's small payload comes from its queue. Later steps bring the others'."""
    records = {key: decode_bare_record(value) for key, value in rows}
    places = {
        key: waiting_key(layout.function_of(key), record, record.item)
        for key, record in records.items()
        if record.item and record.item.size <= INLINE_BYTES
    }
    waiting = dict(zip(places, page.tx.get_many(list(places.values()), snapshot=True), strict=True))
    for key, record in records.items():
        value = waiting.get(key)
        page.tx.set(key, pack(Copy(record, decode_copy(value).data if value else None)))


def _file_inbox(page: Page, rows: list[Row]) -> None:
    tx = page.tx
    entries = [
        entry for _, _, listed in _shared_rows(tx, rows, old.INBOX_BODIES) for entry in listed
    ]
    copies = _add_payloads(tx, {each.identity: (each.record, each.data) for each in entries})
    for identity, copy in copies.items():
        function, item = identity[: layout.FUNCTION_BYTES], copy.record.item
        assert item is not None
        tx.set(key := waiting_key(function, copy.record, item), pack(copy))
        page.wait_index.add(key)
        due = key[-STAMP_BYTES - layout.TIME_BYTES : -STAMP_BYTES]  # none there has a priority
        if item.key is not None and not item.stamp.startswith(due):
            tx.set(layout.ORDER + layout.key_queue_of(key) + item.stamp, due)
        for node in (function, function[: layout.ACCOUNT_BYTES]):
            add_backlog(tx, node, 1, 0)


def _convert_grants(page: Page, rows: list[Row]) -> None:
    infos = _old_infos(page.tx, [layout.function_of(key) for key, _ in rows])
    leases = {}
    for key, value in rows:
        function, grant = layout.function_of(key), old.decode_grant(value)
        holder = Holder(grant.executor, grant.started_ms, grant.ttl_ms, grant.alone_from > 0)
        roster = _roster(key[1 + layout.FUNCTION_BYTES :], function, holder)
        for digest, lease in grant.leases.items():
            _add_lease(roster, function + digest, lease, infos[function].shard)
            leases[function + digest] = lease.record, lease.data
        roster.write(page.tx)
    _add_payloads(page.tx, leases)
    _drop(page, rows)


def _convert_shared_grants(page: Page, rows: list[Row]) -> None:
    leases = {}
    for grant, held, listed in _shared_rows(page.tx, rows, old.SHARED_GRANT_BODIES):
        assert held is not None
        holder = Holder(held.executor, held.started_ms, held.ttl_ms, held.runs_alone)
        roster = _roster(grant, b"", holder)
        for each in listed:
            lease = old.Leased(each.record, each.data, held.started_ms + held.ttl_ms)
            _add_lease(roster, each.identity, lease, each.terms.shard)
            leases[each.identity] = each.record, each.data
        roster.write(page.tx)
    _add_payloads(page.tx, leases)


def _shared_rows(
    tx: Transaction, lists: list[Row], bodies: bytes
) -> list[tuple[bytes, old.Holder | None, list[old.SharedItem]]]:
    """Remove them, and return each one's id, its holder and the items that it still has."""
    found = []
    values = tx.get_many([bodies + key[1:] for key, _ in lists], snapshot=True)
    for (key, tags), value in zip(lists, values, strict=True):
        body = old.decode_body(value or b"")
        found.append((key[1:], body.holder, body.listed(tags)))
        tx.clear(key)
        tx.clear(bodies + key[1:])
    return found


def _roster(grant: bytes, function: bytes, holder: Holder) -> Roster:
    """Format 2 gave one id to grants of many functions, which together might not fit a roster."""
    return Roster(grant + blake2b(function, digest_size=8).digest(), holder)


def _add_lease(roster: Roster, identity: bytes, lease: old.Leased, shard: str) -> None:
    record, item, holder = lease.record, lease.record.item, roster.holder
    assert item is not None and holder is not None
    scheduled = record.schedule.stamp if record.schedule else item.scheduled
    terms = Terms(lease.expires_ms, holder.ttl_ms, record.due_ms(item), scheduled, lease.alone)
    roster.terms[roster.add(identity)] = terms
    roster.tiers.append(tier_of(shard))


def _add_payloads(
    tx: Transaction, items: Mapping[bytes, tuple[Record, bytes | None]]
) -> dict[bytes, Copy]:
    """To their records, which may have changed since these were copied."""
    copies = read_copies(tx, list(items))
    for identity, (record, data) in items.items():
        copy = copies.setdefault(identity, Copy(record))
        copy.data = data if record.data_size <= INLINE_BYTES else None
        tx.set(layout.RECORDS + identity, pack(copy))
    return copies


def _convert_keys(page: Page, rows: list[Row]) -> None:
    """Each key gets a pointer for each priority, even if format 2 had parked it with none."""
    tx, queues = page.tx, _scopes(rows)
    infos = _old_infos(tx, [queue[: layout.FUNCTION_BYTES] for queue in queues])
    known = {node: info.priorities for node, info in infos.items()}
    priorities = {queue: known.get(queue[: layout.FUNCTION_BYTES], ()) for queue in queues}
    buckets = tx.get_many([layout.KEY_QUEUES + queue + layout.BUCKET for queue in queues])
    for (queue, heads), bucket in zip(_heads(tx, priorities).items(), buckets, strict=True):
        prefix = layout.KEY_QUEUES + queue
        tx.clear_range(prefix + old.LOAD, prefix + layout.ITEMS)
        for priority, due_ms in heads.items():
            tx.set(key_pointer(queue, priority, due_ms), b"")
        if heads:
            tx.set(prefix + layout.POINTER, pack(heads))
        if bucket:  # format 2 removed these by a pointer
            page.sweep_index.add(prefix, page.now_ms)


def _convert_functions(page: Page, rows: list[Row]) -> None:
    tx, nodes = page.tx, _scopes(rows)
    _convert_loads(tx, nodes)
    infos = _old_infos(tx, nodes)
    page.load_accounts(node[: layout.ACCOUNT_BYTES] for node in infos)
    heads = _heads(tx, {node: info.priorities for node, info in infos.items()})
    times = {node: list(own.values()) for node, own in heads.items()}
    spans = [key_pointers(x, each, b"", 1) for x in infos for each in (0, *infos[x].priorities)]
    for found in tx.scan_many(spans, snapshot=True):
        for key, _ in found:
            times[layout.function_of(key)].append(split_key_pointer(key)[0])
    keys = tx.scan_many([layout.under(layout.KEY_QUEUES + x, 1) for x in infos], snapshot=True)
    for (node, info), has_keys in zip(infos.items(), keys, strict=True):
        prefix, home = layout.FUNCTIONS + node, page.account(node[: layout.ACCOUNT_BYTES]).home
        tx.clear_range(prefix + old.POINTER_LEASE, prefix + layout.ITEMS)
        new = Info(info.name, bool(has_keys), info.priorities, info.copying)
        tx.set(prefix + layout.INFO, pack(new))
        if times[node]:
            pointer = pointer_key(home.at.shard if home else info.shard, min(times[node]), node)
            tx.set(pointer, pack(info.name))
            tx.set(prefix + layout.POINTER, pointer)


def _convert_accounts(page: Page, rows: list[Row]) -> None:
    tx, nodes = page.tx, _scopes(rows)
    _convert_loads(tx, nodes)
    page.load_accounts(nodes)
    for account in map(page.account, nodes):
        if (home := account.home) is None:
            continue
        follow_home(tx, None, home)
        filed, dead = layout.read_counters(account.fields.get(layout.BACKLOG), 2)
        booked = "" if home.vacated else home.at.shard
        if layout.BACKLOG in account.fields:
            tx.set(account.prefix + layout.BOOKED, booked.encode())
        add_to_shard(tx, booked, ShardTotals(filed, dead, int(not home.departed)))
        inherited = page.defaults.inherited(home.at.shard)
        limit = settings_in(account.fields.get(layout.SETTINGS), inherited).max_queued
        if limit and filed >= limit and not home.departed:
            tx.set(layout.FULL + account.id, pack((home.account, limit)))
        if home.unsettled:
            page.notify(account.id)  # the owner has a part in its move


def _convert_totals(page: Page, rows: list[Row]) -> None:
    """The owner counts what runs under a total limit, so only its throttle's state stays."""
    for key, _ in rows:
        if key[-1:] != layout.BUCKET:
            page.tx.clear(key)


def _restart_purges(page: Page, rows: list[Row]) -> None:
    """Items have changed places, and may lie behind where the clearing had come."""
    for key, _ in rows:
        page.tx.set(key, b"")


def _list_items(page: Page, rows: list[Row]) -> None:
    functions = list({layout.function_of(key): None for key, _ in rows})
    values = page.tx.get_many([layout.NAMES + node for node in functions], snapshot=True)
    names = {node: decode_name(x).function for node, x in zip(functions, values, strict=True) if x}
    catalog = Catalog(page.window_ms)
    for key, value in rows:
        catalog.add(names.get(layout.function_of(key), ""), key[1:], decode_copy(value).record)
    catalog.shelve(page.tx, page.now_ms)
    catalog.write(page.tx, page.now_ms)


def _drop(page: Page, rows: list[Row]) -> None:
    page.tx.clear_range(rows[0][0], layout.after(rows[-1][0]))


def _scopes(rows: list[Row]) -> list[bytes]:
    return list(dict.fromkeys(key[1 : 1 + layout.SCOPE_BYTES[key[:1]]] for key, _ in rows))


def _old_infos(tx: Transaction, functions: list[bytes]) -> dict[bytes, old.Info]:
    nodes = list(dict.fromkeys(functions))
    values = tx.get_many([layout.FUNCTIONS + node + layout.INFO for node in nodes], snapshot=True)
    return {node: old.decode_info(x) for node, x in zip(nodes, values, strict=True) if x}


def _heads(tx: Transaction, queues: dict[bytes, tuple[int, ...]]) -> dict[bytes, dict[int, int]]:
    """When each queue's first item is due, for priority 0 and each of those that it may have."""
    lines = [(queue, priority) for queue, others in queues.items() for priority in (0, *others)]
    spans = [line_span(queue, priority, b"", 1) for queue, priority in lines]
    heads: dict[bytes, dict[int, int]] = {queue: {} for queue in queues}
    for (queue, priority), rows in zip(lines, tx.scan_many(spans, snapshot=True), strict=True):
        for key, _ in rows:
            heads[queue][priority] = layout.time_at(key, len(key) - STAMP_BYTES - layout.TIME_BYTES)
    return heads


def _convert_loads(tx: Transaction, nodes: list[bytes]) -> None:
    """USAGE is the same field, without the count of running items."""
    keys = [layout.scope_prefix(node) + old.LOAD for node in nodes]
    for key, value in zip(keys, tx.get_many(keys, snapshot=True), strict=True):
        if value is not None:
            tx.set(key, value[8:].ljust(16, b"\0"))


def remove_general_rows(tx: Transaction) -> None:
    for prefix in old.GENERAL_ROWS:
        tx.clear_range(prefix, layout.end_of(prefix))


_UNUSED = (old.EXPIRIES, old.ENDINGS, old.CARRIED)
_REBUILT = (layout.POINTERS, layout.KEY_POINTERS, layout.FULL, layout.SHARD_TOTALS)
_LIST_BYTES = 300 * old.TAG_BYTES

# Their order is stored. Those that read a function's old `Info` come before its conversion.
STEPS = (
    *(Step("removing old indexes", space, _drop) for space in (*_UNUSED, *_REBUILT)),
    Step("converting records", layout.RECORDS, _convert_records),
    Step("converting the markers of moves", layout.NEW_MARKERS, _convert_records),
    Step("filing the inbox", old.INBOX, _file_inbox, most_rows=50, most_bytes=_LIST_BYTES),
    Step("converting leases", old.GRANTS, _convert_grants, most_rows=100, most_bytes=20_000),
    Step(
        "converting shared leases",
        old.SHARED_GRANTS,
        _convert_shared_grants,
        most_rows=50,
        most_bytes=_LIST_BYTES,
    ),
    Step("converting keys", layout.KEY_QUEUES, _convert_keys, by_scope=True),
    Step("converting functions", layout.FUNCTIONS, _convert_functions, by_scope=True),
    Step("converting accounts", layout.ACCOUNTS, _convert_accounts, by_scope=True),
    Step("converting total limits", layout.TOTAL_LIMITS, _convert_totals),
    Step("resuming purges", layout.PURGES, _restart_purges),
    Step("listing items for search", layout.RECORDS, _list_items),
)
