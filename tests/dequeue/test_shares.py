"""Executor time follows weights. Run with `-s` to see the measured shares."""

from collections import Counter

import pytest
from pytest import approx

from tests.support.deployment import FULL
from tests.support.executor_pool import ExecutorPool, load, place, show
from tests.support.rig import Rig

POOLS = {
    "4 slots": {"slots": 4},
    "12 slots, one a request": {"slots": 12, "batch": 1},
    "60 slots": {"slots": 60},
    "20 slots, five a request": {"slots": 20, "batch": 5},
    "20 slots": {"slots": 20},
}
SCALE = 4 if FULL else 1

each_pool = pytest.mark.parametrize("shape", POOLS)
some_pools = pytest.mark.parametrize("shape", POOLS if FULL else list(POOLS)[2::2])
each_level = pytest.mark.parametrize("level", ["account", "env", "function", "key"])


@each_pool
def test_many_functions_buy_no_more_time(shape):
    rig, functions, jobs = Rig(), 10_000 if FULL else 600, 400 * SCALE
    load(rig, "wide", functions, function=lambda n: f"f{n}", data=100)
    pool = ExecutorPool(rig, **POOLS[shape])
    pool.run(0.1)
    load(rig, "narrow", jobs, data=100)
    shares = pool.shares(jobs * 0.15 / pool.slots)
    show(f"{functions} functions against 1, {shape}", shares)
    assert shares == approx({"wide": 0.5, "narrow": 0.5}, abs=0.05)


@each_pool
def test_long_jobs_buy_no_more_time(shape):
    rig = Rig()
    pool = ExecutorPool(rig, **POOLS[shape])
    seconds = SCALE * (5 if pool.slots > 20 or pool.batch == 1 else 12)
    load(rig, "long", pool.slots * seconds * 2, data=1000)
    pool.run(1)
    load(rig, "short", pool.slots * seconds * 15, data=50)
    shares = pool.shares(seconds)
    show(f"1 s against 50 ms, {shape}", shares)
    assert shares == approx({"long": 0.5, "short": 0.5}, abs=0.1)


@pytest.mark.parametrize("level", ["env", "function", "key"])
def test_long_jobs_buy_no_more_time_within_an_account(level):
    rig = Rig()
    load(rig, count=100, data=1000, **place(level, "long"))
    load(rig, count=1000, data=50, **place(level, "short"))
    shares = ExecutorPool(rig, 10).shares(7, level)
    show(f"1 s against 50 ms by {level}", shares)
    assert shares == approx({"long": 0.5, "short": 0.5}, abs=0.1)


@each_level
@pytest.mark.parametrize("filed", [False, True])
def test_shares_hold_when_results_come_late(level, filed):
    """Neither a function's average nor a look at what still runs tells these jobs' lengths."""
    rig = Rig()
    for name, count, length_ms in (("long", 300, 200), ("short", 1500, 30)):
        load(rig, count=count, data=length_ms, **place(level, name))
    if filed:
        rig.file_pending()
    pool = ExecutorPool(rig, 12, late=True)
    pool.run(1)
    shares = pool.shares(5, level)
    show(f"200 ms against 30 ms by {level}, with late results", shares)
    assert shares == approx({"long": 0.5, "short": 0.5}, abs=0.02)


def test_jobs_of_unknown_length_are_charged_as_they_run():
    rig = Rig()
    load(rig, "hours", 50, data=3_000_000)
    load(rig, "short", 1000, data=100)
    pool = ExecutorPool(rig, 20, batch=2)
    pool.run(0.5)
    taken = len(pool.starts(account="hours"))
    pool.run(3)
    assert len(pool.starts(account="hours")) == taken <= 15


@each_level
@some_pools
def test_weights_take_effect_on_a_backlog(level, shape):
    rig, weights, jobs = Rig(), {"one": 1, "two": 2, "four": 4}, 700 * SCALE
    for name in weights:
        load(rig, count=jobs + 100, data=100, **place(level, name))
        rig.advance(1)
    pool = ExecutorPool(rig, **POOLS[shape])
    pool.run(10 / pool.slots)
    for name, weight in weights.items():
        rig.command("configure", weight=weight, **place(level, name))
    shares = pool.shares(jobs * 0.15 / pool.slots, level)
    show(f"1:2:4 by {level}, {shape}", shares)
    assert shares == approx({name: weight / 7 for name, weight in weights.items()}, rel=0.1)


