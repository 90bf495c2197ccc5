"""Merging a database's topics into a database. Any part of it may be done twice."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from hashlib import blake2b
from typing import NamedTuple

import msgspec

from fairlane.fdb_layer import held, layout
from fairlane.fdb_layer.database import Database, UnitOfWork
from fairlane.fdb_layer.defaults import copies_for, defaults_in
from fairlane.fdb_layer.horizons import Horizon
from fairlane.fdb_layer.intake import hold_undecided, unhold
from fairlane.fdb_layer.landing import hand_over, land
from fairlane.fdb_layer.meta import read_cursor
from fairlane.fdb_layer.moves.erasures import note_erasure
from fairlane.fdb_layer.records import read_copies
from fairlane.ingest.log.seam import LogRecord, pages
from fairlane.processors.backend import Backend
from fairlane.processors.default_copies import copy_defaults, store_all
from fairlane.processors.forwarding import forward
from fairlane.processors.halving import in_halves
from fairlane.processors.outcomes import main_partition
from fairlane.processors.reading import Reader
from fairlane.processors.replay import changes
from fairlane.processors.replay.overtakers import overtakers
from fairlane.processors.replay.survey import OnProgress, Survey
from fairlane.processors.replay.usage import restore_usage
from fairlane.schemas.erasures import base_after
from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.events import NO_ACCOUNT, Enqueue, Erase, Move, Schedule, Unschedule
from fairlane.schemas.homes import Home
from fairlane.schemas.messages import (
    PART_BYTES,
    PART_FUNCTIONS,
    Ended,
    HeldEvent,
    MoveBatch,
    Part,
    Rules,
    SnapshotPart,
    Ticked,
    decode_move_message,
    decode_outcomes,
    pack,
)
from fairlane.schemas.records import Copy, FunctionName
from fairlane.schemas.routes import Lane
from fairlane.schemas.stamps import Cursor, Stamped

logger = logging.getLogger(__name__)

_BATCH_RECORDS = 1_000

_decode_place = msgspec.msgpack.Decoder(tuple[bytes, dict[bytes, Cursor]]).decode


class _State(NamedTuple):
    account: bytes
    since: int
    rules: list[Rules]
    parts: list[Part]


@dataclass
class Restorer:
    backend: Backend
    source: str
    into: Database
    found: Survey
    homes: dict[str, Home]  # of the accounts to restore, as they were in the source
    # Takes the events that the source may have held or left unforwarded, and returns those of any
    # accounts that it has added to `homes`.
    strays: Callable[[list[Stamped]], list[Stamped]]
    progress: OnProgress
    awaited: frozenset[str] = frozenset()  # not living here, but a move may have sent markers ahead
    live: Database | None = None  # the source, if it still passes on other databases' events itself
    records: int = 0
    horizon: Horizon = field(default_factory=Horizon)  # of the snapshot's held events
    _places: dict[bytes, Cursor] = field(default_factory=dict)
    _gathered: list[_State] = field(default_factory=list)
    _weight: float = 0
    _erases: set[bytes] = field(default_factory=set)  # stamps, since each partition has a copy

    def run(self) -> None:
        key = layout.REPLAYS + self.source.encode()
        snapshot = self.found.snapshot.snapshot if self.found.snapshot else b""
        job = blake2b(pack([snapshot, sorted(self.homes)]), digest_size=16).digest()
        self._places = {}
        if stored := self.into.engine.read(lambda tx: tx.get(key)):
            stored_job, places = _decode_place(stored)
            self._places = places if stored_job == job else {}
        store_all(self.into, self.found.defaults)
        others = [each for each in self.backend.databases.values() if each.name != self.source]
        copy_defaults(others, self.into)
        # Outcomes first, so that finished work is never written back.
        phases: list[tuple[str, tuple[Lane, ...]]] = [
            ("outcomes", ("outcomes",)),
            ("snapshot", ("outcomes",) if snapshot else ()),
            ("moves", ("moves",)),
            ("events", ("events", "bulk")),
        ]
        for phase, lanes in phases:
            for _ in self._read(phase, lanes):
                self.backend.apply_arrivals(self.into)  # or others' events would wait behind a pile
                self.into.transact(lambda tx: tx.set(key, pack((job, self._places))))
        restore_usage(self.backend.log, self.source, self.into, self.found)
        for events in () if self.live else overtakers(self.backend, self.source, self.found):
            strays = [x for x in events if not self._is_erasing(x)]
            self._land([], strays, [])
        for events in changes.in_order(self.into, self.homes):
            self.into.change(partial(self._merge, events, in_order=True))
            self.backend.apply_arrivals(self.into)
        awaited = {node: True for home in self.homes.values() for node in home.awaited or ()}
        if awaited:
            self.into.change(partial(hand_over, rules=[], parts=[], copying=awaited))
        self.backend.apply_arrivals(self.into)
        self.into.transact(lambda tx: tx.clear(key))

    def _read(self, phase: str, lanes: Sequence[Lane]) -> Iterator[None]:
        """Yields when `_places` has moved on."""
        partitions = self.backend.partitions(self.source, lanes)
        if lanes == ("outcomes",):
            # The main partition has the snapshot, and outcomes of format 1, which are the oldest.
            main = main_partition(self.source, len(partitions))
            first = {place: each for place, each in partitions.items() if each[1] == main}
            partitions = first | partitions
        starts = {
            place: self._places.get(phase.encode() + place)
            or (
                Cursor(self.found.outcomes_start(number))
                if topic.lane == "outcomes"
                else self.found.start(place)
            )
            for place, (topic, number, _, _) in partitions.items()
        }
        done, total = 0, sum(end - starts[place].offset for place, (*_, end) in partitions.items())
        for place, (topic, number, _, end) in partitions.items():
            cursor = starts[place]
            for records in pages(self.backend.log, topic, number, cursor.offset, end):
                if phase == "events":
                    cursor = self._take_events(Reader(topic, number, place), records, cursor)
                else:
                    for record in records:
                        self._take_state(phase, record)
                    self._flush()
                    cursor = Cursor(records[-1].offset + 1)
                self._places[phase.encode() + place] = cursor
                yield
                done += len(records)
                self.progress(phase, min(done, total), total)

    def _take_state(self, phase: str, record: LogRecord) -> None:
        if phase == "moves":
            try:
                batch = decode_move_message(record.value or b"")
            except msgspec.MsgspecError:
                return  # it was rejected when it was first read
            if isinstance(batch, MoveBatch):
                self._gather(batch.account, batch.to.epoch, batch.rules, batch.leased + batch.parts)
            return
        for message in decode_outcomes(record.value or b""):
            if phase == "outcomes" and isinstance(message, Ended):
                if message.name.account in self.homes:
                    copies = [Copy(each, message.result) for each in message.records]
                    part = Part(message.name, message.rules, copies)
                    self._gather(message.name.account, message.since, [], [part])
            elif phase == "outcomes" and isinstance(message, Ticked):
                if message.name.account in self.homes:
                    copies, progress = message.schedule.as_replayed(message.name, message.times)
                    part = Part(message.name, copies=copies, schedules=[progress])
                    self._gather(message.name.account, message.since, [], [part])
            elif phase == "snapshot" and isinstance(message, SnapshotPart):
                snapshot = self.found.snapshot
                if snapshot and message.snapshot == snapshot.snapshot:
                    self._gather(message.account, message.since, message.rules, message.parts)
                    self._take_held(message.held)

    def _gather(self, account: str, since: int, rules: list[Rules], parts: list[Part]) -> None:
        """Markers and settings are true whenever they date from. The rest must be of this stay."""
        home = self.homes.get(account)
        if home is None and account not in self.awaited:
            return
        state = _State(layout.account_id(account), since, rules, [])
        self._weight += len(rules) / _BATCH_RECORDS
        for part in parts:
            if home is None or home.since != since:
                part.copies = [copy for copy in part.copies if copy.record.item is None]
                part.schedules = []
            if part.copies or part.schedules or (home and part.rules):
                state.parts.append(part)
                self._weight += (
                    1 / PART_FUNCTIONS
                    + (len(part.copies) + len(part.rules) + len(part.schedules)) / _BATCH_RECORDS
                    + sum(len(each.rule.data) for each in part.schedules if each.rule) / PART_BYTES
                    + sum(len(copy.data or b"") for copy in part.copies) / PART_BYTES
                )
        if state.rules or state.parts:
            self._gathered.append(state)
        if self._weight >= 1:
            self._flush()

    def _flush(self) -> None:
        def work(states: Sequence[_State], unit: UnitOfWork) -> int:
            unit.load_accounts(each.account for each in states)
            # After an erase, the name's next account may live in another database.
            kept = [
                each
                for each in states
                if (here := unit.account(each.account)).home and not here.being_erased
                if each.since >= base_after(here.erased)
            ]
            parts = [part for each in kept for part in each.parts]
            hand_over(unit, [x for each in kept for x in each.rules], parts, replaying=True)
            return sum(len(part.copies) for part in parts)

        def commit(states: Sequence[_State]) -> None:
            self.records += self.into.change(partial(work, states))

        if self._gathered:
            in_halves(self._gathered, commit)
        self._gathered, self._weight = [], 0

    def _take_held(self, events: list[HeldEvent]) -> None:
        for event in events:
            self.horizon.wait_for_held(event)
            try:
                stamped = unhold(event)
            except InvalidInput:
                self._land([], [], [event])
            else:
                if stamped.event.account == NO_ACCOUNT:
                    self._take_defaults([stamped])
                elif self._is_erasing(stamped):
                    continue
                elif stamped.event.account in self.homes:
                    self._land([stamped], [], [], held_moves=True)
                elif not self.live:
                    self._land([], [stamped], [], held_moves=True)

    def _take_defaults(self, events: list[Stamped]) -> None:
        store_all(self.into, defaults_in(events))
        if self.source != self.into.name:  # a lost source may not have passed them on
            others = sorted(self.backend.databases.keys() - {self.source, self.into.name})
            forward(self.backend.log, copies_for(others, events))

    def _is_erasing(self, each: Stamped) -> bool:
        """Whether it is an erase, which is applied now, or an event that one has come after."""
        if not isinstance(each.event, Erase):
            return each.stamp <= self.found.erased(each.event.account)
        if each.stamp in self._erases:
            return True
        node = layout.account_id(each.event.account)
        self.found.note_erasure(node, each.stamp)
        self.into.change(partial(note_erasure, node=node, stamp=each.stamp))
        if self.source != self.into.name:  # a lost source may not have passed it on
            others = sorted(self.backend.databases.keys() - {self.source})
            forward(self.backend.log, copies_for(others, [each]))
        self._erases.add(each.stamp)
        return True

    def _may_be_held(self, account: str) -> bool:
        return not self.live and account not in self.found.homes

    def _take_events(self, reader: Reader, records: list[LogRecord], cursor: Cursor) -> Cursor:
        found = self.found
        applied = found.progress.get(reader.id, Cursor())
        times = {record.offset: record.time_ms for record in records}
        for chunk in reader.chunks(records, cursor):
            if self.live:
                applied = self.live.engine.read(partial(read_cursor, partition=reader.id))
            # The stamp of a forwarded event does not say where it lies, so the chunk does.
            ours, strays = [], []
            for each, at in zip(chunk.events, chunk.places, strict=True):
                account = each.event.account
                if account == NO_ACCOUNT:
                    self._take_defaults([each])
                elif self._is_erasing(each):
                    continue
                elif home := self.homes.get(account):
                    floor = found.floors.get((account, home.since), {}).get(reader.id)
                    # A later record below the floor has an offset that the log had lost.
                    if (
                        not floor
                        or at >= (floor.offset, floor.index)
                        or times[at[0]] > floor.time_ms
                    ):
                        ours.append(each)
                elif at >= (applied.offset, applied.index) or self._may_be_held(account):
                    strays.append(each)
            self._land(ours, strays, chunk.newer)
            # Not all were rejected at the time: this host may lack a schedule's time zone.
            for reason, count in Counter(each.reason for each in chunk.rejections).items():
                logger.warning("the replay leaves out %d invalid events: %s", count, reason)
            cursor = chunk.end
        return cursor

    def _land(
        self,
        events: list[Stamped],
        strays: list[Stamped],
        newer: list[HeldEvent],
        held_moves: bool = False,
    ) -> None:
        landing, waiting = [], []
        events = events + (self.strays(strays) if strays else [])
        awaited = self._awaited(events)
        for each in events:
            event = each.event
            if isinstance(event, Move):
                waiting += [each] if held_moves else []
            elif each.stamp in awaited:
                waiting.append(each)
            else:
                landing.append(each)

        def hold(unit: UnitOfWork) -> None:
            for each in waiting:
                held.hold(unit.tx, each)
            for event in newer:
                held.write_held(unit.tx, held.NEWER, event)

        if landing:
            if any(self.homes[each.event.account].will_leave for each in landing):
                self.backend.apply_arrivals(self.into)  # `hold_undecided` reads their records
            in_halves(landing, lambda part: self.into.change(partial(self._merge, part)))
            self.records += len(landing)
        if waiting or newer:
            self.into.change(hold)

    def _merge(self, events: Sequence[Stamped], unit: UnitOfWork, in_order: bool = False) -> None:
        unit.load_accounts(layout.account_id(each.event.account) for each in events)
        kept, later = list[Stamped](), list[Stamped]()
        for each in events:
            name = each.event.account
            erased = unit.account(layout.account_id(name)).erased
            if self.homes[name].at.epoch < base_after(erased):  # during this replay
                # Without its route, which may have been to another database than this.
                held.hold(unit.tx, Stamped(each.stamp, each.event, each.bulk, past=each.past))
            elif each.stamp > erased:
                waits = not in_order and isinstance(each.event, Schedule | Unschedule)
                (later if waits else kept).append(each)
        changes.put_off(unit.tx, later)
        changes.remove(unit.tx, events if in_order else ())
        land(unit, hold_undecided(unit, kept), replaying=True)

    def _awaited(self, events: list[Stamped]) -> set[bytes]:
        """The stamps of the enqueues that wait for a move, and have not run."""
        identities = {
            each.stamp: node + layout.digest(x.id or each.stamp.hex())
            for each in events
            if isinstance(x := each.event, Enqueue)
            and (home := self.homes[x.account]).state in ("incoming", "replaying")
            and home.awaits(node := layout.function_id(FunctionName(x.account, x.env, x.function)))
        }
        if not identities:
            return set()
        found = self.into.engine.read(partial(read_copies, identities=list(identities.values())))
        ran = {item.stamp for copy in found.values() if (item := copy.record.item)}
        return identities.keys() - ran
