"""An item that is skipped leaves a marker that says why, wherever the item was."""

from functools import partial

import pytest

from fairlane._metrics import Metrics
from fairlane.dequeue.scheduler.skipping import Dropped, skip_items
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.records import decode_record
from fairlane.schemas.records import FunctionName
from tests.support.moving import MovingRig

NAME = FunctionName("acme", "default", "f")


def skip(rig, id):
    database, key = rig.databases["free"], layout.record_key(layout.function_id(NAME), id)
    item = decode_record(database.engine.read(lambda tx: tx.get(key))).item
    dropped = [Dropped(NAME, id, item.stamp, "singleton", "b")]
    rig.service.owners["free"].run(partial(skip_items, dropped=dropped))


def told(rig, id):
    found = rig.operations.explain("acme", "f", id)
    return found.state, found.reason, found.skipped_by


def counted(rig):
    labels = {"database": "free", "reason": "singleton"}
    metrics = Metrics(rig.backend)
    metrics.watch(rig.service)
    return metrics.registry.get_sample_value("fairlane_skipped_items_total", labels)


@pytest.mark.parametrize("delay", [0, 50], ids=["pending", "filed"])
def test_a_skip_is_explained_counted_and_outlives_a_replay_and_a_move(engine, delay):
    rig = MovingRig({"free": engine})
    rig.enqueue("acme", id="a", delay=delay, data="x" * 100 * delay)
    skip(rig, "a")
    rig.wait(1)
    rig.command("cancel", "acme", function="f", id="a")
    assert (told(rig, "a"), counted(rig)) == (("skipped", "singleton", "b"), 1)
    assert "`b`" in rig.operations.explain("acme", "f", "a").message
    rig.lose("free")
    rig.replay("free")
    rig.move("pro")
    rig.finish()
    rig.enqueue("acme", id="a")
    rig.wait(delay)
    assert (rig.drain(), told(rig, "a")) == ([], ("skipped", "singleton", "b"))
    assert not counted(rig)  # by the service that began after the replay


@pytest.mark.parametrize(("outcome", "state"), [("fail", "skipped"), ("complete", "completed")])
def test_a_running_item_is_asked_to_stop(outcome, state):
    rig = MovingRig()
    rig.enqueue("acme", id="a")
    leases = rig.lease()
    skip(rig, "a")
    assert told(rig, "a")[:2] == ("running", "cancelling")
    rig.advance(1)
    rig.settle(leases, outcome)
    assert (told(rig, "a")[0], counted(rig)) == (state, state == "skipped")
    assert rig.operations.check().problems == []
