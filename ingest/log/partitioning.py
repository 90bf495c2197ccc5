"""Which partition an account's events go to."""

import struct
from functools import lru_cache

_MULTIPLIER = 0x5BD1E995
_SEED = 0x9747B28C
_MASK = 0xFFFFFFFF


@lru_cache(maxsize=65_536)
def partition_of(key: str, partitions: int) -> int:
    """The choice that Kafka's Java producer makes for this key."""
    return (_murmur2(key) & 0x7FFFFFFF) % partitions


def _murmur2(key: str) -> int:
    data = key.encode()
    words, spare = divmod(len(data), 4)
    state = _SEED ^ len(data)
    for word in struct.unpack_from(f"<{words}I", data):
        word = word * _MULTIPLIER & _MASK
        state = (state * _MULTIPLIER ^ (word ^ word >> 24) * _MULTIPLIER) & _MASK
    if spare:
        state = (state ^ int.from_bytes(data[-spare:], "little")) * _MULTIPLIER & _MASK
    state = (state ^ state >> 13) * _MULTIPLIER & _MASK
    return state ^ state >> 15
