"""The totals that a metrics scrape reads agree with the accounts, and cost no read of them."""

import pytest

from fairlane.fdb_layer import layout, shard_totals
from fairlane.fdb_layer.shard_totals import ShardTotals
from tests.format1.fixture import load
from tests.support.moving import MovingRig
from tests.support.stored import upgrade


def totals(rig):
    """Of all shards together, once each is known to agree with a reading of every account."""
    shards, accounts = rig.operations.status().shards, rig.operations.accounts().accounts
    for shard in shards:
        own = [(x.queued, x.dead, x.running, 1) for x in accounts if x.shard == shard.name]
        expected = ShardTotals(*map(sum, zip(*own, strict=True)))
        assert ShardTotals(*(getattr(shard, x) for x in ShardTotals._fields)) == expected
    return ShardTotals(*(sum(getattr(each, x) for each in shards) for x in ShardTotals._fields))


def other_shard(rig):
    return next(each for each in rig.config.shards_of("free") if each != rig.place())


def test_items_count_in_shared_rows_and_in_their_own(engine):
    rig = MovingRig({"free": engine})
    rig.enqueue("acme", count=6)
    rig.enqueue("other", delay=60)
    assert any(key[:1] == layout.INBOX for key in rig.rows("free"))
    assert totals(rig) == ShardTotals(queued=7, accounts=2)
    leases = rig.lease(3)
    assert totals(rig) == ShardTotals(queued=4, running=3, accounts=2)
    rig.settle(leases[:1])
    rig.settle(leases[1:2], "fail", fatal=True)
    rig.file_pending()
    rig.lease()
    assert totals(rig) == ShardTotals(queued=3, dead=1, running=2, accounts=2)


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
    assert not any(key[:1] == layout.CARRIED for name in rig.databases for key in rig.rows(name))


@pytest.mark.parametrize("to", ["shard", "database"])
def test_a_result_during_the_switch_does_not_abort_it_and_is_counted(monkeypatch, to):
    rig, follow, attempts = MovingRig(), shard_totals._follow_home, []
    rig.enqueue("acme", count=4)
    rig.file_pending()
    leases = rig.lease(2)

    def interrupted(account, *rest):
        if account.stored_home and account.home.at != account.stored_home.at and leases:
            attempts.append(account.tx)
            rig.settle([leases.pop()], "fail", fatal=True)
        follow(account, *rest)

    monkeypatch.setattr(shard_totals, "_follow_home", interrupted)
    rig.ask_move(other_shard(rig) if to == "shard" else "pro")
    rig.step_to("free", "rehoming" if to == "shard" else "leaving")
    assert len(attempts) == 1
    rig.settle([leases.pop()])
    rig.finish()
    assert totals(rig) == ShardTotals(queued=2, dead=1, accounts=1)
    assert rig.operations.check().problems == []


def test_the_migration_adds_them_up(engine, monkeypatch):
    monkeypatch.setattr(shard_totals, "_PAGE_ROWS", 7)
    rig = load({"free": engine})
    upgrade(rig)
    stored = rig.operations.status().databases
    for brief, full in zip(stored, rig.operations.status().databases, strict=True):
        assert brief.queued + brief.running > 0
        for name in ShardTotals._fields:
            assert getattr(brief, name) == getattr(full, name)


@pytest.mark.parametrize("lost", [False, True])
def test_the_audit_repairs_them(engine, lost):
    rig = MovingRig({"free": engine})
    rig.furnish()
    right, key = totals(rig), layout.SHARD_TOTALS + rig.place().encode()
    engine.transact(lambda tx: tx.clear(key) if lost else tx.add(key, -1_000, 40))
    assert [each.code for each in rig.operations.check().problems] == ["wrong_totals"]
    assert rig.operations.check(repair=True).ok
    assert (totals(rig), rig.operations.check().problems) == (right, [])
