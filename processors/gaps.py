"""Events that retention has removed unread, and what else is amiss between log and database."""

from collections.abc import Iterator
from datetime import datetime
from functools import partial
from typing import Literal

from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.fdb_layer.meta import read_cursor, read_cursors, require_ready, write_cursor
from fairlane.fdb_layer.setbacks import read_serials, read_setbacks
from fairlane.processors.backend import Backend
from fairlane.processors.forwarding import Forwarder
from fairlane.processors.outcomes import logged_serial
from fairlane.processors.reading import CLOCK_JUMP_MS
from fairlane.processors.reconcile import changes_since, describe_copy, reconcile
from fairlane.processors.replay.snapshot import take_snapshot
from fairlane.processors.rewinds import describe_loss, is_intact, stored_cursors
from fairlane.schemas.errors import Refused, Unavailable
from fairlane.schemas.events import LAST_MS
from fairlane.schemas.messages import Rejection
from fairlane.schemas.reports import LogGap
from fairlane.schemas.routes import INPUT_LANES, Topic
from fairlane.schemas.stamps import Cursor, Cursors
from fairlane.schemas.times import to_datetime, to_ms, utc_text

# Warn once an unapplied event has used this part of the retention.
_WARNING_PART = 0.1

_SETBACK_SHOWN_MS = 86_400_000

LogWarning = tuple[Literal["warn", "fail"], str]

Partitions = dict[bytes, tuple[Topic, int, int, int]]  # as `Backend.partitions` gives them


def describe_gap(gap: LogGap) -> str:
    limits = (("after", gap.after), ("before", gap.before))
    times = " and ".join(f"{word} {utc_text(to_ms(moment))}" for word, moment in limits if moment)
    return (
        f"retention removed offsets {gap.first} to {gap.last} of partition {gap.partition} of "
        f"`{gap.database}.{gap.lane}` before they were applied"
        + (f"; they were published {times}" if times else "")
    )


def log_warnings(
    backend: Backend,
    database: str,
    partitions: Partitions,
    cursors: Cursors,
    thorough: bool = False,
) -> Iterator[LogWarning]:
    """What an operator should hear about a database's place in the log.

    With `thorough` it reads each partition, to find a setback that no service has noticed yet.
    """
    ahead = any(cursors.get(at, Cursor()).reached > end for at, (*_, end) in partitions.items())
    if thorough or ahead:
        yield from _lost_records(backend, database)
    yield from _setbacks(backend, database, thorough)
    if error := _gap_error(backend, partitions, cursors):
        yield "fail", error
    now_ms, retention_ms = backend.clock.now_ms(), backend.config.log.retention.ms
    old_ms = now_ms - _WARNING_PART * retention_ms
    late: set[Topic] = set()
    for place, (topic, number, first, end) in partitions.items():
        cursor, name = cursors.get(place, Cursor()), f"`{topic.database}.{topic.lane}`"
        if cursor.time_ms > now_ms + CLOCK_JUMP_MS:
            text = (
                f"the log's clock has been {(cursor.time_ms - now_ms) / 1000:.0f} s or more ahead "
                f"of this machine's on partition {number} of {name}, and what was published then "
                "is due that much later; run NTP on every machine"
            )
            yield "fail", text
        # A partition whose last applied record is recent has no older one waiting.
        if first <= cursor.offset < end and cursor.time_ms < old_ms and topic not in late:
            for record in backend.log.read(topic, number, cursor.offset, 1)[:1]:
                if 0 < record.time_ms < old_ms:
                    late.add(topic)
                    deadline = utc_text(record.time_ms + retention_ms)
                    loss = f", or retention may remove them from {deadline}"
                    text = (
                        f"events in {name} have waited since {utc_text(record.time_ms)}; "
                        f"get its processor going{loss if backend.config.log.kafka else ''}"
                    )
                    yield "warn", text


