"""The inbox's items in memory, by function and key, so that a lease need not search for them.

Like the due index it may be out of date. A claim takes only what the database still lists.
"""

from bisect import insort
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

from msgspec import Struct

from fairlane.dequeue.fairness.due_index import DueIndex
from fairlane.dequeue.fairness.keys import share_among_keys
from fairlane.dequeue.fairness.pool import Pick, database_of, place_of
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.inbox.rows import TAG_BYTES, SharedItem, tag_of
from fairlane.fdb_layer.queue.queue_claim import FRONT_CHILDREN, NEWEST_CHILDREN
from fairlane.fdb_layer.queue.visits import Candidate


class _Waiting(Struct, gc=False):
    """One function's items."""

    queues: dict[str | None, list[SharedItem]]  # by key; one that has had a turn goes to the back
    count: int = 0
    newest: tuple[str | None, ...] = ()  # the keys that came last


class InboxIndex:
    """Not safe to share between threads. It keeps the due index told of what it holds."""

    def __init__(self, due_index: DueIndex) -> None:
        # By database, row and tag. A row stays, even if empty, for as long as the database has it.
        self.rows: dict[str, dict[bytes, dict[bytes, SharedItem]]] = defaultdict(dict)
        self._waiting: dict[bytes, _Waiting] = {}  # by place
        self._due_index = due_index

    def put_back(self, database: str, entries: Iterable[SharedItem]) -> None:
        """Entries that a claim has not used. A row that has been forgotten is read again whole."""
        self.add(database, [entry for entry in entries if entry.row in self.rows[database]])

    def add(self, database: str, entries: Iterable[SharedItem]) -> None:
        rows, changed, suffix = self.rows[database], {}, place_of(database, b"")
        for entry in entries:
            row, tag = rows.setdefault(entry.row, {}), tag_of(entry.identity)
            if tag in row:
                continue
            row[tag] = entry
            place, key = entry.identity[: layout.FUNCTION_BYTES] + suffix, entry.item.key
            waiting = self._waiting.get(place)
            if waiting is None:
                waiting = self._waiting[place] = _Waiting({key: [entry]})
            elif key in waiting.queues:
                insort(waiting.queues[key], entry, key=_order)
            else:
                waiting.queues[key] = [entry]
                waiting.newest = (key, *waiting.newest[: NEWEST_CHILDREN - 1])
            waiting.count += 1
            changed[place] = entry
        for place, entry in changed.items():
            waiting = self._waiting[place]
            name, shard, oldest_ms = entry.name, entry.terms.shard, _oldest_ms(waiting)
            self._due_index.offer(database, place, name, shard, waiting.count, oldest_ms)

    def keep_only(self, database: str, lists: Mapping[bytes, bytes]) -> None:
        """Drop what the database no longer lists: it was leased elsewhere, changed or filed."""
        rows = self.rows[database]
        gone: dict[bytes, list[SharedItem]] = defaultdict(list)
        for row, entries in rows.items():
            listed = lists.get(row, b"")
            if len(listed) != TAG_BYTES * len(entries):
                for tag in [tag for tag in entries if tag not in listed]:
                    entry = entries.pop(tag)
                    gone[place_of(database, entry.function)].append(entry)
        self.rows[database] = {row: entries for row, entries in rows.items() if row in lists}
        for place, entries_gone in gone.items():
            waiting, ids = self._waiting[place], set(map(id, entries_gone))
            for key in {entry.item.key for entry in entries_gone}:
                waiting.queues[key] = [each for each in waiting.queues[key] if id(each) not in ids]
                if not waiting.queues[key]:
                    del waiting.queues[key]
            self._shrink(place, waiting, len(ids))

    def has(self, place: bytes) -> bool:
        return place in self._waiting

    def take(self, pick: Pick) -> tuple[list[SharedItem], Sequence[Candidate]]:
        """Remove a pick's items. Also returns the keys that it chose among, if it had to."""
        waiting = self._waiting[pick.leaf.id]
        if pick.items >= waiting.count or len(waiting.queues) == 1:
            return self.take_front(pick.leaf.id, pick.items), ()
        keys = _candidates(pick, waiting)
        shares = share_among_keys(pick.leaf, list(keys), pick.items, pick.oldest)
        counts = {key: shares[each.queue] for each, key in keys.items() if each.queue in shares}
        return self._remove(pick.leaf.id, waiting, counts), list(keys)

    def take_front(self, place: bytes, count: int) -> list[SharedItem]:
        """Remove up to `count` of a function's items, key after key."""
        waiting, counts = self._waiting[place], {}
        for key, queue in waiting.queues.items():
            counts[key] = min(count, len(queue))
            count -= counts[key]
            if count == 0:
                break
        return self._remove(place, waiting, counts)

    def _remove(
        self, place: bytes, waiting: _Waiting, counts: Mapping[str | None, int]
    ) -> list[SharedItem]:
        taken: list[SharedItem] = []
        for key, count in counts.items():
            queue = waiting.queues.pop(key)
            taken += queue[:count]
            if count < len(queue):
                del queue[:count]
                waiting.queues[key] = queue
        rows = self.rows[database_of(place)]
        for entry in taken:
            del rows[entry.row][tag_of(entry.identity)]
        self._shrink(place, waiting, len(taken))
        return taken

    def _shrink(self, place: bytes, waiting: _Waiting, count: int) -> None:
        waiting.count -= count
        if waiting.count:
            self._due_index.left(place, waiting.count, _oldest_ms(waiting))
        else:
            del self._waiting[place]
            self._due_index.left(place)


def _order(entry: SharedItem) -> tuple[int, bytes]:
    return entry.item.due_ms, entry.item.stamp


def _oldest_ms(waiting: _Waiting) -> int:
    """As for a stored pointer: of the items with no key, and of the key that is next."""
    first = next(iter(waiting.queues.values()))
    return min(first[0].item.due_ms, waiting.queues.get(None, first)[0].item.due_ms)


def _candidates(pick: Pick, waiting: _Waiting) -> dict[Candidate, str | None]:
    """The same queues that a claim would read: its own, the front, the newest, the favoured."""
    function, queues = pick.leaf.id[: layout.FUNCTION_BYTES], waiting.queues
    front = dict.fromkeys((None, *islice(queues, pick.items + FRONT_CHILDREN)), False)
    favoured = {pick.leaf.keys[queue].name: False for queue in pick.favoured}
    return {
        Candidate(
            function if key is None else layout.key_queue_id(function, key),
            queues[key][0].item.due_ms,
            len(queues[key]),
            1,
            newest,
            key in favoured,
        ): key
        for key, newest in (dict.fromkeys(waiting.newest, True) | front | favoured).items()
        if key in queues
    }
