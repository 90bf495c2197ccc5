"""Finds, for the functions whose `ordered` keys ask, a stamp up to which every event is applied.

An event that is not applied here is held in some database, or lies past a cursor in some topic.
One that is passed on is in its next topic before it leaves the last. So a look that reads the
cursors, then the held events, and only then the topics' ends, misses none. It reads what lies
between from the log, and so waits for no database that has nothing of the function.
"""

import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from fairlane.dequeue.maintenance.tails import Tail
from fairlane.dequeue.owner import Owner
from fairlane.dequeue.scheduler.ordering import Wanted
from fairlane.dequeue.scheduler.state import State
from fairlane.fdb_layer import held, layout
from fairlane.fdb_layer.arrivals import read_sequence
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.horizons import read_peer
from fairlane.fdb_layer.meta import read_all_partitions, require_ready
from fairlane.fdb_layer.order_waits import OrderWait, write_order_wait
from fairlane.fdb_layer.records import read_copies
from fairlane.ingest.log.seam import first_since
from fairlane.processors.backend import Backend
from fairlane.processors.reading import Reader
from fairlane.schemas.errors import Refused, Unavailable
from fairlane.schemas.events import LAST_MS, Enqueue
from fairlane.schemas.routes import Lane
from fairlane.schemas.stamps import STAMP_BYTES, Cursor, PartitionCursors, Stamped, stamp_ms

_LANES: tuple[Lane, ...] = ("events", "bulk")
_MOST_FUNCTIONS = 1_000  # of one look

# Another database that does not answer this soon is left alone for a while.
_TIMEOUT_SECONDS = 0.5
_REST_MS = 3_000

_LEAST_PAUSE_SECONDS, _MOST_PAUSE_SECONDS, _IDLE_SECONDS = 0.003, 0.25, 5.0
_REST_PER_BUSY, _MOST_REST_SECONDS = 3, 1.0

_Cursors = dict[bytes, PartitionCursors]


@dataclass
class _Look:
    state: State
    wanted: Mapping[bytes, Wanted]
    waits: dict[bytes, OrderWait] = field(default_factory=dict)  # by function, the earliest
    time_ms: int = 0  # the log had reached it before the look began
    sequence: int = 0  # of the arrivals, which the owner must have applied

    def wait(self, function: bytes, stamp: bytes, database: str) -> None:
        wait = OrderWait(stamp, database)
        self.waits[function] = min(wait, self.waits.get(function, wait))


