"""A key's list of its exclusive items: those that use debounce or singleton."""

from collections import OrderedDict
from typing import NamedTuple

import msgspec

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.schemas.messages import pack
from fairlane.schemas.records import ItemState, Rule

_MOST_LAST_ENDS = 10_000


class Exclusive(NamedTuple):
    id: str
    rule: Rule
    dead: bool


_decode = msgspec.msgpack.Decoder(dict[bytes, Exclusive]).decode


def entry_for(item_id: str, item: ItemState) -> Exclusive | None:
    """A dead letter holds no singleton's place, but a newer debounced item must find it."""
    if item.rule is None or (item.dead and item.rule != "debounce"):
        return None
    return Exclusive(item_id, item.rule, item.dead)


class LastEnds(OrderedDict[bytes, str]):
    """By key queue, the item whose lease ended last. A plain item leaves no such row in its key."""

    def note(self, queue: bytes, item_id: str) -> None:
        self[queue] = item_id
        self.move_to_end(queue)
        if len(self) > _MOST_LAST_ENDS:
            self.popitem(last=False)


class Exclusives:
    """One row, which follows from the items as they are placed. It is never copied or logged.

    It stays short, as each round that adds to it also drops the items that have lost.
    """

    def __init__(self, queue: bytes, value: bytes | None) -> None:
        self.listed = _decode(value) if value else {}  # by stamp
        self.joined: set[bytes] = set()  # listed since the key was last decided
        self.passing: dict[str, ItemState] = {}  # by id: cancelled, and listed for one decision
        self.contested = False  # whether it has to be decided again
        self._key = layout.KEY_QUEUES + queue + layout.INFO
        self._stored = dict(self.listed)

    @property
    def serial(self) -> bool:
        """Whether the key runs one item at a time."""
        return any(not each.dead for each in self.listed.values())

    def has(self, rule: Rule) -> bool:
        return any(each.rule == rule for each in self.listed.values())

    def add(self, item_id: str, item: ItemState) -> None:
        """For any item of the key that is placed."""
        if entry := entry_for(item_id, item):
            if item.stamp not in self.listed:
                self.joined.add(item.stamp)
            self.listed[item.stamp] = entry
            self.contested = True
        else:
            self.listed.pop(item.stamp, None)
            self.contested = self.contested or self.has("replace")

    def write(self, tx: Transaction) -> None:
        if self.listed == self._stored:
            return
        self._stored = dict(self.listed)
        if self.listed:
            tx.set(self._key, pack(self.listed))
        else:
            tx.clear(self._key)
