"""The whole system in memory, with no thread: it moves only when it is stepped."""

import os
import pickle
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from random import Random
from typing import IO

from fairlane.dequeue.commands import apply_arrivals
from fairlane.dequeue.maintenance.mover import Mover
from fairlane.dequeue.maintenance.relay import Relay
from fairlane.dequeue.maintenance.timers import TimerRunner
from fairlane.dequeue.scheduler.readiness import next_wake_ms
from fairlane.dequeue.service import DequeueService
from fairlane.fdb_layer.database import Database
from fairlane.fdb_layer.engines.seam import Engine
from fairlane.fdb_layer.engines.simulated import SimulatedEngine
from fairlane.ingest.cache import LocalCache
from fairlane.ingest.full_accounts import FullAccounts
from fairlane.ingest.log.memory import MemoryLog
from fairlane.ingest.log.seam import Entry, Log
from fairlane.processors.apply import Processor
from fairlane.processors.backend import Backend
from fairlane.processors.prepare import prepare
from fairlane.runtime.clock import Clock, ManualClock
from fairlane.schemas.config import Config
from fairlane.schemas.errors import Unavailable
from fairlane.schemas.flows import Full
from fairlane.schemas.routes import INPUT_LANES, Topic
from fairlane.schemas.steps import MAX_SIGNALS


class RecordingLog(MemoryLog):
    """The testing kit's log, which remembers what was published, by child processes too."""

    def __init__(self, clock: Clock) -> None:
        super().__init__(clock)
        self.published: list[tuple[int, bytes]] = []  # each record, with its time
        self._limits_backlogs = False  # whether any record may have set a `max_queued`
        self._signals = 0  # at least as many as have been published
        self._unrecorded_thread: int | None = None
        self._pid = os.getpid()
        self._from_children: IO[bytes] | None = None

    @property
    def in_child(self) -> bool:
        return os.getpid() != self._pid

    @property
    def may_refuse(self) -> bool:
        """Whether any account or mailbox could be full."""
        return self._limits_backlogs or self._signals >= MAX_SIGNALS

    def append(self, entries: Sequence[Entry]) -> None:
        super().append(entries)
        self._limits_backlogs |= any(b'"max_queued"' in entry.value for entry in entries)
        self._signals += sum(entry.value.count(b'"signal"') for entry in entries)
        if self._from_children and self.in_child:
            # This is a forked copy of the log, which will be thrown away.
            self._from_children.write(pickle.dumps(list(entries)))
        elif threading.get_ident() != self._unrecorded_thread:
            now_ms = self._clock.now_ms()
            self.published += [(now_ms, entry.value) for entry in entries]

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        """For the system's own appends. A handler's thread may be publishing meanwhile."""
        self._unrecorded_thread = threading.get_ident()
        try:
            yield
        finally:
            self._unrecorded_thread = None

    @contextmanager
    def hearing_children(self) -> Iterator[None]:
        """Children that are forked inside the block can publish, for `collect` to take."""
        with tempfile.TemporaryFile(buffering=0) as self._from_children:
            try:
                yield
            finally:
                self._from_children = None

    def collect(self) -> None:
        if file := self._from_children:
            size = file.seek(0, os.SEEK_END)
            file.seek(0)
            while file.tell() < size:
                self.append(pickle.load(file))
            file.truncate(file.seek(0))  # The children share this position.


class ExactFullAccounts(FullAccounts):
    """The testing kit's, which asks for every call, on the caller's thread."""

    def limits(self) -> Full:
        return self._ask()

    async def limits_async(self) -> Full:
        return self._ask()


class MemorySystem:
    """`engines` replaces the simulated ones by name, and `log` the one in memory."""

    def __init__(
        self,
        config: Config,
        clock: ManualClock,
        engines: Mapping[str, Engine] | None = None,
        seed: int = 0,
        log: Log | None = None,
    ) -> None:
        self.config = config
        self.clock = clock
        self.log = log or MemoryLog(clock)
        self.engines: dict[str, Engine] = {name: SimulatedEngine() for name in config.databases}
        self.engines |= engines or {}
        cache = LocalCache(clock)
        self.backend = Backend(config, self.log, cache, self.engines, clock, Random(seed))
        self.databases = self.backend.databases
        self.backend.apply_arrivals = self._apply_arrivals
        prepare(self.backend)
        self.restart()

    def restart(self) -> None:
        """Replace every process with a fresh one."""
        self.service = DequeueService(self.backend)
        self.service.crew.has_ended = lambda _: True
        self.processors = {name: Processor(self.backend, name) for name in self.databases}
        self.relays = {name: Relay(self.log, each) for name, each in self.databases.items()}
        self.timers = {name: TimerRunner(each) for name, each in self.service.owners.items()}
        self.movers = {
            name: Mover(self.backend, each, self.relays[name])
            for name, each in self.databases.items()
        }

    def apply(self, database: str) -> bool:
        """Let one database's processor catch up. Return whether it did anything."""
        processor, busy = self.processors[database], False
        for topic in (Topic(database, lane) for lane in INPUT_LANES):
            for partition, (_, end) in enumerate(self.log.bounds(topic)):
                offset = processor.position(topic, partition)
                while offset < end or processor.behind(topic, partition):
                    records = self.log.read(topic, partition, offset)
                    offset = processor.apply(topic, partition, records)
                    busy = True
        before = processor.counts.copy()
        while processor.maintain():
            pass
        return busy or before != processor.counts

    def step(self) -> bool:
        """One turn for each database's processor and maintenance, unless it is down."""
        busy = False
        for name in self.databases:
            turns: tuple[Callable[[], bool], ...] = (
                partial(self.apply, name),
                partial(self.service.catch_up, name),
                self.timers[name].step,
                self.movers[name].step,
                self.relays[name].drain,
            )
            for turn in turns:
                with suppress(Unavailable):
                    busy |= turn()
        return busy

    def pump(self) -> None:
        """Step until nothing more happens without time passing."""
        idle = 0
        while idle < 2:
            idle = 0 if self.step() else idle + 1

    def next_wake_ms(self) -> int | None:
        """When a delay, a backoff or a throttle next ends, or a timer is next due."""
        states = filter(None, (owner.state for owner in self.service.owners.values()))
        wakes = [*map(next_wake_ms, states), self.service.shares.totals.next_ms]
        wakes += (runner.first_ms() for runner in self.timers.values())
        return min((x for x in wakes if x and x > self.clock.now_ms()), default=None)

    def _apply_arrivals(self, database: Database) -> None:
        if self.service.owners[database.name].state:
            self.service.catch_up(database.name)
        apply_arrivals(self.backend, database, has_ended=lambda _: True)
