"""The metadata service: it owns assignments, and keeps the cache in step with them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from fairlane.fdb_layer.assignments import (
    PAGE,
    assign,
    read_assignments,
    read_erasures,
    require_directory,
)
from fairlane.fdb_layer.database import Database, UnitOfWork
from fairlane.fdb_layer.meta import read_topology
from fairlane.ingest.cache import Cache
from fairlane.schemas.assignments import AccountQuery
from fairlane.schemas.errors import Refused
from fairlane.schemas.events import Configure, Event
from fairlane.schemas.placement import first_assignment
from fairlane.schemas.routes import Assignment
from fairlane.schemas.topology import UNKNOWN, tier_of

# Short, since callers have other databases to serve.
_TIMEOUT_SECONDS = 1.5


class Directory:
    """Never answers from the cache. Raises Unavailable while the metadata's database is down."""

    def __init__(self, database: Database, cache: Cache) -> None:
        self._database = database
        self._cache = cache

    def find(self, accounts: Sequence[str]) -> dict[str, Assignment]:
        """The assignments of those accounts that have one."""

        def read(page: Sequence[str], unit: UnitOfWork) -> dict[str, Assignment]:
            require_directory(unit)
            return read_assignments(unit, page)

        return _paged(
            accounts, lambda page: self._database.view(partial(read, page), _TIMEOUT_SECONDS)
        )

    def check_tiers(self, events: Iterable[Event]) -> None:
        """Refuse a `configure` whose `tier` would do nothing, as its account is on another."""
        config = self._database.config
        asked = [(x.account, x.tier) for x in events if isinstance(x, Configure) and x.tier]
        # An unknown tier gets its own error when it is published.
        found = self.find([account for account, tier in asked if tier in config.tiers])
        if not found:
            return
        topology = self._database.engine.read(read_topology, timeout=_TIMEOUT_SECONDS) or UNKNOWN
        for account, tier in (each for each in asked if each[0] in found):
            current, (_, shards) = tier_of(found[account].shard), topology.open_shards(config, tier)
            if current not in (tier, tier_of(shards[0])):  # a retired tier means its successor
                raise Refused(
                    f"account `{account}` is on tier `{current}`, and `tier` places only a new "
                    f"account. Nothing was published. To put it on `{tier}`, use `fairlane move`"
                )

    def lookup(self, queries: Sequence[AccountQuery], *, lenient: bool = False) -> list[Assignment]:
        """Assign the accounts that are new.

        A tier that the installation has never had raises InvalidInput, or if `lenient` means the
        default one.
        """
        found = self._place(queries, lenient, {})
        return [found[query.account] for query in queries]

    def lookup_for_events(
        self, tiers: Mapping[str, str | None], latest: Mapping[str, bytes]
    ) -> dict[str, Assignment]:
        """A lenient lookup. It leaves out an account that was erased after its `latest` stamp."""
        return self._place([AccountQuery(*each) for each in tiers.items()], True, latest)

    def _place(
        self, queries: Sequence[AccountQuery], lenient: bool, latest: Mapping[str, bytes]
    ) -> dict[str, Assignment]:
        config = self._database.config
        found = self.find([query.account for query in queries])
        tiers = {
            query.account: query.tier or config.default_tier
            for query in reversed(queries)
            if query.account not in found
        }

        def write(page: Sequence[str], unit: UnitOfWork) -> dict[str, Assignment]:
            require_directory(unit)
            # Read in this transaction, so that no account is placed on a shard once it is closed.
            topology = read_topology(unit.tx) or UNKNOWN
            for tier in () if lenient else set(tiers.values()) - topology.tiers.keys():
                config.shards_of(tier)
            erased = read_erasures(unit, page)
            proposed = {
                account: first_assignment(config, topology, account, tiers[account], stamp)
                for account, stamp in erased.items()
                if account not in latest or latest[account] > stamp
            }
            return assign(unit, proposed, erased)

        found |= _paged(
            list(tiers), lambda page: self._database.change(partial(write, page), _TIMEOUT_SECONDS)
        )
        self._cache.put_many(found)
        return found

    def announce(
        self, assignments: Mapping[str, Assignment], *, rebuilding: bool = False
    ) -> dict[str, Assignment]:
        """Store those that are new or have a higher epoch. Return what holds afterwards."""

        def write(page: Sequence[str], unit: UnitOfWork) -> dict[str, Assignment]:
            if not rebuilding:
                require_directory(unit)
            return assign(
                unit, {account: assignments[account] for account in page}, read_erasures(unit, page)
            )

        stored = _paged(
            list(assignments),
            lambda page: self._database.change(partial(write, page), _TIMEOUT_SECONDS),
        )
        self._cache.put_many(stored)
        return stored


def _paged(
    accounts: Sequence[str], work: Callable[[Sequence[str]], dict[str, Assignment]]
) -> dict[str, Assignment]:
    found: dict[str, Assignment] = {}
    for start in range(0, len(accounts), PAGE):
        found |= work(accounts[start : start + PAGE])
    return found
