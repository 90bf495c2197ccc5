"""Crowds of pointers and keys, due or blocked, neither hide other work nor make it costly."""

import pytest

from fairlane.schemas.leases import LeaseRequest
from tests.support.deployment import FULL
from tests.support.executor_pool import load
from tests.support.rig import Rig

POINTERS = 10_000 if FULL else 1_500
KEYS = 100_000 if FULL else 1_500


def one_shard():
    return Rig(tiers={"free": {"database": "free"}}, databases={"free": {"path": "free"}})


def reads_to_lease(rig, key):
    """The reads and the rows that it takes to find and lease a new item, which is `f`'s."""
    rig.advance(1)
    rig.publish({"account": "a", "function": "f", "key": key, "id": "new"})
    rig.apply("free")
    stats = rig.engines["free"].stats
    reads, rows = stats.reads, stats.rows
    assert [lease.id for lease in rig.lease()] == ["new"]
    return stats.reads - reads, stats.rows - rows


@pytest.mark.parametrize("restarted", [False, True])
def test_due_pointers_do_not_hide_a_newer_one(restarted):
    rig = one_shard()
    load(rig, "wide", POINTERS, function=lambda n: f"f{n}")
    rig.advance(1)
    rig.lease(10)
    rig.enqueue("new")
    if restarted:
        rig.file_pending()
        rig.restart()
    # It may lose a tie, and then a turn to the sequential scan.
    assert "new" in [rig.lease()[0].account for _ in range(3)]


def test_due_pointers_do_not_hide_one_whose_commit_was_slow():
    rig = one_shard()
    rig.command("configure", "paused", paused=True)
    load(rig, "paused", 1_000, function=lambda n: f"f{n}")
    rig.advance(5)
    rig.publish({"account": "new", "function": "f"})
    rig.engines["free"].interleave = lambda: rig.advance(0.5)
    rig.apply("free")
    rig.engines["free"].interleave = None
    rig.service.scan()
    assert [lease.account for lease in rig.lease(5)] == ["new"]


def test_pointers_that_are_nearly_due_do_not_hide_one_that_is():
    rig = one_shard()
    rig.command("configure", "paused", paused=True)
    load(rig, "paused", 500, function=lambda n: f"f{n}")
    rig.advance(5)
    rig.publish(*({"account": "wide", "function": f"f{n}", "delay": 1} for n in range(1_100)))
    rig.apply("free")
    rig.file_pending()
    rig.restart()
    rig.publish({"account": "new", "function": "f"})
    rig.apply("free")
    rig.advance(0.3)
    assert [lease.account for lease in rig.service.lease(LeaseRequest("e", 5)).leases] == ["new"]


@pytest.mark.parametrize("restarted", [False, True])
@pytest.mark.parametrize("each", [1, 2])
def test_due_keys_do_not_hide_a_newer_one(each, restarted):
    rig = Rig()
    load(rig, "a", KEYS, key=lambda n: f"k{n // each}")
    rig.advance(1)
    rig.lease(60)
    rig.enqueue("a", key="new")
    if restarted:
        rig.file_pending()
        rig.restart()
    assert "new" in [rig.lease()[0].key for _ in range(3)]


def test_a_stream_of_new_keys_does_not_hide_the_older_ones():
    rig = Rig(sequential_share=0)
    load(rig, "a", 100, key=lambda n: f"old{n}")
    served = []
    for number in range(20):
        rig.advance(1)
        rig.enqueue("a", key=f"new{number}")
        served.append(rig.lease()[0].key[:3])
    assert served.count("old") == served.count("new")


@pytest.mark.parametrize("engine", ["simulated", "fdb"] if FULL else ["simulated"], indirect=True)
def test_keys_at_their_limit_cost_a_new_key_nothing(engine):
    empty, crowded = Rig(), Rig({"free": engine})
    for rig in (empty, crowded):
        rig.command("configure", "a", function="f", key_concurrency=1)
    load(crowded, "a", 2 * KEYS, key=lambda n: f"k{n // 2}")
    held = []
    while leases := crowded.lease(1000, ttl=3600):
        held += leases
    assert len({lease.key for lease in held}) == len(held) == KEYS
    for rig in (empty, crowded):
        rig.advance(1)
        rig.advance(0.001)
    alone, among = reads_to_lease(empty, "new"), reads_to_lease(crowded, "new")
    print(f"\n(reads, rows) for a new key: {alone} alone, {among} among {KEYS} at their limit")
    assert among[0] <= 2 * alone[0] and among[1] <= 2 * alone[1]

    crowded.settle(held[:1])
    (lease,) = crowded.service.lease(LeaseRequest("e", 10)).leases
    assert lease.key == held[0].key


@pytest.mark.parametrize(
    ("level", "blocked"),
    [
        ({"account": "slow"}, {"account": "slow"}),
        ({"account": "a", "function": "g"}, {"account": "a", "function": "g"}),
        ({"account": "a", "function": "f", "key": "slow"}, {"account": "a", "key": "slow"}),
    ],
    ids=["account", "function", "key"],
)
def test_a_throttled_backlog_does_not_slow_a_free_item(level, blocked):
    empty, crowded = Rig(), Rig()
    for rig in (empty, crowded):
        rig.command("configure", throttle={"limit": 1, "period": 60}, **level)
    load(crowded, count=5_000 if FULL else 1_000, **blocked)
    assert len(crowded.lease(100)) == 1
    alone, among = reads_to_lease(empty, "free"), reads_to_lease(crowded, "free")
    assert among[0] <= alone[0] + 2 and among[1] <= 2 * alone[1]


def test_a_flood_in_the_log_is_not_ahead_of_a_small_publish():
    rig = Rig()
    rig.publish(*[{"account": "a", "function": "flood"}] * 1_001, bulk=True)
    rig.publish({"account": "a", "function": "quiet"})
    processor, partitions = rig.processors["free"], rig.backend.partitions("free", ["events"])
    for topic, partition, first, end in partitions.values():
        if end:
            processor.apply(topic, partition, rig.log.read(topic, partition, first))
    assert [lease.function for lease in rig.lease(10)] == ["quiet"]
    assert len(rig.drain()) == 1_001
