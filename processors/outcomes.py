"""Publishing a database's outbox to its `outcomes` topic, from which a replay learns results.

An account's results and homes keep their order in one partition. All else goes to the database's
main partition: assignments, checkpoints and snapshots, and in format 1 everything.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from zlib import crc32

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from fairlane.fdb_layer.arrivals import read_applied, read_sequence
from fairlane.fdb_layer.database import Database, UnitOfWork
from fairlane.fdb_layer.engines.seam import Row, Transaction
from fairlane.fdb_layer.meta import read_cursors, read_status, require_ready
from fairlane.fdb_layer.outbox import clear_outbox, read_outbox
from fairlane.fdb_layer.setbacks import (
    Serials,
    ask_for_snapshot,
    note_setback,
    read_serials,
    write_serials,
)
from fairlane.ingest.log.partitioning import partition_of
from fairlane.ingest.log.seam import Entry, Log, pages
from fairlane.processors.rewinds import PAUSE_MS
from fairlane.schemas.errors import Refused
from fairlane.schemas.homes import Home
from fairlane.schemas.messages import PART_BYTES, Checkpoint, OutcomeMessage, pack
from fairlane.schemas.routes import Topic
from fairlane.schemas.stamps import Cursor, Cursors

logger = logging.getLogger(__name__)

_PAGE_ROWS = 200
_TAIL_RECORDS = 8  # more than one, since two publishers' checkpoints may be out of order
_SKEW_MS = 5_000  # between a serial, which is a service's time, and the log's time

# Accounts share this many record keys, so that a record holds the results of many.
# Changing it would reorder an account's outcomes.
_KEYS = 32


class _Addressed(Struct, gc=False):
    """As much of any outcome as says whose it is."""

    name: tuple[str, Raw, Raw] | None = None
    home: Home | None = None


class _Numbered(Struct, gc=False):
    """As much of any outcome as says whether it is a checkpoint, and which."""

    type: str
    serial: int = 0


_decode_numbered = msgspec.msgpack.Decoder(list[_Numbered]).decode
_split = msgspec.msgpack.Decoder(list[Raw]).decode
_decode_addresses = msgspec.msgpack.Decoder(list[_Addressed]).decode


def main_partition(database: str, partitions: int) -> int:
    return partition_of(database, partitions)


def outcome_entry(database: str, value: bytes | Sequence[OutcomeMessage]) -> Entry:
    """A record for the main partition."""
    packed = value if isinstance(value, bytes) else pack(value)
    return Entry(Topic(database, "outcomes"), database, packed)


class Published(Struct, frozen=True):
    anything: bool = False
    checkpoint: Cursors = {}
    # The next one, which must wait until the owner has applied the arrivals below `sequence`.
    waiting: Cursors = {}
    sequence: int = 0


_NOTHING = Published()


def publish_outbox(log: Log, database: Database, last: Published = _NOTHING) -> Published:
    """Publish all that was committed before the call, then a checkpoint unless it is the same.

    A checkpoint says that the log has all that the events before it have led to. So it names only
    cursors that the owner has reached too. Safe to run twice at once: whoever reads the topic
    merges what it finds.
    """

    def read(tx: Transaction) -> tuple[list[Row], Published]:
        status = read_status(tx, database.name)
        if status is None or not status.ready:
            return [], _NOTHING
        return read_outbox(tx, _PAGE_ROWS), _following(tx, last)

    def clear(rows: list[Row], serial: int, tx: Transaction) -> None:
        clear_outbox(tx, rows)
        serials = read_serials(tx)
        if serials.confirmed < serial <= serials.issued:
            write_serials(tx, replace(serials, confirmed=serial, confirmed_ms=now_ms()))

    anything, now_ms = False, database.clock.now_ms
    while True:
        rows, found = database.engine.read(read)
        cursors = found.checkpoint
        complete, serial = len(rows) < _PAGE_ROWS, 0
        if rows:
            anything = True
            log.append(list(_entries(database.name, rows)))
        if complete and (anything or (cursors and cursors != last.checkpoint)):
            # Only now, since partitions have no order among them.
            anything, serial = True, _write_checkpoint(log, database, cursors)
        if anything:
            database.transact(partial(clear, rows, serial))
        if complete:
            return replace(found, anything=anything)


def _following(tx: Transaction, last: Published) -> Published:
    cursors, sequence, applied = read_cursors(tx), read_sequence(tx), read_applied(tx)
    if applied >= sequence:
        return Published(checkpoint=cursors)
    earlier = chain(last.checkpoint.items(), last.waiting.items())
    if last.sequence > sequence or any(x > cursors.get(place, Cursor()) for place, x in earlier):
        last = _NOTHING  # the database or its log has gone back
    if applied < last.sequence:
        return last
    return Published(False, last.waiting or last.checkpoint, cursors, sequence)


def _write_checkpoint(log: Log, database: Database, cursors: Cursors) -> int:
    def issue(tx: Transaction) -> Checkpoint:
        status, serials = require_ready(tx, database.name), read_serials(tx)
        serial = max(database.clock.now_ms(), serials.issued + 1)
        write_serials(tx, replace(serials, issued=serial))
        return Checkpoint(cursors, serial, status.setback_ms)

    # A new serial would hide a loss, which can only have happened in a pause.
    if abs(database.clock.now_ms() - database.engine.read(read_serials).confirmed_ms) >= PAUSE_MS:
        compare_serials(log, database)
    checkpoint = database.transact(issue)
    log.append([outcome_entry(database.name, [checkpoint])])
    return checkpoint.serial


def compare_serials(log: Log, database: Database) -> int | None:
    """Note it if the database or its outcomes have gone back. Return an older copy's time."""
    text = (
        f"`{database.name}.outcomes` has lost its latest records. The database has kept the "
        "results that they held"
    )

    def read(tx: Transaction) -> Serials:
        require_ready(tx, database.name)
        return read_serials(tx)

    def note(logged: int, unit: UnitOfWork) -> tuple[Serials, bool]:
        serials, lost = read(unit.tx), False
        if logged > serials.issued:
            copied_ms = serials.confirmed_ms if serials.copied_ms is None else serials.copied_ms
            serials = replace(serials, issued=logged, confirmed=logged, copied_ms=copied_ms)
            ask_for_snapshot(unit)  # which makes it catch up first
        elif logged < before.confirmed <= serials.confirmed:
            serials, lost = replace(serials, confirmed=logged), True
            note_setback(unit, text)
        write_serials(unit.tx, serials)
        return serials, lost

    before = database.engine.read(read)
    logged = logged_serial(log, database.name, before.confirmed)
    if logged is None or before.confirmed <= logged <= before.issued:
        return before.copied_ms
    serials, lost = database.change(partial(note, logged))
    if lost:
        logger.warning("%s", text)
    return serials.copied_ms