class OrderWatch:
    def __init__(self, backend: Backend, owner: Owner) -> None:
        self.woken = threading.Event()  # set when a function asks
        self._backend = backend
        self._owner = owner
        self._database = owner.database
        self._look: _Look | None = None  # that waits for the owner
        self._tails: dict[bytes, Tail] = {}
        self._passed: dict[str, _Cursors] = {}  # each database had applied all before these
        self._resting_until_ms: dict[str, int] = {}
        self._told: dict[bytes, OrderWait] = {}  # as stored
        self._turn = 0
        self._look_seconds = 0.0  # of the slowest step since a key last went on

    @property
    def waiting(self) -> bool:
        return bool((state := self._owner.state) and state.ordering.wanted)

    def step(self) -> bool:
        """Say whether it has let any key go on."""
        state = self._owner.state
        if state is None or not state.ordering.wanted:
            self._look = None
            return False
        if self._look is None or self._look.state is not state:
            self._look = self._begin(state)
        look = self._look
        if state.unsure.sequence < look.sequence:
            return False
        self._look = None
        if all(self._is_known(look, function) for function in look.wanted):
            return False
        return self._owner.run(partial(self._apply, look))

    def run(self, halted: threading.Event) -> None:
        """Until a key has gone on. The longer that takes, the less often it looks."""
        pause = _LEAST_PAUSE_SECONDS
        while not halted.is_set():
            self.woken.clear()
            began, resting = time.monotonic(), dict(self._resting_until_ms)
            went_on = self.step()
            if resting == self._resting_until_ms:  # else it has only waited for one that is down
                self._look_seconds = max(self._look_seconds, time.monotonic() - began)
            if went_on:
                # Under a steady stream it would look without pause. One look serves many items.
                halted.wait(min(_REST_PER_BUSY * self._look_seconds, _MOST_REST_SECONDS))
                self._look_seconds = 0
                return
            if self._look:  # the owner is about to apply its arrivals
                halted.wait(_LEAST_PAUSE_SECONDS)
                continue
            self.woken.wait(pause if self.waiting else _IDLE_SECONDS)
            pause = min(2 * pause, _MOST_PAUSE_SECONDS) if self.waiting else _LEAST_PAUSE_SECONDS

    def _begin(self, state: State) -> _Look:
        state.ordering.news = False
        every = dict(state.ordering.wanted)
        self._turn = (
            self._turn + _MOST_FUNCTIONS if len(every) > self._turn + _MOST_FUNCTIONS else 0
        )
        look = _Look(state, dict(islice(every.items(), self._turn, self._turn + _MOST_FUNCTIONS)))
        cursors = {name: self._ask(name, look) for name in self._backend.databases}
        try:
            for name, own in cursors.items():
                self._read_tails(name, own, look)
        except (Unavailable, Refused):
            look.waits = dict.fromkeys(look.wanted, OrderWait(b"", ""))
        look.sequence = self._database.engine.read(read_sequence)
        return look

    def _ask(self, name: str, look: _Look) -> _Cursors | None:
        """A database's cursors, unless it does not answer."""
        database, read = self._backend.databases[name], partial(self._read_database, look)
        if name == self._database.name:
            return database.view(read)
        now_ms = database.clock.now_ms()
        if not 0 < self._resting_until_ms.get(name, 0) - now_ms <= _REST_MS:
            with suppress(Unavailable):
                return database.view(read, _TIMEOUT_SECONDS)
            self._resting_until_ms[name] = database.clock.now_ms() + _REST_MS
        return None

    def _read_database(self, look: _Look, unit: UnitOfWork) -> _Cursors:
        name, tx = unit.database.name, unit.tx
        require_ready(tx, name)
        cursors = read_all_partitions(tx)
        look.time_ms = max([look.time_ms, *(each.head.time_ms for each in cursors.values())])
        spans = [layout.under(space, 1) for space in (layout.HELD, layout.ERASURES)]
        holding, erasing = tx.scan_many(spans, snapshot=True)
        if not (holding or erasing):
            self._passed[name] = cursors
        spans = [layout.under(layout.HELD + x, 1) for x in (look.wanted if holding else ())]
        for rows in filter(None, tx.scan_many(spans, snapshot=True)):
            look.wait(layout.function_of(rows[0][0]), held.stamp_of(rows[0][0]), name)
        if name != self._database.name:
            unit.load_accounts(function[: layout.ACCOUNT_BYTES] for function in look.wanted)
            for function, wanted in look.wanted.items():
                there = unit.account(function[: layout.ACCOUNT_BYTES])
                # During an erase, the name's old account and its new one may each have some events.
                lives = there.home is not None and there.home.state != "gone"
                if there.being_erased or (lives and there.erased != wanted.erased):
                    look.wait(function, b"", name)
        return cursors

    def _read_tails(self, name: str, cursors: _Cursors | None, look: _Look) -> None:
        log, partitions = self._backend.log, self._backend.partitions(name, _LANES)
        for place, (topic, number, first, end) in partitions.items():
            reader = Reader(topic, number, place)
            if cursors is None:
                own = PartitionCursors(self._last_passed(reader, range(first, end)))
            else:
                own = cursors.get(place, PartitionCursors())
            starts = {x: max(own.of(y.account), Cursor(first)) for x, y in look.wanted.items()}
            if (start := min(starts.values())).offset >= end:
                self._tails.pop(place, None)
                continue
            tail = self._tails.setdefault(place, Tail(log, reader))
            tail.cover(start, end)
            for function, wanted in look.wanted.items():
                missing = partial(self._missing, function, wanted.erased)
                if stamp := tail.earliest(function, starts[function], wanted.stamp, missing):
                    look.wait(function, stamp, name)

    def _last_passed(self, reader: Reader, offsets: range) -> Cursor:
        """Of a database that does not answer: by what it last told this watch, or the sweeper."""
        name = reader.topic.database
        peer = self._database.engine.read(partial(read_peer, peer=name))
        cursor = peer.cursors.get(reader.id, Cursor())
        held_ms = min([peer.horizon.everyone_ms, *peer.horizon.accounts.values()])
        if held_ms < LAST_MS:
            log = self._backend.log
            since = first_since(log, reader.topic, reader.partition, offsets, held_ms)
            cursor = min(cursor, Cursor(since))
        return max(cursor, self._passed.get(name, {}).get(reader.id, PartitionCursors()).lowest)

    def _missing(self, function: bytes, erased: bytes, events: list[Stamped]) -> list[bytes]:
        """A forward or a replay may have brought an event that its own database has not passed."""
        identities = {
            each.stamp: function + layout.digest(each.event.id or each.stamp.hex())
            for each in events
            if isinstance(each.event, Enqueue) and each.stamp > erased
        }
        found = self._database.engine.read(
            partial(read_copies, identities=list(identities.values()))
        )
        return [
            stamp
            for stamp, identity in identities.items()
            if (copy := found.get(identity)) is None
            or not (copy.record.item or stamp_ms(stamp) <= copy.record.closed_until_ms)
        ]

    def _is_known(self, look: _Look, function: bytes) -> bool:
        """Whether it waits as it did, so that no round is needed."""
        wait = look.waits.get(function)
        applied = look.state.ordering.applied(function)
        return wait is not None and wait == self._told.get(function) and wait.stamp <= applied

    def _apply(self, look: _Look, state: State) -> bool:
        ordering, further = state.ordering, False
        for function, wanted in look.wanted.items():
            if state is not look.state or ordering.wanted.get(function, ())[1:] != wanted[1:]:
                continue
            time_ms = max(look.time_ms, stamp_ms(wanted.stamp))
            stamp, old = (
                layout.time(time_ms).ljust(STAMP_BYTES, b"\xff"),
                ordering.applied(function),
            )
            if wait := look.waits.get(function):
                stamp = min(stamp, wait.stamp)
            wait = wait if stamp < wanted.stamp else None
            # An earlier owner may have left a row.
            if self._told.pop(function, None) != wait or not old:
                write_order_wait(state.tx, function, wait)
            if wait:
                self._told[function] = wait
            if stamp > old or not wait:
                further = True
                for queue in ordering.learn(function, max(stamp, old)):
                    if queue.function.queues.get(queue.id) is queue:
                        state.touched_queues[queue] = None
        return further
