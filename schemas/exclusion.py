"""Debounce and singleton: which of a key's items are dropped for which, as a pure decision.

An item that uses either is *exclusive*. While a key has one, it runs one item at a time.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from fairlane.schemas.history import Run
from fairlane.schemas.records import ItemState, Newest, Rule, SkipReason
from fairlane.schemas.stamps import STAMP_BYTES, stamp_ms


class Rival(NamedTuple):
    """An item of the key that has not ended, nor been asked to stop."""

    id: str
    item: ItemState
    running: bool = False
    new: bool = False  # an event has just queued it, and nothing has been decided for it yet


class Former(NamedTuple):
    """An item of the key that has completed or died."""

    id: str
    runs: Sequence[Run]

    def held_key_against(self, item: ItemState) -> bool:
        """Whether it was running when the other was sent. A redrive is not a sending."""
        sent_ms = stamp_ms(item.stamp)
        return not item.revision and any(x.started_ms <= sent_ms < x.ended_ms for x in self.runs)


class Drop(NamedTuple):
    rival: Rival
    reason: SkipReason
    by: str


@dataclass
class Decision:
    drops: list[Drop] = field(default_factory=list)
    newest: dict[Rule, Newest] = field(default_factory=dict)  # where that has changed
    hastened: Rival | None = None  # a debounced item whose `max_delay` now counts from earlier
    admitted: Rival | None = None  # a new item with `singleton="skip"` that found its key free


def decide(
    rivals: Sequence[Rival], newest: Mapping[Rule, Newest], former: Sequence[Former] = ()
) -> Decision:
    """`newest` is the last item that the key has taken under each rule, ended or not.

    Debounce and `replace` go by stamps, so the order in which events arrive does not matter.
    `skip` goes by what the key has at this moment, and what it ran when the item was sent.
    """
    decision = Decision()
    left = {each.id: each for each in sorted(rivals, key=lambda each: each.item.stamp)}

    def winner(rule: Rule) -> Newest | None:
        last = next((each for each in reversed(left.values()) if each.item.rule == rule), None)
        if last and (rule not in newest or last.item.stamp > newest[rule].stamp):
            decision.newest[rule] = Newest(last.item.stamp, last.id)
        return decision.newest.get(rule) or newest.get(rule)

    def drop(losers: list[Rival], reason: SkipReason, by: str) -> None:
        decision.drops += [Drop(left.pop(each.id), reason, by) for each in losers if each.id != by]

    if last := winner("debounce"):
        # Dead letters too: a redrive would run their data after the newer data.
        waiting = [x for x in left.values() if x.item.rule == "debounce" and not x.running]
        drop(waiting, "debounce", last.id)
        decision.hastened = _hastened(waiting, last.id)
    if last := winner("replace"):
        older = [x for x in left.values() if x.item.stamp < last.stamp and not x.item.dead]
        losers = [x for x in older if last.id in left or x.item.rule == "replace"]
        drop(losers, "singleton", last.id)
    for each in [each for each in left.values() if each.new and each.item.rule == "skip"]:
        holders = [other.id for other in left.values() if _shuts_out(other, each)]
        holders += [x.id for x in former if x.id != each.id and x.held_key_against(each.item)]
        if holders:
            drop([each], "singleton", holders[0])
        else:
            decision.admitted = each
            decision.newest["skip"] = Newest(_later(each.item.stamp, newest.get("skip")), each.id)
    return decision


def _shuts_out(other: Rival, newcomer: Rival) -> bool:
    """An item that came after it does so only if that one is exclusive, and has been let in."""
    earlier = other.item.stamp < newcomer.item.stamp
    return not other.item.dead and (earlier or (other.item.rule is not None and not other.new))


def _later(stamp: bytes, last: Newest | None) -> bytes:
    """A late or redriven item can be let in after one with a higher stamp, and must outrank it."""
    return max(stamp, (int.from_bytes(last.stamp) + 1).to_bytes(STAMP_BYTES)) if last else stamp


def _hastened(waiting: Sequence[Rival], last: str) -> Rival | None:
    """`max_delay` counts from the first of the items that have had no run."""
    unstarted = {each.id: each for each in waiting if each.item.revision == 0}
    if last not in unstarted:
        return None
    item = unstarted[last].item
    first_ms = min(each.item.first_ms for each in unstarted.values())
    if not (item.options and item.options.max_delay_ms) or first_ms == item.first_ms:
        return None
    due_ms = min(item.due_ms, first_ms + item.options.max_delay_ms)
    options = replace(item.options, first_ms=first_ms)
    return unstarted[last]._replace(item=replace(item, due_ms=due_ms, options=options))