@each_level
def test_a_raised_weight_does_not_wait_for_the_next_turn(level):
    rig = Rig(sequential_share=0)
    rig.command("configure", weight=0.001, **place(level, "light"))
    for name in ("other", "light"):
        load(rig, count=300, data=100, **place(level, name))
    pool = ExecutorPool(rig, 10)
    pool.run(0.5)
    rig.command("configure", weight=None, **place(level, "light"))
    assert pool.shares(2, level) == approx({"light": 0.5, "other": 0.5}, abs=0.1)


def test_weights_hold_among_more_keys_than_a_page():
    rig = Rig()
    rig.command("configure", "a", function="f", key="heavy", weight=100)
    load(rig, "a", 2000, key=lambda n: f"k{n % 100}", data=100)
    load(rig, "a", 1000, key="heavy", data=100)
    shares = ExecutorPool(rig, 20).shares(7, "key")
    show("a key of weight 100 among 100 of weight 1", {"heavy": shares["heavy"]})
    assert shares["heavy"] == approx(0.5, rel=0.1)


def by_kind(shares):
    """Of keys that are named `kind-number`."""
    kinds = Counter()
    for key, share in shares.items():
        kinds[key.partition("-")[0]] += share
    return kinds


@pytest.mark.parametrize(
    "shape", ["60 slots", "20 slots, five a request"] if FULL else ["60 slots"]
)
@pytest.mark.parametrize(
    "kinds",
    [
        {"light": (950, 1), "heavy": (50, 19)},
        {"one": (400, 1), "two": (300, 2), "four": (300, 4)},
    ],
    ids=["a few heavy", "1:2:4"],
)
def test_weights_hold_among_a_thousand_keys(kinds, shape):
    """Each kind has a number of keys and their weight.

    In a round, each key gets as many jobs as its weight. The light keys get theirs
    at about the same time, so the round that is measured begins between two such times.
    """
    rig = Rig()
    keys = {f"{kind}-{n}": weight for kind, (count, weight) in kinds.items() for n in range(count)}
    setting = {"type": "configure", "account": "a", "function": "f"}
    rig.publish(*(setting | {"key": key, "weight": w} for key, w in keys.items() if w != 1))
    items = [key for key, weight in keys.items() for _ in range(3 * weight)]
    load(rig, "a", len(items), key=items.__getitem__, data=100)
    pool = ExecutorPool(rig, **POOLS[shape])
    total = sum(keys.values())
    round_seconds = total * 0.1 / pool.slots
    pool.run(0.75 * round_seconds)
    shares = by_kind(pool.shares(round_seconds, "key"))
    show(f"1,000 keys, {shape}", shares)
    expected = {kind: count * weight / total for kind, (count, weight) in kinds.items()}
    assert shares == approx(expected, abs=0.02)


@pytest.mark.parametrize("filed", [False, True])
def test_short_jobs_keep_their_share_among_many_keys_and_a_new_key_is_not_hidden(filed):
    """Keys with long jobs wait at the front of the database's line, and fill its first page."""
    rig = Rig(sequential_share=0)
    load(rig, "a", 400, key=lambda n: f"long-{n % 40}", data=1000)
    load(rig, "a", 2000, key=lambda n: f"short-{n % 40}", data=50)
    if filed:
        rig.file_pending()
    pool = ExecutorPool(rig, 20)
    pool.run(3)
    assert by_kind(pool.shares(4, "key")) == approx({"long": 0.5, "short": 0.5}, abs=0.03)
    load(rig, "a", 30, key=lambda n: f"new-{n}", data=50)
    rig.advance(1)  # keys that have a turn now line up behind them
    pool.run(1.5)
    assert sum(run.lease.key.startswith("new") for run in pool.runs) == 30


def test_a_weight_holds_among_many_ordered_keys():
    rig = Rig(sequential_share=0)
    rig.command("configure", "a", function="f", ordered=True)
    rig.command("configure", "a", function="f", key="heavy", weight=10)
    load(rig, "a", 500, key=lambda n: f"k{n % 90}", data=100)
    load(rig, "a", 100, key="heavy", data=100)
    pool = ExecutorPool(rig, 2)
    pool.run(5)
    assert pool.shares(10, "key")["heavy"] == approx(0.1, abs=0.02)


@each_pool
def test_an_account_that_is_alone_gets_the_whole_pool(shape):
    rig = Rig()
    rig.command("configure", "a", weight=0.001)
    load(rig, "a", 400, data=100)
    assert ExecutorPool(rig, **POOLS[shape]).shares(0.5) == {"a": 1}


