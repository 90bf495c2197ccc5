"""A backlog waits in the log, and not among the arrivals, where all accounts are in one line."""

import pytest

from fairlane.processors.runners import workers
from fairlane.processors.runners.workers import Workers
from fairlane.runtime.supervisor import Supervisor
from fairlane.schemas.routes import Topic
from tests.processors.test_floods import EVENTS, PARTITION, events, flood, read_head
from tests.support.moving import MovingRig
from tests.support.runners import until


@pytest.mark.parametrize("lane", ["events", "bulk"])
def test_a_flood_is_handed_over_no_faster_than_the_owner_applies_it(lane, monkeypatch):
    monkeypatch.setattr(workers, "_OWNER_PATIENCE_SECONDS", 600)
    rig, supervisor, topic = MovingRig(), Supervisor(), Topic("free", lane)
    rig.pump()
    processor, waits = rig.processors["free"], []
    crowded = processor.crowded
    processor.crowded = lambda sequence: (found := crowded(sequence)) and (waits.append(1) or found)
    for _ in range(60):
        rig.send("free", events("noisy", range(100), data="x" * 2_000), lane=lane)
    pool = Workers(processor, supervisor)
    try:
        pool.hold({(EVENTS, PARTITION), (topic, PARTITION)})
        until(lambda: all(feed.wants_records for feed in pool.feeds()))
        pool.offer(topic, PARTITION, rig.log.read(topic, PARTITION, 0, 1 << 30))
        until(lambda: len(waits) > 20 or processor.counts["applied"] == 6_000)
        ahead = processor.counts["applied"]
        assert ahead <= 1_500
        rig.send("free", events("quiet", [1]))
        pool.offer(EVENTS, PARTITION, rig.log.read(EVENTS, PARTITION, 0, 1 << 30))
        until(lambda: processor.counts["applied"] > ahead)
        rig.service.catch_up("free")
        assert "quiet" in [lease.account for lease in rig.lease(3)]
        until(lambda: not rig.service.scan() and processor.counts["applied"] == 6_001)
    finally:
        supervisor.finish()


@pytest.mark.parametrize("how", ["released", "crashed"])
def test_a_flood_does_not_wait_for_an_owner_that_has_gone(how):
    rig = MovingRig()
    rig.pump()
    flood(rig, "noisy", 2_000)
    processor = read_head(rig)
    for _ in range(4):
        processor.catch_up(EVENTS, PARTITION)
    assert processor.crowded()
    if how == "released":
        rig.service.close()
    else:
        rig.clock.advance(60)
    assert not processor.crowded()


def test_a_flood_waits_only_for_the_arrivals_that_were_ahead_of_it():
    rig = MovingRig()
    rig.pump()
    processor = rig.processors["free"]

    def trickle():
        for number in range(4):
            rig.send("free", events("quiet", [number]))
            read_head(rig)

    trickle()
    ahead = processor.crowded()
    assert ahead and processor.crowded(ahead)
    rig.service.catch_up("free")
    trickle()
    assert processor.crowded() and not processor.crowded(ahead)


@pytest.mark.parametrize(("waited", "items"), [(0, 100), (0.1, 300), (0.9, 1_000)])
def test_a_turn_grows_with_the_time_that_a_busy_owner_took(waited, items):
    rig = MovingRig()
    flood(rig, "noisy", 2_000)
    rig.send("free", events("quiet", [1]))
    processor = read_head(rig)
    before = processor.counts["applied"]
    processor.catch_up(EVENTS, PARTITION, waited)
    assert processor.counts["applied"] - before == items
