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
    processor.crowded = lambda: crowded() and not waits.append(True)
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
