"""The one apply routine. A batch and the partition's next offset commit together."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.fdb_layer.meta import (
    decode_cursor,
    read_cursor,
    read_cursors,
    require_ready,
    write_cursor,
)
from fairlane.fdb_layer.moves import destination
from fairlane.fdb_layer.queue import held
from fairlane.fdb_layer.queue.intake import Routing, take_in
from fairlane.ingest.log.seam import Entry, LogRecord
from fairlane.processors.backend import Backend
from fairlane.processors.fences import FenceWatch
from fairlane.processors.forwarding import Forwarder
from fairlane.processors.holding import HeldEventApplier
from fairlane.processors.outcomes import publish_outbox
from fairlane.processors.reading import Chunk, Reader, transaction_weight
from fairlane.processors.targets import TargetCheck
from fairlane.schemas.errors import InvalidInput, Unavailable
from fairlane.schemas.messages import Fence, MoveBatch, MoveMessage, Receipt, pack
from fairlane.schemas.placement import read_move_message
from fairlane.schemas.routes import Topic
from fairlane.schemas.stamps import Cursor, partition_id

# A database serves reads in turn, so each read of a small batch waits for those of a bulk one.
# While there is other traffic, bulk batches are therefore small.
_URGENT_MS = 2_000


class _Overtaken(Exception):
    """The stored cursor is not the one that the batch was read from."""


class _Step(NamedTuple):
    """One partition's part in a transaction."""

    reader: Reader
    start: Cursor
    chunk: Chunk