def _lost_records(backend: Backend, name: str) -> Iterator[LogWarning]:
    for reader, row in stored_cursors(backend, backend.databases[name], INPUT_LANES):
        if not is_intact(backend.log, reader.topic, reader.partition, row):
            yield "fail", f"{describe_loss(reader, row)}; start its processor, which reads it again"


def _setbacks(backend: Backend, name: str, thorough: bool) -> Iterator[LogWarning]:
    database = backend.databases[name]
    logged = logged_serial(backend.log, name) if thorough else None
    status, serials, setbacks = database.engine.read(
        lambda tx: (require_ready(tx, name), read_serials(tx), read_setbacks(tx))
    )
    for each in setbacks:
        if each.at_ms > backend.clock.now_ms() - _SETBACK_SHOWN_MS:
            yield "warn", f"{utc_text(each.at_ms)}: {each.text}"
    if serials.copied_ms is not None or (logged or 0) > serials.issued:
        copied_ms = serials.confirmed_ms if serials.copied_ms is None else serials.copied_ms
        text = f"{describe_copy(name, copied_ms)}; run `fairlane init`, which brings it up to date"
        try:
            if thorough:
                changes_since(backend, database, copied_ms)
        except Unavailable as error:
            text = str(error)
        yield "fail", text
    elif status.lacks_snapshot:
        yield "warn", f"a replay of `{name}` needs a new snapshot; run `fairlane snapshot`"


def refuse_gaps(backend: Backend, database: str) -> None:
    if error := _gap_error(backend, *read_places(backend, database)):
        raise Refused(error)


def read_places(backend: Backend, database: str) -> tuple[Partitions, Cursors]:
    def read(tx: Transaction) -> Cursors:
        require_ready(tx, database)
        return read_cursors(tx)

    # In this order, so that a cursor is never older than the bounds that it is compared with.
    partitions = backend.partitions(database, INPUT_LANES)
    return partitions, backend.databases[database].engine.read(read)


def accept_gaps(backend: Backend, name: str) -> list[LogGap]:
    """Move each cursor that retention has passed to the first record that is left."""
    database = backend.databases[name]
    reconcile(backend, database)  # an older copy's gap is no loss: a replay has those events
    gaps = dict(_gaps(backend, *read_places(backend, name)))
    now_ms = backend.clock.now_ms()
    # Record the loss first, so that it is on `fairlane rejected` even if this process dies.
    Forwarder(backend, database).reject(
        [
            Rejection(gap.lane, gap.partition, gap.first, 0, now_ms, describe_gap(gap), "")
            for gap in gaps.values()
        ]
    )
    if gaps:
        database.transact(partial(_skip, gaps))
        take_snapshot(backend, name, lambda _: None)  # a replay could not cross the gap
    return list(gaps.values())


def _skip(gaps: dict[bytes, LogGap], tx: Transaction) -> None:
    for place, gap in gaps.items():
        cursor = read_cursor(tx, place)
        write_cursor(tx, place, max(cursor, Cursor(gap.last + 1, 0, cursor.time_ms)))


def _gap_error(backend: Backend, partitions: Partitions, cursors: Cursors) -> str | None:
    for _, gap in _gaps(backend, partitions, cursors):
        return f"{describe_gap(gap)}. Run `fairlane accept-gap` to go on without them"
    return None


def _gaps(
    backend: Backend, partitions: Partitions, cursors: Cursors
) -> Iterator[tuple[bytes, LogGap]]:
    for place, (topic, number, first, _) in partitions.items():
        cursor = cursors.get(place, Cursor())
        if cursor.offset < first:
            following = backend.log.read(topic, number, first, 1)
            gap = LogGap(
                database=topic.database,
                lane=topic.lane,
                partition=number,
                first=cursor.offset,
                last=first - 1,
                after=_moment(cursor.time_ms),
                before=_moment(following[0].time_ms if following else 0),
            )
            yield place, gap


def _moment(time_ms: int) -> datetime | None:
    return to_datetime(time_ms) if 0 < time_ms <= LAST_MS else None
