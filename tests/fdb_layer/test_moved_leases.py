"""Running items go along with their account, and a move waits for none of them."""

import json

import pytest
from msgspec import Raw

from fairlane.fdb_layer.landing import land
from fairlane.schemas.events import Enqueue, Reschedule
from fairlane.schemas.stamps import Stamped
from fairlane.schemas.times import to_datetime
from tests.support.defaults import set_defaults
from tests.support.moving import HOUR, LARGE, THREE_DATABASES, MovingRig, once, rig_on


@pytest.fixture
def rig():
    return MovingRig(**THREE_DATABASES)


def ids(leases):
    return sorted(lease.id for lease in leases)


@pytest.mark.parametrize("kind", ["simulated", "lmdb", "fdb"])
def test_a_token_renews_saves_progress_and_completes_once_after_any_moves(kind, request):
    with rig_on(kind, request, real_log=kind != "simulated") as rig:
        rig.enqueue("acme", id="job", data=LARGE)
        rig.enqueue("stays", id="other")
        leases = sorted(rig.lease(2, ttl=60), key=lambda lease: lease.id)
        for number, to in enumerate(("pro", "free", "pro")):
            rig.move(to)
            assert rig.operations.moves().moves == []
            rig.restart()
            assert rig.lease(5) == []
            rig.advance(50)
            assert rig.settle(leases, "extend", progress=Raw(b"%d" % number)) == ["ok", "ok"]
            assert bytes(rig.operations.explain("acme", "f", "job").progress) == b"%d" % number
            assert rig.operations.check().problems == []
        assert rig.settle(leases) == rig.settle(leases) == ["ok", "ok"]
        assert rig.settle(leases, "fail") == ["lost", "lost"]
        rig.enqueue("acme", id="job")
        assert rig.run_all() == {}
        assert [rig.service.counts[name, "ended"] for name in rig.engines] == [1, 1]


@pytest.mark.parametrize("level", [{}, {"function": "f"}, {"function": "f", "key": "k"}])
def test_they_count_against_limits_at_every_step(rig, level, monkeypatch):
    monkeypatch.setattr("fairlane.fdb_layer.moves.leases._BATCH_LEASES", 1)
    rig.enqueue("acme", count=6, id="i", key="k")
    first, *rest = sorted(rig.lease(4, ttl=HOUR), key=lambda lease: lease.token)
    rig.command("configure", "acme", concurrency=3, **level)
    rig.ask_move("pro")
    rig.step_until(lambda: rig.contents("pro", fields=()))
    for _ in range(30):
        rig.settle([first], "release")
        assert rig.lease(10) == []
        rig.step()
    assert rig.settle(rest[:1]) == ["ok"]
    assert len(rig.lease(10)) == 1


@pytest.mark.parametrize("database", ["free", "pro"])
def test_they_count_under_the_totals_of_the_new_tier(database):
    tiers = {"free": {"database": "free"}, "pro": {"database": database}}
    rig = MovingRig(databases={x: {"path": x} for x in ("free", database)}, tiers=tiers)
    for tier in tiers:
        set_defaults(rig, tier=tier, function="f", total_concurrency=1)
    rig.enqueue("acme", count=2, id="i")
    job = rig.lease(5, ttl=HOUR)
    rig.enqueue("stays", count=2, id="stays")
    rig.move("pro")
    assert ids(rig.lease(5, ttl=HOUR)) == ["stays0"]
    rig.restart()
    assert rig.lease(5) == []
    rig.settle(job)
    assert ids(rig.lease(5)) == ["i1"]


def test_a_result_is_never_told_lost_on_the_way(rig):
    rig.enqueue("acme", id="job")
    job, told = rig.lease(ttl=HOUR), set()
    for to in ("pro", "max", "free"):
        rig.ask_move(to)
        for _ in range(20):
            rig.step()
            told.update(rig.settle(job, "extend"))
    assert told == {"ok", "retry"}
    assert rig.settle(job) == ["ok"]


@pytest.mark.parametrize("source", ["down", "removed"])
def test_a_lease_that_has_arrived_needs_its_old_database_no_more(rig, source):
    rig.enqueue("acme", count=2, id="i", tier="max")
    job, released = rig.lease(2, ttl=HOUR)
    rig.move("pro")
    rig.settle([released], "release")
    if source == "down":
        rig.engines["max"].down = True
    else:
        kept = {x: getattr(rig.config, x) for x in ("databases", "tiers")}
        rig.reconfigure(**{x: {y: own[y] for y in ("free", "pro")} for x, own in kept.items()})
    assert rig.settle([job]) == ["ok"]
    assert rig.settle([released]) == ["retry" if source == "down" else "lost"]


@pytest.mark.parametrize("outcome", ["complete", "release"])
def test_a_batch_that_comes_again_brings_back_no_lease(rig, outcome):
    rig.enqueue("acme", id="job")
    job = rig.lease(ttl=HOUR)
    rig.ask_move("pro")
    rig.step_to("free", "leaving")
    while not rig.contents("pro", fields=()):  # the source reads no receipt
        rig.service.scan()
        rig.movers["free"].step()
        rig.apply("pro")
    assert rig.settle(job, outcome) == ["ok"]
    rig.advance(5)
    sent = rig.records("pro", "moves")
    rig.movers["free"].step()
    assert rig.records("pro", "moves") == sent + 1
    rig.finish()
    assert rig.settle(job, "extend") == ["lost"]
    assert rig.run_all() == ({} if outcome == "complete" else {"job": 1})


