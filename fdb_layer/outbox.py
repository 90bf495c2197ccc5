"""Changes that the log must hear of, written in the transaction that makes them."""

from msgspec import Raw

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Row, Transaction
from fairlane.schemas.messages import Ended, OutcomeMessage, pack
from fairlane.schemas.records import FunctionName, Record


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
            tx.set(layout.OUTBOX + name + number.to_bytes(2), pack(row))


def read_outbox(tx: Transaction, limit: int) -> list[Row]:
    return tx.scan(layout.under(layout.OUTBOX, limit), snapshot=True)


def clear_outbox(tx: Transaction, rows: list[Row]) -> None:
    # Key by key: a slower writer's row may have landed among them.
    for key, _ in rows:
        tx.clear(key)
