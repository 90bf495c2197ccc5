"""Evening out the shards of a tier: the measure of load, the plan, and the automatic mode."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

from fairlane.dequeue.views.totals import account_totals
from fairlane.fdb_layer.database import Database
from fairlane.fdb_layer.moves.homes import in_pages
from fairlane.fdb_layer.moves.requests import may_rebalance, request_planned_moves
from fairlane.processors.backend import Backend
from fairlane.schemas.config import Config
from fairlane.schemas.reports import PlannedMove, ShardLoad

logger = logging.getLogger(__name__)

SHARD_ACCOUNTS = 20_000
_MAX_MOVES = 1_000  # in one tier's plan
_MAX_PASSES = 10

# A shard is hot when it has this much more than its tier's mean, and is relieved down to the second
# figure. The gap between them keeps noise from moving anyone.
_HOT = 1.3
_COOL = 1.1
# Under these a shard is never hot: a backlog, and leases a second.
_FLOORS = (1_000, 50)
_REASONS = ("backlog", "lease_rate")
# Moving a smaller part of a shard's load is not worth the account's pause.
_LEAST_PART = 0.001

_ROUND_MS = 60_000


class Load(NamedTuple):
    account: str
    shard: str  # where it is, or is about to be
    backlog: int
    lease_rate: float
    movable: bool = True

    @property
    def amounts(self) -> tuple[float, float]:
        return self.backlog, self.lease_rate


class Meter:
    """Reads a database's load. Rates are those since the reading before, and 0 at first."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._ended: dict[str, int] = {}
        self._read_ms = 0

    def read(self) -> list[Load]:
        database = self._database
        now_ms = database.clock.now_ms()
        accounts = [
            (home, totals) for home, totals in account_totals(database) if not home.departed
        ]
        seconds = (now_ms - self._read_ms) / 1000
        rested_ms = now_ms - database.config.rebalance.cool_down.ms
        shards = database.config.shards()
        loads = []
        for home, totals in accounts:
            ended = totals.ended - self._ended.get(home.account, totals.ended)
            shard = home.request.shard if home.request else home.at.shard
            movable = may_rebalance(home, rested_ms)
            rate = ended / seconds if seconds > 0 else 0
            if shards.get(shard) == database.name:
                loads.append(Load(home.account, shard, totals.queued, rate, movable))
        self._ended = {home.account: totals.ended for home, totals in accounts}
        self._read_ms = now_ms
        return loads


def shard_loads(config: Config, loads: Iterable[Load]) -> list[ShardLoad]:
    on = _by_shard(loads)
    return [
        ShardLoad(
            name=shard,
            accounts=len(on[shard]),
            backlog=sum(load.backlog for load in on[shard]),
            lease_rate=sum(load.lease_rate for load in on[shard]),
        )
        for shard in config.shards()
    ]


def plan(config: Config, loads: Iterable[Load]) -> list[PlannedMove]:
    """Moves within each tier. Evening out one kind of load never makes a shard hot in another."""
    on = _by_shard(loads)
    return [
        move
        for tier in config.tiers
        for move in _Tier({shard: on[shard] for shard in config.shards_of(tier)}).plan()
    ]


def _by_shard(loads: Iterable[Load]) -> dict[str, list[Load]]:
    on = defaultdict(list)
    for load in loads:
        on[load.shard].append(load)
    return on


