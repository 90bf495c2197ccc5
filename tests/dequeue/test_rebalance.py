"""The rebalance plan, and the automatic mode."""

from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fairlane._operations import Operations
from fairlane.dequeue.maintenance.rebalancer import (
    SHARD_ACCOUNTS,
    Load,
    Meter,
    Rebalancer,
    plan,
    start_moves,
)
from fairlane.schemas.config import parse_config
from tests.support.rig import Rig

CONFIG = parse_config({}, Path("unused"))


def after(loads, moves):
    targets = {move.account: move.to for move in moves}
    assert len(targets) == len(moves)
    return [load._replace(shard=targets.get(load.account, load.shard)) for load in loads]


def test_a_hot_shard_is_spread_over_its_own_tier():
    for reason, amounts in [("backlog", (5_000, 0)), ("lease_rate", (0, 400))]:
        loads = [Load(f"a{n}", "free-0", *amounts) for n in range(8)]
        moves = plan(CONFIG, loads)
        assert {move.reason for move in moves} == {reason}
        assert Counter(x.shard for x in after(loads, moves)) == {f"free-{n}": 2 for n in range(4)}


def test_nothing_moves_without_cause():
    balanced = [Load(f"a{n}", f"free-{n % 4}", 5_000 + 30 * n, 100) for n in range(40)]
    light = [Load(f"a{n}", "free-0", 10, 0.5) for n in range(50)]
    giant = [Load("giant", "free-0", 10**6, 900), Load("small", "free-0", 5, 0)]
    resting = [Load(f"a{n}", "free-0", 5_000, 0, movable=False) for n in range(8)]
    assert [plan(CONFIG, loads) for loads in (balanced, light, giant, resting)] == [[]] * 4


def test_a_shard_over_its_capacity_sheds_its_idlest_accounts():
    loads = [Load(f"a{n}", "pro-0", int(n < 500), 0) for n in range(SHARD_ACCOUNTS + 30)]
    moves = plan(CONFIG, loads)
    assert [(move.to, move.reason) for move in moves] == [("pro-1", "accounts")] * 30
    assert all(int(move.account[1:]) >= 500 for move in moves)


@settings(max_examples=150)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(list(CONFIG.shards())), st.integers(0, 9000), st.integers(0, 300)
        ),
        max_size=25,
    )
)
def test_a_steady_load_settles_in_one_plan_even_with_no_cool_down(drawn):
    loads = [Load(f"a{n}", *each) for n, each in enumerate(drawn)]
    moves = plan(CONFIG, loads)
    assert all(move.to[:-1] == move.source[:-1] for move in moves)
    assert plan(CONFIG, after(loads, moves)) == []


def crowded(**settings):
    """Four accounts on one shard, each with 300 items."""
    rig = Rig(**settings)
    for account in "abcd":
        rig.command("move", account, to="free-0")
        rig.enqueue(account, count=300)
    return rig


def places(rig):
    return {x.account: (x.shard, x.epoch) for x in Operations(rig.backend).accounts().accounts}


def test_a_plan_is_carried_out_only_when_applied_and_after_the_cool_down():
    rig = crowded()
    operations, before = Operations(rig.backend), places(rig)
    rested = {account for account, (_, epoch) in before.items() if epoch == 1}
    assert {move.account for move in operations.rebalance(window=0).moves} <= rested
    rig.advance(3600)
    planned = operations.rebalance(window=0)
    assert (len(planned.moves), planned.shards[0].backlog) == (3, 1200)
    rig.pump()
    assert places(rig) == before
    assert operations.rebalance(apply=True, window=0).moves == planned.moves
    rig.pump()
    assert len({shard for shard, _ in places(rig).values()}) == 4
    assert operations.rebalance(window=0).moves == []


def test_the_automatic_mode_moves_each_account_once_though_its_events_lag():
    rig = crowded(rebalance={"automatic": True, "cool_down": "10m"})
    rig.advance(600)
    before, rebalancer = places(rig), Rebalancer(rig.backend, "free")
    for minute in range(30):
        rebalancer.step()
        reads = rig.engines["free"].stats.reads
        rebalancer.step()
        assert rig.engines["free"].stats.reads == reads
        rig.advance(60)
        if minute > 4:
            rig.pump()
    now = places(rig)
    assert len({shard for shard, _ in now.values()}) == 4
    assert sorted(now[name][1] - before[name][1] for name in now) == [0, 1, 1, 1]


def test_the_automatic_mode_follows_lease_rates():
    rig = Rig(rebalance={"automatic": True, "cool_down": 0})
    for account in "ab":
        rig.command("move", account, to="free-0")
    rebalancer = Rebalancer(rig.backend, "free")
    rebalancer.step()
    for account in "ab":
        rig.enqueue(account, count=1_600)
    rig.drain()
    rig.advance(60)
    rebalancer.step()
    rig.pump()
    assert len({shard for shard, _ in places(rig).values()}) == 2


def test_adding_shards_moves_nobody_by_itself():
    def tiers(shards):
        return {"free": {"database": "free", "shards": shards}}

    rig = crowded(tiers=tiers(1))
    grown = Rig(rig.engines, tiers=tiers(4))
    rebalancer = Rebalancer(grown.backend, "free")
    for _ in range(3):
        rebalancer.step()
        grown.advance(3600)
        grown.pump()
    assert set(places(grown).values()) == {("free-0", 1)}
    assert grown.backend.directory.find("abcd") == rig.backend.directory.find("abcd")


@pytest.mark.parametrize("to", ["free-0", "free-3", "pro-1"])
@pytest.mark.parametrize("applied", ["before the measure", "after the measure", "after the plan"])
def test_a_plan_never_undoes_an_operators_move(to, applied):
    rig = crowded()
    rig.advance(3600)
    rig.publish(*({"type": "move", "account": account, "to": to} for account in "abcd"))
    if applied == "before the measure":
        rig.pump()
    moves = plan(rig.config, Meter(rig.databases["free"]).read())
    assert bool(moves) == (applied != "before the measure")
    if applied == "after the measure":
        rig.pump()
    rig.advance(1)
    assert start_moves(rig.backend, moves) == (moves if applied == "after the plan" else [])
    rig.movers["free"].step()
    rig.pump()
    assert {shard for shard, _ in places(rig).values()} == {to}
