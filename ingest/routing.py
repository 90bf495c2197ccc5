"""Which database's topics a producer publishes an account's events to.

A wrong answer costs a forward and nothing else, so routing never fails and never waits long.
"""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence

from fairlane.ingest.cache import REDIS_TTL_SECONDS, Cache, LocalCache
from fairlane.runtime.clock import Clock
from fairlane.runtime.service_client import ServiceClient, post_list
from fairlane.schemas.assignments import AccountQuery, AssignmentsReply
from fairlane.schemas.config import Config
from fairlane.schemas.decoding import decode_json
from fairlane.schemas.errors import FairlaneError, Unavailable
from fairlane.schemas.events import NO_ACCOUNT
from fairlane.schemas.routes import Assignment

logger = logging.getLogger(__name__)

LOOKUP_TIMEOUT_SECONDS = 1.0
LOOKUP_REST_MS = 5_000
_LOOKUP_BATCH = 1_000
# How long after a change a producer may still trust the old route, and write by it.
_OLD_ROUTE_MS = (REDIS_TTL_SECONDS + 60) * 1000

Lookup = Callable[[Sequence[AccountQuery]], Sequence[Assignment]]


def service_lookup(client: ServiceClient) -> Lookup:
    def lookup(accounts: Sequence[AccountQuery]) -> list[Assignment]:
        replies = post_list(
            client, "/v1/assignments", "accounts", accounts, timeout=LOOKUP_TIMEOUT_SECONDS
        )
        assignments = [
            each for reply in replies for each in decode_json(reply, AssignmentsReply).assignments
        ]
        if len(assignments) != len(accounts):
            raise FairlaneError("the metadata service did not answer for each account")
        return assignments

    return lookup


class Router:
    """Asks its own memory, then the cache, then `lookup`. Safe to share between threads."""

    def __init__(self, config: Config, cache: Cache, lookup: Lookup, clock: Clock) -> None:
        self._config = config
        self._memory = LocalCache(clock)
        self._changed = LocalCache(clock, _OLD_ROUTE_MS)  # routes that have replaced another
        self._cache = cache
        self._lookup = lookup
        self._clock = clock
        self._resting_until_ms = 0

    def databases(self, tiers: Mapping[str, str | None]) -> dict[str, str]:
        """Each account's database. `tiers` has the tier that it should get if it is new."""
        if NO_ACCOUNT in tiers:
            rest = {account: tier for account, tier in tiers.items() if account != NO_ACCOUNT}
            return {NO_ACCOUNT: self._config.metadata_database} | self.databases(rest)
        if len(self._config.databases) == 1 and not any(tiers.values()):
            return dict.fromkeys(tiers, self._config.default_database)
        if missing := self._memory.lacking(tiers):
            self._refresh(missing, tiers)
        databases, default = self._config.databases, self._config.default_database
        return {
            account: at.database if at and at.database in databases else default
            for account, at in zip(tiers, self._memory.last_known(tiers), strict=True)
        }

    def may_differ(self, accounts: Collection[str]) -> bool:
        """After `databases`. Of two producers that route an account apart, one at least says so."""
        return len(self._config.databases) > 1 and (
            any(self._changed.get_many(list(accounts))) or bool(self._memory.lacking(accounts))
        )

    def _remember(self, routes: Mapping[str, Assignment]) -> None:
        later = {account: at for account, at in routes.items() if at.epoch > 1}
        known = zip(later.items(), self._memory.last_known(later), strict=True)
        self._changed.put_many({account: at for (account, at), old in known if at != old})
        self._memory.put_many(routes)

    def _refresh(self, accounts: list[str], tiers: Mapping[str, str | None]) -> None:
        known = zip(accounts, self._cache.get_many(accounts), strict=True)
        cached = {account: found for account, found in known if found is not None}
        self._remember(cached)
        missing = [account for account in accounts if account not in cached]
        for start in range(0, len(missing), _LOOKUP_BATCH):
            if self._clock.now_ms() < self._resting_until_ms:
                return
            batch = missing[start : start + _LOOKUP_BATCH]
            try:
                found = self._lookup([AccountQuery(account, tiers[account]) for account in batch])
            except FairlaneError as error:
                level = logging.INFO if isinstance(error, Unavailable) else logging.WARNING
                logger.log(level, "publishing along the last known routes: %s", error)
                self._resting_until_ms = self._clock.now_ms() + LOOKUP_REST_MS
                return
            assignments = dict(zip(batch, found, strict=True))
            self._remember(assignments)
            self._cache.put_many(assignments)
