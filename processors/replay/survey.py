"""What a database's topics say about it, and whether they still cover its state."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import msgspec
from msgspec import Struct

from fairlane.fdb_layer import layout
from fairlane.ingest.log.seam import pages
from fairlane.processors.backend import Backend
from fairlane.processors.outcomes import main_partition
from fairlane.processors.reading import CLOCK_JUMP_MS, Reader
from fairlane.processors.rewinds import rewound_cursor, rewound_cursors
from fairlane.schemas.defaults import Default
from fairlane.schemas.erasures import base_after, erasure_before
from fairlane.schemas.errors import Refused
from fairlane.schemas.events import Erase
from fairlane.schemas.homes import Home
from fairlane.schemas.messages import Assigned, Checkpoint, Defaulted, Erased, Homed, SnapshotEnd
from fairlane.schemas.routes import INPUT_LANES, Assignment, Topic
from fairlane.schemas.stamps import Cursor, Cursors

# Told the phase, and how many of how many records it has read.
OnProgress = Callable[[str, int, int], object]


class _Ended(Struct, tag="Ended"):
    pass


class _Ticked(Struct, tag="Ticked"):
    pass


class _Used(Struct, tag="Used"):
    pass


class _SnapshotPart(Struct, tag="SnapshotPart"):
    snapshot: bytes


_decode = msgspec.msgpack.Decoder(
    list[
        Homed
        | Assigned
        | Defaulted
        | Erased
        | Checkpoint
        | SnapshotEnd
        | _Ended
        | _Ticked
        | _Used
        | _SnapshotPart
    ]
).decode


@dataclass
class Survey:
    homes: dict[str, Home] = field(default_factory=dict)
    versions: dict[str, int] = field(default_factory=dict)  # the highest of any home
    lived_ms: dict[str, int] = field(default_factory=dict)  # when each was last logged as here
    floors: dict[tuple[str, int], Cursors] = field(default_factory=dict)  # by account and stay
    assignments: dict[str, Assignment] = field(default_factory=dict)
    defaults: list[Default] = field(default_factory=list)
    erasures: dict[bytes, bytes] = field(default_factory=dict)  # stamps, by account's digest
    progress: Cursors = field(default_factory=dict)
    snapshot: SnapshotEnd | None = None
    parts: Counter[bytes] = field(default_factory=Counter)  # that were found, by snapshot
    serial: int = 0  # the highest of any checkpoint
    setback_ms: int = 0  # as the last checkpoint has it
    incomplete: bool = False  # the log has lost records that no snapshot stands for

    def start(self, partition: bytes) -> Cursor:
        """Where the replay of an input partition begins."""
        return self.snapshot.cursors.get(partition, Cursor()) if self.snapshot else Cursor()

    def outcomes_start(self, partition: int) -> int:
        offsets = self.snapshot.outcomes if self.snapshot else []
        return offsets[partition] if partition < len(offsets) else 0

    def assigned(self, account: str, at: Assignment) -> None:
        if account not in self.assignments or at.epoch > self.assignments[account].epoch:
            self.assignments[account] = at
            self.note_erasure(layout.account_id(account), erasure_before(at.epoch))

    def note_erasure(self, node: bytes, stamp: bytes) -> None:
        if stamp > self.erasures.get(node, b""):
            self.erasures[node] = stamp

    def erased(self, account: str) -> bytes:
        return self.erasures.get(layout.account_id(account), b"") if self.erasures else b""

    def forget_erased(self) -> None:
        self.homes = {
            x: y for x, y in self.homes.items() if y.at.epoch > base_after(self.erased(x))
        }
        self.assignments = {
            x: at for x, at in self.assignments.items() if at.epoch > base_after(self.erased(x))
        }


def read_outcomes(
    backend: Backend,
    source: str,
    progress: OnProgress = lambda *_: None,
    starts: Sequence[int] = (),
) -> Survey:
    """What is left of the `outcomes` topic, whether or not that is enough for a replay."""
    found, topic = Survey(), Topic(source, "outcomes")
    # Fix the main partition's end first, so that the others hold all that its checkpoints cover.
    earlier = backend.log.bounds(topic)
    bounds = backend.log.bounds(topic)
    main = main_partition(source, len(earlier))
    bounds[main] = earlier[main]
    for partition, start in enumerate(starts):
        bounds[partition] = start, bounds[partition][1]
    done, total = 0, sum(end - first for first, end in bounds)
    for partition, (first, end) in sorted(enumerate(bounds), key=lambda each: each[0] != main):
        for records in pages(backend.log, topic, partition, first, end):
            for record in records:
                for message in _decode(record.value or b""):
                    _note(found, message, source)
                    if isinstance(message, Homed) and message.home.at.database == source:
                        name = message.home.account
                        found.lived_ms[name] = max(record.time_ms, found.lived_ms.get(name, 0))
            done += len(records)
            progress("surveying", min(done, total), total)
    found.forget_erased()
    return found


def survey(backend: Backend, source: str, progress: OnProgress) -> Survey:
    """Raises Refused if retention has removed something that a replay would need."""
    found, topic = read_outcomes(backend, source, progress), Topic(source, "outcomes")
    _allow_for_losses(backend, source, found)
    for partition, (first, end) in enumerate(backend.log.bounds(topic)):
        _check_covered(found, topic, partition, found.outcomes_start(partition), first, end)
    partitions = backend.partitions(source, INPUT_LANES)
    for place, (topic, partition, first, end) in partitions.items():
        _check_covered(found, topic, partition, found.start(place).offset, first, end)
    for place, cursor in found.progress.items():
        if place not in partitions and cursor > found.start(place):
            raise Refused(
                f"the log no longer covers database `{source}`: one of its topics has been "
                "recreated since the last snapshot, and the events that it held are gone"
            )
    for place, (topic, partition, _, end) in partitions.items():
        if topic.lane != "moves":
            _find_erases(backend, found, Reader(topic, partition, place), end)
    found.forget_erased()
    return found


def _allow_for_losses(backend: Backend, source: str, found: Survey) -> None:
    """Where the log has lost records and used their offsets again, start before the new ones."""
    snapshot, logged = found.snapshot, found.progress
    found.progress = rewound_cursors(backend, source, INPUT_LANES, logged)
    behind = found.setback_ms >= (snapshot.started_ms if snapshot else 1)
    found.incomplete = behind or found.progress != logged
    if snapshot:
        topic, time_ms = Topic(source, "outcomes"), snapshot.started_ms + CLOCK_JUMP_MS
        snapshot.cursors = rewound_cursors(backend, source, INPUT_LANES, snapshot.cursors)
        snapshot.outcomes = [
            rewound_cursor(backend, topic, number, Cursor(offset, 0, time_ms)).offset
            for number, offset in enumerate(snapshot.outcomes)
        ]


def _find_erases(backend: Backend, found: Survey, reader: Reader, end: int) -> None:
    """Those that the database had not applied, so that nothing of their accounts is restored."""
    cursor = found.progress.get(reader.id, Cursor())
    for records in pages(backend.log, reader.topic, reader.partition, cursor.offset, end):
        for chunk in reader.chunks(records, cursor):
            cursor = chunk.end
            for each in chunk.events:
                if isinstance(each.event, Erase):
                    found.note_erasure(layout.account_id(each.event.account), each.stamp)


def _note(found: Survey, message: object, source: str) -> None:
    if isinstance(message, Homed):
        home = message.home
        found.versions[home.account] = max(home.version, found.versions.get(home.account, 0))
        if home.state == "replaying" and home.source == source:
            return  # an earlier replay's placeholder for the home that it was restoring
        if message.floor is not None:
            found.floors[home.account, home.since] = message.floor
        old = found.homes.get(home.account)
        if old is None or (home.at.epoch, home.version) >= (old.at.epoch, old.version):
            found.homes[home.account] = home
        found.assigned(home.account, home.at)
    elif isinstance(message, Assigned):
        for account, at in message.assignments.items():
            found.assigned(account, at)
    elif isinstance(message, Erased):
        for node, stamp in message.stamps.items():
            found.note_erasure(node, stamp)
    elif isinstance(message, Defaulted):
        found.defaults.append(message.default)
    elif isinstance(message, _SnapshotPart):
        found.parts[message.snapshot] += 1
    elif isinstance(message, Checkpoint):
        found.serial = max(found.serial, message.serial)
        if message.serial and message.setback_ms != found.setback_ms:
            found.setback_ms, found.progress = message.setback_ms, {}  # cursors may have gone back
        _note_progress(found, message.cursors)
    elif isinstance(message, SnapshotEnd) and found.parts[message.snapshot] >= message.parts:
        _note_progress(found, message.cursors)
        if found.snapshot is None or message.started_ms >= found.snapshot.started_ms:
            found.snapshot = message


def _note_progress(found: Survey, cursors: Cursors) -> None:
    for place, cursor in cursors.items():
        found.progress[place] = max(cursor, found.progress.get(place, cursor))


def _check_covered(
    found: Survey, topic: Topic, partition: int, needed: int, first: int, end: int
) -> None:
    if not first <= needed <= end:
        remedy = "the last snapshot needs them" if found.snapshot else "no snapshot stands for them"
        raise Refused(
            f"the log no longer covers database `{topic.database}`: partition {partition} of its "
            f"`{topic.lane}` topic holds offsets {first} to {end}, the records from {needed} on "
            f"are missing, and {remedy}"
        )
