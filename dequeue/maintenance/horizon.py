"""Finds the sweeper's horizon: for each account, a time before which all its events are applied.

An event on any database's topics may be forwarded to any other. So the search notes the log's time
and the ends of all topics, and waits for every database to pass them. That may have produced
forwards, so it does so again, once for each hop that an event can make.

A database that is down or far behind is not waited for. What it has yet to apply is read from the
log, and holds back only the accounts that those events name.
"""

from collections.abc import Generator, Iterator
from functools import partial

from fairlane.fdb_layer import horizons, layout
from fairlane.fdb_layer.arrivals import read_applied, read_sequence
from fairlane.fdb_layer.database import Database
from fairlane.fdb_layer.horizons import Horizon, Position
from fairlane.ingest.log.seam import pages
from fairlane.processors.backend import Backend
from fairlane.processors.outcomes import Published, publish_outbox
from fairlane.processors.reading import Reader
from fairlane.processors.rewinds import rewound_cursor, rewound_cursors
from fairlane.schemas.errors import Refused, Unavailable
from fairlane.schemas.routes import INPUT_LANES, Topic
from fairlane.schemas.stamps import Cursor, stamp_ms

# Long, since reading a flood costs a good part of what applying it does.
_PATIENCE_MS = 600_000

_Partitions = dict[bytes, tuple[Topic, int, int, int]]


class HorizonSearch:
    """Its generators yield after each bounded step, and say whether the next can follow at once."""

    def __init__(self, backend: Backend, database: Database) -> None:
        self.held_pages = 0  # that the last search read
        self._backend = backend
        self._database = database
        self._known: dict[str, Position] = {}  # of the other databases
        self._unwritable: set[str] = set()  # the next search treats these as down

    def run(self) -> Generator[bool, None, Horizon]:
        backend = self._backend
        self.held_pages = 0
        deadline_ms = backend.clock.now_ms() + _PATIENCE_MS
        horizon = Horizon(backend.clock.now_ms())
        ends: dict[str, _Partitions] = {name: {} for name in backend.databases}
        live = {name: Position() for name in ends if name not in self._unwritable}
        self._unwritable = set()
        for hop in range(len(ends) + 2):
            if hop:
                ends = {name: backend.partitions(name, INPUT_LANES) for name in ends}
            for name in ends:
                position = yield from self._await(name, ends[name], deadline_ms, name in live)
                if position is None:
                    live.pop(name, None)
                    position = yield from self._read_log(name, ends[name])
                else:
                    live[name] = position
                horizon.include(position.horizon)
            if hop == 0:
                times = (each.time_ms for own in live.values() for each in own.cursors.values())
                horizon.everyone_ms = min(horizon.everyone_ms, max(times, default=0))
        for name, position in live.items():
            if rewound_cursors(backend, name, INPUT_LANES, position.cursors) != position.cursors:
                raise Refused(f"`{name}` has yet to read its log again, which has lost records")
            yield from self._confirm(name, position, deadline_ms)
        return horizon

    def _confirm(self, name: str, position: Position, deadline_ms: int) -> Iterator[bool]:
        """Publish a position, since a replay repeats all that the log does not show as applied."""
        database, own = self._backend.databases[name], name == self._database.name
        try:
            sequence = database.engine.read(read_sequence)
            while database.engine.read(read_applied) < sequence:
                if not own and database.clock.now_ms() >= deadline_ms:
                    raise Unavailable(f"no service applies the events of database `{name}`")
                yield False
            publish_outbox(self._backend.log, database, Published(waiting=position.cursors))
        except Unavailable:
            if not own:
                self._unwritable.add(name)
            raise
        if not own and position.lasting and position != self._known.get(name):
            self._database.transact(partial(horizons.write_peer, peer=name, position=position))
            self._known[name] = position

    def _await(
        self, name: str, ends: _Partitions, deadline_ms: int, live: bool
    ) -> Generator[bool, None, Position | None]:
        """A database's position once it has passed `ends`. None if it is not to be waited for."""
        engine, own = self._backend.databases[name].engine, name == self._database.name
        try:
            while live:
                position = engine.read(partial(horizons.read_position, database=name))
                cursors = position.cursors
                if all(cursors.get(at, Cursor()).offset >= end for at, (*_, end) in ends.items()):
                    yield from self._include_held(name, position)
                    return position
                live = own or self._backend.clock.now_ms() < deadline_ms
                yield not live
        except Unavailable:
            if own:
                raise
        return None

    def _include_held(self, name: str, position: Position) -> Iterator[bool]:
        engine, horizon = self._backend.databases[name].engine, position.horizon
        begin = b""
        while begin := engine.read(partial(horizons.include_held, horizon=horizon, begin=begin)):
            self.held_pages += 1
            yield True
        # Meanwhile it may have begun a snapshot, or lost its data and so seemed to hold nothing.
        later = engine.read(partial(horizons.read_position, database=name))
        horizon.include(later.horizon)
        position.lasting &= later.lasting

    def _read_log(self, name: str, ends: _Partitions) -> Generator[bool, None, Position]:
        """Bring what is known of another database up to `ends`, without asking it."""
        if name not in self._known:
            self._known[name] = self._database.engine.read(partial(horizons.read_peer, peer=name))
        position = self._known[name]
        horizon = position.horizon
        for place, (topic, number, first, end) in ends.items():
            if topic.lane == "moves":
                continue  # an account is not swept while it is in a move
            cursor = position.cursors.get(place, Cursor())
            cursor = rewound_cursor(self._backend, topic, number, cursor)
            if cursor.offset < first:
                horizon.everyone_ms = 0  # it may hold events that the log no longer shows
                continue
            for records in pages(self._backend.log, topic, number, cursor.offset, end):
                for chunk in Reader(topic, number, place).chunks(records, cursor):
                    for each in chunk.events:
                        horizon.wait_for(
                            layout.account_id(each.event.account), stamp_ms(each.stamp)
                        )
                    for event in chunk.newer:
                        horizon.wait_for_held(event)
                    position.cursors[place] = cursor = chunk.end
                yield True
        return position
