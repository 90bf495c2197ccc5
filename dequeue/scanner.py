"""Polls one database for due pointers, inbox rows, and leases that are about to run out."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice

from fairlane.fdb_layer import layout, work_signal
from fairlane.fdb_layer.database import Database, UnitOfWork
from fairlane.fdb_layer.engines.seam import Row, Span
from fairlane.fdb_layer.inbox.rows import SharedItem
from fairlane.fdb_layer.inbox.scanning import InboxScan, lists_since, overdue_rows, read_new_rows
from fairlane.fdb_layer.queue.scan import Expiry, Scan, scan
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

# The whole inbox is read less often the more rows it has, and between those reads only its end.
_INBOX_ROWS_PER_MS = 10
_INBOX_TAIL_MS = 300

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
    # Shards that have been read whole, each with the due index's version when that read began.
    laps: dict[str, int] = field(default_factory=dict)
    entries: list[SharedItem] = field(default_factory=list)  # of inbox rows that were not known
    inbox: dict[bytes, bytes] | None = None  # its lists, if it has been read whole
    overdue: Sequence[bytes] = ()  # inbox rows to file
    notices: bytes = b""
    reviewing: bool = False  # whether a change of the defaults has functions left to visit
    expiries: list[Expiry] = field(default_factory=list)
    next_ms: int = 0  # when to look again, unless signalled before
    behind: bool = False  # whether work that is due may not have been read yet


class Scanner:
    """One step at a time."""

    def __init__(self, database: Database) -> None:
        self.signal = work_signal.state_in({})
        self._database = database
        self._shards: list[_Shard] = []
        self._whole_inbox_ms = 0  # when it is next to be read whole
        self.restart()

    def restart(self) -> None:
        """Read everything afresh."""
        self._whole_inbox_ms = 0
        shards = self._database.config.shards()
        self._shards = [_Shard(name) for name in shards if shards[name] == self._database.name]

    def step(self, version: int, known_rows: Container[bytes]) -> Findings:
        now_ms = self._database.clock.now_ms()
        shards = self._shards
        for shard in shards:
            if not shard.sweep:
                shard.lap_version = version
        spans = [_spans(shard, now_ms) for shard in shards]
        whole = not now_ms < self._whole_inbox_ms <= now_ms + SCAN_MS  # a clock may step back
        lists = lists_since(0 if whole else now_ms - _INBOX_TAIL_MS)

        def read(unit: UnitOfWork) -> tuple[Scan, InboxScan]:
            found = scan(unit, [*chain(*spans), lists], now_ms + _AHEAD_MS)
            return found, read_new_rows(unit, found.pages.pop(), known_rows)

        found, inbox = self._database.view(read, _TIMEOUT_SECONDS)
        if not found.ready:
            raise Unavailable(
                f"database `{self._database.name}` is not ready; run `fairlane init`, or "
                "`fairlane replay` if it has lost its data"
            )
        findings = Findings(
            notices=found.notices, expiries=found.expiries, next_ms=now_ms + SCAN_MS
        )
        pages = iter(found.pages)
        for shard, own in zip(shards, spans, strict=True):
            self._advance(shard, own, list(islice(pages, len(own))), found, findings, now_ms)
        self._note_inbox(inbox, whole, findings, now_ms)
        if found.reviewing:
            findings.reviewing, findings.behind, findings.next_ms = True, True, now_ms
        self.signal = found.signal
        return findings

    def _note_inbox(self, inbox: InboxScan, whole: bool, findings: Findings, now_ms: int) -> None:
        findings.entries = inbox.entries
        if whole:
            findings.inbox, findings.overdue = inbox.lists, overdue_rows(inbox.lists, now_ms)
            self._whole_inbox_ms = now_ms + len(inbox.lists) // _INBOX_ROWS_PER_MS
        else:
            # A row that was slow to commit lies before the end that has just been read.
            findings.next_ms = min(findings.next_ms, self._whole_inbox_ms)
        if inbox.more or findings.overdue:
            findings.behind, findings.next_ms, self._whole_inbox_ms = True, now_ms, 0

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
