"""The metadata service: it owns assignments, and keeps the cache in step with them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from fairlane.fdb_layer.assignments import PAGE, assign, read_assignments, require_directory
from fairlane.fdb_layer.database import Database, UnitOfWork
from fairlane.ingest.cache import Cache
from fairlane.schemas.assignments import AccountQuery
from fairlane.schemas.placement import choose_shard
from fairlane.schemas.routes import Assignment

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

    def lookup(self, queries: Sequence[AccountQuery]) -> list[Assignment]:
        """Assign the accounts that are new. Raises InvalidInput if one names an unknown tier."""
        found = self.find([query.account for query in queries])
        self._cache.put_many(found)
        new = {
            query.account: self._first_assignment(query)
            for query in reversed(queries)
            if query.account not in found
        }
        found |= self.announce(new)
        return [found[query.account] for query in queries]

    def announce(
        self, assignments: Mapping[str, Assignment], *, rebuilding: bool = False
    ) -> dict[str, Assignment]:
        """Store those that are new or have a higher epoch. Return what holds afterwards."""

        def write(page: Sequence[str], unit: UnitOfWork) -> dict[str, Assignment]:
            if not rebuilding:
                require_directory(unit)
            return assign(unit, {account: assignments[account] for account in page})

        stored = _paged(
            list(assignments),
            lambda page: self._database.change(partial(write, page), _TIMEOUT_SECONDS),
        )
        self._cache.put_many(stored)
        return stored

    def _first_assignment(self, query: AccountQuery) -> Assignment:
        config = self._database.config
        tier = query.tier or config.default_tier
        shard = choose_shard(query.account, config.shards_of(tier))
        return Assignment(shard, config.tiers[tier].database, 1)


def _paged(
    accounts: Sequence[str], work: Callable[[Sequence[str]], dict[str, Assignment]]
) -> dict[str, Assignment]:
    found: dict[str, Assignment] = {}
    for start in range(0, len(accounts), PAGE):
        found |= work(accounts[start : start + PAGE])
    return found
