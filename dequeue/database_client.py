"""Runs claims, results and scans against one database, and backs off when it fails."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TypeVar

from fairlane.dequeue.maintenance.reaper import Reaper
from fairlane.dequeue.scanner import Findings, Scanner
from fairlane.dequeue.state import SchedulerState
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import Database, UnitOfWork
from fairlane.fdb_layer.inbox.filing import file_entries, file_rows, split_rows
from fairlane.fdb_layer.inbox.rows import SharedItem
from fairlane.fdb_layer.queue import endings
from fairlane.fdb_layer.queue.claim import abandon, claim
from fairlane.fdb_layer.queue.defaults import review_page
from fairlane.fdb_layer.queue.grants import NO_FUNCTION, Settlement, is_shared
from fairlane.fdb_layer.queue.pointer_leases import lease_pointers
from fairlane.fdb_layer.queue.scan import (
    EXPIRY_ROWS,
    found_pointer,
    read_grant_statuses,
    read_totals,
    read_weights,
)
from fairlane.fdb_layer.queue.settle import expire, settle
from fairlane.fdb_layer.queue.visits import CLAIM_TIMEOUT_SECONDS, Claim, Visit
from fairlane.processors.backend import Backend
from fairlane.processors.fences import before_leasing
from fairlane.schemas.errors import Unavailable
from fairlane.schemas.leases import RETRY, ResultStatus

T = TypeVar("T")

logger = logging.getLogger(__name__)

# After a clash with another service, pointers are leased before each claim for this long.
_CONTENTION_MS = 2_000
_POINTER_WAITS = 3
_POINTER_WAIT_SECONDS = 0.008
# A wait holds up every claim on the database, so one in vain is not repeated for this long.
_IMPATIENCE_MS = 200

# A lease is charged until its end is known. So while results go to other services, look often.
_ENDINGS_MS = 100
_EXPECT_ENDINGS_MS = 5_000

_SETTLED_RESULTS = 2_000
_REFILED_WEIGHT = 8  # of a result that writes its item, and perhaps an error, in three places
_SETTLED_GRANTS = 100
_SHARED_GRANT_WEIGHT = 5  # one result may split all of its leases off, each with a key of its own
_EXPIRED_GRANTS = 20
_SPLIT_GRANTS = 3
_RECONCILED_GRANTS = 500
_WEIGHED_NODES = 2_000  # a default weight changes those of all accounts


class DatabaseClient:
    def __init__(self, backend: Backend, database: Database, scheduler: SchedulerState) -> None:
        self.database = database
        self.scanner = Scanner(database)
        self.answering = True
        self.leasing = False  # only once no replay can have taken its accounts
        self.pause: Callable[[float], object] = lambda _: None  # real only where threads run
        self._reaper = Reaper()
        self._backend = backend
        self._scheduler = scheduler
        self.turn = threading.Lock()  # one service's claims would only abort each other
        self._scanning = threading.Lock()
        self._contended_until_ms = 0
        self._impatient_until_ms = 0
        self._expect_endings_until_ms = 0
        self._abandoned: list[tuple[bytes, list[bytes]]] = []

    def claim(self, request: Claim) -> list[Visit]:
        """Holding `turn`. A function that it could not visit is left out."""
        if not self.leasing:
            return []
        queued = [want.function for want in request.wants if not want.entries]
        lost: list[Visit] = []
        try:
            contended = queued and self.database.clock.now_ms() < self._contended_until_ms
            if contended and not self._lease_pointers(request.service, queued):
                lost = [Visit(each, untouched=True, contended=True) for each in queued]
                request = replace(request, wants=[want for want in request.wants if want.entries])
            visits, retried = claim(self.database, request) if request.wants else ([], False)
        except Unavailable:
            self.abandon(request.id, [want.function for want in request.wants])
            self.failed()
            return []
        if queued and (retried or any(visit.contended for visit in visits)):
            self._contended_until_ms = self.database.clock.now_ms() + _CONTENTION_MS
        return visits + lost

    def file(self, entries: Sequence[SharedItem]) -> None:
        """Move items from the inbox to their queues."""
        try:
            self._change(partial(file_entries, entries=entries))
        except Unavailable:
            self.failed()

    def _lease_pointers(self, service: bytes, functions: list[bytes]) -> bool:
        """Wait a little for the other service, or these slots would go to a lighter account."""
        if lease_pointers(self.database, service, functions):
            return True
        if self.database.clock.now_ms() < self._impatient_until_ms:
            return False
        for _ in range(_POINTER_WAITS):
            self.pause(_POINTER_WAIT_SECONDS * self.database.rng.uniform(0.5, 1.5))
            if lease_pointers(self.database, service, functions):
                return True
        self._impatient_until_ms = self.database.clock.now_ms() + _IMPATIENCE_MS
        return False

    def abandon(self, claim_id: bytes, functions: list[bytes]) -> None:
        """Have the next scan take back leases that no executor has been given."""
        self._abandoned.append((claim_id, functions))

    def settle(self, settlements: Sequence[Settlement]) -> list[ResultStatus]:
        arrived_ms = self.database.clock.now_ms()  # a slow commit is not the job's time
        statuses: list[ResultStatus] = []
        for part in _parts(settlements):
            try:
                if self.answering:
                    statuses += self._settle_all(part, arrived_ms)
                    continue
            except Unavailable:
                self.failed()
            statuses += [RETRY] * len(part)
        ended = (
            settlement
            for settlement, status in zip(settlements, statuses, strict=True)
            if status is not RETRY and status.expires_at is None
        )
        with self._scheduler.locked():
            self._scheduler.accounting.close(self.database.name, ended, arrived_ms)
        return statuses

    def _settle_all(self, part: Sequence[Settlement], arrived_ms: int) -> list[ResultStatus]:
        """In more than one transaction if their records turn out to be large."""
        statuses = [RETRY] * len(part)
        while left := [place for place, status in enumerate(statuses) if status is RETRY]:
            answers = self._change(partial(self._settle, [part[x] for x in left], arrived_ms))
            for place, status in zip(left, answers, strict=True):
                statuses[place] = status
        return statuses

    def _settle(
        self, settlements: list[Settlement], arrived_ms: int, unit: UnitOfWork
    ) -> list[ResultStatus]:
        statuses, own = settle(unit, settlements), self._scheduler.claim_prefix
        others = (
            endings.Ending(reference, item, arrived_ms, result.held)
            for (reference, item, result), status in zip(settlements, statuses, strict=True)
            if not reference.startswith(own, layout.FUNCTION_BYTES)
            and result is not None
            and status.status == "ok"
            and status.expires_at is None
        )
        endings.write_endings(unit, others)
        return statuses

    def scan(self) -> Findings:
        with self._scanning:
            try:
                return self._scan()
            except Unavailable:
                self.failed()
                raise

    def failed(self) -> None:
        self.answering = self.leasing = False
        with self._scheduler.locked():
            self._scheduler.inbox.keep_only(self.database.name, {})
            self._scheduler.due_index.forget(self.database.name)

    def _scan(self) -> Findings:
        resuming = not self.leasing
        if resuming:
            self.scanner.restart()
            self._reaper.interrupted()
        started_ms = self.database.clock.now_ms()
        known = self._scheduler.inbox.rows[self.database.name]
        findings = self.scanner.step(self._scheduler.due_index.version, known)
        self.answering = True
        if resuming:
            try:
                before_leasing(self._backend, self.database)
            except Unavailable as error:
                # Results are still taken while it is only the log that cannot be read.
                return Findings(next_ms=self._without_log(error))
            if self._reaper.in_outage:
                # A database may answer reads and still refuse renewals, as when its disk is full.
                self._change(_write_signal)
            self.leasing = True
        self._reaper.answered(self.database.clock.now_ms() if resuming else started_ms)
        self._post(findings)
        while self._abandoned:
            claim_id, functions = self._abandoned[0]
            if self._change(partial(abandon, claim_id=claim_id, functions=functions)):
                del self._abandoned[0]
        if findings.overdue:
            self._change(partial(file_rows, rows=findings.overdue))
        if findings.reviewing:
            self._change(review_page)
        self._reap(findings, started_ms)
        self._reconcile(findings)
        return findings

    def _reap(self, findings: Findings, scanned_ms: int) -> None:
        name, scheduler = self.database.name, self._scheduler
        expired, shared = [], []
        for expiry in findings.expiries:
            at_ms, splits = expiry.at_ms, expiry.reference.startswith(NO_FUNCTION)
            if not splits:  # a split ends no lease, so it needs no grace after an outage
                at_ms = self._reaper.deadline_ms(at_ms, expiry.ttl_ms)
            findings.next_ms = min(findings.next_ms, at_ms)
            if at_ms <= scanned_ms and splits:
                shared.append(expiry.reference[len(NO_FUNCTION) :])
            elif at_ms <= scanned_ms:
                expired.append((expiry.reference, expiry.at_ms))
        # Leases expire only from grants of their own, which the next scan finds.
        for start in range(0, len(shared), _SPLIT_GRANTS):
            self._change(partial(split_rows, rows=shared[start : start + _SPLIT_GRANTS]))
        if shared or len(expired) == EXPIRY_ROWS:
            findings.behind = True
        for start in range(0, len(expired), _EXPIRED_GRANTS):
            part = dict(expired[start : start + _EXPIRED_GRANTS])
            settlements, dead = self._change(partial(expire, until_ms=part))
            for function, id in dead:
                logger.error(
                    "item %r of %r/%r/%r is a dead letter: its lease expired too often",
                    id,
                    *function,
                    extra={"item": function._asdict() | {"id": id}},
                )
            with scheduler.locked() as now_ms:
                scheduler.counts[name, "expired"] += len(settlements)
                scheduler.accounting.close(name, settlements, now_ms)

    def _post(self, findings: Findings) -> None:
        name, scheduler = self.database.name, self._scheduler
        with scheduler.locked():
            nodes = scheduler.due_index.reconfigured(name, findings.notices)
            names = scheduler.due_index.totals.names(name)
        totals = self.database.view(partial(read_totals, names=names)) if names else {}
        # A claim reads weights too, but a light account's next claim may be far off.
        weights: dict[bytes, float] = {}
        for start in range(0, len(nodes), _WEIGHED_NODES):
            page = nodes[start : start + _WEIGHED_NODES]
            weights |= self.database.view(partial(read_weights, nodes=page))
        seen = [found_pointer(shard, row) for shard, row in findings.pointers]
        with scheduler.locked() as now_ms:
            scheduler.due_index.totals.refresh(totals, now_ms)
            scheduler.due_index.reweigh(weights)
            scheduler.due_index.notice(name, findings.notices)
            for each in seen if self.leasing else ():
                scheduler.due_index.see(name, each)
            if self.leasing:
                scheduler.inbox.add(name, findings.entries)
            if findings.inbox is not None:
                scheduler.inbox.keep_only(name, findings.inbox)
            for shard, version in findings.laps.items():
                scheduler.due_index.swept(shard, version)
        scheduler.changed()

    def _without_log(self, error: Unavailable) -> int:
        self._scheduler.warn(
            f"not leasing from `{self.database.name}` until its fences are read: {error}"
        )
        return self.database.clock.now_ms() + 1_000

    def _change(self, work: Callable[[UnitOfWork], T]) -> T:
        """Run a transaction that ends leases, and tell the due index at once what it has freed."""
        result, unit = self.database.change(lambda each: (work(each), each), CLAIM_TIMEOUT_SECONDS)
        pointers = [function.pointer for function in unit.functions.values() if function.pointer]
        if pointers or unit.freed or unit.total_limits.ended:
            with self._scheduler.locked() as now_ms:
                self._scheduler.due_index.totals.freed(unit.total_limits.ended, now_ms)
                # Work that cannot be claimed would keep the long polls spinning.
                for pointer in pointers if self.leasing else ():
                    self._scheduler.due_index.see(self.database.name, pointer)
                for node in unit.freed:
                    if node not in unit.accounts or unit.accounts[node].room():
                        self._scheduler.due_index.unblock(node)
            self._scheduler.changed()
        return result

    def _reconcile(self, findings: Findings) -> None:
        name, scheduler = self.database.name, self._scheduler
        with scheduler.locked() as now_ms:
            references = scheduler.accounting.to_look_up(name, _RECONCILED_GRANTS, now_ms)
        if len(references) == _RECONCILED_GRANTS:
            findings.next_ms = now_ms
        if references or now_ms < self._expect_endings_until_ms:
            while self._take_endings(references) == endings.PAGE_ROWS:
                pass
        if now_ms < self._expect_endings_until_ms:
            findings.next_ms = min(findings.next_ms, now_ms + _ENDINGS_MS)

    def _take_endings(self, references: list[bytes]) -> int:
        """Learn which leases have ended at other services. Return how many rows told of them."""
        name, scheduler = self.database.name, self._scheduler
        found, rows = self.database.view(
            lambda unit: (
                read_grant_statuses(unit, references) if references else [],
                endings.read_endings(unit.tx, scheduler.claim_prefix),
            )
        )
        with scheduler.locked() as now_ms:
            scheduler.accounting.close_reported(name, chain(*rows.values()), now_ms)
            if len(rows) < endings.PAGE_ROWS:
                scheduler.accounting.reconcile(name, found, now_ms)
        if rows:
            self._expect_endings_until_ms = now_ms + _EXPECT_ENDINGS_MS
            self.database.change(partial(endings.clear_endings, keys=rows))
        return len(rows)


def _write_signal(unit: UnitOfWork) -> None:
    unit.wake_scanners = True


def _parts(settlements: Sequence[Settlement]) -> Iterator[Sequence[Settlement]]:
    start = weight = grants_weight = 0
    grants: set[bytes] = set()
    for place, (reference, _, result) in enumerate(settlements):
        shared = is_shared(reference)
        grant = reference[layout.FUNCTION_BYTES :] if shared else reference
        own = _SHARED_GRANT_WEIGHT if shared else 1
        full = grant not in grants and grants_weight + own > _SETTLED_GRANTS
        if full or weight >= _SETTLED_RESULTS:
            yield settlements[start:place]
            start, weight, grants_weight, grants = place, 0, 0, set()
        if grant not in grants:
            grants.add(grant)
            grants_weight += own
        cheap = result is not None and result.outcome in ("complete", "extend")
        weight += (1 if cheap else _REFILED_WEIGHT) + shared
    yield settlements[start:]
