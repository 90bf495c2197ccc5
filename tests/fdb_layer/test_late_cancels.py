"""An enqueue from after a cancel's window runs, in whatever order the events are applied."""

import json
from functools import partial
from itertools import permutations

import pytest

from fairlane.dequeue.scheduler.items import merge_copies
from fairlane.fdb_layer import layout
from fairlane.schemas.event_json import parse_event
from fairlane.schemas.merging import copy_of
from fairlane.schemas.records import FunctionName
from fairlane.schemas.stamps import record_stamp
from tests.support.timed import Timed

NAMES = {"account": "acme", "function": "f", "id": "a"}
LARGE = "x" * 300_000


def data(rig):
    return [json.loads(bytes(lease.data)) for lease in rig.drain()]


@pytest.mark.parametrize("payload", ["", LARGE], ids=["small", "large"])
@pytest.mark.parametrize(
    ("seconds", "ran"), [((0, 1, 12), ["new"]), ((9, 0, 11), ["new"]), ((0, 1, 11), [])]
)
@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_the_order_does_not_matter(order, seconds, ran, payload):
    rig = Timed(dedupe_window=10)
    rig.command("configure", "acme", weight=1)
    events = [{"data": "old" + payload}, {"type": "cancel"}, {"data": "new" + payload}]
    rig.advance(20)
    for place in order * 2:
        stamp = record_stamp(rig.start_ms + seconds[place] * 1000, bytes(7), place) + bytes(3)
        copy = copy_of(parse_event(json.dumps(NAMES | events[place]).encode()), stamp, 10_000)
        incoming = {FunctionName("acme", "default", "f"): [copy]}
        rig.service.owners["free"].run(partial(merge_copies, incoming=incoming))
    assert data(rig) == [each + payload for each in ran]
    assert rig.operations.check().problems == []


@pytest.mark.parametrize("meanwhile", ["restart", "rehome", "snapshot"])
@pytest.mark.parametrize("end", ["cancel", "purge"])
def test_an_end_that_waited_in_another_databases_log_spares_it(engine, end, meanwhile):
    rig = Timed({"free": engine}, dedupe_window=10)
    rig.enqueue("acme", id="a", data="old", delay=100)
    rig.advance(1)
    rig.send("pro", {"type": end} | (NAMES if end == "cancel" else {"account": "acme"}))
    apply, rig.apply = rig.apply, lambda name: name == "free" and apply(name)
    rig.advance(11)
    rig.enqueue("acme", id="a", data=LARGE)
    rig.undergo(meanwhile)
    assert data(rig) == []
    rig.apply = apply
    assert data(rig) == [LARGE]
    rig.undergo("replay")
    rig.advance(100)
    assert data(rig) == []


def test_a_duplicate_is_kept_only_while_a_cancel_can_be_on_its_way():
    rig = Timed()
    rig.schedule(every=10 * 86_400)  # so that the log's time goes on
    for _ in range(2):
        rig.enqueue("acme", id="a", data=LARGE, delay=86_400)
    assert [each.id for each in rig.operations.items("acme").items] == ["a"]
    rig.sweep()
    assert len(rig.rows(layout.RECORDS)) == 1
