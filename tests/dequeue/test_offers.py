"""Offers and the pools that choose among them, with no database. Work is counted, not timed."""

import gc
from collections import Counter
from contextlib import nullcontext
from itertools import pairwise

import pytest

from fairlane.dequeue.scheduler.shares.offers import Shares
from fairlane.dequeue.scheduler.shares.pool import Pool, PoolFilter, place_of
from fairlane.dequeue.scheduler.shares.pools import FORGET_MS, STEP
from fairlane.dequeue.scheduler.shares.tree import Node
from fairlane.fdb_layer import layout
from fairlane.schemas.leases import LeaseRequest
from fairlane.schemas.records import FunctionName
from tests.support.rig import Rig

ANY = PoolFilter(None, None, None)
NOW = 1_000_000


def only(*functions):
    return PoolFilter(frozenset(functions), None, None)


def new_index(sequential_share=0.1):
    index = Shares(sequential_share, b"service", nullcontext())
    index.tick(NOW)
    return index


def see(index, account, function="f", env="default", ready=1, shard="s", weight=1.0):
    name = FunctionName(account, env, function)
    place = place_of("db", layout.function_id(name))
    index.offer("db", place, name, shard, ready, NOW, (1.0, weight, 1.0, 1.0))
    return place


def picked(pool):
    return {pick.leaf.id: pick.items for pick in pool.pick(100_000, NOW)}


def size(node):
    return sum(1 + size(child) for child in node.children.values())


@pytest.fixture
def shown(monkeypatch):
    """Every place that is put in a pool."""
    places, leaf = [], Pool.leaf
    monkeypatch.setattr(
        Pool, "leaf", lambda pool, place, *rest: places.append(place) or leaf(pool, place, *rest)
    )
    return places


def test_a_new_pool_is_filled_in_steps_and_misses_no_change_in_between(shown):
    index = new_index()
    gone = [see(index, f"gone{number}") for number in range(3 * STEP)]
    due = {see(index, f"a{number}", f"f{number % 3}") for number in range(3 * STEP)}
    index.pool(ANY)
    assert len(shown) == STEP
    for place in gone:
        index.withdraw(place)
    due |= {see(index, "late", function) for function in ("f", "f2", "new")}
    while True:
        shown.clear()
        pool = index.pool(ANY)
        assert len(shown) <= STEP
        if pool.filled:
            break
    assert picked(pool).keys() == due


def test_a_narrow_filter_costs_only_what_it_matches(shown):
    index = new_index()
    for number in range(4 * STEP):
        see(index, f"a{number}", f"f{number}")
    assert index.pool(only("f7", "f8")).filled
    assert len(shown) == 2


def test_filters_in_use_keep_their_pools_however_many_they_are(shown):
    index, filters = new_index(), [only(f"f{number}") for number in range(300)]
    for number in range(300):
        see(index, "a", f"f{number}")
    for second in range(0, 200, 5):
        for number, wanted in enumerate(filters):
            index.tick(NOW + second * 1000 + number)
            assert index.pool(wanted).root.line
    assert len(shown) == 300
    see(index, "b", "f0")
    assert len(shown) == 301


def test_filters_that_never_come_again_do_not_pile_up():
    index = new_index()
    see(index, "a")
    for number in range(1_000):
        index.tick(NOW + 100 * number)
        index.pool(only("f", f"other{number}"))
    assert len(index.pools.by_filter) <= 201
    assert len(next(iter(index.offers.values())).category.pools) <= 202


def test_a_poll_takes_one_step_and_a_lease_waits_for_the_whole_pool(shown):
    rig = Rig(sequential_share=1)
    rig.publish(*({"account": f"a{number}", "function": "f"} for number in range(2 * STEP + 1)))
    rig.pump()
    rig.service.scan()
    request = LeaseRequest("e", functions=["f"])
    shown.clear()
    rig.service.asks.close(rig.service.ask(request))
    assert len(shown) == STEP
    assert len(rig.service.lease(request).leases) == 1
    assert len(set(shown)) == 2 * STEP + 1


