"""The routing caches and the producer's router."""

import json
import socket
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest
import redis

from fairlane import Producer
from fairlane._doctor import examine
from fairlane.ingest import cache as cache_module
from fairlane.ingest.cache import LOCAL_TTL_MS, REDIS_REST_MS, LocalCache, RedisCache
from fairlane.ingest.routing import LOOKUP_REST_MS, Router, service_lookup
from fairlane.ingest.stored_routes import StoredRoutes
from fairlane.processors.backend import open_backend
from fairlane.processors.prepare import prepare
from fairlane.runtime.clock import ManualClock
from fairlane.runtime.config import load_config
from fairlane.schemas.assignments import AccountQuery
from fairlane.schemas.config import Secret, parse_config
from fairlane.schemas.errors import ConfigError, Unavailable
from fairlane.schemas.routes import Assignment, Topic
from tests.servers import free_port, write_config

FREE, PRO = Assignment("free-0", "free", 9), Assignment("pro-1", "pro", 10)


@pytest.fixture(params=["local", "redis"])
def cache(request, namespace):
    if request.param == "local":
        return LocalCache(ManualClock())
    url = request.getfixturevalue("redis_server").url
    opened = RedisCache(Secret(url), namespace, ManualClock())
    request.addfinalizer(opened.close)
    return opened


def test_a_slow_lookup_cannot_put_an_old_epoch_back(cache):
    cache.put_many({"a": FREE})
    cache.put_many({"a": PRO})
    cache.put_many({"a": FREE, "é": FREE})
    assert cache.get_many(["a", "unknown", "é"]) == [PRO, None, FREE]


def test_nor_an_old_one_of_a_name_that_was_erased(cache):
    base = 1_800_000_000_000 << 20
    old, new = Assignment("free-0", "free", base + 1), Assignment("pro-1", "pro", base + 2)
    for each in (FREE, old, new, old, PRO):
        cache.put_many({"a": each})
    assert cache.get_many(["a"]) == [new]


def test_none_and_many(cache):
    cache.put_many({})
    assert cache.get_many([]) == []
    many = {str(n): Assignment("free-0", "free", n) for n in range(2500)}
    cache.put_many(many)
    assert cache.get_many(list(many)) == list(many.values())


def test_local_entries_expire_and_are_bounded(monkeypatch):
    monkeypatch.setattr(cache_module, "LOCAL_CAPACITY", 2)
    clock = ManualClock()
    cache = LocalCache(clock)
    cache.put_many(dict.fromkeys("abc", FREE))
    assert cache.get_many("abc") == [None, FREE, FREE]
    clock.advance(LOCAL_TTL_MS / 1000)
    assert cache.get_many("abc") == [None] * 3


def test_redis_entries_expire_and_junk_is_a_miss(redis_server, namespace):
    key = f"{namespace}:assignment:a"
    cache = RedisCache(Secret(redis_server.url), namespace, ManualClock())
    with redis.Redis.from_url(redis_server.url) as client, closing(cache):
        client.set(key, b"\xff{")
        assert cache.get_many(["a"]) == [None]
        cache.put_many({"a": FREE})
        assert cache.get_many(["a"]) == [FREE]
        assert client.ttl(key) > 0


def test_a_silent_redis_is_left_alone_for_a_while(caplog):
    clock = ManualClock()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"redis://:hunter2@127.0.0.1:{silent.getsockname()[1]}"
        cache = RedisCache(Secret(url), "test", clock)
        for attempts in (1, 2):
            assert cache.get_many(["a"]) == [None]
            cache.put_many({"a": FREE})
            cache.forget("a")
            assert len(caplog.records) == attempts
            clock.advance(REDIS_REST_MS / 1000)
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize("option", ["ssl=true", "colour=red", "db=first"])
def test_a_wrong_option_in_the_redis_url_is_refused_at_once(option):
    with pytest.raises(ConfigError, match="rediss://"):
        RedisCache(Secret(f"redis://127.0.0.1:{free_port()}?{option}"), "test", ManualClock())


