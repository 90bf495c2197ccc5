"""`total_concurrency` and `total_throttle` hold for a whole tier, and are shared by weight."""

from collections import Counter

import pytest

from fairlane.processors.replay.snapshot import take_snapshot
from fairlane.schemas.leases import LeaseRequest
from tests.support.defaults import by_account, has_filed, lease_all, set_defaults
from tests.support.executor_pool import ExecutorPool, load
from tests.support.moving import HOUR, MovingRig, rig_on

TEN_A_SECOND = {"limit": 10, "period": 1}
each_total = pytest.mark.parametrize(
    "total",
    [{"total_concurrency": 3}, {"total_throttle": {"limit": 1, "period": HOUR, "burst": 3}}],
    ids=lambda total: next(iter(total)),
)
each_place = pytest.mark.parametrize("filed", [False, True], ids=["pending", "filed"])


@pytest.fixture
def rig(engine):
    rig = MovingRig({"free": engine})
    yield rig
    assert rig.operations.check().problems == []


def set_total(rig, tier="free", **limits):
    set_defaults(rig, tier=tier, function="f", **limits)


def fill(rig, accounts="abcd", count=2, filed=False, **fields):
    for account in accounts:
        rig.enqueue(account, count=count, **fields)
    if filed:
        rig.file_pending()


@each_total
@each_place
def test_a_total_holds_for_its_tier_and_function_until_it_is_removed(rig, total, filed):
    set_total(rig, **total)
    fill(rig, "ab", filed=filed, key="k")
    fill(rig, "cd", filed=filed, env="staging")
    rig.enqueue("a", "other", 4)
    rig.enqueue("paying", count=4, tier="pro")
    started = Counter((x.account == "paying", x.function) for x in lease_all(rig))
    assert started == {(False, "f"): 3, (False, "other"): 4, (True, "f"): 4}
    set_total(rig, **dict.fromkeys(total))
    assert len(lease_all(rig)) == 5


@each_place
@pytest.mark.parametrize("ending", ["complete", "fail", "snooze", "release", "expiry", "cancel"])
def test_every_end_of_a_lease_gives_its_slot_back(rig, filed, ending):
    set_total(rig, total_concurrency=2)
    fill(rig, filed=filed)
    leases = lease_all(rig, ttl=5)
    assert len(leases) == 2
    if ending == "expiry":
        for _ in range(8):
            rig.wait(1)
    else:
        for lease in leases if ending == "cancel" else ():
            rig.command("cancel", lease.account, function="f", id=lease.id)
        outcome = "release" if ending == "cancel" else ending
        fields = {"delay": 60} if ending in ("fail", "snooze") else {}
        for _ in range(2):  # a repeat gives back nothing more
            rig.settle(leases, outcome, **fields)
    assert len(lease_all(rig)) == 2


@each_place
@pytest.mark.parametrize("removal", ["purge", "erase", "replay"])
def test_an_account_that_is_taken_away_gives_its_slots_back(removal, filed):
    rig = MovingRig()
    set_total(rig, total_concurrency=2)
    fill(rig, "a", filed=filed)
    leases = lease_all(rig)
    fill(rig, "b", filed=filed)
    assert (len(leases), lease_all(rig)) == (2, [])
    if removal == "replay":
        rig.replay("pro", source="free", accounts=["a"])
    else:
        rig.command(removal, "a")
    rig.settle(leases, "release")
    rig.finish()
    assert by_account(lease_all(rig))["b"] == 2


@each_place
def test_a_new_total_counts_the_leases_that_are_running(rig, filed):
    fill(rig, "abcde", 1, filed)
    running = [lease for _ in range(5) for lease in rig.lease(1)]
    fill(rig, "abcde", 1, filed)
    set_total(rig, total_concurrency=6)
    assert len(lease_all(rig)) == 1
    rig.settle(running[:2])
    assert len(lease_all(rig)) == 2


def test_a_total_that_is_not_reached_files_no_item(rig):
    set_total(rig, total_concurrency=50, total_throttle={"limit": 100, "burst": 100})
    rig.publish(*({"account": f"a{n}", "function": "f"} for n in range(20)))
    rig.pump()
    leases = lease_all(rig)
    assert not has_filed(rig)
    assert rig.settle(leases) == ["ok"] * 20


@each_total
@each_place
def test_a_total_holds_across_a_change_of_owner(total, filed):
    rig = MovingRig()
    set_total(rig, **total)
    fill(rig, "a", 2, filed)
    fill(rig, "b", 3, filed, env="staging")
    assert len(lease_all(rig, envs=["default"])) == 2
    replaced = rig.service
    rig.restart()
    rig.pump()
    assert len(lease_all(rig)) == 1
    assert lease_all(rig, service=replaced) == []


