"""Which functions' `ordered` keys wait for an earlier event. The owner writes it, for `explain`."""

import msgspec
from msgspec import Struct

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.schemas.messages import pack


class OrderWait(Struct, frozen=True, array_like=True, order=True):
    stamp: bytes  # later items wait
    database: str  # that has yet to apply the event; empty if the log cannot be read


_decode = msgspec.msgpack.Decoder(OrderWait).decode


def read_order_wait(tx: Transaction, function: bytes) -> OrderWait | None:
    value = tx.get(layout.ORDER_WAITS + function, snapshot=True)
    return _decode(value) if value else None


def write_order_wait(tx: Transaction, function: bytes, wait: OrderWait | None) -> None:
    if wait:
        tx.set(layout.ORDER_WAITS + function, pack(wait))
    else:
        tx.clear(layout.ORDER_WAITS + function)
