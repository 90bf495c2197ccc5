"""Erasing an account: nothing of it stays or comes back, and its name can be used afresh."""

from contextlib import closing, suppress

import pytest
from msgspec import Raw

from fairlane import NotFound
from fairlane.dequeue.maintenance import later_events
from fairlane.dequeue.maintenance.history import take_sample
from fairlane.dequeue.maintenance.sweeper import Sweeper
from fairlane.dequeue.scheduler import arrivals
from fairlane.fdb_layer import layout
from fairlane.ingest.cache import RedisCache, connect_redis
from fairlane.processors.backend import Backend
from fairlane.processors.replay.rebuild import replay
from fairlane.processors.replay.snapshot import take_snapshot
from fairlane.schemas.config import Secret
from fairlane.schemas.errors import Refused, Unavailable
from fairlane.schemas.routes import Topic
from tests.dequeue.test_faults import raising, settle_down
from tests.support.moving import THREE_DATABASES, Killed, MovingRig, kill_points, rig_on
from tests.support.traces import SECRET, traces

ERASE = {"type": "erase", "account": "acme"}


def job(id, **fields):
    return {"account": "acme", "function": "f", "id": id} | fields


def ask_erase(rig):
    rig.advance(0.001)
    rig.publish(ERASE)
    rig.advance(0.001)


def small_account(**settings):
    rig = MovingRig(**settings)
    rig.enqueue("acme", id="done", data=SECRET)
    rig.drain()
    rig.command("configure", "acme", weight=3)
    rig.enqueue("acme", count=30, id="old", data=SECRET, key=SECRET)
    return rig


def expect_erased(rig):
    rig.finish()
    assert rig.operations.erasure("acme").finished
    assert traces(rig.engines, "acme") == []
    assert rig.backend.cache.get_many(["acme"]) == [None]
    with pytest.raises(NotFound):
        rig.operations.account("acme")


def expect_afresh(rig, tier="pro"):
    rig.wait(6)  # the producer's memory of the route has expired
    rig.enqueue("acme", id="done", tier=tier)
    assert rig.run_all() == {"done": 1}
    found = rig.operations.account("acme")
    assert (found.database, found.epoch, found.settings, found.queued) == (tier, 1, {}, 0)
    rig.finish()


def use_everything(rig):
    rig.furnish(large=SECRET * 1_000)
    rig.move("pro")
    rig.finish()
    rig.command("purge", "acme", function=SECRET, key=SECRET)
    rig.enqueue("acme", "ranked", 2, priority=3, key=SECRET, data=SECRET, tier="free")
    rig.enqueue("acme", SECRET, key=SECRET, debounce=60, start_within=60)
    rig.enqueue("acme", SECRET, key=SECRET, singleton="replace", id=SECRET)
    rig.enqueue("acme", "member", group={"id": SECRET, "size": 2, "index": 0})
    rig.settle(rig.lease(functions=["member"]), result=Raw(f'"{SECRET}"'))
    rig.command("cancel_group", "acme", id=SECRET)
    rig.enqueue("acme", "then", data=SECRET, group={"id": f"{SECRET}2", "size": 1, "then": True})
    for index in range(2):  # the second waits for the first
        place = {"id": f"{SECRET}3", "size": 2, "index": index}
        rig.enqueue("acme", "member", key=SECRET, singleton="skip", group=place)
    rig.enqueue("acme", "flood", 200, data=SECRET, delay=60)
    rig.command("schedule", "acme", function=SECRET, id=SECRET, every=3_600, data=SECRET)
    rig.command("configure", "acme", function="paused", paused=True)
    rig.command("schedule", "acme", function="paused", id=SECRET, every=1)
    rig.wait(1)
    rig.command("configure", "acme", max_queued=3)
    rig.command("configure", "acme", env=SECRET, weight=2)
    rig.publish({"type": "defaults", "tier": "pro", "function": "ranked", "total_concurrency": 1})
    rig.pump()
    rig.report()
    running = rig.lease(functions=["ranked"], executor="e")
    assert rig.settle(running, "extend", progress=Raw(f'"{SECRET}"')) == ["ok"]
    snoozed = rig.lease(functions=["plain"])
    assert rig.settle(snoozed, "snooze", delay=600, pause="function") == ["ok"]
    rig.command("signal", "acme", function="flow", id=SECRET, name=SECRET, data=SECRET)
    rig.report()
    for name, database in rig.databases.items():
        take_sample(rig.backend, database)
        take_snapshot(rig.backend, name)
    sweep(rig)
    assert rig.operations.account("acme").recent_moves