def test_idle_nodes_are_forgotten_in_steps():
    index = new_index()
    pool = index.pool(ANY)
    for number in range(2 * STEP):
        index.withdraw(see(index, f"a{number // 2}", f"f{number % 2}"))
    kept = see(index, "a0", "f0")
    sizes = [size(pool.root)]
    for step in range(1, 6):
        index.tick(NOW + FORGET_MS + step)
        sizes.append(size(pool.root))
    assert all(before - after <= STEP for before, after in pairwise(sizes))
    assert sizes[-1] == 2
    assert picked(pool) == {kept: 1}


def test_an_account_with_one_function_is_one_node_and_keeps_its_debt_when_it_gains_another():
    index = new_index(sequential_share=0)
    pool = index.pool(ANY)
    see(index, "a", ready=100)
    (pick,) = pool.pick(1, NOW)
    (charge,) = index.started(pool, pick, 1, NOW)
    other = see(index, "b", ready=100)
    assert size(pool.root) == 2
    index.tick(NOW + 500)
    see(index, "a", "g", ready=100), see(index, "a", env="test", ready=100)
    index.charges.end(charge, 1, 1_050, NOW + 1_050, whole=True)
    # The other's leases are prepaid at 100 ms each.
    assert [pool.pick(1, NOW)[0].leaf.id == other for _ in range(12)] == [True] * 11 + [False]


@pytest.mark.parametrize("blocked_first", [False, True])
def test_a_block_holds_exactly_its_own_work_as_nodes_are_split(blocked_first):
    index = new_index()
    pool = index.pool(ANY)
    node = layout.account_id("a")
    if blocked_first:
        index.block("db", node, True)
    held = {see(index, "a")}
    if not blocked_first:
        index.block("db", node, True)
    held.add(see(index, "a", "g"))
    free = {see(index, "b")}
    held.add(see(index, "a", env="test"))
    assert picked(pool).keys() == free
    index.block("db", node, False)
    assert picked(pool).keys() == held


def test_an_owner_that_is_deposed_leaves_no_offer_block_or_prepayment():
    index = new_index()
    pool = index.pool(ANY)
    leaf = pool.find(see(index, "a", ready=3))
    index.started(pool, pool.pick(1, NOW)[0], 1, NOW)
    index.block("db", layout.account_id("a"), True)
    index.forget("db")
    assert not index.offers and not picked(pool)
    assert (leaf.running, leaf.prepaid_ms, leaf.blocked) == (0, 0, 0)


def test_offers_get_time_by_weight():
    index, served = new_index(sequential_share=0), Counter()
    pool = index.pool(ANY)
    for now_ms in range(NOW, NOW + 20_000, 100):
        accounts = {see(index, "a", ready=9, weight=3): "a", see(index, "b", ready=9): "b"}
        (pick,) = pool.pick(1, now_ms)
        served[accounts[pick.leaf.id]] += 1
        (charge,) = index.started(pool, pick, 1, now_ms)
        index.charges.end(charge, 1, 100, now_ms + 100, whole=True)
    assert served == pytest.approx({"a": 150, "b": 50}, abs=1)


def test_a_function_that_changes_shard_changes_pools():
    index = new_index()
    old, new = (index.pool(PoolFilter(None, None, frozenset([shard]))) for shard in "st")
    place = see(index, "a")
    see(index, "a", shard="t")
    assert (picked(old), picked(new)) == ({}, {place: 1})


def test_a_tree_is_freed_though_the_collector_does_not_see_it():
    index = new_index()
    pool = index.pool(ANY)
    leaf = pool.find(see(index, "a"))
    see(index, "a", "g")
    assert isinstance(leaf.parent, Node) and not gc.is_tracked(leaf)
    del index, pool
    gc.collect()
    assert leaf.parent is None


def test_ranks_that_are_out_of_date_do_not_pile_up():
    index = new_index(sequential_share=0)
    pool = index.pool(ANY)
    for number in range(2_000):
        see(index, f"a{number}")
        if number >= 10:
            (pick,) = pool.pick(1, NOW)
            index.withdraw(pick.leaf.id)
    assert len(pool.root.line) == len(index.offers) == 10
    assert len(pool.root.line_heap) + len(pool.root.age_heap) < 80
