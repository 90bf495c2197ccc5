"""The one apply routine. A batch and the partition's next offset commit together."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from fairlane.fdb_layer import held
from fairlane.fdb_layer.arrivals import read_applied, read_sequence
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.engines.seam import Transaction, TransactionTooLarge
from fairlane.fdb_layer.intake import Routing, take_in
from fairlane.fdb_layer.meta import read_partitions, require_ready, write_partition
from fairlane.fdb_layer.moves import destination
from fairlane.fdb_layer.owners import read_owner
from fairlane.ingest.log.seam import Entry, LogRecord
from fairlane.processors.backend import Backend
from fairlane.processors.fences import FenceWatch
from fairlane.processors.floods import Floods
from fairlane.processors.forwarding import Forwarder
from fairlane.processors.halving import in_halves
from fairlane.processors.holding import HeldEventApplier
from fairlane.processors.outcomes import publish_outbox
from fairlane.processors.reading import Chunk, Reader, transaction_weight
from fairlane.processors.rewinds import follows_on, is_intact, last_read, rewind
from fairlane.processors.runners.applier import Rewound
from fairlane.processors.targets import TargetCheck
from fairlane.schemas.errors import InvalidInput, Unavailable
from fairlane.schemas.messages import Fence, MoveBatch, MoveMessage, Receipt, pack
from fairlane.schemas.placement import read_move_message
from fairlane.schemas.routes import Topic
from fairlane.schemas.stamps import Cursor, Fingerprint, PartitionCursors, Stamped, partition_id

# A database serves reads in turn, so each read of a small batch waits for those of a bulk one.
# While there is other traffic, bulk batches and the turns of floods are therefore small.
_URGENT_MS = 2_000

# A log that has lost records and grown back to the same length sends nothing to show it. So one
# partition in turn is looked at this often.
_LOOK_MS = 2_000

# So many transactions' arrivals keep an owner busy. More would only delay the next quiet account.
_HANDED_OVER = 2
_VACANCY_MS = 30_000  # an owner that has been gone for longer is not about to be replaced

_UNREAD = PartitionCursors()


class _Overtaken(Exception):
    """The stored cursor is not the one that the batch was read from."""


class _Place(NamedTuple):
    """What this processor knows of a partition."""

    reader: Reader
    floods: Floods
    stored: PartitionCursors
    # Further than `stored` if it has since only passed over floods, which needs no transaction.
    reached: PartitionCursors


class _Step(NamedTuple):
    """One partition's part in a transaction."""

    place: _Place
    start: PartitionCursors
    chunk: Chunk
    end: PartitionCursors