def test_accounts_on_two_databases_share_one_pool():
    rig = Rig()
    load(rig, "free", 200, data=400, tier="free")
    load(rig, "pro", 500, data=100, tier="pro")
    assert ExecutorPool(rig, 10).shares(6) == approx({"free": 0.5, "pro": 0.5}, abs=0.05)


@each_level
def test_idle_time_earns_no_credit_and_lone_use_no_debt(level):
    rig = Rig()
    load(rig, count=1, data=100, **place(level, "idle"))
    load(rig, count=500, data=100, **place(level, "busy"))
    pool = ExecutorPool(rig, 10)
    pool.run(3)
    load(rig, count=200, data=100, **place(level, "idle"))
    assert pool.shares(2, level) == approx({"idle": 0.5, "busy": 0.5}, abs=0.07)


@pytest.mark.parametrize("level", ["account", "env"])
def test_a_pause_earns_no_credit(level):
    rig = Rig()
    rig.command("configure", paused=True, **place(level, "paused"))
    for name in ("paused", "busy"):
        load(rig, count=300, data=100, **place(level, name))
    pool = ExecutorPool(rig, 10)
    pool.run(1.5)
    rig.command("configure", paused=False, **place(level, "paused"))
    assert pool.shares(1.5, level) == approx({"paused": 0.5, "busy": 0.5}, abs=0.07)


def test_time_that_a_limit_leaves_goes_to_the_others():
    rig = Rig()
    rig.command("configure", "limited", concurrency=2, weight=10)
    for account in ("limited", "b", "c"):
        load(rig, account, 200, data=100)
    assert ExecutorPool(rig, 10).shares(3) == approx({"limited": 0.2, "b": 0.4, "c": 0.4}, abs=0.03)


@each_level
def test_the_oldest_work_gets_the_sequential_share_of_time_at_any_weight(level):
    rig = Rig()
    rig.command("configure", weight=1000, **place(level, "heavy"))
    load(rig, count=100, data=500, **place(level, "light"))
    rig.advance(1)
    load(rig, count=1000, data=100, **place(level, "heavy"))
    shares = ExecutorPool(rig, 20, batch=4).shares(5, level)
    show(f"1000:1 by {level}, the light one older", shares)
    assert shares["light"] == approx(0.1, abs=0.03)


def test_a_sequential_share_of_one_is_first_in_first_out():
    rig = Rig(sequential_share=1)
    for number in range(30):
        rig.enqueue(f"a{number % 3}", f"f{number % 2}", key=f"k{number % 5}", id=str(number))
        rig.advance(0.01)
    assert [rig.lease()[0].id for _ in range(30)] == [str(number) for number in range(30)]


@pytest.mark.parametrize("level", ["function", "key"])
def test_the_sequential_scan_does_not_take_all_of_a_small_accounts_time(level):
    rig = Rig()
    load(rig, count=300, data=100, **place(level, "flood"))
    rig.advance(1)
    load(rig, count=100, data=100, **place(level, "new"))
    rig.advance(1)
    rig.command("configure", "big", weight=100)
    load(rig, "big", 1000, data=100)
    pool = ExecutorPool(rig, 20)
    pool.run(3)
    assert len(pool.starts(**{level: "new"})) >= 20


def test_at_1000_to_1_an_item_waits_no_longer_than_the_work_before_it_allows():
    """The first bound in docs/fairness.md."""
    rig, slots, job, older, own = Rig(), 10, 0.1, 30, 20
    rig.command("configure", "heavy", weight=1000)
    for account, count in (("heavy", older), ("light", own), ("heavy", 1000)):
        load(rig, account, count, data=100)
        rig.advance(0.001)
    pool = ExecutorPool(rig, slots)
    turn = slots * job
    bound = ((older + own) * job + turn) / (0.1 * slots)
    began_ms, _ = pool.run(bound)
    starts = pool.starts(account="light")
    print(f"\n1000:1: the last of {own} began at {(starts[-1] - began_ms) / 1000} s of {bound} s")
    assert len(starts) == own


def test_at_1000_to_1_turns_come_round_though_all_other_work_is_older():
    """The second bound in docs/fairness.md."""
    rig, slots, job = Rig(), 30, 0.01
    rig.command("configure", "heavy", weight=1000)
    load(rig, "heavy", 5000, data=10)
    pool = ExecutorPool(rig, slots)
    pool.run(0.1)
    for _ in range(3):
        load(rig, "light", 1, data=10)
        before = len(pool.starts(account="light"))
        pool.run((1001 * job + slots * job) / slots)
        assert len(pool.starts(account="light")) == before + 1
