"""The signal that wakes scanners when there may be something new to lease."""

from collections.abc import Mapping

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Transaction


def send(tx: Transaction, nonce: bytes) -> None:
    tx.add(layout.WORK_SIGNAL, 1)


def state_in(general: Mapping[bytes, bytes]) -> bytes | None:
    """From the rows of `layout.GENERAL`: a value that changes with each signal."""
    return general.get(layout.WORK_SIGNAL)
