"""The part of a move's batch that carries running leases. They go ahead of all waiting items."""

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.fdb_layer.queues import decode_name, queue_id
from fairlane.fdb_layer.records import decode_copy, fill_payloads
from fairlane.fdb_layer.settings import fields_in, rules_of, scope_span
from fairlane.schemas.messages import PART_FUNCTIONS, MoveBatch, Part, pack

_BATCH_LEASES = 500


def has_leases(tx: Transaction, account: bytes, begin: bytes = b"") -> bool:
    return bool(tx.scan(layout.under(layout.MOVED_LEASES + account, 1, begin), snapshot=True))


def pack_leases(tx: Transaction, account: bytes, batch: MoveBatch, room: int) -> tuple[bytes, int]:
    """With the settings that they run under. Returns the key after the last, and the room left."""
    rows = tx.scan(layout.under(layout.MOVED_LEASES + account, _BATCH_LEASES), snapshot=True)
    values = tx.get_many([layout.RECORDS + key[1:] for key, _ in rows], snapshot=True)
    leases = [
        (key, terms, value, decode_copy(value))
        for (key, terms), value in zip(rows, values, strict=True)
        if value
    ]
    functions = list({layout.function_of(key): None for key, _ in rows})[:PART_FUNCTIONS]
    names = tx.get_many([layout.NAMES + node for node in functions], snapshot=True)
    parts = {x: Part(decode_name(name or b"")) for x, name in zip(functions, names, strict=True)}
    scopes = {
        key: (function, queue_id(function, copy.record.item))
        for key, _, _, copy in leases
        if copy.record.item and (function := layout.function_of(key)) in parts
    }
    nodes = list({node: None for own in scopes.values() for node in own})
    pages = tx.scan_many(list(map(scope_span, nodes)), snapshot=True)
    unsent = {x: rules_of(x, fields_in(x, page)) for x, page in zip(nodes, pages, strict=True)}
    end = b""
    for key, terms, value, copy in leases:
        if (part := parts.get(layout.function_of(key))) is None:
            break
        rules = [unsent.pop(node) for node in scopes.get(key, ()) if node in unsent]
        rules = [each for each in rules if each.configured or each.bucket]
        size = len(key + terms + value + pack(rules)) + copy.record.data_size * (copy.data is None)
        if size > room:
            break
        room -= size
        part.rules += rules
        part.copies.append(copy)
        batch.leases[key[1:]], end = terms, layout.after(key)
    batch.leased = [part for part in parts.values() if part.copies]
    fill_payloads(tx, ((node, copy) for node, part in parts.items() for copy in part.copies))
    return end, room
