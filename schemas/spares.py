"""A *spare* is a duplicate enqueue, kept while a cancel of the item that it met may arrive."""

from msgspec import Struct


class Spare(Struct, frozen=True, array_like=True, order=True, gc=False):
    """One piece of it, as a marker holds it. Of two, the later enqueue's is kept."""

    stamp: bytes
    met_ms: int  # the time of the item that it met
    until_ms: int  # a later cancel would cover it too
    id: str
    pieces: int
    piece: bytes  # of its packed `Copy`