def set_aside(rig, monkeypatch):
    """Its arrivals raise, so it has a fault and an arrival that is kept."""
    rig.command("configure", "acme", max_queued=None)
    rig.wait(6)
    raising(monkeypatch, arrivals, "_admit", lambda _, new: "acme" in [x.name.account for x in new])
    rig.enqueue("acme", id="kept", data=SECRET)
    settle_down(rig)


def sweep(rig):
    for name in rig.databases:  # The log's time moves only with events.
        rig.enqueue(f"clock-{name}", "tick", id="tick", delay=10**8, tier=name)
    for sweeper in [Sweeper(rig.backend, each) for each in rig.service.owners.values()] * 2:
        while sweeper.step():
            pass


@pytest.mark.parametrize("kind", ["simulated", "lmdb", "fdb"])
def test_no_key_or_value_holds_anything_of_it(kind, request, monkeypatch):
    monkeypatch.setattr("fairlane.dequeue.scheduler.workflows.mailboxes.MAX_SIGNALS", 1)
    with rig_on(kind, request) as rig:
        use_everything(rig)
        spaces = {key[:1] for _, key, _ in traces(rig.engines, "acme")}
        set_aside(rig, monkeypatch)
        spaces |= {key[:1] for _, key, _ in traces(rig.engines, "acme")}
        owned = {x.prefix for x in layout.SPACES.values() if x.owner is not layout.Owner.DATABASE}
        # The other tests erase in the middle of moves. A new space must get a row here.
        passing = b"xVyhvwtMTQUl"
        assert owned - spaces - {bytes([each]) for each in passing} == set()
        ask_erase(rig)
        expect_erased(rig)
        monkeypatch.undo()
        rig.wait(2 * 86_400)  # its timers fire, and its leases would have expired
        sweep(rig)
        assert traces(rig.engines, "acme") == [] and rig.drain() == []
        expect_afresh(rig, "free")
        rig.enqueue("other", "ranked", id="its-slot", tier="pro")
        assert rig.run_all() == {"its-slot": 1}


def test_its_timers_and_indexes_do_nothing_to_the_name_s_next_account():
    rig = MovingRig()
    use_everything(rig)
    ask_erase(rig)
    expect_erased(rig)
    rig.wait(6)
    for function in (SECRET, "plain", "then"):
        rig.enqueue("acme", function, id=SECRET, key=SECRET, delay=3 * 86_400, tier="pro")
    for _ in range(3):
        assert rig.drain() == []
        rig.wait(86_400)
        sweep(rig)
    assert rig.run_all() == {SECRET: 3}
    rig.finish()


def test_many_erases_read_the_log_no_more_than_one(monkeypatch):
    def reads_for(count):
        rig, reads = MovingRig(), []
        accounts = [f"a{n}" for n in range(count)]
        rig.publish(*(job("old", account=each) for each in accounts))
        rig.wait(1)
        rig.send("pro", [ERASE | {"account": each} for each in accounts])
        rig.advance(1)
        rig.send("free", [job(each, account=each) for each in accounts])
        for database in ("free", "pro", "free"):
            rig.apply(database)
        rig.service.scan()
        bounds = rig.log.bounds
        monkeypatch.setattr(rig.log, "bounds", lambda topic: reads.append(topic) or bounds(topic))
        while rig.movers["free"].step():
            pass
        passes = reads.count(Topic("free", "bulk"))
        assert rig.run_all() == dict.fromkeys(accounts, 1)
        return passes

    assert reads_for(20) == reads_for(1) > 0


