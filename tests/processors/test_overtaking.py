"""Commands overtake their own account's flood, and floods of any width give way."""

import pytest

from fairlane.fdb_layer import layout
from fairlane.processors.apply import Processor
from fairlane.schemas.routes import Topic
from tests.processors.test_floods import PARTITION, events, numbers, stored_rows
from tests.support.moving import MovingRig

both_lanes = pytest.mark.parametrize("lane", ["events", "bulk"])


class Partition:
    """One partition of a lane, stepped as a runner does."""

    def __init__(self, lane="events", engine=None):
        self.rig = MovingRig({"free": engine} if engine else None)
        self.topic = Topic("free", lane)
        self.restart()

    def restart(self):
        self.processor = Processor(self.rig.backend, "free")
        self.offset = self.processor.position(self.topic, PARTITION)

    @property
    def applied(self):
        return self.processor.counts["applied"]

    def send(self, batch, call=1_000):
        for start in range(0, len(batch), call):
            self.rig.send("free", batch[start : start + call], lane=self.topic.lane)
        self.read()

    def read(self):
        while records := self.rig.log.read(self.topic, PARTITION, self.offset, 256 << 10):
            self.offset = self.processor.apply_many(self.topic, {PARTITION: records})[PARTITION]

    def turns(self, count=1_000):
        for _ in range(count):
            if self.processor.behind(self.topic, PARTITION):
                self.processor.catch_up(self.topic, PARTITION)


def command(kind, account="noisy", **fields):
    return {"type": kind, "account": account, **fields}


def wide(accounts, each=1, **fields):
    return [x for n in range(each) for a in range(accounts) for x in events(f"a{a}", [n], **fields)]


@both_lanes
@pytest.mark.parametrize(
    ("event", "left"),
    [(command("configure", paused=True), 600), (command("purge"), 0), (command("erase"), 0)],
    ids=["pause", "purge", "erase"],
)
def test_a_command_acts_before_its_accounts_flood_is_applied(lane, event, left):
    partition = Partition(lane)
    partition.send(events("noisy", range(600)), call=200)
    partition.turns(1)
    partition.send([event])
    assert partition.applied == 101
    assert partition.rig.lease(10) == []
    partition.turns()
    assert partition.rig.lease(10) == []
    assert partition.applied == 601
    partition.send([command("configure", paused=False), *events("noisy", [600])])
    assert len(partition.rig.drain()) == left + 1
    assert partition.rig.operations.check().problems == []


@both_lanes
def test_a_cancel_overtakes_its_item_and_holds_through_a_restart(lane, engine):
    partition = Partition(lane, engine)
    partition.send([x | {"id": str(x["data"])} for x in events("noisy", range(300))])
    partition.turns(1)
    partition.send([command("cancel", function="f", id=id) for id in ("0", "299")])
    done = partition.rig.lease(1_000)
    assert numbers(done, "noisy") == list(range(1, 100))
    partition.rig.settle(done)
    partition.restart()
    partition.turns()
    assert numbers(partition.rig.drain(), "noisy") == list(range(100, 299))


def test_a_flood_of_commands_gives_way_but_not_to_its_own_pause():
    partition = Partition()
    cancels = [command("cancel", function="f", id=str(n)) for n in range(2_000)]
    partition.send([*cancels, command("configure", paused=True), *events("quiet", [1])])
    assert partition.applied == 2


def test_a_command_that_overtakes_a_new_accounts_events_places_it_on_their_tier():
    partition = Partition()
    partition.send(events("noisy", range(200), tier="pro"))
    partition.send([command("configure", concurrency=5)])
    partition.turns()
    partition.rig.pump()
    assert partition.rig.place("noisy").startswith("pro")


def test_an_erased_account_is_not_named_in_the_partitions_row():
    partition = Partition()
    partition.send(events("noisy", range(300)))
    partition.turns(1)
    partition.send([command("erase")])
    assert not any(b"noisy" in value for _, value in stored_rows(partition.rig, layout.CURSORS))


@both_lanes
@pytest.mark.parametrize(
    ("accounts", "each", "call"), [(100, 40, 40), (1_000, 1, 1_000)], ids=["floods", "one call"]
)
def test_any_number_of_accounts_give_way(lane, accounts, each, call):
    partition = Partition(lane)
    batch = sorted(wide(accounts, each, key="k"), key=lambda event: event["account"])
    for start in range(0, len(batch), call):
        partition.rig.send("free", batch[start : start + call], lane=lane)
    partition.send(events("quiet", [1]))
    assert partition.applied == 1
    partition.turns()
    assert partition.applied == len(batch) + 1


def test_an_account_in_a_wide_call_keeps_its_order_and_does_not_wait_for_the_rest():
    partition = Partition()
    partition.rig.command("configure", "a900", function="f", ordered=True)
    partition.restart()
    partition.send(wide(1_000, 2, key="k"))
    partition.send(events("a900", [2], key="k"))
    partition.turns(2)
    assert partition.applied <= 200
    started = []
    while leases := partition.rig.lease(500):
        partition.rig.settle(leases)
        started += numbers(leases, "a900")
    assert started == [0, 1, 2]


def test_a_restart_within_a_wide_call_runs_each_item_once():
    partition = Partition()
    partition.send(wide(300, 2, key="k"))
    partition.send(events("quiet", [1]))
    partition.turns(4)
    partition.rig.settle(done := partition.rig.lease(1_000))
    partition.restart()
    partition.read()
    partition.turns()
    leases = [*done, *partition.rig.drain()]
    assert len({each.id for each in leases}) == len(leases) == 601