class Processor:
    """Applies one database's topics. Implements `workers.Applier`."""

    def __init__(self, backend: Backend, database: str) -> None:
        self.database = database
        self._backend = backend
        self._database = backend.databases[database]
        self._forwarder = Forwarder(backend, self._database)
        self.counts = self._forwarder.counts
        self._held_events = HeldEventApplier(self._database, self._forwarder)
        self._places: dict[tuple[Topic, int], tuple[Reader, Cursor]] = {}
        self._furthest: Counter[bytes] = Counter()  # the highest offset seen stored, by partition
        self._check_targets = TargetCheck(self._database)
        self._fences = FenceWatch(backend, self._database)
        self._urgent_until_ms = 0

    def position(self, topic: Topic, partition: int) -> int:
        place = partition_id(self._backend.log.describe(topic).id, partition)

        def read(tx: Transaction) -> Cursor:
            require_ready(tx, self.database)
            return read_cursor(tx, place)

        with self._noting_outages():
            cursor = self._database.engine.read(read)
        reader = Reader(topic, partition, place, self._check_targets)
        self._reach(reader, cursor)
        return cursor.offset

    def apply(self, topic: Topic, partition: int, records: Sequence[LogRecord]) -> int:
        return self.apply_many(topic, {partition: records})[partition]

    def apply_many(
        self, topic: Topic, batches: Mapping[int, Sequence[LogRecord]]
    ) -> dict[int, int]:
        with self._noting_outages():
            self._fences.after_outage()
            return self._apply(topic, batches)

    def maintain(self) -> bool:
        with self._noting_outages():
            self._fences.after_outage()
            return self._go_back() | self._held_events.step()

    @contextmanager
    def _noting_outages(self) -> Iterator[None]:
        try:
            yield
        except Unavailable:
            self._fences.interrupted()
            raise

    def _go_back(self) -> bool:
        """Apply again what a replay has set the cursors back over. A runner does not refetch it."""
        places, furthest = self._places.copy(), self._furthest.copy()
        stored = self._database.engine.read(read_cursors)
        behind = [
            place
            for place, (reader, _) in places.items()
            if stored.get(reader.id, Cursor()).offset < furthest[reader.id]
        ]
        for topic, partition in behind:
            offset = self.position(topic, partition)
            self._apply(topic, {partition: self._backend.log.read(topic, partition, offset)})
        return bool(behind)

    def _reach(self, reader: Reader, cursor: Cursor) -> None:
        self._places[reader.topic, reader.partition] = reader, cursor
        self._furthest[reader.id] = max(cursor.offset, self._furthest[reader.id])

    def _apply(self, topic: Topic, batches: Mapping[int, Sequence[LogRecord]]) -> dict[int, int]:
        for partition in batches:
            if (topic, partition) not in self._places:
                self.position(topic, partition)
        while True:
            pending: list[tuple[Reader, Cursor, Sequence[LogRecord]]] = []
            offsets = {}
            for partition, records in batches.items():
                reader, cursor = self._places[topic, partition]
                offsets[partition] = cursor.offset
                if fresh := [record for record in records if record.offset >= cursor.offset]:
                    if fresh[0].offset > cursor.offset:
                        fresh = self._backend.log.read(topic, partition, cursor.offset) or fresh
                    pending.append((reader, cursor, fresh))
            if not pending:
                return offsets
            try:
                if topic.lane == "moves":
                    for reader, cursor, unread in pending:
                        self._apply_message(reader, cursor, unread[0])
                else:
                    self._apply_events(topic, pending)
            except _Overtaken:
                for reader, _, _ in pending:
                    self.position(topic, reader.partition)

    def _apply_events(
        self, topic: Topic, pending: Sequence[tuple[Reader, Cursor, Sequence[LogRecord]]]
    ) -> None:
        """Partitions that have little to apply share a transaction."""
        self._fences.before_storing()
        now_ms = self._backend.clock.now_ms()
        if topic.lane == "events":
            self._urgent_until_ms = now_ms + _URGENT_MS
        small = topic.lane == "bulk" and now_ms < self._urgent_until_ms
        steps: list[_Step] = []
        for reader, cursor, records in pending:
            for chunk in reader.chunks(records, cursor, small):
                weight = chunk.weight + sum(step.chunk.weight for step in steps)
                if steps and (steps[-1].reader is reader or weight > transaction_weight(small)):
                    self._commit(steps)
                    steps = []
                steps.append(_Step(reader, cursor, chunk))
                cursor = chunk.end
        self._commit(steps)

    def _commit(self, steps: Sequence[_Step]) -> None:
        def work(routing: Routing, unit: UnitOfWork) -> Counter[str]:
            due = self._still_due(unit.tx, steps)
            events = [event for step in due for event in step.chunk.events]
            counts = take_in(unit, events, routing) if due else Counter()
            counts["applied"] += sum(len(step.chunk.events) for step in steps) - len(events)
            for reader, _, chunk in due:
                for event in chunk.newer:
                    held.write_held(unit.tx, held.NEWER, event)
                counts["held"] += len(chunk.newer)
                write_cursor(unit.tx, reader.id, chunk.end)
            return +counts

        for reader, start, chunk in steps:
            if chunk.rejections:
                # Check the cursor first, or a processor that has lost the partition would report
                # the same rejections again.
                self._database.engine.read(
                    partial(self._is_next, reader=reader, start=start, end=None)
                )
                self._forwarder.reject(chunk.rejections)
        self.counts.update(self._forwarder.commit(work))
        for reader, _, chunk in steps:
            self._reach(reader, chunk.end)

    def _still_due(self, tx: Transaction, steps: Sequence[_Step]) -> list[_Step]:
        """Those that have not been committed already. Usually all, which one round trip shows."""
        rows = tx.get_many([layout.CURSORS + step.reader.id for step in steps])
        return [
            step
            for step, row in zip(steps, rows, strict=True)
            if (row and decode_cursor(row) == step.start)
            or self._is_next(tx, step.reader, step.start, step.chunk.end)
        ]

    def _apply_message(self, reader: Reader, cursor: Cursor, record: LogRecord) -> None:
        end = Cursor(record.offset + 1, 0, max(cursor.time_ms, record.time_ms))
        message: MoveMessage | None = None
        try:
            message = read_move_message(self._backend.config, self.database, record.value)
        except InvalidInput as error:
            self._forwarder.reject([reader.rejection(record, 0, error, record.value)])

        def work(unit: UnitOfWork) -> Receipt | None:
            # Every message is safe to take twice, and a batch's repeat yields its receipt.
            self._is_next(unit.tx, reader, cursor, end)
            write_cursor(unit.tx, reader.id, end)
            if isinstance(message, MoveBatch):
                return destination.take_move_batch(unit, message)
            if isinstance(message, Receipt):
                destination.take_receipt(unit, message)
            elif isinstance(message, Fence):
                destination.take_fence(unit, message)
            return None

        receipt = self._database.change(work)
        if receipt and isinstance(message, MoveBatch):
            if not message.switched:
                # Publish the outbox first. Otherwise a replay could rebuild this account from
                # records of its earlier stay here, which lack the markers that have just arrived.
                publish_outbox(self._backend.log, self._database)
                # A database that has lost its data meanwhile drains nothing, and must not agree.
                self._database.engine.read(
                    partial(self._is_next, reader=reader, start=end, end=None)
                )
            source = Topic(message.origin.database, "moves")
            self._backend.log.append([Entry(source, message.account, pack(receipt))])
        self._reach(reader, end)

    def _is_next(self, tx: Transaction, reader: Reader, start: Cursor, end: Cursor | None) -> bool:
        """False if the work from `start` to `end` has already been committed."""
        stored = read_cursor(tx, reader.id)
        if stored == Cursor():  # which is also what a database that has lost its data says
            require_ready(tx, self.database)
        if stored not in (start, end):
            raise _Overtaken
        return stored == start
