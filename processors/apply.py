"""The one apply routine. A batch and the partition's next offset commit together."""

from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from fairlane.fdb_layer import held, layout
from fairlane.fdb_layer.arrivals import read_applied, read_sequence
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.engines.seam import Transaction, TransactionTooLarge
from fairlane.fdb_layer.intake import Routing, RoutingNeeded, take_in
from fairlane.fdb_layer.landing import opening_for, prepare_rows
from fairlane.fdb_layer.meta import read_partitions, require_ready, write_partition
from fairlane.fdb_layer.moves import destination
from fairlane.fdb_layer.owners import read_owner
from fairlane.ingest.log.seam import Entry, LogRecord
from fairlane.processors.added_partitions import AddedPartitions
from fairlane.processors.backend import Backend
from fairlane.processors.fences import FenceWatch
from fairlane.processors.forwarding import Forwarder
from fairlane.processors.halving import in_halves
from fairlane.processors.holding import HeldEventApplier
from fairlane.processors.outcomes import publish_outbox
from fairlane.processors.places import Place, Places
from fairlane.processors.reading import Chunk, Reader, transaction_weight
from fairlane.processors.rewinds import follows_on, is_intact, last_read
from fairlane.processors.runners.applier import Rewound
from fairlane.schemas.errors import InvalidInput, Refused, Unavailable
from fairlane.schemas.messages import Fence, MoveBatch, MoveMessage, Receipt, pack
from fairlane.schemas.placement import read_move_message
from fairlane.schemas.routes import Topic
from fairlane.schemas.stamps import Cursor, Fingerprint, PartitionCursors, Stamped

# A quiet account's event waits for the turn of a flood that is under way, here and in the owner.
# So turns are small for this long after such an event.
_QUIET_MS = 2_000
# And for this long after the head has passed over a flood, which a command may be about to follow.
_PASSING_MS = 100

# A log that has lost records and grown back to the same length sends nothing to show it. So one
# partition in turn is looked at this often.
_LOOK_MS = 2_000

_FENCES_AHEAD_MS = 600  # a little more than the time between two calls of `maintain`

# So many transactions' arrivals keep an owner busy. More would only delay the next quiet account.
_HANDED_OVER = 2
# Behind a busy owner turns are few, so they grow. Else an account might never catch up.
_WEIGHT_A_SECOND = 2_000
_VACANCY_MS = 30_000  # an owner that has been gone for longer is not about to be replaced

_UNREAD = PartitionCursors()


class _Overtaken(Exception):
    """The stored cursor is not the one that the batch was read from."""


class _Step(NamedTuple):
    """One partition's part in a transaction, which takes its row from `start` to `after.stored`."""

    start: PartitionCursors
    chunk: Chunk
    after: Place


