"""A database's last 24 hours, as samples of its totals."""

from collections.abc import Iterator

import msgspec
from msgspec import Struct

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.activity import Work
from fairlane.fdb_layer.database import Database
from fairlane.fdb_layer.engines.seam import Span, Transaction
from fairlane.schemas.messages import pack

SAMPLE_MS = 10_000
KEPT_MS = 24 * 3_600_000

_PAGE_ROWS = 1_000


class Sample(Struct, frozen=True, array_like=True, gc=False):
    at_ms: int
    work: Work
    queued: dict[str, int]  # by shard
    running: int
    lag: int | None  # None if the log did not answer
    oldest_wait_ms: int


_decode_sample = msgspec.msgpack.Decoder(Sample).decode


def write_sample(tx: Transaction, sample: Sample) -> None:
    """It takes the place of any other of the same interval, and of those that are too old.

    Work is the difference between two samples, so each keeps one before it to count from.
    """
    if last_before(tx, sample.at_ms) is None:
        origin = Sample(sample.at_ms - SAMPLE_MS, Work(), {}, 0, None, 0)
        tx.set(_key(origin.at_ms), pack(origin))
    tx.set(_key(sample.at_ms), pack(sample))
    if expired := last_before(tx, sample.at_ms - KEPT_MS):
        tx.clear_range(layout.HISTORY, _key(expired.at_ms))


def last_before(tx: Transaction, at_ms: int) -> Sample | None:
    """The latest sample of an earlier interval."""
    rows = tx.scan(Span(layout.HISTORY, _key(at_ms), 1, reverse=True), snapshot=True)
    return _decode_sample(rows[0][1]) if rows else None


def read_samples(database: Database, since_ms: int) -> Iterator[Sample]:
    span = layout.under(layout.HISTORY, _PAGE_ROWS, _key(since_ms))
    while True:
        rows = database.engine.read(lambda tx: tx.scan(span, snapshot=True))  # noqa: B023
        yield from (_decode_sample(value) for _, value in rows)
        if len(rows) < _PAGE_ROWS:
            return
        span = span._replace(begin=layout.after(rows[-1][0]))


def _key(at_ms: int) -> bytes:
    return layout.HISTORY + layout.time(max(0, at_ms - at_ms % SAMPLE_MS))
