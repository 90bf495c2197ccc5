"""The dequeue service: it chooses fairly among what is due, leases it, and takes the results."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from msgspec import UNSET, Raw
from msgspec.structs import replace

from fairlane.dequeue.database_client import DatabaseClient
from fairlane.dequeue.fairness.keys import favoured_keys, share_among_keys
from fairlane.dequeue.fairness.pool import Pick, Pool, PoolFilter, database_of
from fairlane.dequeue.recent import RecentLimits, RecentPolls
from fairlane.dequeue.state import SchedulerState
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.inbox.filing import FILED_ITEMS
from fairlane.fdb_layer.inbox.rows import SharedItem
from fairlane.fdb_layer.queue.claim import CLAIM_ID_BYTES
from fairlane.fdb_layer.queue.endings import SERVICE_BYTES
from fairlane.fdb_layer.queue.grants import Settlement, parse_token, token_prefix
from fairlane.fdb_layer.queue.queue_claim import MAX_CLAIM_BYTES
from fairlane.fdb_layer.queue.visits import Candidate, Claim, Visit, Want
from fairlane.processors.backend import Backend
from fairlane.schemas.errors import InvalidInput, Unavailable, unknown_name
from fairlane.schemas.groups import Ending
from fairlane.schemas.leases import LOST, GroupCounts, Lease, LeaseRequest, Result, ResultStatus
from fairlane.schemas.records import Record
from fairlane.schemas.times import to_datetime

_ROUND_ITEMS = 2_000

# A round can come back short, because of a limit or a pointer that was out of date.
_MAX_ROUNDS = 30
_FILLING_MS = 10  # short, since the leases already granted wait for the further rounds

_SET_ASIDE = 1_000  # functions that one round may leave waiting for a total limit

_CATCH_UP_SCANS = 200

# A lock that is taken again at once never reaches the threads that wait for it.
_HANDOVER_SECONDS = 0.0002


@dataclass
class Delivery:
    leases: list[Lease] = field(default_factory=list)
    size: int = 0
    claims: list[tuple[str, bytes, list[bytes]]] = field(default_factory=list)
    limited: set[bytes] = field(default_factory=set)  # accounts whose limits cut it short


@dataclass
class _Round:
    """One claim's picks and what it needs for them, each by function."""

    picks: dict[bytes, Pick] = field(default_factory=dict)
    wants: list[Want] = field(default_factory=list)
    keys: dict[bytes, Sequence[Candidate]] = field(default_factory=dict)  # chosen among
    to_file: list[SharedItem] = field(default_factory=list)


