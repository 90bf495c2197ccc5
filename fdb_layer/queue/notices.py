"""How scanners learn that an account they skip has room again, or has new settings.

Pointers stay in place while their account is full or paused, so no pointer announces the change.
Instead one row holds two counters for each of 256 groups of accounts, bumped without conflict.
"""

from collections.abc import Callable

WIDTH = 1024

_SETTINGS_START = 512


def freed(account: bytes) -> int:
    """What to add to the row when the account may have room again."""
    return 1 << (16 * account[0])


def reconfigured(account: bytes) -> int:
    """What to add when the weight of the account or one of its environments has changed.

    Scanners then read the weights of all the group's due accounts, so no other setting does this.
    """
    return freed(account) | freed(account) << (8 * _SETTINGS_START)


def for_all(notice: Callable[[bytes], int]) -> int:
    """What to add when `freed` or `reconfigured` is true of every account."""
    return sum(notice(bytes([group])) for group in range(256))


def freed_since(earlier: bytes, later: bytes, account: bytes) -> bool:
    return _risen(earlier, later, 2 * account[0])


def reconfigured_since(earlier: bytes, later: bytes) -> set[int]:
    """The groups, each the first byte of its accounts' ids, in which weights have changed."""
    if earlier[_SETTINGS_START:] == later[_SETTINGS_START:]:
        return set()
    return {group for group in range(256) if _risen(earlier, later, _SETTINGS_START + 2 * group)}


def _risen(earlier: bytes, later: bytes, start: int) -> bool:
    before, now = (int.from_bytes(row[start : start + 2], "little") for row in (earlier, later))
    return 0 < (now - before) % 65536 < 32768
