"""A report's look at a database: the scheduler's own state, loaded in part and never stored."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from itertools import chain, compress
from operator import attrgetter, not_
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary

from fairlane.dequeue.scheduler.limits import Total
from fairlane.dequeue.scheduler.loading import find_due_keys
from fairlane.dequeue.scheduler.readiness import update_queues
from fairlane.dequeue.scheduler.recovery import restore
from fairlane.dequeue.scheduler.scopes import Function
from fairlane.dequeue.scheduler.state import State
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.fdb_layer.queues import decode_name
from fairlane.fdb_layer.records import read_copies
from fairlane.fdb_layer.rosters import Roster, read_rosters
from fairlane.schemas.defaults import TierFunction
from fairlane.schemas.records import FunctionName

# Each pending item costs a read. A function gets half of what is left, so that a look stays short.
_PENDING_READS = 4_000
_LEAST_PENDING = 20


class Member(NamedTuple):
    identity: bytes
    roster: Roster
    slot: int

    @property
    def function(self) -> bytes:
        return self.identity[: layout.FUNCTION_BYTES]

    @property
    def ready_ms(self) -> int:
        """Of a pending item."""
        return self.roster.ready[self.slot]


AGE = attrgetter("ready_ms", "slot")


class Roll:
    """The members of all the rosters of one kind, by identity."""

    def __init__(self, rosters: list[Roster]) -> None:
        self._rosters = rosters

    @cached_property
    def _places(self) -> dict[bytes, tuple[Roster, int]]:
        return {x: (roster, slot) for roster in self._rosters for slot, x in roster.present()}

    @cached_property
    def _identities(self) -> list[bytes]:
        return sorted(self._present())

    def __contains__(self, identity: bytes) -> bool:
        return identity in self._places

    def identities(self, node: bytes = b"") -> list[bytes]:
        """Of an account, a function or an item."""
        identities = self._identities
        end = bisect_left(identities, node + b"\xff" * (layout.IDENTITY_BYTES + 1))
        return identities[bisect_left(identities, node) : end]

    def under(self, node: bytes = b"") -> list[Member]:
        return [Member(each, *self._places[each]) for each in self.identities(node)]

    def count(self, node: bytes) -> int:
        return len(self.identities(node))

    def by_account(self) -> Counter[bytes]:
        return Counter(identity[: layout.ACCOUNT_BYTES] for identity in self._present())

    def oldest(self, id_bytes: int) -> list[Member]:
        """The pending item of each scope of one level that has been ready longest."""
        ages: dict[bytes, tuple[int, int, bytes, Roster]] = {}
        for roster in self._rosters:
            for slot, identity in roster.present():
                age, old = roster.ready[slot], ages.get(node := identity[:id_bytes])
                if old is None or (age <= old[0] and (age, slot, identity) < old[:3]):
                    ages[node] = age, slot, identity, roster
        return [Member(identity, roster, slot) for _, slot, identity, roster in ages.values()]

    def _present(self) -> Iterable[bytes]:
        return chain.from_iterable(compress(x.members, map(not_, x.gone)) for x in self._rosters)


class _Unwritten:
    """A transaction that drops what the scheduler's rules write."""

    def __init__(self, tx: Transaction) -> None:
        self._tx = tx

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tx, name)

    def _drop(self, *_: object) -> None:
        pass

    set = clear = clear_range = add = _drop


class Look(State):
    def __init__(self, unit: UnitOfWork) -> None:
        database = unit.database
        super().__init__(database.name, database.config, database.rng)
        self.begin(cast(Transaction, _Unwritten(unit.tx)), unit.now_ms)
        self.defaults = unit.defaults
        self._with_items: set[Function] = set()
        self._reads_left = _PENDING_READS

    @cached_property
    def pending_roll(self) -> Roll:
        return Roll(read_rosters(self.tx, layout.PENDING))

    @cached_property
    def lease_roll(self) -> Roll:
        return Roll(read_rosters(self.tx, layout.LEASES))

    def oldest_pending(self, function: bytes, most: int) -> list[Member]:
        members = sorted(self.pending_roll.under(function), key=AGE)
        if len(members) <= most:
            return members
        # One publish may fill several rosters, whose order only their items' stamps tell.
        cut_ms = members[most].ready_ms
        older = [each for each in members[:most] if each.ready_ms < cut_ms]
        tied = [each for each in members if each.ready_ms == cut_ms]
        firsts = {each.roster: each.identity for each in reversed(tied)}
        copies = read_copies(self.tx, list(firsts.values()))
        stamps = {x: item.stamp for x, y in firsts.items() if (item := copies[y].record.item)}
        return (older + sorted(tied, key=lambda each: stamps[each.roster]))[:most]

    def count_leases(self, function: Function) -> None:
        """For the limits of a function and its account. It reads no item."""
        for scope in (function, function.account):
            scope.running = self.lease_roll.count(scope.id)

    def load_items(self, function: Function) -> None:
        """Its running items and its oldest pending ones, which the limits of its keys need."""
        if function in self._with_items:
            return
        self._with_items.add(function)
        pending = Roster(b"")
        for each in self.oldest_pending(function.id, max(_LEAST_PENDING, self._reads_left // 2)):
            pending.add(each.identity)
        self._reads_left -= pending.left
        grants = dict.fromkeys(each.roster for each in self.lease_roll.under(function.id))
        restore(self, [*grants, pending], function.id)
        self.count_leases(function)

    def due_priority(self, function: Function) -> int | None:
        """The highest of which one of its queues could start an item now."""
        self.load_items(function)
        find_due_keys(self, [(function, 1)])
        update_queues(self)
        return max((queue.priority for queue in function.ready), default=None)

    def total_named(self, name: TierFunction) -> Total | None:
        if (total := super().total_named(name)) and total.concurrency is not None:
            total.running = self._leases_by_total[name]
        return total

    def names(self, functions: Iterable[bytes]) -> dict[bytes, FunctionName]:
        wanted = list(dict.fromkeys(functions))
        values = self.tx.get_many([layout.NAMES + each for each in wanted], snapshot=True)
        return {x: decode_name(value) for x, value in zip(wanted, values, strict=True) if value}

    @cached_property
    def _leases_by_total(self) -> Counter[TierFunction]:
        leases = self.lease_roll.under()
        names = self.names(each.function for each in leases)
        return Counter(
            TierFunction(each.roster.tiers[each.slot], names[each.function].function)
            for each in leases
        )


_looks: WeakKeyDictionary[UnitOfWork, Look] = WeakKeyDictionary()


def look_at(unit: UnitOfWork) -> Look:
    """One for each transaction, so that it reads the rosters once."""
    if unit not in _looks:
        _looks[unit] = Look(unit)
    return _looks[unit]
