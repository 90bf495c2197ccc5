"""Concurrency limits, throttles, pauses and pools: never passed, and always reached."""

from collections import Counter
from random import Random

import pytest

from fairlane import InvalidInput
from fairlane._operations import Operations
from fairlane.fdb_layer.engines.simulated import Faults, SimulatedEngine
from fairlane.schemas.leases import LeaseRequest
from tests.support.deployment import FULL
from tests.support.executor_pool import ExecutorPool, load
from tests.support.rig import Rig

# Where a setting is made, and the prefix of its name there.
LEVELS = {
    "account": ({}, ""),
    "function": ({"function": "f"}, ""),
    "key": ({"function": "f", "key": "k"}, ""),
    "each key": ({"function": "f"}, "key_"),
}
each_level = pytest.mark.parametrize("level", LEVELS)


def limit(rig, level, **settings):
    where, prefix = LEVELS[level]
    rig.command("configure", "a", **where, **{prefix + n: value for n, value in settings.items()})


def without_scan(rig, count=100):
    return rig.service.lease(LeaseRequest("e", count)).leases


@each_level
def test_a_limit_follows_its_changes_on_a_backlog(level):
    rig = Rig()
    rig.enqueue("a", count=30, key="k")
    limit(rig, level, concurrency=3)
    held = rig.lease(100)
    assert len(held) == 3
    limit(rig, level, concurrency=5)
    held += rig.lease(100)
    assert len(held) == 5
    limit(rig, level, concurrency=2)
    rig.settle(held[:3])
    assert not rig.lease(100)
    rig.settle(held[3:4])
    assert len(rig.lease(100)) == 1
    limit(rig, level, concurrency=0)
    rig.settle(held[4:])
    assert not rig.lease(100)
    limit(rig, level, concurrency=None)
    assert len(rig.lease(100)) == 24


@each_level
@pytest.mark.parametrize("outcome", ["complete", "fail", "snooze", "release"])
def test_a_freed_slot_is_leased_again_with_no_scan(level, outcome):
    rig = Rig()
    limit(rig, level, concurrency=1)
    rig.enqueue("a", count=3, key="k")
    held = rig.lease(100)
    assert not rig.lease()
    rig.settle(held, outcome, delay=60)
    assert len(without_scan(rig)) == 1


@each_level
def test_no_slot_outlives_its_lease(level):
    rig = Rig()
    limit(rig, level, concurrency=1)
    rig.enqueue("a", count=2, key="k")
    rig.lease(100, ttl=2)
    rig.advance(1.999)
    assert not rig.lease()
    rig.advance(0.001)
    assert len(without_scan(rig)) == 1


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("level", "above"), [("function", {}), ("key", {"function": "f"})])
def test_siblings_that_take_all_the_slots_do_not_starve_a_small_one(seed, level, above):
    rig = Rig(seed=seed)
    rig.command("configure", "acme", concurrency=10, **above)
    load(rig, "acme", 2_400, **{level: lambda n: "ab"[n % 2]})
    served = set()
    for number in range(14):
        if number == 10:
            rig.enqueue("acme", **{level: "small"})
        leases = rig.lease(500)
        rig.advance(0.1)
        rig.settle(leases)
        served |= {getattr(lease, level) for lease in leases}
    assert "small" in served


def test_new_key_settings_reach_every_parked_key():
    rig = Rig()
    limit(rig, "each key", concurrency=0)
    load(rig, "a", 500, key=lambda n: f"k{n}")
    assert not rig.lease(1000)
    limit(rig, "each key", concurrency=1)
    assert len(rig.drain()) == 500


@each_level
@pytest.mark.parametrize("burst", [1, 4])
def test_a_throttle_is_kept_and_reached(level, burst):
    rig = Rig()
    load(rig, "a", 100, key="k", data=10)
    limit(rig, level, throttle={"limit": 5, "period": 1, "burst": burst})
    pool = ExecutorPool(rig, 10)
    pool.run(4.05)
    starts = pool.starts()
    assert max(sum(first <= at <= first + 1000 for at in starts) for first in starts) <= 5 + burst
    assert len(starts) == 4 * 5 + burst
    limit(rig, level, throttle=None)
    assert len(rig.lease(100)) == 100 - len(starts)


@pytest.mark.parametrize(
    "where", [{}, {"env": "default"}, {"function": "f"}, {"function": "f", "key": "k"}], ids=str
)
def test_a_pause_holds_back_only_its_own_work_until_resumed(where):
    rig = Rig()
    rig.enqueue("a", count=5, key="k")
    running = rig.lease()
    rig.command("configure", "a", paused=True, **where)
    rig.enqueue("a", key="k")
    outside = {"key": {"key": "other"}, "function": {"function": "g"}, "env": {"env": "other"}}
    fields = next((own for level, own in outside.items() if level in where), {"account": "b"})
    rig.enqueue(**{"account": "a", "id": "outside"} | fields)
    assert rig.settle(running, "release") == ["ok"]
    assert [lease.id for lease in rig.drain()] == ["outside"]
    rig.advance(100)
    assert not rig.lease()
    rig.command("configure", "a", paused=False, **where)
    assert len(without_scan(rig)) == 6