def logged_serial(log: Log, database: str, confirmed: int = 0) -> int | None:
    """That of the last checkpoint. None if it had none, or if retention may have removed it.

    An earlier one may lie after it. So `confirmed` is looked for as far back as it can be.
    """
    topic = Topic(database, "outcomes")
    bounds = log.bounds(topic)
    main = main_partition(database, len(bounds))
    (first, end), count = bounds[main], _TAIL_RECORDS
    serials: list[int] = []
    while end > first:
        start = max(first, end - count)
        try:
            records = list(chain.from_iterable(pages(log, topic, main, start, end)))
        except Refused:
            if log.bounds(topic)[main][0] <= start:
                raise
            return logged_serial(log, database, confirmed)  # retention has just passed `start`
        serials += [
            each.serial
            for record in records
            for each in _decode_numbered(record.value or b"")
            if each.type == Checkpoint.__struct_config__.tag
        ]
        too_early = any(record.time_ms < confirmed - _SKEW_MS for record in records)
        if serials and (too_early or max(serials) >= confirmed):
            break
        end, count = start, 2 * count
    if serials:
        return max(serials) or None
    return None if first else 0


def _entries(database: str, rows: list[Row]) -> Iterator[Entry]:
    groups: dict[int | None, list[Raw]] = defaultdict(list)
    for _, value in rows:
        for message, of in zip(_split(value), _decode_addresses(value), strict=True):
            account = of.name[0] if of.name else of.home and of.home.account
            groups[crc32(account.encode()) % _KEYS if account else None].append(message)
    topic = Topic(database, "outcomes")
    for group, messages in groups.items():
        key = database if group is None else f"{database}/{group}"
        for value in _records(messages):
            yield Entry(topic, key, value)


def _records(messages: list[Raw]) -> list[bytes]:
    value, half = pack(messages), len(messages) // 2
    if len(value) <= PART_BYTES or not half:
        return [value]
    return _records(messages[:half]) + _records(messages[half:])