class DequeueService:
    """Safe to share between threads. It never waits for work, and has no thread of its own."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.id = backend.rng.randbytes(8)
        self.scheduler = SchedulerState(backend.clock, backend.config.sequential_share, self.id)
        self.counts = self.scheduler.counts
        self.on_waits: Callable[[str, list[float]], object] | None = None
        self.clients = {
            name: DatabaseClient(backend, database, self.scheduler)
            for name, database in backend.databases.items()
        }
        self.polls = RecentPolls(backend.clock)
        self.limits = {name: RecentLimits() for name in backend.databases}
        self._shards = backend.config.shards()

    def filter_of(self, request: LeaseRequest) -> PoolFilter:
        for shard in request.shards or ():
            if shard not in self._shards:
                raise InvalidInput(f"`shards`: {unknown_name('shard', shard, self._shards)}")
        lists = (request.functions, request.envs, request.shards)
        return PoolFilter(*(None if names is None else frozenset(names) for names in lists))

    def outlook(self, wanted: PoolFilter, busy: Container[bytes] = ()) -> tuple[bool, int | None]:
        """Whether a lease is worth trying, and if not, in how many milliseconds it may be."""
        with self.scheduler.locked() as now_ms:
            next_ms = self.scheduler.due_index.next_ms()
            pool = self.scheduler.due_index.pool(wanted)
            return pool.has_work(busy) or not pool.filled, next_ms and next_ms - now_ms

    def lease(self, request: LeaseRequest, *, rescan: bool = False) -> Delivery:
        """With `rescan`, it looks at the databases itself before it says that nothing is due."""
        wanted, delivery = self.filter_of(request), Delivery()
        busy = busy_accounts(request)
        self.polls.asked(request.executor, wanted)
        self._fill_pool(wanted)
        deadline_ms = self.backend.clock.now_ms() + _FILLING_MS
        for _ in range(_MAX_ROUNDS):
            with self.scheduler.locked() as now_ms:
                self.scheduler.accounting.tick(now_ms)
                pool = self.scheduler.due_index.pool(wanted)
                late = bool(delivery.leases) and now_ms > deadline_ms
                count = min(request.max - len(delivery.leases), _ROUND_ITEMS)
                done = late or delivery.size >= MAX_CLAIM_BYTES
                picks = [] if done else self._pick(pool, count, now_ms, busy)
                rounds = self._plan([pick for pick in picks if pick.items], now_ms)
            if not picks:
                if delivery.leases or not rescan:
                    break
                rescan = False
                self.scan(only_answering=True)
            for database, own in rounds.items():
                self._claim(self.clients[database], request, pool, own, delivery)
            if busy is not None:
                busy.update(layout.account_id(lease.account) for lease in delivery.leases)
        if busy is None and len(delivery.leases) < request.max:
            with self.scheduler.locked():
                # A fast throttle has room again by now, but it was still why slots stay empty.
                in_vain = not pool.has_work(delivery.limited)
            self.polls.asked(request.executor, wanted, in_vain=in_vain)
        return delivery

    def undelivered(self, delivery: Delivery) -> None:
        """Take back leases whose reply is known not to have arrived."""
        self.settle([Result(lease.token, "release") for lease in delivery.leases])
        for database, claim_id, functions in delivery.claims:
            if not self.clients[database].answering:
                self.clients[database].abandon(claim_id, functions)

    def settle(self, results: Sequence[Result]) -> list[ResultStatus]:
        statuses = [LOST] * len(results)
        groups: dict[str, tuple[list[int], list[Settlement]]] = defaultdict(lambda: ([], []))
        for place, result in enumerate(results):
            token = parse_token(result.token)
            if token and token[0] in self.clients:
                places, settlements = groups[token[0]]
                places.append(place)
                settlements.append(Settlement(token[1], token[2], result))
        for database, (places, settlements) in groups.items():
            counts: Counter[str] = Counter()
            for place, status in zip(
                places, self.clients[database].settle(settlements), strict=True
            ):
                statuses[place] = status
                counts[results[place].outcome if status.status == "ok" else status.status] += 1
            with self.scheduler.locked():
                self.counts.update({(database, what): count for what, count in counts.items()})
        return statuses

    def scan(self, *, only_answering: bool = False) -> None:
        """Bring the due index up to date with each database that answers."""
        for client in self.clients.values():
            with suppress(Unavailable):
                for _ in range(_CATCH_UP_SCANS):
                    if (only_answering and not client.answering) or not client.scan().behind:
                        break

    def available(self) -> dict[str, bool]:
        return {name: client.leasing for name, client in self.clients.items()}

    def _fill_pool(self, wanted: PoolFilter) -> None:
        """Picking from a pool that is partly filled would favour the accounts that came first."""
        while True:
            with self.scheduler.locked():
                if self.scheduler.due_index.pool(wanted).filled:
                    return
            time.sleep(_HANDOVER_SECONDS)

    def _pick(self, pool: Pool, count: int, now_ms: int, busy: set[bytes] | None) -> list[Pick]:
        """Holding the lock: pick, and cut each pick to the room under its total limit, if any."""
        index, set_aside = self.scheduler.due_index, 0
        while True:
            picks = pool.pick(count, now_ms, index.has_pointer, busy)
            for pick in picks if index.totals.lines else ():
                items = index.totals.admit(pick, index.work[pick.leaf.id].category, now_ms)
                if items < pick.items:
                    rest = replace(pick, items=pick.items - items)
                    self.scheduler.accounting.refund(pool, rest, now_ms)
                    pick.items, pick.oldest = items, min(items, pick.oldest)
                    self.scheduler.changed()  # other polls must learn when its turn comes
            set_aside += len(picks)
            if not picks or any(pick.items for pick in picks) or set_aside >= _SET_ASIDE:
                return picks

    def _plan(self, picks: list[Pick], now_ms: int) -> dict[str, _Round]:
        """Holding the lock: serve each pick from the inbox or from its function's queues."""
        inbox, work = self.scheduler.inbox, self.scheduler.due_index.work
        rounds: dict[str, _Round] = defaultdict(_Round)
        for pick in picks:
            place = pick.leaf.id
            function, own = place[: layout.FUNCTION_BYTES], rounds[database_of(place)]
            own.picks[function] = pick
            if pick.leaf.ranking:
                pick.favoured = favoured_keys(pick.leaf, pick.leaf.ranking, pick.items)
            entries: Sequence[SharedItem] = ()
            if inbox.has(place) and not work[place].stored(now_ms):
                entries, own.keys[function] = inbox.take(pick)
            elif inbox.has(place) and len(own.to_file) < FILED_ITEMS:
                # Its queues have due work too. Only there can the two be put in one order.
                own.to_file += inbox.take_front(place, FILED_ITEMS - len(own.to_file))
            favoured, more = pick.favoured, inbox.has(place)
            own.wants.append(Want(function, pick.items, pick.oldest, favoured, entries, more))
        return rounds

    def _claim(
        self,
        client: DatabaseClient,
        request: LeaseRequest,
        pool: Pool,
        plan: _Round,
        delivery: Delivery,
    ) -> None:
        scheduler, database = self.scheduler, client.database.name

        def choose(want: Want, candidates: list[Candidate], count: int) -> dict[bytes, int]:
            if favoured := set(want.favoured):
                candidates = [x._replace(favoured=x.queue in favoured) for x in candidates]
            plan.keys[want.function] = candidates
            with scheduler.locked():
                leaf = plan.picks[want.function].leaf
                return share_among_keys(leaf, candidates, count, want.oldest)

        claim = Claim(
            scheduler.claim_prefix + self.backend.rng.randbytes(CLAIM_ID_BYTES - SERVICE_BYTES),
            self.id,
            request.executor,
            max(1, round(request.ttl * 1000)),
            pool.filter.shards,
            plan.wants,
            choose,
            request.runs_alone,
        )
        visits: dict[bytes, Visit] = {}
        with client.turn:
            version = scheduler.due_index.version
            try:
                if plan.to_file:
                    client.file(plan.to_file)
                    version = scheduler.due_index.version
                visits = {visit.function: visit for visit in client.claim(claim)}
            finally:
                with scheduler.locked() as now_ms:
                    totals = scheduler.due_index.totals
                    for first in islice(visits.values(), 1):
                        totals.learn(database, first.totals, now_ms)
                    for want in plan.wants:
                        function, pick = want.function, plan.picks[want.function]
                        visit = visits.get(function) or Visit(
                            function, untouched=True, unused=want.entries
                        )
                        if want.entries:
                            self._took_from_inbox(client, pick, visit)
                        else:
                            scheduler.due_index.visited(database, pick, visit, version)
                        totals.finish(pick, visit, now_ms)
                        keys = plan.keys.get(function, ())
                        scheduler.accounting.open(pool, pick, database, visit, keys, now_ms)
        scheduler.changed()
        for function, visit in visits.items():
            if visit.used_up:
                delivery.limited.add(function[: layout.ACCOUNT_BYTES])
                self.limits[database].add(visit.used_up, plan.picks[function].estimate_ms)
        waits = [wait for visit in visits.values() for wait in _deliver(database, visit, delivery)]
        if waits:
            delivery.claims.append((database, claim.id, list(plan.picks)))
            with scheduler.locked():
                self.counts[database, "leased"] += len(waits)
            if self.on_waits:
                self.on_waits(database, waits)

    def _took_from_inbox(self, client: DatabaseClient, pick: Pick, visit: Visit) -> None:
        scheduler, database = self.scheduler, client.database.name
        if visit.name is not None:
            scheduler.due_index.weigh(pick.leaf, visit.account_weight, visit.environment_weight)
        if visit.pointer and client.leasing:
            scheduler.due_index.see(database, visit.pointer)
        if visit.unused:
            scheduler.inbox.put_back(database, visit.unused)


