"""Reassigning a database's accounts to another, for a replay."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import count

from msgspec.structs import replace

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.arrivals import Arrival
from fairlane.fdb_layer.assignments import all_assignments
from fairlane.fdb_layer.database import Database, UnitOfWork
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.fdb_layer.meta import read_topology
from fairlane.fdb_layer.moves import replays
from fairlane.fdb_layer.moves.destination import take_fence
from fairlane.fdb_layer.moves.homes import in_pages
from fairlane.fdb_layer.rosters import listed_under
from fairlane.ingest.log.seam import Entry
from fairlane.processors.backend import Backend
from fairlane.processors.fences import FENCE_WAIT_SECONDS
from fairlane.processors.forwarding import forward
from fairlane.processors.outcomes import outcome_entry, publish_outbox
from fairlane.processors.replay.cut_moves import end_copying, has_left
from fairlane.processors.replay.survey import Survey
from fairlane.schemas.erasures import counted_epoch
from fairlane.schemas.errors import Refused
from fairlane.schemas.homes import Home
from fairlane.schemas.messages import Fence, Homed, pack
from fairlane.schemas.placement import choose_shard
from fairlane.schemas.routes import Assignment, Topic
from fairlane.schemas.stamps import Stamped
from fairlane.schemas.topology import UNKNOWN

# Running jobs get ten seconds to end before their leases are revoked.
_PATIENCE_STEPS = 100
_STEP_SECONDS = 0.1


@dataclass
class Takeover:
    """The source is fenced first. Its log then says which accounts an unfinished replay has."""

    backend: Backend
    source: Database
    into: Database
    found: Survey
    accounts: Collection[str]  # empty for all
    source_lost: bool
    pause: Callable[[float], object]
    homes: dict[str, Home] = field(default_factory=dict)  # as the source has them now: gone
    forwarded: int = 0

    def begin(self) -> None:
        metadata = self.backend.databases[self.backend.config.metadata_database]
        homes = dict(self.found.homes)
        for account, at in all_assignments(metadata):
            home = homes.get(account)
            unmet = home is None or (home.departed and home.at.epoch < at.epoch)
            if at.database == self.source.name and unmet:
                homes[account] = _unmet(account, at)
        self._take([home for home in homes.values() if self._wanted(home.account)])

    def await_fences(self) -> None:
        """Call it before reading the events, in case a source that is said to be lost is alive."""
        if self.source_lost and self.homes:
            self.pause(FENCE_WAIT_SECONDS)

    def take_strays(self, events: list[Stamped]) -> list[Stamped]:
        """Forward other databases' events. Take over accounts that the source had not yet met."""
        events = [each for each in events if self._wanted(each.event.account)]
        tiers = {each.event.account: getattr(each.event, "tier", None) for each in reversed(events)}
        latest = {each.event.account: each.stamp for each in sorted(events, key=lambda x: x.stamp)}
        places = self.backend.directory.lookup_for_events(tiers, latest)
        events = [each for each in events if each.event.account in places]
        for account, at in places.items():
            home = self.found.homes.get(account)
            places[account] = home.at if home and home.at.epoch > at.epoch else at
        here = {name: at for name, at in places.items() if at.database == self.source.name}
        self._take([_unmet(name, at) for name, at in here.items()])
        elsewhere = [each for each in events if each.event.account not in here]
        forward(self.backend.log, ((places[each.event.account], each) for each in elsewhere))
        self.forwarded += len(elsewhere)
        return [each for each in events if each.event.account in self.homes]

    def finish(self) -> None:
        for page in in_pages(list(self.homes.values())):
            if not self.source_lost:  # its mover then removes what is left there
                self.source.change(partial(_fence, page))
            now_ms = self.backend.clock.now_ms()
            owners = [
                replace(x.arrived(now_ms), state="owner", since=x.at.epoch, source=None)
                for x in page
            ]
            end_copying(self.into, [home.account for home in page])
            self.into.change(partial(replays.release, homes=owners))

    def _wanted(self, account: str) -> bool:
        return not self.accounts or account in self.accounts

    def _take(self, homes: list[Home]) -> None:
        name, log = self.source.name, self.backend.log
        given = [
            replace(home, state="gone")
            for home in homes
            if home.departed and home.source == name and home.at.database == self.into.name
        ]
        fresh = [self._given_up(home) for home in homes if not home.vacated]
        # Check them all first. An account that was given up and then refused would have no home.
        for page in in_pages(fresh):
            self.into.view(partial(replays.check_vacant, homes=page))
        for page in in_pages(fresh):
            if self.source_lost:
                log.append([outcome_entry(name, [Homed(home) for home in page])])
            else:
                self.source.change(partial(replays.give_up, homes=page))
        taken = []
        for page in in_pages([*given, *fresh]):
            pending = self.into.change(partial(replays.reserve, homes=page))
            taken += [home for home in page if home.account in pending]
        if not taken:
            return
        names = {home.account for home in taken}
        if self.source_lost:
            fences = [Fence(home.account, home.at) for home in taken]
            log.append([Entry(Topic(name, "moves"), each.account, pack(each)) for each in fences])
        else:
            # A replay with --source-lost may have given these up in the log alone.
            for page in in_pages([home for home in given if home.account in names]):
                self.source.change(partial(replays.give_up, homes=page))
            self._quiesce([layout.account_id(home.account) for home in taken])
        self.backend.directory.announce({home.account: home.at for home in taken})
        self.homes |= {home.account: home for home in taken}

    @cached_property
    def _open_shards(self) -> list[str]:
        topology = self.into.engine.read(read_topology) or UNKNOWN
        shards = self.backend.config.shards()
        found = [x for x in shards if shards[x] == self.into.name and topology.is_open(x)]
        if not found:
            raise Refused(
                f"the tiers of `{self.into.name}` are being retired; replay into another "
                "database, or run `fairlane retire --cancel`"
            )
        return found

    def _given_up(self, home: Home) -> Home:
        if home.state == "leaving" and self.source_lost and home.at.database == self.into.name:
            return replace(home, state="gone", source=self.source.name, version=home.version + 1)
        if home.state in ("leaving", "replaying") or (
            home.state == "incoming" and not (self.source_lost and has_left(self.backend, home))
        ):
            raise replays.in_a_move(home, self.source.name)
        home = home.arrived(self.backend.clock.now_ms()) if home.state == "incoming" else home
        at = Assignment(
            choose_shard(home.account, self._open_shards), self.into.name, home.at.epoch + 1
        )
        home = home.without_request("abandoned", self.backend.clock.now_ms())
        return replace(
            home, state="gone", at=at, source=self.source.name, force=False, awaited=None
        )

    def _quiesce(self, accounts: list[bytes]) -> None:
        def revoke(unit: UnitOfWork) -> None:
            unit.arrivals += [Arrival(revoked=list(page)) for page in in_pages(accounts)]

        for step in count():
            self.backend.apply_arrivals(self.source)  # first of all, the news of the fence
            running = self.source.engine.read(_running_accounts)
            if not (accounts := [each for each in accounts if each in running]):
                break
            if step >= _PATIENCE_STEPS:
                self.source.change(revoke)
            self.pause(_STEP_SECONDS)
        publish_outbox(self.backend.log, self.source)


def _unmet(account: str, at: Assignment) -> Home:
    """Of an account that is assigned to the source, but not in its log: new, or on its way."""
    return Home(account, "owner" if counted_epoch(at.epoch) == 1 else "incoming", at, at.epoch)


def _running_accounts(tx: Transaction) -> set[bytes]:
    return {identity[: layout.ACCOUNT_BYTES] for identity in listed_under(tx, layout.LEASES)}


def _fence(homes: list[Home], unit: UnitOfWork) -> None:
    unit.load_accounts(layout.account_id(home.account) for home in homes)
    for home in homes:
        take_fence(unit, Fence(home.account, home.at))
