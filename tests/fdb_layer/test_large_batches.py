"""Work that would exceed one transaction's limits, or a service's memory, is cut to fit."""

from contextlib import closing

import pytest
from msgspec import Raw

from fairlane.fdb_layer.engines.lmdb import LmdbEngine
from fairlane.ingest.groups import group_events
from fairlane.schemas.leases import LeaseRequest
from fairlane.schemas.routes import Topic
from tests.support.moving import MovingRig, once
from tests.support.rig import Rig


def keyed(count, **fields):
    rig = Rig()
    rig.publish(
        *[{"account": "a", "function": "f", "key": f"k{n}", **fields} for n in range(count)]
    )
    rig.pump()
    return rig


def take(rig, count):
    leases = []
    while len(leases) < count and (more := rig.lease(count - len(leases))):
        leases += more
    return leases


def test_thousands_of_leases_expire_together():
    rig = keyed(5000)
    assert len(take(rig, 5000)) == 5000
    for seconds in (61, 0, 0, 0, 0, 0):
        rig.advance(seconds)
    assert len(take(rig, 5000)) == 5000


def test_thousands_of_long_failures_arrive_together():
    rig = keyed(2000, data="x" * 500)
    assert rig.settle(take(rig, 2000), "fail", error="e" * 1000) == ["ok"] * 2000


def test_the_largest_claim_can_be_taken_back():
    rig = Rig()
    rig.command("configure", "a", function="f", key_throttle={"limit": 1, "period": 60})
    item = {"account": "a", "function": "f", "data": "x" * 1600, "delay": 1}
    rig.publish(*[item | {"id": f"{n:0100}", "key": f"{n:0200}"} for n in range(2000)])
    rig.pump()
    rig.advance(2)
    delivery = rig.service.lease(LeaseRequest("e", 2000), rescan=True)
    rig.service.undelivered(delivery)
    rig.service.scan()
    assert rig.settle(delivery.leases) == ["lost"] * 2000


def test_a_claim_of_thousands_of_keys_fits_under_the_longest_namespace(tmp_path):
    with closing(LmdbEngine(tmp_path / "free", "n" * 60)) as engine:
        rig = Rig({"free": engine})
        functions = [{"account": f"a{n}", "function": "f"} for n in range(100)]
        throttle = {"type": "configure", "key_throttle": {"limit": 1, "period": 60}}
        rig.publish(*[each | throttle for each in functions])
        item = {"data": "x" * 1900, "delay": 1}
        items = [item | {"id": f"{n:036}", "key": f"k{n}"} for n in range(20)]
        rig.publish(*[each | item for each in functions for item in items])
        rig.pump()
        rig.advance(2)
        assert len(take(rig, 2000)) == 2000


def test_key_settings_change_on_many_functions_at_once():
    rig, accounts = Rig(), [{"account": f"a{n}", "function": "f"} for n in range(70)]
    rig.publish(*[each | {"type": "configure", "concurrency": 1} for each in accounts])
    rig.publish(*[each | {"key": f"k{n}"} for each in accounts for n in range(200)])
    rig.pump()
    rig.publish(*[each | {"type": "configure", "key_concurrency": 2} for each in accounts])
    rig.pump()
    assert len(take(rig, 100)) == 70


def test_large_held_events_catch_up_in_order():
    rig, topic = Rig(), Topic("free", "events")
    processor = rig.processors["free"]
    items = [{"account": "a", "function": f"f{n}", "key": "k"} for n in range(25)]

    def apply_without_tending():
        for partition, (_, end) in enumerate(rig.log.bounds(topic)):
            while (offset := processor.position(topic, partition)) < end:
                processor.apply(topic, partition, rig.log.read(topic, partition, offset))

    processor._forwarder.directory_down = True
    for item in items:
        rig.send("free", item | {"id": "first", "data": "x" * 500_000})
    apply_without_tending()
    processor._forwarder.directory_down = False
    rig.send("free", [item | {"id": "second"} for item in items])
    apply_without_tending()
    leases = rig.drain()
    for item in items:
        ids = [lease.id for lease in leases if lease.function == item["function"]]
        assert ids == ["first", "second"]


def test_a_far_off_item_leaves_no_timer_for_each_lease():
    rig = Rig()
    rig.enqueue("a", delay=30 * 86_400)
    for _ in range(50):
        rig.enqueue("a")
        assert rig.settle(rig.lease()) == ["ok"]
    assert len(rig.service.owners["free"].state.wakes) <= 1


def test_far_off_items_stay_on_disk_when_their_function_is_loaded():
    rig = Rig()
    rig.enqueue("a", count=20, delay=30 * 86_400)
    rig.service.owners["free"].forget()
    rig.enqueue("a")
    assert rig.settle(rig.lease()) == ["ok"]
    (function,) = rig.service.owners["free"].state.functions.values()
    assert not function.waiting
    rig.advance(30 * 86_400)
    assert len(rig.drain()) == 20


def test_a_throttle_that_refills_over_millennia():
    rig = Rig()
    throttle = {"limit": 1, "period": 366 * 86_400, "burst": 10_000}
    rig.command("configure", "a", function="f", key_throttle=throttle)
    rig.enqueue("a", count=9000, key="k")
    assert len(rig.drain()) == 9000


def small_events_of_large_records(engine):
    """A group whose members have each failed once, with all the progress that can be saved."""
    rig = MovingRig({"free": engine})
    items = [{"function": "f", "id": f"row{n}"} for n in range(1400)]
    events = list(group_events("a", items, "g", {"function": "done"}))
    rig.publisher.publish(events)
    rig.pump()
    leases, progress = take(rig, 1400), Raw(f'"{"x" * 4000}"')
    assert set(rig.settle(leases, "fail", delay=0, error="e" * 1000, progress=progress)) == {"ok"}
    rig.wait(3)
    return rig, events


@pytest.mark.parametrize("cause", ["repeat", "replay"])
def test_small_events_that_rewrite_large_records(engine, cause):
    rig, events = small_events_of_large_records(engine)
    if cause == "repeat":
        rig.publisher.publish(events)
    else:
        rig.lose("free")
        rig.replay("free")
    assert rig.run_all() == once("row", 1400) | {"g": 1}