def busy_accounts(request: LeaseRequest) -> set[bytes] | None:
    return None if request.busy is None else set(map(layout.account_id, request.busy))


def _counts_for(record: Record) -> GroupCounts | None:
    place = record.follows
    if place is None or place.release is None:
        return None
    counts = place.release.counts
    ends = (Ending.COMPLETED, Ending.DEAD, Ending.CANCELLED, Ending.SKIPPED)
    return GroupCounts(place.group, sum(counts), *(counts[ending] for ending in ends))


def _deliver(database: str, visit: Visit, delivery: Delivery) -> list[float]:
    """Add a visit's leases to the reply, and return how long each had been due."""
    waits: list[float] = []
    if visit.name is None:
        return waits
    account, env, function = visit.name
    for reference, grant in visit.grants.items():
        prefix, expires_at = token_prefix(database, reference), to_datetime(grant.expires_ms)
        last_ms, due_at = -1, expires_at
        for digest, leased in grant.leases.items():
            record, item = leased.record, leased.item
            due_ms = record.due_ms(item)
            if due_ms != last_ms:
                last_ms, due_at = due_ms, to_datetime(due_ms)
            history = record.history and record.own_history
            progress = history.progress if history else b""
            delivery.size += item.size + len(progress)
            delivery.leases.append(
                Lease(
                    prefix + digest.hex(),
                    account,
                    env,
                    function,
                    record.id,
                    item.key,
                    Raw(leased.data or b"null"),
                    item.attempts + 1,
                    due_at,
                    expires_at,
                    item.traceparent,
                    item.expiries,
                    0 < grant.alone_from <= item.expiries,
                    item.attempts + 1 >= (item.max_attempts or visit.max_attempts),
                    progress=Raw(progress) if progress else UNSET,
                    group=_counts_for(record) if record.groups else None,
                )
            )
            waits.append((grant.started_ms - due_ms) / 1000)
    return waits