class Processor:
    """Applies one database's topics. Implements `runners.applier.Applier`."""

    def __init__(self, backend: Backend, database: str) -> None:
        self.database = database
        self._backend = backend
        self._database = backend.databases[database]
        self._forwarder = Forwarder(backend, self._database)
        self.counts = self._forwarder.counts
        self._held_events = HeldEventApplier(backend, self._database, self._forwarder)
        self._places = Places(backend, self._database)
        self._fences = FenceWatch(backend, self._database)
        self._added = AddedPartitions(backend.log, self._database)
        self._small_until_ms = 0
        self._looks = self._looked_ms = 0

    def position(self, topic: Topic, partition: int) -> int:
        with self._noting_outages():
            return self._places.locate(topic, partition).reached.head.offset

    def apply(self, topic: Topic, partition: int, records: Sequence[LogRecord]) -> int:
        """Apply the records in full, with those of any account that floods the partition."""
        while True:
            offset = self.apply_many(topic, {partition: records})[partition]
            if self.behind(topic, partition):
                self.catch_up(topic, partition)
            elif not records or offset > records[-1].offset:
                return offset

    def apply_many(
        self, topic: Topic, batches: Mapping[int, Sequence[LogRecord]]
    ) -> dict[int, int]:
        with self._noting_outages():
            self._fences.after_outage()
            return self._apply(topic, batches)

    def stored(self, topic: Topic, partition: int) -> int:
        return self._places.known[topic, partition].stored.lowest.offset

    def behind(self, topic: Topic, partition: int) -> bool:
        return self._places.known[topic, partition].behind

    def passing_over(self, topic: Topic, partition: int) -> bool:
        return self._places.known[topic, partition].floods.passing_over

    def crowded(self, sequence: int = 0) -> int:
        def read(tx: Transaction) -> int:
            tx.prefetch([layout.SEQUENCE, layout.OWNER])
            ahead, owner = sequence or read_sequence(tx), read_owner(tx)
            if owner is None or self._backend.clock.now_ms() >= owner.until_ms + _VACANCY_MS:
                return 0
            return ahead if ahead - read_applied(tx) > _HANDED_OVER else 0

        with self._noting_outages():
            return self._database.engine.read(read)

    def read_behind(self, topic: Topic, partition: int) -> None:
        self._places.known[topic, partition].floods.load()

    def catch_up(self, topic: Topic, partition: int, waited: float = 0) -> None:
        try:
            with self._noting_outages(), self._places.using(topic, [partition]) as (place,):
                if place.behind:
                    small = self._backend.clock.now_ms() < self._small_until_ms
                    chunk, cursors = place.floods.read_behind(small, int(waited * _WEIGHT_A_SECOND))
                    end = replace(cursors, last=place.reached.last)
                    after = place._replace(stored=end, behind=place.floods.behind)
                    self._fences.before_storing()
                    self._commit([_Step(place.stored, chunk, after)])
        except _Overtaken:
            self.position(topic, partition)

    def maintain(self, holding: Container[tuple[Topic, int]] | None = None) -> bool:
        with self._noting_outages():
            self._fences.after_outage()
            if self._backend.clock.now_ms() < self._small_until_ms:  # quiet accounts are publishing
                self._fences.before_storing(_FENCES_AHEAD_MS)
            self._look_for_a_loss()
            return self._go_back(holding) | self._held_events.step()

    @contextmanager
    def _noting_outages(self) -> Iterator[None]:
        try:
            yield
        except Unavailable:
            self._fences.interrupted()
            raise

    def _look_for_a_loss(self) -> None:
        now_ms = self._backend.clock.now_ms()
        places = [x for x in self._places.known.copy().values() if x.reached != _UNREAD]
        if places and abs(now_ms - self._looked_ms) >= _LOOK_MS:
            self._looks, self._looked_ms = self._looks + 1, now_ms
            reader, _, _, reached, _ = places[self._looks % len(places)]
            if not is_intact(self._backend.log, reader.topic, reader.partition, reached):
                self.position(reader.topic, reader.partition)  # the runner may no longer hold it
                raise Rewound

    def _go_back(self, holding: Container[tuple[Topic, int]] | None) -> bool:
        """Apply again what a replay has set the cursors back over. A runner does not refetch it.

        This also reads a flood again if passing over it was never stored, and learns of the
        accounts that another processor has left behind.
        """
        known = self._places.known
        places = [x for key, x in known.copy().items() if holding is None or key in holding]
        ids = [place.reader.id for place in places]
        rows = self._database.engine.read(partial(read_partitions, partitions=ids))
        busy = False
        for place, row in zip(places, rows, strict=True):
            reader, offset = place.reader, place.reached.head.offset
            topic, partition, goal = (
                reader.topic,
                reader.partition,
                self._places.furthest[reader.id],
            )
            if place.floods.in_use.locked() or known[topic, partition] is not place:
                continue  # the thread that is at work there checks the row itself
            unfinished = min(offset, row.head.offset) < goal or row.behind or place.behind
            if row != place.stored and unfinished:
                offset = self.position(topic, partition)
            try:
                if offset < goal and (records := self._backend.log.read(topic, partition, offset)):
                    self._apply(topic, {partition: records})
                    busy = True
                elif offset < goal:  # the log has lost the rest
                    self._places.furthest[reader.id] = offset
            except Refused:  # no fault if another processor applied what retention has removed
                if self.position(topic, partition) <= offset:
                    raise
        return busy

    def _apply(self, topic: Topic, batches: Mapping[int, Sequence[LogRecord]]) -> dict[int, int]:
        while True:
            try:
                with self._places.using(topic, batches) as places:
                    unread = [(x, self._unread(x, batches[x.reader.partition])) for x in places]
                    if not (pending := [(place, records) for place, records in unread if records]):
                        return {x.reader.partition: x.reached.head.offset for x in places}
                    if topic.lane == "moves":
                        for place, records in pending:
                            self._apply_message(place, records[0])
                    else:
                        self._apply_events(pending)
            except _Overtaken:
                # The runner may have lost the partition. Going on, each would set the other back.
                return {partition: self.position(topic, partition) for partition in batches}

    def _unread(self, place: Place, records: Sequence[LogRecord]) -> list[LogRecord]:
        """What to read next: those of the records that are new, or else the gap before them."""
        reader, offset, log = place.reader, place.reached.head.offset, self._backend.log
        if fresh := [record for record in records if record.offset >= offset]:
            if fresh[0].offset > offset:
                fresh = log.read(reader.topic, reader.partition, offset) or fresh
            fresh = fresh[:1] if reader.topic.lane == "moves" else fresh
            if not follows_on(log, reader, place.reached, fresh):
                raise Rewound
        return fresh

    def _apply_events(self, pending: Sequence[tuple[Place, list[LogRecord]]]) -> None:
        """Partitions that have little to apply share a transaction."""
        self._fences.before_storing()
        steps: list[_Step] = []
        applied = 0
        for place, records in pending:
            start, floods = place.stored, place.floods
            if not start.head.offset:
                self._added.begin(place.reader)
            for chunk, cursors in floods.read_head(records):
                last = last_read(place.reached, records, chunk.end)
                reached = PartitionCursors(chunk.end, last=last)
                if floods.behind and not chunk.weight:  # passing over needs no transaction
                    self._places.reach(place._replace(reached=reached, behind=True))
                    continue
                weight = chunk.weight + sum(step.chunk.weight for step in steps)
                again = steps and steps[-1].after.floods is floods
                if again or (steps and weight > transaction_weight(small=False)):
                    self._commit(steps)
                    steps = []
                end = replace(cursors, last=last)
                steps.append(
                    _Step(start, chunk, Place(place.reader, floods, end, reached, floods.behind))
                )
                start, applied = end, applied + chunk.weight
        if applied <= transaction_weight(small=True):
            until_ms = self._backend.clock.now_ms() + (_QUIET_MS if applied else _PASSING_MS)
            self._small_until_ms = max(self._small_until_ms, until_ms)
        if steps:
            self._commit(steps)

    def _commit(self, steps: Sequence[_Step]) -> None:
        def work(routing: Routing, unit: UnitOfWork) -> Counter[str]:
            due = self._still_due(unit.tx, steps)
            counts = self._take_in(
                due, [x for step in due for x in step.chunk.events], routing, unit
            )
            counts["applied"] += sum(len(x.chunk.events) for x in steps)
            for _, chunk, after in due:
                for event in chunk.newer:
                    held.write_held(unit.tx, held.NEWER, event)
                counts["applied"] -= len(chunk.events)
                counts["held"] += len(chunk.newer)
                write_partition(unit.tx, after.reader.id, after.stored)
            return +counts

        for start, chunk, after in steps:
            prepare_rows(chunk.events, self._backend.clock.now_ms())
            if chunk.rejections:
                # Check the cursor first, or a processor that has lost the partition would report
                # the same rejections again.
                self._database.engine.read(
                    partial(self._is_next, reader=after.reader, start=start, end=None)
                )
                self._forwarder.reject(chunk.rejections)
        events = [event for step in steps for event in step.chunk.events]
        opening = opening_for(events, [step.after.reader.id for step in steps])
        try:
            self.counts.update(self._forwarder.commit(work, opening=opening))
        except TransactionTooLarge:
            for step in steps:
                in_halves(step.chunk.events, partial(self._apply_ahead, step))
                self._commit([step._replace(chunk=Chunk(newer=step.chunk.newer))])
            return
        for step in steps:
            self._places.reach(step.after)

    def _take_in(
        self, steps: Sequence[_Step], events: Sequence[Stamped], routing: Routing, unit: UnitOfWork
    ) -> Counter[str]:
        """A command that has overtaken a new account's events places it on the tier they name."""
        try:
            return take_in(unit, events, routing) if steps else Counter()
        except RoutingNeeded as needed:
            for account, tier in (each for step in steps for each in step.chunk.tiers.items()):
                if account in needed.tiers and tier in self._backend.config.tiers:
                    needed.tiers[account] = tier
            raise

    def _apply_ahead(self, step: _Step, events: Sequence[Stamped]) -> None:
        """Apply some of a step's events, and leave its cursor. After a crash they merge again."""

        def work(routing: Routing, unit: UnitOfWork) -> Counter[str]:
            self._is_next(unit.tx, step.after.reader, step.start, None)
            return self._take_in([step], events, routing, unit)

        self.counts.update(self._forwarder.commit(work))

    def _still_due(self, tx: Transaction, steps: Sequence[_Step]) -> list[_Step]:
        """Those that have not been committed already. Usually all, which one round trip shows.

        While accounts are behind, another processor may have stored the same row for other events.
        """
        rows = read_partitions(tx, [step.after.reader.id for step in steps])
        return [
            step
            for step, row in zip(steps, rows, strict=True)
            if row == step.start != _UNREAD
            or self._is_next(
                tx, step.after.reader, step.start, None if step.after.behind else step.after.stored
            )
        ]

    def _apply_message(self, place: Place, record: LogRecord) -> None:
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
        self._places.reach(place._replace(stored=end, reached=end))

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
