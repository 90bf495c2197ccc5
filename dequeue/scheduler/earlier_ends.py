"""The last items that ended before this owner began, for `skip` singletons that were sent then.

A plain item leaves no row in its key, so they are found through the search index.
"""

from collections import defaultdict
from collections.abc import Mapping
from heapq import nlargest
from itertools import chain, islice

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.fdb_layer.records import read_copies
from fairlane.fdb_layer.search.shelves import PLACE_BYTES, read_listed, read_shelves
from fairlane.fdb_layer.search.trie import Reads
from fairlane.schemas.events import LAST_MS

_MOST_ENDS = 10_000
_STATES = ("completed", "dead")
_TIME = layout.TIME_BYTES


class EarlierEnds:
    """It reads the index once, and each record at most once."""

    def __init__(self) -> None:
        self._unread: dict[bytes, list[bytes]] | None = None  # places by function, the latest last
        self._ends: dict[bytes, list[tuple[int, str]]] = defaultdict(list)  # by key queue

    def read(self, tx: Transaction, sent: Mapping[bytes, int]) -> None:
        """For each key queue, its function's items that ended after that time."""
        if not sent:
            return
        if self._unread is None:
            self._unread = defaultdict(list)
            for place in reversed(_last_places(tx)):
                self._unread[place[_TIME:][: layout.FUNCTION_BYTES]].append(place)
        ended: dict[bytes, int] = {}
        for queue, sent_ms in sent.items():
            places = self._unread.get(queue[: layout.FUNCTION_BYTES])
            while places and (at_ms := layout.time_at(places[-1], 0)) > sent_ms:
                ended.setdefault(places.pop()[_TIME:], at_ms)
        for identity, copy in read_copies(tx, list(ended)).items():
            if (history := copy.record.own_history) and history.key:
                queue = layout.key_queue_id(identity[: layout.FUNCTION_BYTES], history.key)
                self._ends[queue].append((ended[identity], copy.record.id))

    def holder(self, queue: bytes, sent_ms: int) -> str | None:
        """The key's first item to end after that time."""
        later = (each for each in self._ends.get(queue, ()) if each[0] > sent_ms)
        return min(later, default=(0, None))[1]


def _last_places(tx: Transaction) -> list[bytes]:
    listed, reads = read_listed(tx)[0], Reads(tx)
    entries = [each for state in _STATES for each in listed[state]]
    for shelf in read_shelves(tx):
        if shelf.state in _STATES:
            pages = shelf.entries.descending(reads, b"", layout.time(LAST_MS))
            entries += islice(chain.from_iterable(pages), _MOST_ENDS)
    return nlargest(_MOST_ENDS, {each[:PLACE_BYTES] for each in entries})
