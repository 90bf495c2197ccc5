"""Emptying shards, a tier or a database, so that the configuration can leave them out."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from fairlane.fdb_layer.assignments import all_assignments
from fairlane.fdb_layer.held import has_held
from fairlane.fdb_layer.meta import read_topology, require_ready
from fairlane.fdb_layer.moves.homes import all_homes
from fairlane.fdb_layer.topology import update_topology
from fairlane.fdb_layer.usage.reading import all_cells, store_copies
from fairlane.processors.backend import Backend
from fairlane.processors.outcomes import publish_outbox
from fairlane.processors.replay.snapshot import take_snapshot
from fairlane.schemas.errors import InvalidInput, Refused, Unavailable
from fairlane.schemas.events import Move
from fairlane.schemas.topology import Topology

# The mover takes moves in turn, so more at once would only make each account pause for longer.
_MOVES_AT_ONCE = 25
_POLL_SECONDS = 0.5
_ASK_AGAIN_MS = 30_000


@dataclass
class Retirement:
    """Of one tier, or of all on one database. Safe to repeat, and to stop at any point."""

    backend: Backend
    tier: str | None = None
    database: str | None = None

    def __post_init__(self) -> None:
        config = self.backend.config
        if (self.tier is None) == (self.database is None):
            raise InvalidInput("name either a tier or a database")
        if self.tier is not None:
            config.shards_of(self.tier)
        if self.database is not None:
            config.check_database(self.database)
        self._tiers = [
            name
            for name, tier in config.tiers.items()
            if name == self.tier or tier.database == self.database
        ]

    def cancel(self) -> None:
        """Open the shards again. The accounts that have left stay where they are."""
        self._store(None, None)

    def run(
        self,
        to: str | None = None,
        keep: int = 0,
        timeout: float = float("inf"),
        progress: Callable[[str], object] = lambda _: None,
        pause: Callable[[float], object] = time.sleep,
    ) -> int:
        """Return how many accounts it moved, once none is left."""
        target = self._target(to, keep)
        self._store(keep, to)
        clock, config = self.backend.clock, self.backend.config
        shards = {shard for tier in self._tiers for shard in config.shards_of(tier)[keep:]}
        deadline_ms = clock.now_ms() + timeout * 1000
        asked: dict[str, int] = {}
        with closing(self.backend.publisher()) as publisher:
            while True:
                staying, moving = self._accounts(shards)
                now_ms = clock.now_ms()
                waited_for = {x for x in staying if x in asked and now_ms < asked[x]}
                room = max(0, _MOVES_AT_ONCE - len(moving) - len(waited_for))
                if due := sorted(staying - waited_for)[:room]:
                    moves = [Move(account=each, to=target) for each in due]
                    publisher.publish(moves, bulk=False)
                    asked |= dict.fromkeys(due, now_ms + _ASK_AGAIN_MS)
                waiting = self._waiting_for(staying, moving)
                if waiting is None:
                    self._pass_on_usage()
                    return len(asked)
                progress(waiting)
                if now_ms >= deadline_ms:
                    raise Unavailable(f"not empty yet; run this again to go on: {waiting}")
                pause(_POLL_SECONDS)

    def _pass_on_usage(self) -> None:
        """It stays where its runs ended, so a database that goes must leave a copy."""
        if self.database is not None:
            databases, heir = self.backend.databases, self.backend.config.metadata_database
            if store_copies(databases[heir], all_cells(databases[self.database])):
                take_snapshot(self.backend, heir)  # its own topics have never seen those runs

    def _target(self, to: str | None, keep: int) -> str:
        config = self.backend.config
        if self.database == config.metadata_database:
            raise Refused(
                f"`{self.database}` holds the assignments; first name another database under "
                "[metadata], run `fairlane init` and restart the services"
            )
        if keep:
            if self.tier is None or to is not None:
                raise InvalidInput("`keep` shrinks one tier, whose accounts stay in it")
            count = config.tiers[self.tier].shards
            if not 0 < keep < count:
                raise InvalidInput(f"`keep` must be under the {count} shards of `{self.tier}`")
            return self.tier
        if to is None:
            raise InvalidInput("give `to`, the tier that takes the accounts; or `keep`, to shrink")
        first = config.shards_of(to)[0]
        topology = self.backend.databases[config.metadata_database].engine.read(read_topology)
        if to in self._tiers or (topology and not topology.is_open(first)):
            raise InvalidInput(f"tier `{to}` is being retired itself, so it takes no accounts")
        return to

    def _store(self, keep: int | None, to: str | None) -> None:
        config = self.backend.config

        def change(topology: Topology) -> Topology:
            topology = topology.with_additions(config)
            tiers = dict(topology.tiers)
            for name in self._tiers:
                count = tiers[name].shards if keep is None else min(keep, tiers[name].shards)
                tiers[name] = replace(tiers[name], open=count, to=to)
            return replace(topology, tiers=tiers)

        databases = self.backend.databases.values()
        for database in databases:
            database.engine.read(partial(require_ready, database=database.name))
        for database in databases:
            update_topology(database, change)

    def _accounts(self, shards: set[str]) -> tuple[set[str], set[str]]:
        """Those that must be asked to move, and those whose move must end first.

        Homes are enough: a move ends only when the source has no item of the account left.
        """
        backend = self.backend
        metadata = backend.databases[backend.config.metadata_database]
        staying = {account for account, at in all_assignments(metadata) if at.shard in shards}
        moving = set()
        sources = {self.database or backend.config.tiers[self._tiers[0]].database}
        for database in backend.databases.values():
            for home in all_homes(database):
                bound = (home.request.shard if home.request else home.at.shard) in shards
                if bound and not home.departed:
                    staying.add(home.account)
                elif home.unsettled and (bound or sources & {database.name, home.source}):
                    # It may be on its way from these shards, which its home no longer says.
                    moving.add(home.account)
        return staying - moving, moving

    def _waiting_for(self, staying: set[str], moving: set[str]) -> str | None:
        if moving:
            return (
                f"{len(staying | moving):,} accounts are left; `fairlane status` says what the "
                f"moves of those such as `{min(moving)}` wait for"
            )
        if staying:
            return f"{len(staying):,} accounts wait for a processor to read their moves"
        if self.database is not None:
            database = self.backend.databases[self.database]
            if database.engine.read(partial(has_held, prefix=b"")):
                return f"`{self.database}` still holds events that cannot be applied yet"
            self.backend.apply_arrivals(database)  # or the last checkpoint would lag
            publish_outbox(self.backend.log, database)  # `init` reads there that it is empty
        return None
