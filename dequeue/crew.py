"""What the owners of one process share, and when they take a database from another process."""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from fairlane.dequeue.asks import Ask, Asks
from fairlane.dequeue.scheduler.shares.offers import Shares
from fairlane.dequeue.scheduler.shares.pool import Pick, Pool
from fairlane.dequeue.scheduler.state import State
from fairlane.fdb_layer.database import Database
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.fdb_layer.meta import read_status, require_ready
from fairlane.fdb_layer.owners import TERM_MS, Ownership, read_owner, take_ownership

if TYPE_CHECKING:
    from fairlane.dequeue.owner import Owner

_LOADING_MS = 5_000  # added to the first term
_WATCHED_MS = 30_000

# Short, since a request that is waiting on one database is not served by the others.
TIMEOUT_SECONDS = 3.0

Handed = tuple[Ask, Pool, list[Pick]]  # what one owner has picked of another's database


@dataclass
class Crew:
    process: str
    shares: Shares
    asks: Asks
    started_ms: int
    address: str = ""
    # False for a command's: it applies arrivals, and neither grants nor expires leases.
    serves: bool = True
    databases: frozenset[str] | None = None  # those that it may own, if not all
    # Whether an owner whose term has not run out is known to have ended all the same.
    has_ended: Callable[[Ownership], bool] = lambda _: False
    # Real seconds, where rounds are meant to run without a break.
    stopwatch: Callable[[], float] = lambda: 0.0
    stopping: bool = False  # then it takes no database
    owners: dict[str, "Owner"] = field(default_factory=dict)
    handed: dict[str, deque[Handed]] = field(default_factory=lambda: defaultdict(deque))
    # Told of each round once it is committed, before anyone is answered.
    on_round: Callable[[State], object] = lambda _: None
    # Told when a database is seen to have another owner, or none.
    on_change: Callable[[], object] = lambda: None
    # Terms that end too far ahead, each with when it was first seen.
    _ahead: dict[Ownership, int] = field(default_factory=dict)

    def bid(
        self, database: Database, may_lease: Callable[[], bool]
    ) -> tuple[Ownership | None, bool]:
        """Return who owns the database afterwards, and whether this process may lease from it."""
        now_ms = database.clock.now_ms

        def read(tx: Transaction) -> Ownership | None:
            # A command may own a database that a replay is filling, but none owns an empty one.
            if self.serves or read_status(tx, database.name) is None:
                require_ready(tx, database.name)
            return read_owner(tx)

        def gives_way(holder: Ownership, leasing: bool = True) -> bool:
            now = now_ms()
            return self._is_vacant(holder, now) or (leasing and self._outranks(holder, now))

        def take(tx: Transaction) -> Ownership:
            read(tx)
            return take_ownership(tx, mine, partial(gives_way, leasing=leasing))

        if self.stopping:
            return None, False
        holder = database.engine.read(read, timeout=TIMEOUT_SECONDS)
        if self.databases is not None and database.name not in self.databases:
            return holder if holder and holder.until_ms > now_ms() else None, False
        if holder and not gives_way(holder):
            return holder, False
        leasing = self.serves and may_lease()
        epoch, until_ms = database.rng.randbytes(8), now_ms() + TERM_MS + _LOADING_MS
        mine = Ownership(
            epoch, self.process, self.address, until_ms, 0, self.started_ms, self.serves
        )
        return database.transact(take, TIMEOUT_SECONDS), leasing

    def _is_vacant(self, holder: Ownership, now_ms: int) -> bool:
        """A command gives way to any service, since nothing is leased while it is the owner."""
        if holder.process == self.process or (self.serves and not holder.serves):
            return True
        lapsed = holder.until_ms <= now_ms or self._stands_still(holder, now_ms)
        return lapsed or self._succeeds(holder, now_ms) or self.has_ended(holder)

    def _stands_still(self, holder: Ownership, now_ms: int) -> bool:
        """Whether it has gone a whole term with no commit. The clock may have stepped back."""
        if holder.until_ms <= now_ms + TERM_MS + _LOADING_MS:
            return False
        since_ms = min(now_ms, self._ahead.get(holder, now_ms))
        self._ahead = {x: ms for x, ms in self._ahead.items() if ms > now_ms - _WATCHED_MS}
        self._ahead[holder] = since_ms
        return now_ms - since_ms > TERM_MS + _LOADING_MS * (holder.round == 0)

    def _outranks(self, holder: Ownership, now_ms: int) -> bool:
        """Databases gather in the oldest service that has any, to be in one share tree."""
        return (self.started_ms, self.process) < (holder.started_ms, holder.process) and any(
            each.leasing and (own := each.holder) and own.until_ms > now_ms
            for each in self.owners.values()
        )

    def _succeeds(self, holder: Ownership, now_ms: int) -> bool:
        """Whether this service has just started at the address where that one listened."""
        just_started = holder.started_ms < self.started_ms and now_ms < self.started_ms + TERM_MS
        return just_started and self.address == holder.address != ""
