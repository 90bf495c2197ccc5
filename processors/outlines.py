"""A quick look at records, to learn whose events they hold and who floods, without parsing them."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Raw, Struct

from fairlane.ingest.log.seam import LogRecord
from fairlane.processors.reading import BYTES_PER_WEIGHT, record_size
from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.event_json import split_record
from fairlane.schemas.limits import MAX_NAME_BYTES
from fairlane.schemas.messages import FORWARD_PREFIX
from fairlane.schemas.stamps import Cursor

# Accounts are weighed in batches of this size, so that a long backlog makes no small one a flood.
_BATCH_BYTES = 256 << 10
# An account with more than this in one batch is a flood. A small event weighs 1.
FLOOD_WEIGHT = 32
# Unless the whole batch is within this many times that, and so little more work than one turn.
_LIGHT_FLOODS = 4
# A small turn has room for five large payloads, up to the bytes of one largest. Otherwise each
# 100 kB would take a transaction and a round to itself.
_LARGE_WEIGHT = 20

# These act by their stamps, whenever they are applied. The rest keep the log's order: enqueues for
# `ordered` keys, a redrive and a discard since the first one wins, and a move.
COMMANDS = (
    *("configure", "purge", "erase"),
    *("cancel", "cancel_group", "reschedule"),
    *("schedule", "unschedule"),
)

# These start nothing, and nor does a pause. So they may also pass their account's other commands.
_STOPS = ("purge", "erase", "cancel", "cancel_group", "unschedule")

_UNREADABLE = (ValueError, msgspec.MsgspecError, RecursionError)


class _Event(Struct, gc=False):
    """As much of an event, valid or not, as says whose it is and what it weighs."""

    account: str = ""
    data: Raw = Raw()
    type: Any = "enqueue"
    tier: Any = None
    paused: Any = None

    @property
    def stops(self) -> bool:
        return self.type in _STOPS or (self.type == "configure" and self.paused is True)


class _Forwarded(Struct, gc=False):
    event: _Event


class _Forward(Struct):
    events: list[_Forwarded]


_decode_events = msgspec.json.Decoder(list[_Event] | _Event).decode
_decode_event = msgspec.json.Decoder(_Event).decode
_decode_forward = msgspec.json.Decoder(_Forward).decode


class Outline:
    """One record, which lies between the cursors `start` and `end`."""

    __slots__ = ("end", "events", "indexes", "record", "start")

    def __init__(self, record: LogRecord, start: Cursor) -> None:
        self.record = record
        self.start = start
        self.end = Cursor(record.offset + 1, 0, max(start.time_ms, record.time_ms))
        self.events = _events_in(record.value or b"")
        self.indexes: dict[str, list[int]] = defaultdict(list)  # by account, from `start` on
        for index, event in enumerate(self.events[start.index :], start.index):
            self.indexes[event.account].append(index)

    def weight(self, index: int, small_turn: bool) -> int:
        weight = len(self.events[index].data) // BYTES_PER_WEIGHT
        if small_turn and weight > _LARGE_WEIGHT:
            weight = max(_LARGE_WEIGHT, weight // 5)
        return 1 + weight

    def weights(self) -> dict[str, int]:
        weights = {account: len(own) for account, own in self.indexes.items()}
        for event in self.events[self.start.index :]:
            if len(event.data) >= BYTES_PER_WEIGHT:
                weights[event.account] += len(event.data) // BYTES_PER_WEIGHT
        return weights


def outline(records: Iterable[LogRecord], cursor: Cursor) -> Iterator[Outline]:
    for record in records:
        yield (each := Outline(record, cursor))
        cursor = each.end


def in_batches(outlines: Iterable[Outline]) -> list[list[Outline]]:
    batches: list[list[Outline]] = []
    room = 0
    for each in outlines:
        size = record_size(each.record)
        if size > room:
            batches.append([])
            room = _BATCH_BYTES
        batches[-1].append(each)
        room -= size
    return batches


class Batch:
    """Says which events of some consecutive records give way to the others."""

    def __init__(self, outlines: Sequence[Outline]) -> None:
        self.weights = {each: each.weights() for each in outlines}
        totals: dict[str, int] = defaultdict(int)
        for weights in self.weights.values():
            for account, weight in weights.items():
                totals[account] += weight
        # Records of over half a batch come one at a time, however many of them follow.
        half_full = sum(record_size(each.record) for each in outlines) > _BATCH_BYTES // 2
        heavy = half_full or sum(totals.values()) > _light_weight()
        self._floods = {x for x, weight in totals.items() if weight > FLOOD_WEIGHT and heavy}
        self._commands = {
            each: [index for index, event in enumerate(each.events) if event.type != "enqueue"]
            for each in outlines
        }
        self._kinds = Counter(
            (event.account, event.type)
            for each, indexes in self._commands.items()
            for index in indexes
            if (event := each.events[index]).type in COMMANDS
        )

    def giving_way(self, each: Outline, behind: Container[str]) -> tuple[list[str], bool]:
        """The record's accounts that flood or are behind, and whether it is *wide*.

        A wide record is heavy even without them. It is a flood of all its accounts together.
        """
        weights = self.weights[each]
        accounts = [x for x in weights if x in behind or x in self._floods]
        wide = sum(weights.values()) - sum(map(weights.__getitem__, accounts)) > _light_weight()
        # The others' events are rejected, or name no account.
        named = (
            x for x in (weights if wide else accounts) if 0 < len(x.encode()) <= MAX_NAME_BYTES
        )
        return list(named), wide

    def commands(self, each: Outline) -> list[int]:
        return [index for index in self._commands[each] if index >= each.start.index]

    def overtaking(self, each: Outline) -> set[int]:
        """The record's commands that may pass enqueues. A flood of commands waits as any does."""
        kinds = {
            index: (event.account, event.type)
            for index in self.commands(each)
            if (event := each.events[index]).type in COMMANDS
        }
        few = {index for index, kind in kinds.items() if self._kinds[kind] <= FLOOD_WEIGHT}
        return few if len(few) <= _light_weight() else set()


def accounts_in(record: LogRecord) -> set[str]:
    return {event.account for event in _events_in(record.value or b"")}


def _light_weight() -> int:
    return _LIGHT_FLOODS * FLOOD_WEIGHT


def _events_in(value: bytes) -> list[_Event]:
    """In the order in which `Reader` numbers them. What names no account has the empty name."""
    try:
        if value.startswith(FORWARD_PREFIX):
            return [each.event for each in _decode_forward(value).events]
        found = _decode_events(value)
        return found if isinstance(found, list) else [found]
    except _UNREADABLE:
        pass
    try:
        return [_event_of(text) for text in split_record(value)]
    except InvalidInput:
        return []


def _event_of(text: bytes | Raw) -> _Event:
    try:
        return _decode_event(text)
    except _UNREADABLE:
        return _Event()
