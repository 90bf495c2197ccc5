"""What a processor knows of each partition, and the sharing of that among its threads."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from fairlane.fdb_layer.database import Database
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.fdb_layer.meta import read_partitions, require_ready
from fairlane.processors.backend import Backend
from fairlane.processors.floods import Floods
from fairlane.processors.reading import Reader
from fairlane.processors.rewinds import rewind
from fairlane.processors.targets import TargetCheck
from fairlane.schemas.routes import Topic
from fairlane.schemas.stamps import PartitionCursors, partition_id


class Place(NamedTuple):
    reader: Reader
    floods: Floods
    stored: PartitionCursors  # the partition's row
    reached: PartitionCursors  # how far the head has read, which may be further than the row says
    behind: bool  # whether any account is


class Places:
    def __init__(self, backend: Backend, database: Database) -> None:
        self.known: dict[tuple[Topic, int], Place] = {}
        self.furthest: Counter[bytes] = Counter()  # the highest offset reached, by partition
        self._backend = backend
        self._database = database
        self._check_targets = TargetCheck(database)

    def locate(self, topic: Topic, partition: int) -> Place:
        """Begin again from the partition's row."""
        place = partition_id(self._backend.log.describe(topic).id, partition)

        def read(tx: Transaction) -> PartitionCursors:
            require_ready(tx, self._database.name)
            return read_partitions(tx, [place])[0]

        reader = Reader(topic, partition, place, self._check_targets)
        stored = rewind(self._backend, self._database, reader, self._database.engine.read(read))
        return self._afresh(reader, stored)

    def reach(self, place: Place) -> None:
        reader = place.reader
        self.known[reader.topic, reader.partition] = place
        self.furthest[reader.id] = max(place.reached.head.offset, self.furthest[reader.id])

    @contextmanager
    def using(self, topic: Topic, partitions: Iterable[int]) -> Iterator[list[Place]]:
        """Places that no other thread changes meanwhile. A failure sets them back to their rows.

        It never waits. A thread that finds a place in use takes a new one, as another processor
        would, and the partition's row decides between the two.
        """
        places: list[Place] = []
        try:
            for partition in partitions:
                place = self.known.get((topic, partition))
                while place is None or not self._take(place):
                    place = self.locate(topic, partition)
                places.append(place)
            yield places
        except BaseException:
            for place in places:
                latest = self.known[topic, place.reader.partition]
                self._afresh(latest.reader, latest.stored)
            raise
        for place in places:
            place.floods.in_use.release()

    def _take(self, place: Place) -> bool:
        """If another thread has moved it on meanwhile, it stays taken, and is replaced."""
        taken = place.floods.in_use.acquire(blocking=False)
        return taken and self.known[place.reader.topic, place.reader.partition] is place

    def _afresh(self, reader: Reader, stored: PartitionCursors) -> Place:
        floods = Floods(self._backend.log, reader, stored)
        reached = PartitionCursors(stored.head, last=stored.last)
        self.reach(place := Place(reader, floods, stored, reached, floods.behind))
        return place
