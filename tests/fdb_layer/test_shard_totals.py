"""The totals that a metrics scrape reads agree with the accounts, and cost no read of them."""

import pytest

from fairlane.dequeue.views.totals import ShardCounts
from fairlane.fdb_layer import layout
from tests.format1.fixture import load
from tests.support.moving import MovingRig
from tests.support.stored import upgrade


def totals(rig):
    """Of all shards together, once each is known to agree with a reading of every account."""
    shards, accounts = rig.operations.status().shards, rig.operations.accounts().accounts
    for shard in shards:
        own = [(x.queued, x.dead, x.running, 1) for x in accounts if x.shard == shard.name]
        expected = ShardCounts(*map(sum, zip(*own, strict=True)))
        assert ShardCounts(*(getattr(shard, x) for x in ShardCounts._fields)) == expected
    return ShardCounts(*(sum(getattr(each, x) for each in shards) for x in ShardCounts._fields))


def other_shard(rig):
    return next(each for each in rig.config.shards_of("free") if each != rig.place())


def test_items_count_in_rosters_and_in_their_queues(engine):
    rig = MovingRig({"free": engine})
    rig.enqueue("acme", count=6)
    rig.enqueue("other", delay=60)
    assert any(key[:1] == layout.PENDING for key in rig.rows("free"))
    assert totals(rig) == ShardCounts(queued=7, accounts=2)
    leases = rig.lease(3)
    assert totals(rig) == ShardCounts(queued=4, running=3, accounts=2)
    rig.settle(leases[:1])
    rig.settle(leases[1:2], "fail", fatal=True)
    rig.file_pending()
    rig.lease()
    assert totals(rig) == ShardCounts(queued=3, dead=1, running=2, accounts=2)


def test_a_reading_costs_the_same_however_many_accounts_there_are():
    rig, costs = MovingRig(), []
    stats = rig.engines["free"].stats
    for count in (50, 500):
        rig.publish(*({"account": f"a{n}", "function": "f", "delay": 60} for n in range(count)))
        rig.pump()
        before = stats.reads + stats.rows
        assert rig.operations.status().databases[0].accounts == count
        costs.append(stats.reads + stats.rows - before)
    assert costs[1] <= costs[0] + 10 < 100


@pytest.mark.parametrize("then", ["shard", "database", "there and back", "replay", "takeover"])
def test_they_follow_an_account(engine, then):
    rig = MovingRig({"free": engine})
    rig.furnish()
    rig.enqueue("acme", "small", 2)
    before = totals(rig)
    if then == "replay":
        rig.pump()
        rig.lose("free")
        rig.replay("free")
    elif then == "takeover":
        rig.replay("pro", source="free")
    else:
        rig.move(other_shard(rig) if then == "shard" else "pro")
        if then == "there and back":
            rig.move("free")
    rig.finish()
    assert totals(rig) == before
    assert rig.operations.check().problems == []


@pytest.mark.parametrize("to", ["shard", "database"])
def test_results_during_a_move_are_counted(to):
    rig = MovingRig()
    rig.enqueue("acme", count=4)
    rig.file_pending()
    leases = rig.lease(2)
    rig.ask_move(other_shard(rig) if to == "shard" else "pro")
    rig.step_to("free", "rehoming" if to == "shard" else "leaving")
    rig.settle([leases.pop()], "fail", fatal=True)
    rig.settle([leases.pop()])
    rig.finish()
    assert totals(rig) == ShardCounts(queued=2, dead=1, accounts=1)
    assert rig.operations.check().problems == []


def test_the_migration_adds_them_up(engine):
    rig = load({"free": engine})
    upgrade(rig)
    shards = {x.name: (x.queued, x.dead, x.running) for x in rig.operations.status().shards}
    assert (shards["free-2"], shards["pro-0"]) == ((7, 1, 1), (3, 0, 1))
    assert [each.code for each in rig.operations.check().problems if "totals" in each.code] == []


@pytest.mark.parametrize("lost", [False, True])
def test_the_audit_repairs_them(engine, lost):
    rig = MovingRig({"free": engine})
    rig.furnish()
    right, key = totals(rig), layout.SHARD_TOTALS + rig.place().encode()
    engine.transact(lambda tx: tx.clear(key) if lost else tx.add(key, -1_000, 24))
    assert [each.code for each in rig.operations.check().problems] == ["wrong_totals"]
    assert rig.operations.check(repair=True).ok
    assert (totals(rig), rig.operations.check().problems) == (right, [])
