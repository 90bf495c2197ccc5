"""Turning a partition's records into stamped events, in chunks that each suit one transaction."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import msgspec
from msgspec import Raw
from msgspec.structs import replace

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

# In units of one small event. Each queue that a transaction touches costs as much as several.
_CHUNK_WEIGHT = 1_500
_SMALL_CHUNK_WEIGHT = 200
_QUEUE_WEIGHT = 5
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


def record_size(record: LogRecord) -> int:
    return len(record.value or b"") + _RECORD_BYTES


def transaction_weight(small: bool) -> int:
    return min(_CHUNK_WEIGHT, _SMALL_CHUNK_WEIGHT) if small else _CHUNK_WEIGHT


@dataclass
class _Contents:
    events: Sequence[Enqueue | bytes | Raw]
    stamps: list[bytes] | None = None
    via: Assignment | None = None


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
        small: bool = False,
        only: Mapping[int, Container[int]] | None = None,
    ) -> Iterator[Chunk]:
        """All that lies at or after the cursor. Of a record in `only`, just those indexes."""
        chunk, weight, time_ms = Chunk(cursor), 0, cursor.time_ms
        queues: set[tuple[str, str, str | None]] = set()
        most = transaction_weight(small)
        bulk = self.topic.lane == "bulk"
        for record in records:
            if record.offset < cursor.offset:
                continue
            time_ms = max(time_ms, record.time_ms)
            prefix = record_stamp(time_ms, self.id, record.offset)
            try:
                contents = self._open(record.value)
            except InvalidInput as error:
                chunk.rejections.append(self.rejection(record, 0, error, record.value))
                contents = _Contents([])
                weight += 1
            stamps, via = contents.stamps, contents.via
            set_back = not stamps and 0 < record.time_ms < time_ms - CLOCK_JUMP_MS
            start = cursor.index if record.offset == cursor.offset else 0
            wanted = only.get(record.offset) if only else None
            for index, entry in enumerate(contents.events[start:], start):
                if wanted is not None and index not in wanted:
                    continue
                if weight >= most:
                    chunk.end, chunk.weight = Cursor(record.offset, index, time_ms), weight
                    yield chunk
                    chunk, weight, queues = Chunk(), 0, set()
                stamp = stamps[index] if stamps else prefix + index.to_bytes(3)
                weight += 1
                try:
                    event = entry if isinstance(entry, Enqueue) else parse_event(entry)
                    if isinstance(event, Enqueue):
                        weight += len(event.data) // BYTES_PER_WEIGHT
                        queue = (event.account, event.function, event.key)
                        if queue not in queues:
                            queues.add(queue)
                            weight += _QUEUE_WEIGHT
                    else:
                        weight += (
                            _QUEUE_WEIGHT + len(getattr(event, "data", b"")) // BYTES_PER_WEIGHT
                        )
                    if self.check:
                        self.check(event)
                    if set_back:
                        event = _timed_from(event, record.time_ms)
                    chunk.events.append(Stamped(stamp, event, bulk, via))
                    chunk.places.append((record.offset, index))
                except InvalidInput as error:
                    text = (
                        msgspec.json.encode(entry) if isinstance(entry, Enqueue) else bytes(entry)
                    )
                    if isinstance(error, NewerEvent) and len(text) <= MAX_RECORD_BYTES:
                        weight += len(text) // BYTES_PER_WEIGHT
                        chunk.newer.append(HeldEvent(stamp, text, bulk, via))
                    else:
                        chunk.rejections.append(self.rejection(record, index, error, text))
            chunk.end, chunk.weight = Cursor(record.offset + 1, 0, time_ms), weight
        if chunk.end != cursor:
            yield chunk

    def rejection(
        self, record: LogRecord, index: int, error: Exception, text: bytes | None
    ) -> Rejection:
        first = (text or b"")[:_FIRST_BYTES].decode(errors="backslashreplace")
        place = (self.topic.lane, self.partition, record.offset, index, record.time_ms)
        return Rejection(*place, str(error), first)

    def _open(self, value: bytes | None) -> _Contents:
        if value and value.startswith(FORWARD_PREFIX):
            forward = decode_json(value, Forward)
            stamps = [each.stamp for each in forward.events]
            if forward.forward.database != self.topic.database:
                raise InvalidInput(f"a forward for another database is on `{self.topic.database}`")
            check_assignment(forward.forward)
            if any(stamp_ms(stamp) > LAST_MS for stamp in stamps):
                raise InvalidInput("a forward's stamp is out of range")
            return _Contents([each.event for each in forward.events], stamps, forward.forward)
        events: Sequence[Enqueue | bytes | Raw]
        try:
            events = decode_enqueues(value or b"")
        except (ValueError, msgspec.MsgspecError, RecursionError):
            events = split_record(value)
        if len(events) >= _MAX_ARRAY:
            raise InvalidInput(f"a record may hold at most {_MAX_ARRAY - 1} events")
        return _Contents(events)


def _timed_from(event: Event, time_ms: int) -> Event:
    """Stamps never go back, so count a delay from the record's own time and not from its stamp.

    This depends only on the log, so a replay gives the same due time.
    """
    if isinstance(event, Enqueue) and event.debounce:
        return event  # it goes by stamps, and may have no `at`
    if isinstance(event, Enqueue | Reschedule) and event.at is None:
        return replace(event, at=to_datetime(min(LAST_MS, due_ms(event, time_ms))), delay=None)
    return event
