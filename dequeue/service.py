"""The dequeue service: it owns databases, and passes lease requests and results to their rounds."""

import logging
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field

from fairlane.dequeue.asks import Ask, Asks
from fairlane.dequeue.crew import Crew
from fairlane.dequeue.following import Following
from fairlane.dequeue.maintenance.order_watch import OrderWatch
from fairlane.dequeue.owner import Owner
from fairlane.dequeue.recent import RecentLimits, RecentPolls
from fairlane.dequeue.scheduler.shares.offers import Shares
from fairlane.dequeue.scheduler.shares.pool import PoolFilter
from fairlane.dequeue.scheduler.state import State
from fairlane.dequeue.scheduler.tokens import MOVED, Settlement, parse_token
from fairlane.processors.backend import Backend
from fairlane.schemas.errors import InvalidInput, Unavailable, unknown_name
from fairlane.schemas.leases import LOST, Lease, LeaseRequest, Result, ResultStatus

logger = logging.getLogger(__name__)

_CATCH_UP_ROUNDS = 10_000


@dataclass
class Delivery:
    leases: list[Lease] = field(default_factory=list)


class DequeueService:
    """Safe to share between threads. It has none: its calls run the rounds that they need."""

    def __init__(
        self, backend: Backend, address: str = "", databases: frozenset[str] | None = None
    ) -> None:
        """`databases` are those that it may own, if not all."""
        self.backend = backend
        self.id = backend.rng.randbytes(8)
        self.shares = Shares(backend.config.sequential_share, self.id, threading.Lock())
        self.asks = Asks(self.shares, self._wake)
        self.crew = Crew(
            self.id.hex(),
            self.shares,
            self.asks,
            backend.clock.now_ms(),
            address,
            databases=databases,
            on_round=self._count,
        )
        self.owners = {name: Owner(backend, x, self.crew) for name, x in backend.databases.items()}
        self.order_watches = {name: OrderWatch(backend, x) for name, x in self.owners.items()}
        self.has_threads = False  # then they step those watches, and no call waits for the log
        self.counts: Counter[tuple[str, str]] = Counter()
        self.skips: Counter[tuple[str, str]] = Counter()  # by database and reason
        self.on_waits: Callable[[str, list[float]], object] | None = None
        self.after_round: Callable[[], object] = lambda: None
        self.polls = RecentPolls(backend.clock)
        self.limits = {name: RecentLimits() for name in backend.databases}
        self._shards = backend.config.shards()

    def filter_of(self, request: LeaseRequest) -> PoolFilter:
        for shard in request.shards or ():
            if shard not in self._shards:
                raise InvalidInput(f"`shards`: {unknown_name('shard', shard, self._shards)}")
        lists = (request.functions, request.envs, request.shards)
        return PoolFilter(*(None if names is None else frozenset(names) for names in lists))

    def ask(self, request: LeaseRequest) -> Ask:
        """Open a request. It is answered once there are leases for it, or it is closed."""
        ask = Ask(request, self.filter_of(request))
        self.polls.asked(request.executor, ask.wanted)
        self.asks.post(ask)
        return ask

    def answered(self, ask: Ask) -> Delivery:
        """Note whether its executor was left with slots to spare."""
        if ask.busy is None:
            if in_vain := len(ask.leases) < ask.request.max:
                with self.shares.lock:
                    # A fast throttle has room again by now, but it was still why slots stay empty.
                    in_vain = not self.shares.pool(ask.wanted).has_work(ask.limited)
            self.polls.answered(ask.request.executor, ask.wanted, in_vain=in_vain)
        return Delivery(ask.leases)

    def lease(self, request: LeaseRequest, *, rescan: bool = False) -> Delivery:
        """It never waits for work. With `rescan`, it reads the arrivals before it gives up."""
        now_ms = self.backend.clock.now_ms()
        self._step(
            owner for owner in self.owners.values() if owner.state and owner.next_ms <= now_ms
        )
        ask = self.ask(request)
        while not ask.answer.done():
            with self.shares.lock:
                in_hand, has_work = ask.parts > 0, self.asks.has_work(ask)
            if in_hand or has_work:
                owners = self.owners.items()
                self._step((x for name, x in owners if x.leasing or self.crew.handed[name]), ask)
            elif rescan:
                rescan = False
                self._step((x for x in self.owners.values() if x.state), ask, look=True)
            elif not sum(map(self._watch_order, self.owners)):
                self.asks.close(ask)
        return self.answered(ask)

    def undelivered(self, delivery: Delivery) -> None:
        """Take back leases whose reply is known not to have arrived."""
        results = [Result(lease.token, "release") for lease in delivery.leases]
        for database, (_, settlements) in self._by_database(results).items():
            self.owners[database].take_back(settlements)

    def report(
        self, results: Sequence[Result]
    ) -> dict[str, tuple[list[int], Future[list[ResultStatus]]]]:
        """Hand results to their owners. By database: their places, and their statuses to come."""
        return {
            database: (places, self.owners[database].settle(settlements))
            for database, (places, settlements) in self._by_database(results).items()
        }

    def statuses(
        self,
        results: Sequence[Result],
        reports: Mapping[str, tuple[list[int], Future[list[ResultStatus]]]],
    ) -> list[ResultStatus]:
        """Once each of `report`'s has come. They are for a `Following` to take."""
        statuses = [LOST] * len(results)
        for database, (places, answer) in reports.items():
            counts: Counter[str] = Counter()
            for place, status in zip(places, answer.result(), strict=True):
                statuses[place] = status
                counts[results[place].outcome if status.status == "ok" else status.status] += 1
            del counts[MOVED]
            with self.shares.lock:
                self.counts.update({(database, what): count for what, count in counts.items()})
        return statuses

    def settle(self, results: Sequence[Result]) -> list[ResultStatus]:
        following = Following(results, self.owners)
        while results := following.results:
            reports = self.report(results)
            for database, (_, answer) in reports.items():
                self.owners[database].wait(answer)
            following.take(self.statuses(results, reports))
        return following.statuses

    def scan(self) -> bool:
        """Let each database that answers catch up. Say whether any had to."""
        return sum(map(self.catch_up, self.owners)) > 0

    def catch_up(self, database: str) -> bool:
        owner, rounds = self.owners[database], 0
        with suppress(Unavailable):
            while rounds < _CATCH_UP_ROUNDS and (owner.step() or self._watch_order(database)):
                rounds += 1
        return rounds > 0

    def available(self) -> dict[str, bool]:
        """Whether each database is usable. One that is another's is, if it can be read."""
        return {
            name: owner.leasing
            or bool((holder := owner.holder) and holder.process != self.crew.process)
            for name, owner in self.owners.items()
        }

    def close(self) -> None:
        for owner in self.owners.values():
            owner.release()

    def _watch_order(self, database: str) -> bool:
        with suppress(Unavailable):
            return not self.has_threads and self.order_watches[database].step()
        return False

    def _step(self, owners: Iterable[Owner], ask: Ask | None = None, look: bool = False) -> None:
        for owner in owners:
            with suppress(Unavailable):
                owner.step(look, ask.answer.done if ask else bool)

    def _by_database(
        self, results: Sequence[Result]
    ) -> dict[str, tuple[list[int], list[Settlement]]]:
        groups: dict[str, tuple[list[int], list[Settlement]]] = defaultdict(lambda: ([], []))
        for place, result in enumerate(results):
            token = parse_token(result.token)
            if token and token[0] in self.owners:
                places, settlements = groups[token[0]]
                places.append(place)
                settlements.append(Settlement(token[1], token[2], result))
        return groups

    def _wake(self) -> None:
        for owner in self.owners.values():
            if owner.leasing and owner.state and owner.state.accounts:
                owner.woken.set()

    def _count(self, state: State) -> None:
        database = state.database
        self.after_round()
        if state.ordering.news:
            self.order_watches[database].woken.set()
        counts = {"leased": len(state.waits), "expired": state.expired}
        counts["missed_ticks"] = state.missed_ticks
        counts |= {"ended": state.leases_ended, "spent_ms": state.spent_ms}
        with self.shares.lock:
            self.counts.update({(database, what): count for what, count in counts.items() if count})
            self.skips.update((database, reason) for reason in state.skips)
        if state.used_up:
            self.limits[database].add(state.used_up, state.now_ms)
        if state.waits and self.on_waits:
            self.on_waits(database, state.waits)
        for function, id in state.deaths:
            logger.error(
                "item %r of %r/%r/%r is a dead letter: its lease expired too often",
                id,
                *function,
                extra={"item": function._asdict() | {"id": id}},
            )
