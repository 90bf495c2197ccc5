"""Which arrivals' new items may be out of date, because the owner has come to their records first.

A processor creates a record that it finds absent, and lists the item in an arrival. Before that
is applied the owner may change the record, as for a cancel that lies ahead of it; or it may
write one of its own, having also found none. Such an item must be merged, and not just queued.
"""


class Unsure:
    def __init__(self) -> None:
        self._uncommitted: set[bytes] = set()  # of this round; a processor cannot see them yet
        self._recent: set[bytes] = set()
        self._earlier: set[bytes] = set()
        self._until: int | None = None  # no arrival from this sequence number on has one of those
        self.sequence = 0  # all arrivals below this number have been applied
        self.all = True  # an earlier owner may have changed any

    def __contains__(self, identity: bytes) -> bool:
        return (
            identity in self._uncommitted or identity in self._recent or identity in self._earlier
        )

    def __bool__(self) -> bool:
        return bool(self._uncommitted or self._recent or self._earlier)

    def add(self, identity: bytes) -> None:
        self._uncommitted.add(identity)

    def begin_round(self) -> None:
        self._recent |= self._uncommitted
        self._uncommitted.clear()

    def read(self, sequence: int) -> None:
        """The arrivals have been read, since the last commit, and had reached this number."""
        if self._until is None:
            self._earlier, self._recent, self._until = self._recent, set(), sequence

    def applied(self, sequence: int) -> None:
        self.sequence = sequence
        if self._until is not None and sequence >= self._until:
            self._earlier, self._until, self.all = set(), None, False
