"""Polls one database for due pointers and for leases that have run out."""

from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import Database
from fairlane.fdb_layer.engines.seam import Row, Span
from fairlane.fdb_layer.queue.scan import Scan, scan
from fairlane.schemas.errors import Unavailable

# A scanner looks at least this often, and so reads this far ahead.
SCAN_MS = 1_000
_AHEAD_MS = SCAN_MS + 200

# A pointer is filed at its writer's present, which is a little past by the time it commits.
# Those that come later than this are found just behind the tail, or else by the sweep.
_SLACK_MS = 100

_TAIL_ROWS = 1_000
_RECENT_ROWS = 50
_SWEEP_ROWS = 100
_FIRST_SWEEP_ROWS = 1_000

# An executor that could not renew is back well within this once a service is there again.
_START_GRACE_MS = 30_000
_TIMEOUT_SECONDS = 3.0


@dataclass
class _Shard:
    """Two cursors: the tail follows the present, and the sweep goes round what lies behind it."""

    name: str
    tail: bytes = b""
    sweep: bytes = b""
    laps_owed: int = 1
    first_lap: bool = True
    lap_version: int = 0  # the due index's, when this lap began
    overtaken: bytes = b""  # the present, when a full page took the tail beyond it


@dataclass
class Findings:
    pointers: list[tuple[str, Row]] = field(default_factory=list)
    laps: dict[str, int] = field(
        default_factory=dict
    )  # shards read whole since a due index's version
    notices: bytes = b""
    expired: list[bytes] = field(default_factory=list)  # references of grants
    next_ms: int = 0  # when to look again, unless signalled before
    behind: bool = False  # whether pointers that are due may not have been read yet


class Scanner:
    """One step at a time."""

    def __init__(self, database: Database) -> None:
        self.signal: bytes | None = None
        self._database = database
        self._shards: list[_Shard] = []
        self._since_ms: int | None = None  # since when the database has answered without a break
        self._grace_ms: float = _START_GRACE_MS
        self.restart()

    def restart(self) -> None:
        """Read everything afresh."""
        shards = self._database.config.shards()
        self._shards = [_Shard(name) for name in shards if shards[name] == self._database.name]

    def interrupted(self) -> None:
        """Executors may have been unable to renew, so each lease gets one more period."""
        if self._since_ms is not None:
            self._since_ms, self._grace_ms = None, float("inf")

    def step(self, version: int) -> Findings:
        now_ms = self._database.clock.now_ms()
        shards = self._shards
        for shard in shards:
            if not shard.sweep:
                shard.lap_version = version
        spans = [_spans(shard, now_ms) for shard in shards]
        work = partial(scan, pointers=list(chain(*spans)), until_ms=now_ms + _AHEAD_MS)
        found = self._database.view(work, _TIMEOUT_SECONDS)
        if not found.ready:
            raise Unavailable(
                f"database `{self._database.name}` is not ready; run `fairlane init`, or "
                "`fairlane replay` if it has lost its data"
            )
        findings = Findings(notices=found.notices, next_ms=now_ms + SCAN_MS)
        pages = iter(found.pages)
        for shard, own in zip(shards, spans, strict=True):
            self._advance(shard, own, list(islice(pages, len(own))), found, findings, now_ms)
        self.signal = found.signal
        self._since_ms = now_ms if self._since_ms is None else self._since_ms
        for expiry in found.expiries:
            at_ms = max(expiry.at_ms, self._since_ms + int(min(expiry.ttl_ms, self._grace_ms)))
            if at_ms <= now_ms:
                findings.expired.append(expiry.reference)
            findings.next_ms = min(findings.next_ms, at_ms)
        return findings

    def _advance(
        self,
        shard: _Shard,
        spans: list[Span],
        pages: list[list[Row]],
        found: Scan,
        findings: Findings,
        now_ms: int,
    ) -> None:
        (sweep_span, tail_span, *_), (swept, tail, *_) = spans, pages
        findings.pointers += ((shard.name, row) for row in chain(*pages))
        present = layout.shard_prefix(shard.name) + layout.time(max(0, now_ms - _SLACK_MS))
        tail_full = len(tail) == tail_span.limit
        if tail_full:
            shard.tail = layout.after(tail[-1][0])
            if shard.tail > present:
                shard.overtaken = shard.overtaken or present
        else:
            shard.tail, shard.overtaken = shard.overtaken or present, b""
        if found.signal != self.signal:
            shard.laps_owed = 2 if shard.sweep else 1
        if len(swept) == sweep_span.limit:
            shard.sweep = layout.after(swept[-1][0])
        else:
            shard.sweep, shard.first_lap = b"", False
            shard.laps_owed = max(0, shard.laps_owed - 1)
            if not tail_full:
                findings.laps[shard.name] = shard.lap_version
        findings.behind |= tail_full or shard.first_lap
        if tail_full or shard.laps_owed:
            findings.next_ms = now_ms


def _spans(shard: _Shard, now_ms: int) -> list[Span]:
    prefix = layout.shard_prefix(shard.name)
    tail = shard.tail or prefix + layout.time(max(0, now_ms - _SLACK_MS))
    rows = _FIRST_SWEEP_ROWS if shard.first_lap else _SWEEP_ROWS
    spans = [
        Span(shard.sweep or prefix, tail, rows),
        Span(tail, prefix + layout.time(now_ms + _AHEAD_MS), _TAIL_ROWS),
    ]
    if shard.sweep:
        spans.append(Span(prefix, tail, _RECENT_ROWS, reverse=True))
    return spans