def test_a_slot_that_was_taken_under_an_earlier_owner_is_used_again():
    rig = MovingRig()
    set_total(rig, total_concurrency=1)
    fill(rig, "ab")
    leases = lease_all(rig)
    rig.restart()
    rig.pump()
    assert lease_all(rig) == []
    rig.settle(leases)
    assert len(lease_all(rig)) == 1


def test_a_single_item_starts_within_a_second_beside_ten_thousand():
    rig = MovingRig()
    set_total(rig, total_throttle=TEN_A_SECOND)
    load(rig, "hog", 10_000, data=20)
    pool = ExecutorPool(rig, 20)
    pool.run(3)
    for number in range(5):
        rig.enqueue(f"quiet{number}", data=20)
        enqueued_ms, _ = pool.run(1)
        (start_ms,) = pool.starts(account=f"quiet{number}")
        assert start_ms - enqueued_ms <= 200
    starts = pool.starts()
    assert len(starts) >= 78
    assert all(late - early >= 1_000 for early, late in zip(starts, starts[11:], strict=False))


def test_starts_are_shared_by_weight_whatever_else_an_account_runs():
    rig = MovingRig()
    set_total(rig, total_throttle=TEN_A_SECOND)
    rig.command("configure", "heavy", weight=3)
    load(rig, "heavy", 300, data=20)
    load(rig, "light", 300, data=500, env=lambda n: f"env{n % 5}")
    rig.command("configure", "heavy", function="other", concurrency=10)
    load(rig, "heavy", 400, function="other", data=1_000)
    pool = ExecutorPool(rig, 30)
    pool.run(20)
    heavy, light = (len(pool.starts(account=x, function="f")) for x in ("heavy", "light"))
    assert heavy + light >= 195
    assert heavy / (heavy + light) == pytest.approx(0.75, abs=0.04)


@pytest.mark.parametrize("lengths", [(100, 100), (100, 1_500), (1_500, 100)], ids=str)
def test_slots_are_shared_by_weight_whatever_the_length_of_the_jobs(lengths):
    rig = MovingRig()
    set_total(rig, total_concurrency=4)
    rig.command("configure", "heavy", weight=3)
    for account, length in zip(("heavy", "light"), lengths, strict=True):
        load(rig, account, 1_000, data=length)
    pool = ExecutorPool(rig, 8)
    pool.run(4)
    shares = pool.shares(20)
    assert shares["heavy"] == pytest.approx(3 / 8, abs=0.03)
    assert shares["light"] == pytest.approx(1 / 8, abs=0.03)


def test_an_account_at_its_own_limit_leaves_its_turns_to_the_others():
    rig = MovingRig()
    set_total(rig, total_throttle=TEN_A_SECOND)
    rig.command("configure", "capped", concurrency=1, weight=10)
    load(rig, "capped", 100, data=2_000)
    load(rig, "open", 100, data=20)
    pool = ExecutorPool(rig, 10)
    pool.run(5)
    assert len(pool.starts()) >= 49
    assert len(pool.starts(account="capped")) == 3


def test_a_turn_that_no_executor_takes_goes_to_another():
    rig = MovingRig()
    set_total(rig, total_concurrency=1)
    rig.enqueue("first")
    held = lease_all(rig)
    rig.enqueue("unserved", env="staging")
    assert lease_all(rig) == []
    rig.enqueue("served")
    rig.settle(held)
    assert lease_all(rig, envs=["default"]) == []
    rig.advance(0.3)
    assert by_account(lease_all(rig, envs=["default"])) == {"served": 1}


def test_accounts_that_wait_for_a_total_cost_no_reads_and_hide_no_other_work():
    rig = MovingRig()
    set_total(rig, total_concurrency=1)
    rig.publish(*({"account": f"a{n}", "function": "f"} for n in range(1_200)))
    rig.pump()
    rig.file_pending()
    held = rig.lease(1)
    rig.enqueue("z", "other")
    stats = rig.engines["free"].stats
    reads = stats.reads
    assert [x.function for x in rig.service.lease(LeaseRequest("e", 1)).leases] == ["other"]
    for _ in range(3):
        rig.settle(held)
        held = rig.service.lease(LeaseRequest("e", 10)).leases
        assert len(held) == 1
    assert stats.reads - reads < 100


@pytest.mark.parametrize("kind", ["simulated", "lmdb", "fdb"])
def test_totals_hold_through_a_move_and_a_replay(kind, request):
    with rig_on(kind, request, real_log=kind != "simulated") as rig:
        set_total(rig, total_concurrency=2)
        set_total(rig, "pro", total_concurrency=3)
        rig.enqueue("acme", count=6)
        assert len(lease_all(rig)) == 2
        rig.enqueue("stays", count=6)
        rig.move("pro", force=True)
        rig.finish()
        leases = lease_all(rig)
        assert by_account(leases) == {"stays": 2, "acme": 3}
        take_snapshot(rig.backend, "pro")
        rig.lose("pro")
        rig.replay("pro")
        assert by_account(lease_all(rig)) == {"acme": 3}
        assert rig.operations.check().problems == []
