"""Events that the log's retention has removed unread or soon will, and a clock that has jumped."""

from collections.abc import Iterator
from datetime import datetime
from functools import partial
from typing import Literal

from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.fdb_layer.meta import read_cursor, read_cursors, require_ready, write_cursor
from fairlane.processors.backend import Backend
from fairlane.processors.forwarding import Forwarder
from fairlane.processors.reading import CLOCK_JUMP_MS
from fairlane.processors.replay.snapshot import take_snapshot
from fairlane.schemas.errors import Refused
from fairlane.schemas.events import LAST_MS
from fairlane.schemas.messages import Rejection
from fairlane.schemas.reports import LogGap
from fairlane.schemas.routes import INPUT_LANES, Topic
from fairlane.schemas.stamps import Cursor, Cursors
from fairlane.schemas.times import to_datetime

# Warn once an unapplied event has used this part of the retention.
_WARNING_PART = 0.1

Partitions = dict[bytes, tuple[Topic, int, int, int]]  # as `Backend.partitions` gives them


def describe_gap(gap: LogGap) -> str:
    limits = (("after", gap.after), ("before", gap.before))
    times = " and ".join(f"{word} {_text(moment)}" for word, moment in limits if moment)
    return (
        f"retention removed offsets {gap.first} to {gap.last} of partition {gap.partition} of "
        f"`{gap.database}.{gap.lane}` before they were applied"
        + (f"; they were published {times}" if times else "")
    )


def log_warnings(
    backend: Backend, partitions: Partitions, cursors: Cursors
) -> Iterator[tuple[Literal["warn", "fail"], str]]:
    """What an operator should hear about a database's place in the log."""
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
                    deadline = _text(to_datetime(record.time_ms + retention_ms))
                    loss = f", or retention may remove them from {deadline}"
                    text = (
                        f"events in {name} have waited since {_text(to_datetime(record.time_ms))}; "
                        f"get its processor going{loss if backend.config.log.kafka else ''}"
                    )
                    yield "warn", text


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


def _text(moment: datetime) -> str:
    return moment.strftime("%Y-%m-%d %H:%M:%S UTC")