def test_redis_in_cluster_mode_is_named_and_done_without(tmp_path, redis_server, caplog):
    class Clustered(type(redis_server)):
        def _options(self):
            bus = ["--cluster-port", str(free_port())]
            return [*super()._options(), "--cluster-enabled", "yes", *bus]

    with Clustered(tmp_path / "redis") as server:
        cache = RedisCache(Secret(server.url), "test", ManualClock())
        assert cache.get_many(["a", "b"]) == [None, None]
        assert "cluster mode" in caplog.text
        checks = examine(write_config(tmp_path / "fairlane.toml", redis=server))
        assert any("cluster mode" in each.message for each in checks if each.name == "cache")


def test_an_embedded_producer_reads_routes_with_no_service(tmp_path):
    config = load_config(write_config(tmp_path / "fairlane.toml"))
    with closing(StoredRoutes(config)) as routes, ExitStack() as stack:
        assert routes.get_many(["a"]) == [None]
        backend = stack.enter_context(open_backend(config))
        prepare(backend)
        [assigned] = backend.directory.lookup([AccountQuery("a", "pro")])
        assert routes.get_many(["new", "a"]) == [None, assigned]
        with Producer(config) as producer:
            producer.enqueue_many({"account": name, "function": "f"} for name in ("a", "new"))
        for database in ("free", "pro"):
            assert sum(end for _, end in backend.log.bounds(Topic(database, "events"))) == 1


class Metadata:
    def __init__(self):
        self.answer, self.asked = PRO, []

    def __call__(self, accounts):
        self.asked.append(accounts)
        if self.answer is None:
            raise Unavailable("down")
        return [self.answer] * len(accounts)


def test_routes_come_from_memory_then_the_cache_then_the_service(tmp_path):
    clock, cache, metadata = ManualClock(), LocalCache(ManualClock()), Metadata()
    router = Router(parse_config({}, tmp_path), cache, metadata, clock)
    cache.put_many({"cached": FREE, "lost": Assignment("x-0", "unconfigured", 1)})
    routes = router.databases({"cached": None, "new": "pro", "lost": None})
    assert routes == {"cached": "free", "new": "pro", "lost": "free"}
    assert cache.get_many(["new"]) == [PRO]
    cache.put_many({"cached": PRO})
    assert router.databases({"cached": None}) == {"cached": "free"}
    clock.advance(LOCAL_TTL_MS / 1000)
    assert router.databases({"cached": None}) == {"cached": "pro"}
    assert metadata.asked == [[AccountQuery("new", "pro")]]


def test_a_failed_lookup_takes_the_last_known_route_and_is_not_repeated_at_once(tmp_path):
    clock, metadata = ManualClock(), Metadata()
    router = Router(parse_config({}, tmp_path), LocalCache(clock), metadata, clock)
    router.databases({"known": None})
    metadata.answer = None
    clock.advance(3600)
    for _ in range(3):
        assert router.databases({"known": None, "new": "pro"}) == {"known": "pro", "new": "free"}
    assert len(metadata.asked) == 2
    metadata.answer = PRO
    clock.advance(LOOKUP_REST_MS / 1000)
    assert router.databases({"new": "pro"}) == {"new": "pro"}


@pytest.mark.parametrize(
    ("reply", "database"),
    [
        (b'{"assignments": [{"shard": "pro-0", "database": "pro", "epoch": 1}]}', "pro"),
        (b'{"assignments": []}', "free"),
        (b"<html>", "free"),
    ],
)
def test_the_lookup_over_http(tmp_path, reply, database):
    def call(method, path, body, *, timeout):
        assert (method, path) == ("POST", "/v1/assignments")
        assert json.loads(body) == {"accounts": [{"account": "a", "tier": None}]}
        return reply

    clock, lookup = ManualClock(), service_lookup(SimpleNamespace(call=call))
    router = Router(parse_config({}, tmp_path), LocalCache(clock), lookup, clock)
    assert router.databases({"a": None}) == {"a": database}
