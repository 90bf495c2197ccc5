"""A round's part in answering lease requests. The share tree may pick work of any database."""

from collections import Counter, defaultdict
from collections.abc import Callable

from fairlane.dequeue.asks import Ask
from fairlane.dequeue.crew import Crew, Handed
from fairlane.dequeue.scheduler.leasing import Grant
from fairlane.dequeue.scheduler.shares.pool import Pick, Pool, database_of
from fairlane.dequeue.scheduler.state import State
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import Database

# A pass can come back short, because of a limit or an offer that was too high.
_MOST_PASSES = 30
_ROUND_ITEMS = 2_000
_PASS_ITEMS = 500  # sure to fit a transaction, whatever their options and names


class Granting:
    def __init__(self, database: Database, crew: Crew) -> None:
        self.grants: dict[Ask, Grant] = {}
        self._parts: Counter[Ask] = Counter()
        self._database = database.name
        self._now_ms = database.clock.now_ms
        self._shares, self._asks, self._handed = crew.shares, crew.asks, crew.handed
        self._owners = crew.owners

    def run(self, state: State, has_room: Callable[[], bool]) -> None:
        def room() -> int:
            return min(_PASS_ITEMS, _ROUND_ITEMS - len(state.waits)) if has_room() else 0

        own = self._handed[self._database]
        while own and room() > 0 and (handed := self._take_handed()):
            self._grant(state, *handed)
        if own:
            self._owners[self._database].woken.set()
        with self._shares.lock:
            # Leases of another round wait for this one. With a steady supply of work, picking
            # again would pass their request from owner to owner until it was full.
            begun = [x for x, grant in self.grants.items() if x.granted == len(grant.leases)]
            asks = [*begun, *self._asks.waiting] if self._shares.offers else []
        for ask in asks:
            while (most := room()) > 0 and (mine := self._pick(ask, most)):
                self._grant(state, *mine)

    def answer(self, committed: bool) -> None:
        """If the round has failed, picks that still wait for this database are given up too."""
        while not committed and (handed := self._take_handed()):
            self._give_up(*handed[1:])
        for ask, parts in self._parts.items():
            grant = self.grants.get(ask) if committed else None
            self._asks.end_parts(ask, parts, grant.leases if grant else [])
        self._parts.clear()

    def _take_handed(self) -> Handed | None:
        """A round whose commit has failed takes them too, while the next is being decided."""
        try:
            handed = self._handed[self._database].popleft()
        except IndexError:
            return None
        self._parts[handed[0]] += 1
        return handed

    def _pick(self, ask: Ask, most: int) -> Handed | None:
        """Hand other databases their picks, and return this one's."""
        shares = self._shares
        with shares.lock:
            if ask not in self._parts and ask not in self._asks.waiting:
                return None  # another owner has taken it up
            pool = shares.pool(ask.wanted)
            # Picking from a pool that is partly filled would favour the accounts that came first.
            if not (pool.filled and ask.room and ask.bytes_left > 0) or ask.passes == _MOST_PASSES:
                return None
            by_database = defaultdict(list)
            for pick in shares.pick(pool, min(ask.room, most), ask.busy):
                by_database[database_of(pick.leaf.id)].append(pick)
                ask.room -= pick.items
                if ask.busy is not None:
                    ask.busy.add(pick.leaf.id[: layout.ACCOUNT_BYTES])
            if not by_database:
                return None
            self._asks.waiting.pop(ask, None)
            ask.passes += 1
            ask.parts += len(by_database)
            mine = by_database.pop(self._database, None)
            for database, picks in by_database.items():
                self._handed[database].append((ask, pool, picks))
                self._owners[database].woken.set()
        if mine is None:
            return None
        self._parts[ask] += 1
        return ask, pool, mine

    def _grant(self, state: State, ask: Ask, pool: Pool, picks: list[Pick]) -> None:
        if (grant := self.grants.get(ask)) is None:
            # It may have come after the round began, and no lease may start before its request.
            state.now_ms = max(state.now_ms, self._now_ms())
            grant = self.grants[ask] = Grant(state, ask.request)
        promised, before = sum(pick.items for pick in picks), len(grant.leases)
        grant.bytes_left = most_bytes = ask.bytes_left
        try:
            grant.add(self._shares, pool, picks)
        except BaseException:
            self._give_up(pool, picks)
            raise
        with self._shares.lock:
            ask.granted += (granted := len(grant.leases) - before)
            ask.room += promised - granted
            ask.bytes_left -= most_bytes - grant.bytes_left
            ask.limited |= grant.limited

    def _give_up(self, pool: Pool, picks: list[Pick]) -> None:
        with self._shares.lock:
            for pick in picks:
                self._shares.started(pool, pick, 0, self._shares.now_ms)
