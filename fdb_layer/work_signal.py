"""The signal that wakes scanners when there may be something new to lease.

Most transactions send it, so it is spread over several keys. Each is a watch for every scanner to
keep, which is why there are no more.
"""

from collections.abc import Mapping

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Transaction

KEYS = [layout.WORK_SIGNAL + b"%d" % number for number in range(4)]

State = dict[bytes, bytes | None]


def send(tx: Transaction, nonce: bytes) -> None:
    tx.add(KEYS[nonce[0] % len(KEYS)], 1)


def state_in(general: Mapping[bytes, bytes]) -> State:
    """From the rows of `layout.GENERAL`: a value that changes with each signal."""
    return {key: general.get(key) for key in KEYS}
