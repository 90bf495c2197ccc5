"""How a process learns, in one read, that what it knows of an account may be out of date.

One row holds a revision for each of 1,024 groups of accounts. A change of an account's home or
settings adds a random number to its group's. A revision is therefore never seen twice, even in a
database that has lost its data and been rebuilt.
"""

from random import Random

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Transaction

_GROUPS = 1024
_BYTES = 4
_WIDTH = _GROUPS * _BYTES

UNSET = bytes(_BYTES)


def of(row: bytes | None, node: bytes) -> bytes:
    """The revision of the account that `node` belongs to."""
    start = (node[0] << 2 | node[1] >> 6) * _BYTES
    return row[start : start + _BYTES] if row else UNSET


def guard(tx: Transaction, account: bytes) -> None:
    """Abort if this account is revised before the commit. Its group's other accounts may be."""
    tx.conflict(layout.ACCOUNTS + account + layout.REVISED)


def revise(tx: Transaction, accounts: list[bytes], rng: Random) -> None:
    delta = 0
    for account in accounts:
        tx.abort_readers(layout.ACCOUNTS + account + layout.REVISED)
        group = account[0] << 2 | account[1] >> 6
        delta |= rng.randrange(1, 1 << 8 * _BYTES - 1) << 8 * _BYTES * group
    tx.add(layout.REVISIONS, delta, _WIDTH)


def revise_all(tx: Transaction, rng: Random) -> bytes | None:
    """Give every group a first revision, and return the row."""
    tx.add(layout.REVISIONS, rng.getrandbits(8 * _WIDTH), _WIDTH)
    return tx.get(layout.REVISIONS, snapshot=True)
