"""The records that have been fetched for each partition, and which of them share a call."""

import threading
from collections import deque
from dataclasses import dataclass, field

from fairlane.ingest.log.seam import LogRecord
from fairlane.processors.reading import record_size
from fairlane.processors.runners.pacing import CALL_BYTES
from fairlane.runtime.retries import RetryPacer
from fairlane.schemas.routes import Topic


@dataclass(eq=False)
class Feed:
    """One partition, for as long as this process holds it."""

    topic: Topic
    partition: int
    pacer: RetryPacer
    position: int | None = None  # the next offset to apply, once it is known
    stored: int | None = None  # lower than that while an account is behind
    fetched: int = 0  # the next offset to fetch
    wants_records: bool = False  # whether to fetch
    records: deque[LogRecord] = field(default_factory=deque)
    size: int = 0
    call_bytes: int = CALL_BYTES
    retry_at: float = 0.0
    turn_at: float = 0.0  # when `catch_up` last had its turn, or may have its next
    patient_until: float | None = None  # set while `catch_up` waits for one
    head_went_last: bool = False
    outside: int | None = None  # the offset that the log lacked, if that is why it began again

    def catches_up_next(self, now: float) -> bool:
        """The head and the accounts behind alternate, unless the head itself has much to read."""
        if self.patient_until is None:
            return False
        alternates = self.head_went_last and self.size < CALL_BYTES
        return not self.records or alternates or now >= self.patient_until


@dataclass
class Lane:
    changed: threading.Condition
    feeds: dict[int, Feed] = field(default_factory=dict)  # in the order of their turns
    busy: set[int] = field(default_factory=set)
    gather_until: float = 0.0


def is_free(lane: Lane, feed: Feed) -> bool:
    return feed.partition not in lane.busy and not feed.retry_at


def share_call(ready: list[Feed]) -> dict[Feed, list[LogRecord]]:
    """The first feed's records, and those of each other feed that fit in the call whole.

    A feed whose last call failed goes alone, so that its trouble does not hold up the others.
    """
    first, *others = ready
    turn = {first: _first_batch(first)}
    room = CALL_BYTES - first.size
    if first.records and not first.retry_at:
        for feed in others:
            if feed.records and not feed.retry_at and feed.size <= room:
                turn[feed] = list(feed.records)
                room -= feed.size
    return turn


def _first_batch(feed: Feed) -> list[LogRecord]:
    batch: list[LogRecord] = []
    size = 0
    for record in feed.records:
        size += record_size(record)
        if batch and size > feed.call_bytes:
            break
        batch.append(record)
    return batch