def test_it_leaves_the_rows_that_it_shared_and_their_other_items_stay():
    rig = MovingRig()
    ours = [job(id, data=SECRET) for id in "abcd"]
    rig.publish(*ours, *(job(id, account="other") for id in "wxyz"))
    rig.send("free", [job("e", data=SECRET), job("v", account="other", function="later")])
    rig.pump()
    running = rig.lease(9, functions=["f"])
    rig.settle([each for each in running if each.id == "a"])
    ask_erase(rig)
    expect_erased(rig)
    statuses = dict(zip((each.id for each in running), rig.settle(running), strict=True))
    assert statuses == dict.fromkeys("abcde", "lost") | dict.fromkeys("wxyz", "ok")
    assert rig.run_all() == {"v": 1}
    assert [each.account for each in rig.operations.accounts().accounts] == ["other"]
    assert sum(shard.accounts for shard in rig.operations.status().shards) == 1


def test_redis_forgets_it(redis_server, namespace):
    rig, url = MovingRig(), Secret(redis_server.url)
    with closing(RedisCache(url, namespace, rig.clock)) as cache, connect_redis(url, 5) as client:
        rig.backend = Backend(rig.config, rig.log, cache, rig.engines, rig.clock, rig.backend.rng)
        rig.reconfigure()
        rig.enqueue("acme")
        assert client.keys(f"{namespace}*acme*")
        ask_erase(rig)
        expect_erased(rig)
        assert client.keys(f"{namespace}*") == []


@pytest.mark.parametrize("database", ["free", "pro"])
def test_an_event_that_was_still_in_the_log_is_dropped(database):
    rig = small_account()
    rig.send(database, [job("late", data=SECRET)], lane="bulk")
    ask_erase(rig)
    events = Topic("free", "events")
    for partition in range(len(rig.log.bounds(events))):
        rig.processors["free"].apply(events, partition, rig.log.read(events, partition, 0))
    while rig.movers["free"].step():
        pass
    expect_erased(rig)


def test_a_held_event_does_not_come_in_with_a_later_one_of_its_function():
    rig = MovingRig(metadata={"database": "pro"})
    rig.engines["pro"].down = True
    rig.send("free", job("held", key="k"))
    rig.apply("free")
    rig.engines["pro"].down = False
    rig.restart()
    rig.advance(1)
    rig.send("free", ERASE)
    events = Topic("free", "events")
    for later in ([], [job("new", key="k")]):
        rig.send("free", later)
        for partition in range(len(rig.log.bounds(events))):
            rig.processors["free"].apply(events, partition, rig.log.read(events, partition, 0))
        rig.apply("pro")
    assert rig.run_all() == {"new": 1}


def test_what_is_published_next_is_a_new_account():
    rig = small_account()
    rig.publish(job("before"), ERASE, job("done"), job("old1"))
    assert rig.run_all() == {"done": 1, "old1": 1}
    assert rig.operations.account("acme").settings == {}
    rig.move("pro")
    rig.enqueue("acme", count=2, id="old")
    assert rig.run_all() == {"old0": 1}
    assert rig.operations.account("acme").epoch == 2
    ask_erase(rig)
    expect_erased(rig)
    expect_afresh(rig)


def test_a_later_event_that_overtook_the_erase_is_kept():
    rig = small_account()
    rig.advance(1)
    rig.send("pro", ERASE)
    rig.advance(1)
    rig.publish(job("old1", data="new"), {"type": "configure", "account": "acme", "concurrency": 7})
    rig.apply("free")
    (lease,) = rig.drain()
    assert (lease.id, bytes(lease.data)) == ("old1", b'"new"')
    assert rig.operations.account("acme").settings == {"concurrency": 7}


@pytest.mark.parametrize("step", range(12))
def test_a_move_under_way_brings_nothing_back(step, monkeypatch):
    monkeypatch.setattr("fairlane.fdb_layer.moves.transfers._BATCH_ROWS", 10)
    rig = small_account(**THREE_DATABASES)
    rig.ask_move("pro")
    for _ in range(step):
        rig.step()
    rig.advance(1)
    rig.send(("free", "pro", "max")[step % 3], ERASE)
    expect_erased(rig)
    expect_afresh(rig)


