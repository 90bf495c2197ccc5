"""The due index and its pools, with no database. Work is counted, not timed."""

import gc
from collections import Counter
from itertools import pairwise

import pytest

from fairlane.dequeue.scheduler.shares.accounting import LeaseAccounting
from fairlane.dequeue.scheduler.shares.due_index import DueIndex
from fairlane.dequeue.scheduler.shares.pool import Pool, PoolFilter, place_of
from fairlane.dequeue.scheduler.shares.pools import FORGET_MS, STEP
from fairlane.dequeue.scheduler.shares.tree import Node
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.queue.function import FoundPointer, Pointer
from fairlane.fdb_layer.queue.grants import Settlement
from fairlane.fdb_layer.queue.visits import Block, Visit
from fairlane.schemas.leases import LeaseRequest
from fairlane.schemas.records import FunctionName
from tests.support.rig import Rig

ANY = PoolFilter(None, None, None)
NOW = 1_000_000


def only(*functions):
    return PoolFilter(frozenset(functions), None, None)


def new_index(sequential_share=0.1):
    index = DueIndex(sequential_share, b"service")
    index.tick(NOW)
    return index


def see(index, account, function="f", env="default", ready=1, shard="s"):
    name = FunctionName(account, env, function)
    id = layout.function_id(name)
    pointer = Pointer(name, NOW, ready, 1.0)
    index.see("db", FoundPointer(shard.encode() + id, id, shard, NOW, pointer))
    return place_of("db", id)


def offer(index, account, items, function="f"):
    name = FunctionName(account, "default", function)
    place = place_of("db", layout.function_id(name))
    index.offer("db", place, name, "s", len(items), NOW)
    return place


def picked(pool):
    return {pick.leaf.id: pick.items for pick in pool.pick(100_000, NOW, lambda _: False)}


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
    for number in range(3 * STEP):
        see(index, f"gone{number}")
    version = index.version
    due = {see(index, f"a{number}", f"f{number % 3}") for number in range(3 * STEP)}
    index.pool(ANY)
    assert len(shown) == STEP
    index.swept("s", version)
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
    assert len(index.pools) <= 201
    assert len(next(iter(index.work.values())).category.pools) <= 202


def test_a_poll_takes_one_step_and_a_lease_waits_for_the_whole_pool(shown):
    rig = Rig(sequential_share=1)
    rig.publish(*({"account": f"a{number}", "function": "f"} for number in range(2 * STEP + 1)))
    rig.pump()
    rig.service.scan()
    request = LeaseRequest("e", functions=["f"])
    shown.clear()
    assert rig.service.outlook(rig.service.filter_of(request))[0]
    assert len(shown) == STEP
    assert len(rig.service.lease(request).leases) == 1
    assert len(set(shown)) == 2 * STEP + 1


def test_idle_nodes_are_forgotten_in_steps():
    index = new_index()
    pool = index.pool(ANY)
    for number in range(2 * STEP):
        see(index, f"a{number // 2}", f"f{number % 2}")
    index.swept("s", index.version)
    kept = see(index, "a0", "f0")
    sizes = [size(pool.root)]
    for step in range(1, 6):
        index.tick(NOW + FORGET_MS + step)
        sizes.append(size(pool.root))
    assert all(before - after <= STEP for before, after in pairwise(sizes))
    assert sizes[-1] == 2
    assert picked(pool) == {kept: 1}


def test_an_account_with_one_function_is_one_node_and_keeps_its_debt_when_it_gains_another():
    index, accounting = new_index(sequential_share=0), LeaseAccounting()
    pool = index.pool(ANY)
    see(index, "a", ready=100)
    (pick,) = pool.pick(1, NOW)
    accounting.start(pool, pick, "db", b"grant", [b"item"], NOW)
    other = see(index, "b", ready=100)
    assert size(pool.root) == 2
    accounting.tick(NOW + 500)
    see(index, "a", "g", ready=100), see(index, "a", env="test", ready=100)
    accounting.close("db", [Settlement(b"grant", b"item", None)], NOW + 1_050)
    # The other's leases are prepaid at 100 ms each.
    assert [pool.pick(1, NOW)[0].leaf.id == other for _ in range(12)] == [True] * 11 + [False]


@pytest.mark.parametrize("blocked_first", [False, True])
@pytest.mark.parametrize("level", ["account", "env"])
def test_a_block_holds_exactly_its_own_work_as_nodes_are_split(level, blocked_first):
    index = new_index()
    pool = index.pool(ANY)
    node = layout.account_id("a") if level == "account" else layout.environment_id("a", "default")
    block = Block(node, None, bytes(1024))
    if blocked_first:
        index.block("db", block)
    held = {see(index, "a")}
    if not blocked_first:
        index.block("db", block)
    held.add(see(index, "a", "g"))
    free = {see(index, "b")}
    (held if level == "account" else free).add(see(index, "a", env="test"))
    assert picked(pool).keys() == free
    index.unblock(node)
    assert picked(pool).keys() == held


def test_items_in_memory_and_behind_a_pointer_add_up_and_leave_apart():
    index = new_index()
    pool = index.pool(ANY)
    place = offer(index, "a", ["x", "y"])
    assert see(index, "a", ready=3) == place
    (pick,) = pool.pick(100, NOW)
    assert (pick.items, index.work[place].stored(NOW)) == (5, 3)
    index.visited("db", pick, Visit(place[: layout.FUNCTION_BYTES]), index.version)
    index.swept("s", index.version)
    assert picked(pool) == {place: 2}
    see(index, "a", ready=3)
    index.left(place)
    assert picked(pool) == {place: 3}
    offer(index, "a", ["z"])
    index.forget("db")
    assert not index.work and not picked(pool)


def test_items_in_memory_get_time_by_weight():
    index, accounting, served = new_index(sequential_share=0), LeaseAccounting(), Counter()
    pool = index.pool(ANY)
    accounts = {offer(index, account, range(9)): account for account in ("a", "b")}
    index.reweigh({layout.account_id("a"): 3})
    for turn in range(200):
        now_ms = NOW + 100 * turn
        (pick,) = pool.pick(1, now_ms)
        served[accounts[pick.leaf.id]] += 1
        accounting.start(pool, pick, "db", b"grant", [b"item"], now_ms)
        index.left(pick.leaf.id, 9, NOW)
        accounting.close("db", [Settlement(b"grant", b"item", None)], now_ms + 100)
    assert served == pytest.approx({"a": 150, "b": 50}, abs=1)


def test_a_function_that_changes_shard_changes_pools():
    index = new_index()
    old, new = (index.pool(PoolFilter(None, None, frozenset([shard]))) for shard in "st")
    place = see(index, "a")
    see(index, "a", shard="t")
    index.swept("s", index.version)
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
        offer(index, f"a{number}", ["item"])
        if number >= 10:
            (pick,) = pool.pick(1, NOW)
            index.left(pick.leaf.id)
    assert len(pool.root.line) == len(index.work) == 10
    assert len(pool.root.line_heap) + len(pool.root.age_heap) < 80
