"""Turning a partition's records into stamped events, in chunks that each suit one transaction."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from math import inf

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from fairlane.fdb_layer.moves.overtakers import check_past
from fairlane.ingest.log.seam import LogRecord
from fairlane.schemas.decoding import decode_json
from fairlane.schemas.errors import InvalidInput, NewerEvent
from fairlane.schemas.event_json import decode_enqueues, parse_event, split_record
from fairlane.schemas.events import LAST_MS, Enqueue, Event, Reschedule, due_ms
from fairlane.schemas.limits import MAX_RECORD_BYTES
from fairlane.schemas.messages import FORWARD_PREFIX, Forward, HeldEvent, Rejection
from fairlane.schemas.placement import check_assignment
from fairlane.schemas.routes import Assignment, Topic
from fairlane.schemas.stamps import Cursor, Stamped, record_stamp, stamp_ms
from fairlane.schemas.times import to_datetime

# In units of one small enqueue.
_CHUNK_WEIGHT = 1_000
_SMALL_CHUNK_WEIGHT = 100
_COMMAND_WEIGHT = 5
BYTES_PER_WEIGHT = 1_000

# A record this much older than an earlier one shows that the log's clock has been set back.
CLOCK_JUMP_MS = 1_000

_RECORD_BYTES = 150  # about what a record costs beside its value
_FIRST_BYTES = 1_000
_MAX_ARRAY = 1 << 24  # a stamp has three bytes for the place


@dataclass
class Chunk:
    end: Cursor = field(default_factory=Cursor)
    events: list[Stamped] = field(default_factory=list)
    places: list[tuple[int, int]] = field(default_factory=list)  # each event's offset and index
    newer: list[HeldEvent] = field(default_factory=list)
    rejections: list[Rejection] = field(default_factory=list)
    weight: int = 0
    tiers: Mapping[str, str] = field(default_factory=dict)  # named by events that these overtake


def record_size(record: LogRecord) -> int:
    return len(record.value or b"") + _RECORD_BYTES


def transaction_weight(small: bool) -> int:
    return min(_CHUNK_WEIGHT, _SMALL_CHUNK_WEIGHT) if small else _CHUNK_WEIGHT


@dataclass
class _Contents:
    events: Sequence[Enqueue | bytes | Raw]
    indexes: Sequence[int] = ()  # of those to read
    stamps: list[bytes] | None = None
    via: Assignment | None = None
    pasts: Mapping[int, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class Reader:
    topic: Topic
    partition: int
    id: bytes
    check: Callable[[Event], None] | None = None  # of the tiers and shards that an event names

    def chunks(
        self,
        records: Iterable[LogRecord],
        cursor: Cursor,
        only: Mapping[int, Sequence[int]] = {},
    ) -> Iterator[Chunk]:
        """All that lies at or after the cursor. Of a record in `only`, just those indexes."""
        chunk, time_ms, most = Chunk(cursor), cursor.time_ms, transaction_weight(small=False)
        for record in records:
            if record.offset < cursor.offset:
                continue
            time_ms = max(time_ms, record.time_ms)
            contents = self._open(chunk, record, only.get(record.offset))
            indexes = contents.indexes
            if cursor.index and record.offset == cursor.offset:
                indexes = [index for index in indexes if index >= cursor.index]
            left = iter(indexes)
            while (index := self._fill(chunk, record, time_ms, contents, left, most)) is not None:
                chunk.end = Cursor(record.offset, index, time_ms)
                yield chunk
                chunk, left = Chunk(), chain([index], left)
            chunk.end = Cursor(record.offset + 1, 0, time_ms)
        if chunk.end != cursor:
            yield chunk

    def some(self, parts: Iterable[tuple[LogRecord, int, Sequence[int]]]) -> Chunk:
        """One chunk of records, each given with its stamps' time and the indexes to read."""
        chunk = Chunk()
        for record, time_ms, indexes in parts:
            contents = self._open(chunk, record, indexes)
            self._fill(chunk, record, time_ms, contents, contents.indexes, inf)
        return chunk

    def _fill(
        self,
        chunk: Chunk,
        record: LogRecord,
        time_ms: int,
        contents: _Contents,
        indexes: Iterable[int],
        most: float,
    ) -> int | None:
        """Add events to the chunk. If it is full before they end, return the next one's index."""
        offset, prefix = record.offset, record_stamp(time_ms, self.id, record.offset)
        entries, stamps, via, check = contents.events, contents.stamps, contents.via, self.check
        set_back = not stamps and 0 < record.time_ms < time_ms - CLOCK_JUMP_MS
        bulk = self.topic.lane == "bulk"
        for index in indexes:
            if chunk.weight >= most:
                return index
            entry = entries[index]
            stamp = stamps[index] if stamps else prefix + index.to_bytes(3)
            try:
                event = entry if isinstance(entry, Enqueue) else parse_event(entry)
                if check and (type(event) is not Enqueue or event.tier is not None):
                    check(event)
            except InvalidInput as error:
                text = msgspec.json.encode(entry) if isinstance(entry, Enqueue) else bytes(entry)
                chunk.weight += 1 + len(text) // BYTES_PER_WEIGHT
                if isinstance(error, NewerEvent) and len(text) <= MAX_RECORD_BYTES:
                    chunk.newer.append(HeldEvent(stamp, text, bulk, via))
                else:
                    chunk.rejections.append(self.rejection(record, index, error, text))
                continue
            if type(event) is Enqueue:
                chunk.weight += 1 + len(event.data) // BYTES_PER_WEIGHT
            else:
                size = len(getattr(event, "data", b""))
                chunk.weight += _COMMAND_WEIGHT + size // BYTES_PER_WEIGHT
            if set_back:
                event = _timed_from(event, record.time_ms)
            chunk.events.append(Stamped(stamp, event, bulk, via))
            chunk.places.append((offset, index))
            if via:
                chunk.events[-1].past = contents.pasts.get(index)
        return None

    def rejection(
        self, record: LogRecord, index: int, error: Exception, text: bytes | None
    ) -> Rejection:
        first = (text or b"")[:_FIRST_BYTES].decode(errors="backslashreplace")
        place = (self.topic.lane, self.partition, record.offset, index, record.time_ms)
        return Rejection(*place, str(error), first)

    def _open(self, chunk: Chunk, record: LogRecord, only: Sequence[int] | None) -> _Contents:
        """A record that cannot be read has no events, and is rejected in the chunk."""
        if only is not None and not only:
            return _Contents([], only)
        value = record.value
        try:
            if value and value.startswith(FORWARD_PREFIX):
                contents = self._open_forward(value)
            else:
                contents = _Contents(_entries(value) if only is None else split_record(value))
            if len(contents.events) >= _MAX_ARRAY:
                raise InvalidInput(f"a record may hold at most {_MAX_ARRAY - 1} events")
        except InvalidInput as error:
            chunk.rejections.append(self.rejection(record, 0, error, value))
            chunk.weight += 1
            return _Contents([])
        contents.indexes = only or range(len(contents.events))
        return contents

    def _open_forward(self, value: bytes) -> _Contents:
        forward = decode_json(value, Forward)
        stamps = [each.stamp for each in forward.events]
        if forward.forward.database != self.topic.database:
            raise InvalidInput(f"a forward for another database is on `{self.topic.database}`")
        check_assignment(forward.forward)
        if any(stamp_ms(stamp) > LAST_MS for stamp in stamps):
            raise InvalidInput("a forward's stamp is out of range")
        pasts = {n: check_past(x.past) for n, x in enumerate(forward.events) if x.past}
        return _Contents([x.event for x in forward.events], (), stamps, forward.forward, pasts)


def _entries(value: bytes | None) -> Sequence[Enqueue | bytes | Raw]:
    try:
        return decode_enqueues(value or b"")
    except (ValueError, msgspec.MsgspecError, RecursionError):
        return split_record(value)


def _timed_from(event: Event, time_ms: int) -> Event:
    """Stamps never go back, so count a delay from the record's own time and not from its stamp.

    This depends only on the log, so a replay gives the same due time.
    """
    if isinstance(event, Enqueue) and event.debounce:
        return event  # it goes by stamps, and may have no `at`
    if isinstance(event, Enqueue | Reschedule) and event.at is None:
        return replace(event, at=to_datetime(min(LAST_MS, due_ms(event, time_ms))), delay=None)
    return event
