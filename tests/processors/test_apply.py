"""The apply routine: each record takes effect once, whatever happens around it."""

import json
from random import Random

import pytest

from fairlane import Refused, Unavailable
from fairlane.fdb_layer.engines.simulated import Faults
from fairlane.fdb_layer.held import read_held
from fairlane.ingest.log.partitioning import partition_of
from fairlane.processors.apply import Processor
from fairlane.schemas.routes import Topic
from tests.support.rig import Rig

EVENTS = Topic("free", "events")
PARTITION = partition_of("key", 2)


@pytest.fixture
def rig():
    return Rig()


def event(data, account="acme", **fields):
    """With no id, only the stored offset and the stamp keep it from being added twice."""
    return {"account": account, "function": "f", "data": data, **fields}


def send(rig, *values):
    """Return every record of the partition."""
    for value in values:
        rig.send("free", value)
    return records(rig, EVENTS, PARTITION)


def records(rig, topic, partition):
    return rig.log.read(topic, partition, 0, max_bytes=1 << 30)


def contents(rig, database, lane):
    topic = Topic(database, lane)
    return [json.loads(each.value) for n in range(2) for each in records(rig, topic, n)]


def ran(rig):
    return sorted(json.loads(bytes(lease.data)) for lease in rig.drain())


def held(rig, database):
    return rig.engines[database].read(lambda tx: read_held(tx, b"", 1000))


def apply_until_it_works(rig, batch):
    """Return how often it failed."""
    for failures in range(1000):
        try:
            rig.processors["free"].apply(EVENTS, PARTITION, batch)
            return failures
        except Unavailable:
            if failures % 2:
                rig.restart()
    pytest.fail("the batch was never applied")


def test_redelivery_adds_nothing_even_after_the_markers_window(rig):
    batch = send(rig, event(1), [event(2), event(3)])
    assert ran(rig) == [1, 2, 3]
    rig.advance(3 * 86_400)
    for _ in range(2):
        assert rig.processors["free"].apply(EVENTS, PARTITION, batch) == 2
        rig.restart()
    assert ran(rig) == []


def test_a_zombies_batch_changes_nothing(rig):
    zombie = Processor(rig.backend, "free")
    assert zombie.position(EVENTS, PARTITION) == 0
    batch = send(rig, event(1), b"bad", event(2))
    assert ran(rig) == [1, 2]
    for stale in (batch[:1], batch):
        assert zombie.apply(EVENTS, PARTITION, stale) == 3
    assert rig.processors["free"].position(EVENTS, PARTITION) == 3
    assert (ran(rig), len(contents(rig, "free", "rejected"))) == ([], 1)


@pytest.mark.parametrize("overtaken_by", [1, 2, 3])
def test_a_processor_overtaken_just_before_its_commit_adds_nothing_twice(rig, overtaken_by):
    rig.enqueue("acme", data=0)
    start = rig.processors["free"].position(EVENTS, PARTITION)
    batch = send(rig, event(1), event(2), event(3))[start:]
    rival = Processor(rig.backend, "free")
    rig.engines["free"].interleave = lambda: rival.apply(EVENTS, PARTITION, batch[:overtaken_by])
    assert rig.processors["free"].apply(EVENTS, PARTITION, batch[:2]) >= start + 2
    rig.engines["free"].interleave = None
    assert ran(rig) == [0, 1, 2, 3]


def test_a_gap_before_the_batch_is_read_from_the_log(rig):
    batch = send(rig, *map(event, range(5)))
    assert rig.processors["free"].apply(EVENTS, PARTITION, batch[3:]) == 5
    assert ran(rig) == list(range(5))


def test_a_failed_write_leaves_no_marker_without_its_item(rig):
    rig.enqueue("acme", data=0)
    batch, engine = send(rig, event(1, id="once")), rig.engines["free"]
    engine.interleave = lambda: setattr(engine, "down", True)
    with pytest.raises(Unavailable):
        rig.processors["free"].apply(EVENTS, PARTITION, batch)
    engine.interleave, engine.down = None, False
    assert rig.processors["free"].position(EVENTS, PARTITION) == len(batch) - 1
    assert (ran(rig), contents(rig, "free", "rejected")) == ([0, 1], [])


@pytest.mark.parametrize("seed", range(5))
def test_an_array_of_several_transactions_survives_any_failed_commit(rig, seed):
    batch = send(rig, [event(n, key=str(n)) for n in range(600)], event(600))
    engine = rig.engines["free"]
    engine.faults = Faults(Random(seed), conflict=0.1, unknown=0.2, timeout=0.5)
    apply_until_it_works(rig, batch)
    engine.faults = Faults(Random(seed))
    engine.settle()
    assert (ran(rig), contents(rig, "free", "rejected")) == (list(range(601)), [])