def test_a_pool_gets_only_the_shards_envs_and_functions_that_it_asks_for():
    rig = Rig()
    for account, tier in (("a", "free"), ("b", "pro")):
        for env in ("live", "test"):
            for function in ("f", "g"):
                rig.enqueue(account, function, env=env, tier=tier)

    def offered(**fields):
        leases = rig.lease(100, **fields)
        rig.settle(leases, "release")
        return sorted(f"{each.account} {each.env} {each.function}" for each in leases)

    pro = rig.config.shards_of("pro")
    assert offered(shards=pro, envs=["test"]) == ["b test f", "b test g"]
    assert offered(functions=["g"], envs=["live"]) == ["a live g", "b live g"]
    assert offered(shards=pro, envs=["live"], functions=["f", "h"]) == ["b live f"]
    assert offered(functions=["h"]) == []
    assert len(offered()) == 8
    with pytest.raises(InvalidInput, match="pro-0"):
        rig.lease(shards=["pro-00"])


def test_a_key_keeps_its_limit_among_many_producers_and_dequeuers():
    rig, random = Rig(), Random(1)
    limit(rig, "each key", concurrency=2)
    services = [rig.rival() for _ in range(4)]
    unsent = [[f"{producer}-{n}" for n in range(25)] for producer in range(8)]
    live, done, peak = [], [], 0

    def act():
        nonlocal peak
        choice, service = random.random(), services[0]
        if random.random() < 0.1:
            random.shuffle(services)
        if choice < 0.2 and (own := random.choice(unsent)):
            rig.publish({"account": "a", "function": "f", "key": "k", "id": own.pop()})
            rig.apply("free")
        elif choice < 0.6 and service not in busy:
            busy.append(service)
            live.extend(rig.lease(3, service))
            busy.remove(service)
            peak = max(peak, len(live))
        elif live and service not in busy:
            busy.append(service)
            lease = live.pop()
            (status,) = rig.settle([lease], service=service)
            {"ok": done, "retry": live}[status].append(lease)
            busy.remove(service)

    busy = []
    rig.engines["free"].interleave = lambda: random.random() < 0.5 and act()
    for _ in range(5_000):
        if len(done) < 200:
            act()
            rig.clock.advance(0.005)
    assert peak == 2
    assert len({lease.id for lease in done}) == len(done) == 200


class Scramble:
    """Services that lease, settle and expire inside each other's transactions, which also fail."""

    def __init__(self, seed):
        self.random = random = Random(seed)
        self.engine = SimulatedEngine(Faults(random))
        self.rig = rig = Rig({"free": self.engine}, seed)
        rig.command("configure", "a", concurrency=7)
        for function in ("f", "g"):
            settings = {"concurrency": 5, "key_concurrency": 2, "backoff": {"base": 0.05}}
            settings |= {"max_attempts": 1000, "max_expiries": 1000}
            rig.command("configure", "a", function=function, **settings)
            load(rig, "a", 60, function=function, key=lambda n: f"k{n % 4}")
        self.idle = [rig.service, rig.rival(), rig.rival()]
        self.live = []
        self.peaks = Counter()

    def act(self):
        rig, random = self.rig, self.random
        service = self.idle.pop(random.randrange(len(self.idle)))
        if random.random() < 0.5:
            self.hold(rig.lease(random.randint(1, 6), service, ttl=random.choice([0.2, 5])))
        elif self.live and random.random() < 0.8:
            lease = self.live.pop(random.randrange(len(self.live)))
            outcome = random.choice(["complete", "fail", "fail", "release"])
            rig.settle([lease], outcome, service)
        else:
            service.scan()
        self.idle.append(service)

    def hold(self, leases):
        now = self.rig.clock.now_ms() / 1000
        self.live = [each for each in self.live + leases if each.expires_at.timestamp() > now]
        self.peaks |= Counter(
            scope
            for each in self.live
            for scope in ((), (each.function,), (each.function, each.key), (each.id, 0, 0))
        )


@pytest.mark.parametrize("seed", range(30 if FULL else 3))
def test_limits_hold_under_concurrent_leasing_expiry_and_retries(seed):
    scramble = Scramble(seed)
    rig, engine = scramble.rig, scramble.engine
    engine.faults = Faults(scramble.random, conflict=0.05, unknown=0.05, timeout=0.005)
    engine.interleave = lambda: scramble.random.random() < 0.5 and scramble.act()
    for _ in range(250):
        scramble.act()
        rig.clock.advance(0.02)
    engine.faults, engine.interleave = Faults(scramble.random), None
    engine.settle()
    for _ in range(3):
        for service in scramble.idle:
            service.scan()
        rig.advance(3600)
    scramble.hold(rig.lease(100))
    assert len(scramble.live) == 7
    for length, most in enumerate((7, 5, 2, 1)):
        assert max(peak for scope, peak in scramble.peaks.items() if len(scope) == length) <= most
    rig.settle(scramble.live)
    rig.drain()
    operations = Operations(rig.backend)
    assert operations.account("a").queued == 0
    assert operations.check().problems == []
