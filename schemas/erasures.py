"""How epochs tell an erased account from a later one of the same name.

After an erase, the name's epochs start again from a base that is the erase's time, shifted. So a
home, a move's batch, an outcome or a snapshot's part with a lower epoch is of the erased account,
and a higher epoch tells a database of an erase that it has yet to read.
"""

from fairlane.schemas.stamps import STAMP_BYTES, stamp_ms

_MOVE_BITS = 20
_LEAST_BASE = 1 << 31  # a name that was never erased has lower epochs
_LAST_BASE = (1 << 63) - (1 << _MOVE_BITS)


def base_after(erased: bytes) -> int:
    """The base that follows the erase with this stamp; 0 for none."""
    return min(_LAST_BASE, max(_LEAST_BASE, stamp_ms(erased) << _MOVE_BITS)) if erased else 0


def base_of(epoch: int) -> int:
    return epoch >> _MOVE_BITS << _MOVE_BITS if epoch >= _LEAST_BASE else 0


def counted_epoch(epoch: int) -> int:
    """1 for an account's first place, and one more for each move."""
    return epoch - base_of(epoch)


def erasure_before(epoch: int) -> bytes:
    """The earliest stamp that the erase before this epoch can have; nothing if there was none."""
    time_ms = base_of(epoch) >> _MOVE_BITS
    return time_ms.to_bytes(6).ljust(STAMP_BYTES, b"\0") if time_ms else b""