class Processor:
    """Applies one database's topics. Implements `runners.applier.Applier`."""

    def __init__(self, backend: Backend, database: str) -> None:
        self.database = database
        self._backend = backend
        self._database = backend.databases[database]
        self._forwarder = Forwarder(backend, self._database)
        self.counts = self._forwarder.counts
        self._held_events = HeldEventApplier(self._database, self._forwarder)
        self._places: dict[tuple[Topic, int], _Place] = {}
        self._furthest: Counter[bytes] = Counter()  # the highest offset reached, by partition
        self._check_targets = TargetCheck(self._database)
        self._fences = FenceWatch(backend, self._database)
        self._urgent_until_ms = 0
        self._looks = self._looked_ms = 0

    def position(self, topic: Topic, partition: int) -> int:
        place = partition_id(self._backend.log.describe(topic).id, partition)

        def read(tx: Transaction) -> PartitionCursors:
            require_ready(tx, self.database)
            return read_partitions(tx, [place])[0]

        reader = Reader(topic, partition, place, self._check_targets)
        with self._noting_outages():
            cursors = rewind(
                self._backend, self._database, reader, self._database.engine.read(read)
            )
        self._reach(_Place(reader, Floods(self._backend.log, reader), cursors, cursors))
        return cursors.head.offset

    def apply(self, topic: Topic, partition: int, records: Sequence[LogRecord]) -> int:
        """Apply the records in full, with those of any account that floods the partition."""
        while True:
            offset = self.apply_many(topic, {partition: records})[partition]
            if not self.behind(topic, partition):
                return offset
            self.catch_up(topic, partition)

    def apply_many(
        self, topic: Topic, batches: Mapping[int, Sequence[LogRecord]]
    ) -> dict[int, int]:
        with self._noting_outages():
            self._fences.after_outage()
            return self._apply(topic, batches)

    def stored(self, topic: Topic, partition: int) -> int:
        return self._places[topic, partition].stored.lowest.offset

    def behind(self, topic: Topic, partition: int) -> bool:
        return bool(self._places[topic, partition].reached.behind)

    def passing_over(self, topic: Topic, partition: int) -> bool:
        return self._places[topic, partition].floods.passing_over

    def crowded(self) -> bool:
        def read(tx: Transaction) -> bool:
            if read_sequence(tx) - read_applied(tx) <= _HANDED_OVER:
                return False
            owner = read_owner(tx)
            return owner is not None and self._backend.clock.now_ms() < owner.until_ms + _VACANCY_MS

        with self._noting_outages():
            return self._database.engine.read(read)

    def read_behind(self, topic: Topic, partition: int) -> None:
        place = self._places[topic, partition]
        if place.reached.behind:
            place.floods.load(place.reached)

    def catch_up(self, topic: Topic, partition: int) -> None:
        place = self._places[topic, partition]
        if place.reached.behind:
            with self._noting_outages():
                small = self._backend.clock.now_ms() < self._urgent_until_ms
                chunk, end = place.floods.read_behind(place.reached, small)
                end = replace(end, last=place.reached.last)
                self._fences.before_storing()
                try:
                    self._commit([_Step(place, place.stored, chunk, end)])
                except _Overtaken:
                    self.position(topic, partition)

    def maintain(self) -> bool:
        with self._noting_outages():
            self._fences.after_outage()
            self._look_for_a_loss()
            return self._go_back() | self._held_events.step()

    @contextmanager
    def _noting_outages(self) -> Iterator[None]:
        try:
            yield
        except Unavailable:
            self._fences.interrupted()
            raise

    def _look_for_a_loss(self) -> None:
        now_ms = self._backend.clock.now_ms()
        places = [place for place in self._places.copy().values() if place.reached != _UNREAD]
        if places and abs(now_ms - self._looked_ms) >= _LOOK_MS:
            self._looks, self._looked_ms = self._looks + 1, now_ms
            reader, _, _, reached = places[self._looks % len(places)]
            if not is_intact(self._backend.log, reader.topic, reader.partition, reached):
                self.position(reader.topic, reader.partition)  # the runner may no longer hold it
                raise Rewound

    def _go_back(self) -> bool:
        """Apply again what a replay has set the cursors back over. A runner does not refetch it.

        This also reads a flood again if passing over it was never stored, and learns of the
        accounts that another processor has left behind.
        """
        places, furthest = list(self._places.values()), self._furthest.copy()
        ids = [place.reader.id for place in places]
        rows = self._database.engine.read(partial(read_partitions, partitions=ids))
        busy = False
        for (reader, _, stored, reached), row in zip(places, rows, strict=True):
            topic, partition, goal = reader.topic, reader.partition, furthest[reader.id]
            offset = reached.head.offset
            if row != stored and (row.head.offset < goal or (row.behind and not reached.behind)):
                offset = self.position(topic, partition)
            if offset < goal:
                if records := self._backend.log.read(topic, partition, offset):
                    self._apply(topic, {partition: records})
                    busy = True
                else:  # the log has lost the rest
                    self._furthest[reader.id] = offset
        return busy

    def _reach(self, place: _Place) -> None:
        reader = place.reader
        self._places[reader.topic, reader.partition] = place
        self._furthest[reader.id] = max(place.reached.head.offset, self._furthest[reader.id])

    def _apply(self, topic: Topic, batches: Mapping[int, Sequence[LogRecord]]) -> dict[int, int]:
        for partition in batches:
            if (topic, partition) not in self._places:
                self.position(topic, partition)
        while True:
            pending: list[tuple[_Place, list[LogRecord]]] = []
            offsets = {}
            for partition, records in batches.items():
                place = self._places[topic, partition]
                cursor = place.reached.head
                offsets[partition] = cursor.offset
                if fresh := [record for record in records if record.offset >= cursor.offset]:
                    if fresh[0].offset > cursor.offset:
                        fresh = self._backend.log.read(topic, partition, cursor.offset) or fresh
                    fresh = fresh[:1] if topic.lane == "moves" else fresh
                    if not follows_on(self._backend.log, place.reader, place.reached, fresh):
                        raise Rewound
                    pending.append((place, fresh))
            if not pending:
                return offsets
            try:
                if topic.lane == "moves":
                    for place, unread in pending:
                        self._apply_message(place, unread[0])
                else:
                    self._apply_events(topic, pending)
            except _Overtaken:
                for place, _ in pending:
                    self.position(topic, place.reader.partition)

    def _apply_events(
        self, topic: Topic, pending: Sequence[tuple[_Place, list[LogRecord]]]
    ) -> None:
        """Partitions that have little to apply share a transaction."""
        self._fences.before_storing()
        now_ms = self._backend.clock.now_ms()
        if topic.lane == "events":
            self._urgent_until_ms = now_ms + _URGENT_MS
        small = topic.lane == "bulk" and now_ms < self._urgent_until_ms
        steps: list[_Step] = []
        for place, records in pending:
            start = place.stored
            if topic.lane == "events":
                parts = place.floods.read_head(records, place.reached)
            else:
                chunks = place.reader.chunks(records, start.head, small)
                parts = ((chunk, PartitionCursors(chunk.end)) for chunk in chunks)
            for chunk, cursors in parts:
                end = replace(cursors, last=last_read(place.reached, records, cursors.head))
                if end.behind and not (chunk.weight or chunk.rejections):
                    self._reach(place._replace(reached=end))
                    continue
                weight = chunk.weight + sum(step.chunk.weight for step in steps)
                if steps and (steps[-1].place is place or weight > transaction_weight(small)):
                    self._commit(steps)
                    steps = []
                steps.append(_Step(place, start, chunk, end))
                start = end
        if steps:
            self._commit(steps)

    def _commit(self, steps: Sequence[_Step]) -> None:
        def work(routing: Routing, unit: UnitOfWork) -> Counter[str]:
            due = self._still_due(unit.tx, steps)
            events = [event for step in due for event in step.chunk.events]
            counts = take_in(unit, events, routing) if due else Counter()
            counts["applied"] += sum(len(step.chunk.events) for step in steps) - len(events)
            for place, _, chunk, end in due:
                for event in chunk.newer:
                    held.write_held(unit.tx, held.NEWER, event)
                counts["held"] += len(chunk.newer)
                write_partition(unit.tx, place.reader.id, end)
            return +counts

        for place, start, chunk, _ in steps:
            if chunk.rejections:
                # Check the cursor first, or a processor that has lost the partition would report
                # the same rejections again.
                self._database.engine.read(
                    partial(self._is_next, reader=place.reader, start=start, end=None)
                )
                self._forwarder.reject(chunk.rejections)
        try:
            self.counts.update(self._forwarder.commit(work))
        except TransactionTooLarge:
            for step in steps:
                in_halves(step.chunk.events, partial(self._apply_ahead, step))
                self._commit([step._replace(chunk=Chunk(newer=step.chunk.newer))])
            return
        for place, _, _, end in steps:
            self._reach(place._replace(stored=end, reached=end))

    def _apply_ahead(self, step: _Step, events: Sequence[Stamped]) -> None:
        """Apply some of a step's events, and leave its cursor. After a crash they merge again."""

        def work(routing: Routing, unit: UnitOfWork) -> Counter[str]:
            self._is_next(unit.tx, step.place.reader, step.start, None)
            return take_in(unit, events, routing)

        self.counts.update(self._forwarder.commit(work))

    def _still_due(self, tx: Transaction, steps: Sequence[_Step]) -> list[_Step]:
        """Those that have not been committed already. Usually all, which one round trip shows."""
        rows = read_partitions(tx, [step.place.reader.id for step in steps])
        return [
            step
            for step, row in zip(steps, rows, strict=True)
            if row == step.start != _UNREAD
            or self._is_next(tx, step.place.reader, step.start, step.end)
        ]

    def _apply_message(self, place: _Place, record: LogRecord) -> None:
        reader, start = place.reader, place.stored
        time_ms = max(start.head.time_ms, record.time_ms)
        end = PartitionCursors(Cursor(record.offset + 1, 0, time_ms), last=Fingerprint.of(*record))
        message: MoveMessage | None = None
        try:
            message = read_move_message(self._backend.config, self.database, record.value)
        except InvalidInput as error:
            self._forwarder.reject([reader.rejection(record, 0, error, record.value)])

        def work(unit: UnitOfWork) -> Receipt | None:
            # Every message is safe to take twice, and a batch's repeat yields its receipt.
            self._is_next(unit.tx, reader, start, end)
            write_partition(unit.tx, reader.id, end)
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
        self._reach(place._replace(stored=end, reached=end))

    def _is_next(
        self, tx: Transaction, reader: Reader, start: PartitionCursors, end: PartitionCursors | None
    ) -> bool:
        """False if the work from `start` to `end` has already been committed."""
        (stored,) = read_partitions(tx, [reader.id])
        if stored == _UNREAD:  # which is also what a database that has lost its data says
            require_ready(tx, self.database)
        if stored not in (start, end):
            raise _Overtaken
        return stored == start