@pytest.mark.parametrize("placed_early", [False, True])
@pytest.mark.parametrize("later_ms", [-1, 0, 1])
@pytest.mark.parametrize("data", ["small", LARGE], ids=["small", "large"])
def test_a_repeat_that_a_processor_stores_just_before_the_lease_comes_leaves_it(
    rig, later_ms, data, placed_early
):
    """With the same stamp, the destination had forwarded it, and died before storing its cursor."""
    rig.enqueue("acme", id="job", data=data)
    job = rig.lease(ttl=HOUR)
    (running,) = (
        x
        for each in rig.service.owners["free"].state.functions.values()
        for x in each.leases.values()
    )
    stamp = running.entry.item.stamp
    stamp = (int.from_bytes(stamp[:6]) + later_ms).to_bytes(6) + stamp[6:]
    rig.ask_move("pro")
    rig.step_to("free", "leaving")
    if placed_early:  # by the merge of an event that has overtaken both
        now = rig.clock.now_ms()
        sooner = Reschedule(account="acme", function="f", id="job", at=to_datetime(now))
        rig.databases["pro"].change(
            lambda x: land(x, [Stamped(now.to_bytes(6) + b"\xff" * 16, sooner)])
        )
    while rig.home("pro").state == "gone":
        rig.service.owners["free"].step()
        rig.movers["free"].step()
        rig.apply("pro")
    event = Enqueue(account="acme", function="f", id="job", data=Raw(json.dumps(data)))
    rig.databases["pro"].change(lambda unit: land(unit, [Stamped(stamp, event)]))
    rig.finish()
    assert rig.lease() == []
    assert rig.settle(job, "release") == ["ok"]
    assert [json.loads(bytes(each.data)) for each in rig.drain()] == [data]
    assert rig.operations.check().problems == []


@pytest.mark.parametrize("force", [False, True])
def test_a_cancel_that_overtakes_a_lease_reaches_its_holder(rig, force):
    rig.command("configure", "acme", concurrency=1)
    rig.enqueue("acme", count=2, id="i")
    job = rig.lease(ttl=HOUR)
    with rig.moving_slowly("pro"):
        rig.command("cancel", "acme", function="f", id="i0", force=force)
    rig.finish()
    assert ids(rig.lease()) == (["i1"] if force else [])
    (status,) = rig.reported([job[0].token], "extend")
    assert status.cancelled


def test_a_lease_gets_a_new_term_as_it_arrives_and_then_expires_as_usual(rig):
    rig.enqueue("acme", id="job")
    rig.lease(ttl=10)
    with rig.moving_slowly("pro"):
        rig.wait(60)
    rig.finish()
    rig.wait(9)
    assert rig.lease() == []
    rig.wait(2)
    assert [lease.expiries for lease in rig.lease()] == [1]


@pytest.mark.parametrize("oldest", [{}, {"delay": 5}, {"priority": 3}])
def test_an_ordered_key_runs_in_order_while_it_is_copied(rig, oldest, monkeypatch):
    monkeypatch.setattr("fairlane.fdb_layer.moves.transfers._BATCH_ROWS", 10)
    rig.command("configure", "acme", function="f", ordered=True)
    for number in range(60):
        rig.enqueue("acme", id=f"i{number}", key="k", **oldest if number % 7 == 0 else {})
        rig.advance(0.01)
    rig.advance(5)
    rig.ask_move("pro")
    rig.step_until(lambda: rig.contents("pro", fields=()))
    ran = []
    while rig.home("free").state == "leaving":
        while leases := rig.lease(5):
            ran += ids(leases)
            rig.settle(leases)
        assert ran
        assert rig.operations.check().problems == []
        rig.step()
    assert ran + [lease.id for lease in rig.drain()] == list(once("i", 60))


def test_the_first_batch_after_the_switch_brings_settings_leases_and_work(rig):
    rig.command("configure", "acme", env="other", weight=2)
    rig.enqueue("acme", count=3_000)
    rig.lease(5, ttl=HOUR)
    rig.ask_move("pro")
    rig.step_until(lambda: rig.advance(0.03) or rig.home("free").state == "leaving")
    assert rig.service.owners["free"].state.unfiled == 0
    before = rig.records("pro", "moves")
    rig.step_until(lambda: rig.lease(shards=["pro-0", "pro-1"]))
    assert rig.records("pro", "moves") <= before + 2  # the second is sent in the same step


@pytest.mark.parametrize("lost", [False, True])
def test_new_items_start_while_a_backlog_that_is_not_due_is_copied(rig, lost, monkeypatch):
    monkeypatch.setattr("fairlane.fdb_layer.moves.transfers._BATCH_ROWS", 10)
    rig.enqueue("acme", count=200, id="later", delay=HOUR)
    rig.ask_move("pro")
    rig.step_until(lambda: rig.contents("pro", fields=()))
    rig.publish(*({"account": "acme", "function": "f", "id": id} for id in ("new", "later199")))
    for _ in range(3):
        rig.step()
    leases = rig.lease(10)
    assert (ids(leases), rig.home("free").state) == (["new"], "leaving")
    rig.settle(leases, "fail", delay=1)
    if lost:
        rig.relays["pro"].drain()
        rig.lose("pro")
        rig.replay("pro")
    rig.finish()
    rig.advance(2)
    assert [(lease.id, lease.attempt) for lease in rig.drain()] == [("new", 2)]