def test_a_recreated_topic_is_read_from_its_start(rig, monkeypatch):
    send(rig, event(1), event(2))
    assert ran(rig) == [1, 2]
    describe = rig.log.describe
    del rig.log._topics[EVENTS]
    monkeypatch.setattr(
        rig.log,
        "describe",
        lambda topic: (
            describe(topic)._replace(id=bytes(16)) if topic == EVENTS else describe(topic)
        ),
    )
    send(rig, event(3), event(4), event(5))
    assert ran(rig) == [3, 4, 5]


def test_retention_past_the_stored_offset_is_refused_and_not_skipped(rig):
    batch = send(rig, *map(event, range(4)))
    rig.log.trim(EVENTS, PARTITION, 2)
    with pytest.raises(Refused, match="retention has removed offsets 0 to 1"):
        rig.processors["free"].apply(EVENTS, PARTITION, batch[2:])
    assert (rig.processors["free"].position(EVENTS, PARTITION), rig.lease(10)) == (0, [])


def test_a_newer_versions_event_is_kept_whole_and_blocks_nobody(rig):
    newer = event("x" * 20_000, v=3, type="not-invented-yet")
    send(rig, [event(1), newer, event(2)])
    assert ran(rig) == [1, 2]
    rig.restart()
    rig.advance(3 * 86_400)
    assert (ran(rig), contents(rig, "free", "rejected")) == ([], [])
    assert [json.loads(each.text) for _, each in held(rig, "free")] == [newer]


def test_new_accounts_wait_for_the_metadata_and_known_ones_do_not():
    rig = Rig(metadata={"database": "pro"})
    rig.enqueue("acme", data=0)
    rig.engines["pro"].down = True
    send(rig, event(1, "new"), event(2), event(3, "paying", tier="pro"), event(4))
    rig.apply("free")
    assert len(held(rig, "free")) == 2
    assert ran(rig) == [0, 2, 4]
    rig.restart()
    rig.engines["pro"].down = False
    homes = {lease.account: lease.token.partition(".")[0] for lease in rig.drain()}
    assert (homes, held(rig, "free")) == ({"new": "free", "paying": "pro"}, [])


@pytest.mark.parametrize("lane", ["events", "bulk"])
def test_a_forward_keeps_its_lane_and_its_time(rig, lane):
    rig.send("free", event(1, tier="pro", delay=60), lane=lane)
    rig.advance(50)
    assert ran(rig) == []
    assert [each["forward"]["database"] for each in contents(rig, "pro", lane)] == ["pro"]
    rig.advance(10)
    assert ran(rig) == [1]


@pytest.mark.parametrize("value", [event(1, tier="pro"), b"bad"], ids=["forward", "rejection"])
def test_the_offset_passes_nothing_that_the_log_has_not_taken(rig, value):
    batch, processor = send(rig, value), rig.processors["free"]
    processor.position(EVENTS, PARTITION)
    rig.log.down = True
    with pytest.raises(Unavailable):
        processor.apply(EVENTS, PARTITION, batch)
    rig.log.down = False
    assert processor.position(EVENTS, PARTITION) == 0
    assert len(ran(rig) + contents(rig, "free", "rejected")) == 1


def test_a_forward_that_is_sent_twice_adds_one_item(rig):
    rig.enqueue("acme", data=0, tier="pro")
    batch, engine = send(rig, event(1)), rig.engines["free"]
    engine.interleave = lambda: setattr(engine, "down", True)
    with pytest.raises(Unavailable):
        rig.processors["free"].apply(EVENTS, PARTITION, batch)
    engine.interleave, engine.down = None, False
    assert ran(rig) == [0, 1]
    assert sum("forward" in each for each in contents(rig, "pro", "events")) == 2


def test_a_bad_event_is_rejected_with_its_place_and_its_array_is_applied(rig):
    bad = [event(0, dely=1), event("x" * 600_000), event(0, tier="gold"), 7]
    send(rig, event(1), [event(2), *bad, event(3)])
    assert ran(rig) == [1, 2, 3]
    rejected = sorted(contents(rig, "free", "rejected"), key=lambda each: each["index"])
    words = ["`delay`", "the limit is 524288", "gold", "object"]
    for index, (each, value, word) in enumerate(zip(rejected, bad, words, strict=True), 1):
        assert (each["partition"], each["offset"], each["index"]) == (PARTITION, 1, index)
        assert word in each["reason"]
        assert each["first_bytes"] == json.dumps(value)[:1000]