@pytest.mark.parametrize("into", ["free", "pro"])
@pytest.mark.parametrize("stage", ["unread", "applied", "done", "snapshot", "meanwhile"])
def test_a_replay_brings_nothing_back(into, stage):
    rig = small_account(metadata={"database": "pro"})
    take_snapshot(rig.backend, "free")
    asked = []

    def erase_once(phase="events", *_):
        if phase in ("snapshot", "events") and not asked:
            asked.append(ask_erase(rig))
            if stage == "meanwhile":
                rig.send("pro", ERASE)
                rig.pump()

    if stage != "meanwhile":
        erase_once()
    if stage == "applied":
        rig.apply("free")
    if stage in ("done", "snapshot"):
        rig.pump()
    if stage == "snapshot":
        cut = rig.trim("free")
        take_snapshot(rig.backend, "free")
        cut()
    rig.lose("free")
    options = {"source_lost": True, "progress": erase_once, "pause": rig.clock.advance}
    replay(rig.backend, into, "free", **options)
    rig.restart()
    assert rig.lease() == []
    rig.replay("free")
    expect_erased(rig)
    expect_afresh(rig, "free")


@pytest.mark.parametrize("lost", [["free"], ["pro"], ["free", "pro"]])
def test_a_replay_restores_the_name_s_next_account_alone(lost):
    rig = small_account()
    rig.move("pro")
    ask_erase(rig)
    rig.wait(6)
    rig.enqueue("acme", id="done")
    for database in lost:
        rig.lose(database)
    for database in lost:
        rig.replay(database)
    rig.finish()
    assert rig.run_all() == {"done": 1}
    assert rig.operations.account("acme").settings == {}
    assert not any(SECRET.encode() in x for name in rig.engines for x in rig.rows(name).values())


def test_a_later_event_that_a_replay_meets_reaches_the_next_account():
    rig = small_account(metadata={"database": "pro"})
    asked = []

    def erase_and_reuse(phase, *_):
        if phase == "outcomes" and not asked:
            rig.advance(1)
            asked.append(rig.send("pro", [ERASE, job("new")]))
            rig.pump()

    rig.lose("free")
    replay(rig.backend, "pro", "free", (), True, erase_and_reuse, rig.clock.advance)
    rig.replay("free")
    rig.finish()
    assert asked and rig.run_all() == {"new": 1}
    assert not any(key.startswith(layout.HELD) for key in rig.rows("pro"))


def test_a_replay_takes_nothing_of_a_next_account_that_lives_at_its_source(monkeypatch):
    def erase_and_reuse(*_):
        ask_erase(rig)
        rig.pump()
        rig.enqueue("acme", id="done again")
        rig.drain()
        rig.enqueue("acme", id="new")

    rig = small_account()
    monkeypatch.setattr("fairlane.processors.replay.restore.copy_defaults", erase_and_reuse)
    replay(rig.backend, "pro", "free", pause=rig.clock.advance)
    assert not any(key.startswith((layout.ASIDE, layout.RECORDS)) for key in rig.rows("pro"))
    rig.finish()
    assert rig.run_all() == {"new": 1}


def test_an_erase_goes_on_after_retention_has_passed_what_it_was_reading(monkeypatch):
    def passed(*_):
        monkeypatch.undo()
        raise Refused("retention has removed offsets 1 to 1")

    rig = small_account()
    monkeypatch.setattr(later_events, "first_since", passed)
    ask_erase(rig)
    with suppress(Unavailable):
        rig.pump()
    expect_erased(rig)


def test_a_database_that_is_down_is_waited_for_but_does_not_block_the_name():
    rig = small_account()
    rig.move("pro")
    rig.engines["pro"].down = True
    rig.advance(1)
    rig.send("free", ERASE)
    rig.wait(6)
    found = rig.operations.erasure("acme")
    assert (found.finished, found.pending) == (False, ["pro"])
    rig.enqueue("acme", id="done")
    assert rig.run_all() == {"done": 1}
    rig.engines["pro"].down = False
    rig.finish()
    assert rig.operations.erasure("acme").finished and rig.run_all() == {}


def test_it_survives_a_kill_at_any_point():
    for switch in kill_points(3):
        rig = small_account()
        rig.lease(2)
        ask_erase(rig)
        with rig.wired(switch), suppress(Killed):
            rig.pump()
        rig.restart()
        expect_erased(rig)


def test_a_name_that_was_never_used_can_be_erased():
    rig = MovingRig()
    found = rig.operations.erasure("acme")
    assert (found.erased_at, found.finished, found.pending) == (None, False, [])
    ask_erase(rig)
    expect_erased(rig)
