"""Changes that the log must hear of, written in the transaction that makes them."""

from msgspec import Raw

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Row, Transaction
from fairlane.schemas.messages import Ended, OutcomeMessage, pack
from fairlane.schemas.records import FunctionName, Record

_ROW_BYTES = layout.CHUNK_BYTES + 5_000
_NAME_BYTES = layout.TIME_BYTES + 8  # a time and a nonce


class Outbox:
    """Gathers one transaction's messages into as few rows as hold them."""

    def __init__(self) -> None:
        self._messages: list[bytes] = []

    def add(self, message: OutcomeMessage) -> None:
        self._messages.append(pack(message))

    def add_records(self, name: FunctionName, since: int, records: list[Record]) -> None:
        message = pack(Ended(name, since, records))
        if len(message) <= layout.CHUNK_BYTES:
            self._messages.append(message)
        else:
            self.add_records(name, since, records[::2])
            self.add_records(name, since, records[1::2])

    def write(self, tx: Transaction, name: bytes) -> None:
        rows: list[list[Raw]] = []
        size = layout.CHUNK_BYTES
        for message in self._messages:
            size += len(message)
            if size > layout.CHUNK_BYTES:
                rows.append([])
                size = len(message)
            rows[-1].append(Raw(message))
        for number, row in enumerate(rows):
            key, value = layout.OUTBOX + name + number.to_bytes(2), pack(row)
            # Only a message with a child's payload can need more than one.
            for chunk, start in enumerate(range(0, len(value), _ROW_BYTES)):
                tx.set(key + bytes([chunk] if chunk else []), value[start : start + _ROW_BYTES])


def name_after(last: bytes, name: bytes) -> bytes:
    """An owner's rows sort in the order of its rounds, whatever the clock does.

    So the log never has a round without those before it, on which a workflow's journal relies.
    """
    return name if name > last else (int.from_bytes(last) + 1).to_bytes(_NAME_BYTES)


def last_name(tx: Transaction) -> bytes:
    rows = tx.scan(layout.under(layout.OUTBOX, 1)._replace(reverse=True))
    return rows[0][0][len(layout.OUTBOX) :][:_NAME_BYTES] if rows else b""


def read_outbox(tx: Transaction, limit: int) -> list[Row]:
    """Each value is a list of messages. One that has several rows is all in the first."""
    rows = tx.scan(layout.under(layout.OUTBOX, limit), snapshot=True)
    if len(rows) == limit and len(rows[-1][1]) == _ROW_BYTES:
        last = rows[-1][0]
        whole = next(key for key, _ in rows if last.startswith(key))
        rows += tx.scan(layout.under(whole, 256, layout.after(last)), snapshot=True)
    first = 0
    for number, (key, value) in enumerate(rows):
        if number and key[:-1] == rows[first][0]:
            rows[first], rows[number] = (key[:-1], rows[first][1] + value), (key, pack([]))
        else:
            first = number
    return rows


def clear_outbox(tx: Transaction, rows: list[Row]) -> None:
    # Key by key: a slower writer's row may have landed among them.
    for key, _ in rows:
        tx.clear(key)