class _Tier:
    def __init__(self, on: dict[str, list[Load]]) -> None:
        self.movable = {shard: {x for x in loads if x.movable} for shard, loads in on.items()}
        self.accounts = {shard: len(loads) for shard, loads in on.items()}
        self.amounts = [
            {shard: sum(load.amounts[kind] for load in loads) for shard, loads in on.items()}
            for kind in range(len(_REASONS))
        ]
        self.means = [sum(amounts.values()) / len(on) for amounts in self.amounts]
        self.hot = [max(x, _HOT * mean) for x, mean in zip(_FLOORS, self.means, strict=True)]
        self.moves: dict[str, PlannedMove] = {}

    def plan(self) -> list[PlannedMove]:
        """Goes on until it would change nothing, so that the next plan undoes none of this one."""
        for _ in range(_MAX_PASSES):
            before = dict(self.moves)
            for shard in self.accounts:
                self._shed_accounts(shard)
            for kind, amounts in enumerate(self.amounts):
                for shard in sorted(amounts, key=amounts.__getitem__, reverse=True):
                    if amounts[shard] > self.hot[kind]:
                        self._shed_load(shard, kind)
            if self.moves == before:
                break
        return [move for move in self.moves.values() if move.to != move.source]

    def _shed_accounts(self, shard: str) -> None:
        """The idlest go, since they lose the least by a move."""
        if self.accounts[shard] <= SHARD_ACCOUNTS:
            return
        for load in sorted(self.movable[shard], key=lambda x: (x.amounts, x.account)):
            to = min(self._takers(load), key=self.accounts.__getitem__, default=None)
            if to is None or self.accounts[shard] <= SHARD_ACCOUNTS:
                return
            self._move(load, to, "accounts")

    def _shed_load(self, shard: str, kind: int) -> None:
        amounts = self.amounts[kind]
        for load in sorted(self.movable[shard], key=lambda x: (-x.amounts[kind], x.account)):
            amount = load.amounts[kind]
            if amounts[shard] <= _COOL * self.means[kind] or amount < _LEAST_PART * amounts[shard]:
                return
            to = min(self._takers(load, kind), key=amounts.__getitem__, default=None)
            # An account as large as the gap between the shards would only make the other one hot.
            if to is not None and amount <= 0.75 * (amounts[shard] - amounts[to]):
                self._move(load, to, _REASONS[kind])

    def _takers(self, load: Load, evened: int | None = None) -> list[str]:
        if len(self.moves) == _MAX_MOVES:
            return []
        return [
            shard
            for shard, accounts in self.accounts.items()
            if shard != load.shard
            and accounts < SHARD_ACCOUNTS
            and all(
                kind == evened or not amount or self.amounts[kind][shard] + amount <= self.hot[kind]
                for kind, amount in enumerate(load.amounts)
            )
        ]

    def _move(self, load: Load, to: str, reason: str) -> None:
        self.movable[load.shard].remove(load)
        self.movable[to].add(load._replace(shard=to))
        for shard, sign in ((load.shard, -1), (to, 1)):
            self.accounts[shard] += sign
            for amounts, amount in zip(self.amounts, load.amounts, strict=True):
                amounts[shard] += sign * amount
        name = load.account
        source = self.moves[name].source if name in self.moves else load.shard
        self.moves[name] = PlannedMove(account=name, source=source, to=to, reason=reason)


def start_moves(backend: Backend, moves: Sequence[PlannedMove]) -> list[PlannedMove]:
    """Leaves out the accounts that have been moved since they were measured."""
    shards = backend.config.shards()
    return [
        move
        for name, database in backend.databases.items()
        for page in in_pages([move for move in moves if shards[move.source] == name])
        for move in database.change(partial(request_planned_moves, moves=page))
    ]


class Rebalancer:
    """The automatic mode, for the tiers of one database."""

    def __init__(self, backend: Backend, database_name: str) -> None:
        self._backend = backend
        self._meter = Meter(backend.databases[database_name])
        self._next_ms: int | None = None

    def step(self) -> None:
        """The first round only measures."""
        config, now_ms = self._backend.config, self._backend.clock.now_ms()
        if not config.rebalance.automatic or now_ms < (self._next_ms or 0):
            return
        loads, measured = self._meter.read(), self._next_ms is not None
        self._next_ms = now_ms + _ROUND_MS
        for move in start_moves(self._backend, plan(config, loads) if measured else []):
            logger.info("moving `%s` to %s to even out %s", move.account, move.to, move.reason)
