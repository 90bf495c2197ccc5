"""The routing cache. It only saves lookups: empty or down, nothing but speed changes."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Protocol

import msgspec

from fairlane.ingest.stored_routes import StoredRoutes
from fairlane.runtime.clock import Clock
from fairlane.schemas.config import Config, Secret
from fairlane.schemas.errors import ConfigError
from fairlane.schemas.routes import Assignment

if TYPE_CHECKING:
    from redis import Redis

logger = logging.getLogger(__name__)

# A move elsewhere cannot reach a local entry, so this bounds how long events take the old route.
LOCAL_TTL_MS = 5_000
LOCAL_CAPACITY = 100_000

# Bounds the life of an entry whose update was missed while Redis was unreachable.
REDIS_TTL_SECONDS = 600
REDIS_TIMEOUT_SECONDS = 0.25
REDIS_REST_MS = 5_000
BAD_REDIS_URL = "`cache.redis` must look like redis://127.0.0.1:6379, or rediss://… for TLS"
_REDIS_BATCH = 1_000  # Redis serves nobody else during a command

# Epochs are compared as text, since those after an erase are too large for Lua's numbers.
_PUT_UNLESS_OLDER = """
local function epoch(value) return string.match(value, '"epoch":%s*(%d+)') end
for i, key in ipairs(KEYS) do
  local value = ARGV[i + 1]
  local readable, higher = pcall(function()
    local held, new = epoch(redis.call('GET', key)), epoch(value)
    return #held > #new or (#held == #new and held > new)
  end)
  if not (readable and higher) then redis.call('SET', key, value, 'EX', ARGV[1]) end
end
"""
_decode = msgspec.json.Decoder(Assignment).decode


class Cache(Protocol):
    """Safe to share between threads. It never raises."""

    def get_many(self, accounts: Sequence[str]) -> list[Assignment | None]: ...

    def put_many(self, assignments: Mapping[str, Assignment]) -> None:
        """Never replaces a higher epoch, so that a slow lookup cannot undo a move's update."""

    def forget(self, account: str) -> None:
        """For an account that has been erased."""

    def close(self) -> None: ...


def open_cache(config: Config, clock: Clock) -> Cache:
    if config.cache.redis is None:
        return LocalCache(clock)
    return RedisCache(config.cache.redis, config.namespace, clock)


def open_producer_cache(config: Config, clock: Clock) -> Cache:
    """Where everything is on one machine, the assignments themselves are as near as a cache."""
    embedded = config.log.path and config.databases[config.metadata_database].path
    if embedded and config.cache.redis is None:
        return StoredRoutes(config)
    return open_cache(config, clock)


def connect_redis(url: Secret, timeout: float) -> "Redis":
    """A client that does not retry. Raises ValueError for a wrong URL."""
    from redis import Redis, RedisError
    from redis.backoff import NoBackoff
    from redis.retry import Retry

    client = Redis.from_url(
        url.reveal(),
        socket_timeout=timeout,
        socket_connect_timeout=timeout,
        retry=Retry(NoBackoff(), 0),
    )
    pool = client.connection_pool
    try:
        pool.connection_class(**pool.connection_kwargs)  # it does not connect yet
    except (TypeError, RedisError):
        raise ValueError("the URL has an option that the client does not know") from None
    return client


def redis_trouble(error: Exception) -> str:
    """Without the error's text, which may hold the URL's secrets."""
    from redis.exceptions import AskError, ClusterCrossSlotError, ClusterDownError

    if isinstance(error, AskError | ClusterCrossSlotError | ClusterDownError):
        return "it is in cluster mode; name a single Redis server instead"
    return type(error).__name__


class LocalCache:
    def __init__(self, clock: Clock, ttl_ms: int = LOCAL_TTL_MS) -> None:
        self._clock = clock
        self._ttl_ms = ttl_ms
        self._entries: OrderedDict[str, tuple[Assignment | None, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get_many(self, accounts: Sequence[str]) -> list[Assignment | None]:
        now_ms = self._clock.now_ms()
        entries = [self._entries.get(account, (None, 0)) for account in accounts]
        return [found if now_ms < expiry_ms else None for found, expiry_ms in entries]

    def lacking(self, accounts: Iterable[str]) -> list[str]:
        now_ms, get = self._clock.now_ms(), self._entries.get
        return [account for account in accounts if get(account, (None, 0))[1] <= now_ms]

    def last_known(self, accounts: Iterable[str]) -> list[Assignment | None]:
        """Even if it has expired."""
        get = self._entries.get
        return [get(account, (None, 0))[0] for account in accounts]

    def put_many(self, assignments: Mapping[str, Assignment]) -> None:
        now_ms = self._clock.now_ms()
        with self._lock:
            for account, assignment in assignments.items():
                held, expiry_ms = self._entries.get(account, (None, 0))
                if held is None or held.epoch <= assignment.epoch or expiry_ms <= now_ms:
                    self._entries[account] = (assignment, now_ms + self._ttl_ms)
                    self._entries.move_to_end(account)
            while len(self._entries) > LOCAL_CAPACITY:
                self._entries.popitem(last=False)

    def forget(self, account: str) -> None:
        with self._lock:
            self._entries.pop(account, None)

    def close(self) -> None:
        self._entries.clear()


class RedisCache:
    def __init__(self, url: Secret, namespace: str, clock: Clock) -> None:
        import redis

        try:
            self._redis = connect_redis(url, REDIS_TIMEOUT_SECONDS)
        except ValueError:
            raise ConfigError(BAD_REDIS_URL) from None
        self._put = self._redis.register_script(_PUT_UNLESS_OLDER)
        self._errors = (redis.RedisError, OSError)
        self._prefix = f"{namespace}:assignment:"
        self._clock = clock
        self._resting_until_ms = 0

    def get_many(self, accounts: Sequence[str]) -> list[Assignment | None]:
        found: list[Assignment | None] = []
        try:
            while len(found) < len(accounts) and self._awake():
                batch = accounts[len(found) : len(found) + _REDIS_BATCH]
                found += map(_read, self._redis.mget([self._prefix + name for name in batch]))
        except self._errors as error:
            self._rest(error)
        return found + [None] * (len(accounts) - len(found))

    def put_many(self, assignments: Mapping[str, Assignment]) -> None:
        if not self._awake():
            return
        keys = [self._prefix + account for account in assignments]
        values = [msgspec.json.encode(assignment) for assignment in assignments.values()]
        try:
            for start in range(0, len(keys), _REDIS_BATCH):
                batch = slice(start, start + _REDIS_BATCH)
                self._put(keys[batch], [REDIS_TTL_SECONDS, *values[batch]])
        except self._errors as error:
            self._rest(error)

    def forget(self, account: str) -> None:
        try:
            if self._awake():
                self._redis.delete(self._prefix + account)
        except self._errors as error:
            self._rest(error)

    def close(self) -> None:
        self._redis.close()

    def _awake(self) -> bool:
        return self._clock.now_ms() >= self._resting_until_ms

    def _rest(self, error: Exception) -> None:
        logger.warning("going on without the Redis cache: %s", redis_trouble(error))
        self._resting_until_ms = self._clock.now_ms() + REDIS_REST_MS


@lru_cache(maxsize=1 << 10)  # accounts share a few shards and epochs
def _read(value: bytes | str | None) -> Assignment | None:
    try:
        return _decode(value) if value else None
    except (ValueError, msgspec.MsgspecError):
        return None
