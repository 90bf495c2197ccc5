"""What processes tell each other through a database: their work, executors and limits reached.

Each process reports in the background, so that none of this costs a lease anything.
"""

from collections.abc import Iterable, Sequence
from hashlib import blake2b
from itertools import chain
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import Database, all_rows
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.schemas.limits import WAIT_BOUNDS
from fairlane.schemas.messages import pack

REPORT_MS = 2_000
RECENT_MS = 5_000  # what has not been reported for this long has stopped


class Work(NamedTuple):
    """Running totals."""

    applied: int = 0  # events
    completed: int = 0
    failed: int = 0  # attempts that failed or whose lease expired
    ended: int = 0  # leases, however they ended
    spent_ms: int = 0
    waited_ms: int = 0
    # How many leased items had waited at most each of WAIT_BOUNDS, then how many in all.
    waits: tuple[int, ...] = (0,) * (len(WAIT_BOUNDS) + 1)

    @classmethod
    def of(cls, counts: Sequence[int]) -> "Work":
        applied, completed, failed, ended, spent_ms, waited_ms, *waits = counts
        return cls(applied, completed, failed, ended, spent_ms, waited_ms, tuple(waits))

    @property
    def counts(self) -> tuple[int, ...]:
        return *self[:-1], *self.waits

    def since(self, before: "Work") -> "Work":
        return Work.of([new - old for new, old in zip(self.counts, before.counts, strict=True)])


class Poll(Struct, frozen=True, array_like=True):
    """An executor's requests for one kind of work. None stands for any name."""

    executor: str
    functions: frozenset[str] | None
    envs: frozenset[str] | None
    shards: frozenset[str] | None
    asked_ms: int
    spare_ms: int  # when it last had a slot that there was no work for


class ReachedLimit(Struct, frozen=True, array_like=True, gc=False):
    """A limit that a claim has used up."""

    node: bytes
    reason: Literal["throttled", "concurrency"]
    limit: int
    period: float  # of a throttle
    at_ms: int
    use: float  # the part of what it allows that has lately been taken


class Report(Struct, frozen=True, array_like=True):
    number: int  # rises with each report that has work to add
    at_ms: int
    limits: list[ReachedLimit]


_WORK_COUNTS = len(Work().counts)
_decode_poll = msgspec.msgpack.Decoder(Poll).decode
_decode_report = msgspec.msgpack.Decoder(Report).decode


def write_report(tx: Transaction, process: bytes, report: Report, work: Work) -> None:
    """Safe to repeat: the work of a number is added once."""
    key = layout.REPORTS + process
    stored = tx.get(key)
    if stored is None or _decode_report(stored).number < report.number:
        tx.add(layout.WORK_DONE, layout.counters(*work.counts), 8 * _WORK_COUNTS)
    tx.set(key, pack(report))


def read_work(tx: Transaction) -> Work:
    return Work.of(layout.read_counters(tx.get(layout.WORK_DONE, snapshot=True), _WORK_COUNTS))


def read_reports(database: Database) -> dict[bytes, Report]:
    """By key."""
    rows = chain.from_iterable(all_rows(database, layout.REPORTS, 50))
    return {key: _decode_report(value) for key, value in rows}


def write_polls(tx: Transaction, polls: Iterable[Poll]) -> None:
    for poll in polls:
        lists = (poll.functions, poll.envs, poll.shards)
        name = pack([poll.executor, *(None if x is None else sorted(x) for x in lists)])
        tx.set(layout.POLLS + blake2b(name, digest_size=12).digest(), pack(poll))


def read_polls(database: Database) -> dict[bytes, Poll]:
    """By key."""
    rows = chain.from_iterable(all_rows(database, layout.POLLS, 500))
    return {key: _decode_poll(value) for key, value in rows}
