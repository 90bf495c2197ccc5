"""The sweeper removes what has expired, at a cost that follows it, and nothing that can matter."""

from contextlib import suppress

import pytest

from fairlane.dequeue.maintenance import sweeper as sweeper_module
from fairlane.dequeue.maintenance.sweeper import Sweeper
from fairlane.dequeue.maintenance.wait_index import WaitIndexCleaner
from fairlane.dequeue.scheduler import sweeping
from fairlane.fdb_layer import horizons, layout
from fairlane.fdb_layer.engines.simulated import SimulatedEngine
from fairlane.processors.replay.snapshot import take_snapshot
from fairlane.schemas.errors import NotFound, Unavailable
from tests.support.moving import HOUR, MovingRig
from tests.support.traces import traces

DAY = 24 * HOUR
REPEAT = {"account": "acme", "function": "f", "id": "done"}


@pytest.fixture
def rig():
    return MovingRig()


def sweep(rig, database="free"):
    """Give a sweeper time for a pass, with recent traffic to tell it the log's time."""
    sweeper = Sweeper(rig.backend, rig.service.owners[database])
    rig.clock.advance(60)
    rig.send(database, [])
    rig.apply(database)
    rig.service.scan()
    while sweeper.step() or WaitIndexCleaner(rig.databases[database]).step():
        pass


def remembered(rig, name):
    with suppress(NotFound):
        return rig.operations.explain("acme", "f", name).state


def finish_one(rig):
    rig.enqueue("acme", id="done")
    rig.drain()


def test_the_sweeper_removes_markers_whose_window_has_closed_and_nothing_else(rig):
    finish_one(rig)
    rig.enqueue("acme", id="dead")
    rig.settle(rig.lease(), "fail", fatal=True)
    rig.enqueue("acme", id="waiting")
    rig.advance(2 * HOUR)
    rig.command("cancel", "acme", function="f", id="recent")
    rig.advance(DAY - HOUR)
    sweep(rig)
    states = [remembered(rig, name) for name in ("done", "dead", "waiting", "recent")]
    assert states == [None, "dead", "queued", "cancelled"]


@pytest.mark.parametrize("trouble", ["lagging", "down"])
def test_a_marker_outlives_its_window_while_a_repeat_may_wait_elsewhere(rig, trouble):
    finish_one(rig)
    rig.send("pro", {"account": "acme", "function": "f", "id": "done"})
    rig.engines["pro"].down = trouble == "down"
    rig.advance(3 * DAY)
    sweep(rig)
    rig.engines["pro"].down = False
    assert rig.run_all() == {}
    sweep(rig)
    assert remembered(rig, "done") is None


def test_a_marker_outlives_its_window_while_a_repeat_waits_for_the_owner(rig):
    finish_one(rig)
    rig.publish(REPEAT)
    rig.apply("free")
    rig.clock.advance(3 * DAY)
    rig.send("free", [])
    rig.apply("free")
    sweeper = Sweeper(rig.backend, rig.service.owners["free"])
    rig.clock.advance(60)
    while sweeper.step():
        pass
    assert rig.run_all() == {}


def test_markers_of_an_account_in_a_move_are_not_swept(rig):
    finish_one(rig)
    with rig.moving_slowly("pro"):
        rig.enqueue("acme", "long")  # the new database learns of the move
        rig.clock.advance(3 * DAY)
        before = rig.contents("pro", fields=())
        sweep(rig, "pro")
    assert rig.contents("pro", fields=()) == before != {}


@pytest.mark.parametrize("snapshot", ["none", "before the sweep", "after it"])
def test_work_whose_marker_was_swept_stays_finished_in_a_replay(rig, snapshot):
    finish_one(rig)
    rig.enqueue("acme", id="done")
    if snapshot == "before the sweep":
        take_snapshot(rig.backend, "free")
    rig.advance(3 * DAY)
    sweep(rig)
    if snapshot == "after it":
        take_snapshot(rig.backend, "free")
    rig.lose("free")
    rig.replay("free")
    assert rig.run_all() == {}


def has_marker(rig, account, database="free"):
    prefix = layout.RECORDS + layout.account_id(account)
    return any(key.startswith(prefix) for key in rig.rows(database))


def finish_for_two(rig):
    for account in ("acme", "other"):
        rig.enqueue(account, id="done")
    rig.drain()


def spaces(rig, database="free"):
    return {key[:1] for key in rig.rows(database)}


BARE = {
    *(layout.ACCOUNTS, layout.ASSIGNMENTS, layout.CURSORS, layout.GENERAL, layout.HORIZONS),
    *(layout.COUNTERS, layout.SHARD_TOTALS, layout.ACCOUNT_NAMES),
    *(layout.RUNS, layout.TALLIES, layout.LEDGER),  # usage outlasts its items
}


def test_its_reads_follow_what_expires_and_not_what_is_stored(engine):
    rig = MovingRig({"free": engine})
    finish_one(rig)
    rig.advance(DAY)
    rig.enqueue("acme", count=1_000, id="recent")
    rig.drain()
    rig.enqueue("acme", count=1_000, id="far", delay=9 * DAY)
    rig.advance(HOUR)
    before = engine.stats.rows + engine.stats.reads
    sweep(rig)
    assert engine.stats.rows + engine.stats.reads - before < 200
    assert [remembered(rig, name) for name in ("done", "recent0")] == [None, "completed"]


def test_a_sweeper_that_is_restarted_after_each_page_finishes(rig, monkeypatch):
    monkeypatch.setattr(sweeper_module, "_PAGE_ROWS", 2)
    for number in range(6):
        rig.enqueue("acme", id=f"i{number}")
        rig.drain()
    rig.advance(2 * DAY)
    rig.enqueue("other")
    for _ in range(4):
        sweeper, rows = Sweeper(rig.backend, rig.service.owners["free"]), rig.contents("free")
        rig.clock.advance(10)
        while sweeper.step() and rig.contents("free") == rows:
            pass
    assert not has_marker(rig, "acme")


def test_an_id_that_was_used_again_keeps_its_later_record(rig):
    rig.enqueue("acme", count=2, id="i")
    rig.drain()
    rig.advance(DAY + HOUR)
    rig.enqueue("acme", count=2, id="i")
    rig.settle(rig.lease())
    sweep(rig)
    assert [remembered(rig, name) for name in ("i0", "i1")] == ["completed", "queued"]


@pytest.mark.parametrize("then", ["nothing", "move", "replay", "snapshot and replay", "takeover"])
def test_nothing_is_left_of_ended_items_however_their_markers_came_here(engine, then):
    rig = MovingRig({"free": engine})
    rig.enqueue("acme", "dies", id="dead", tier="pro" if then in ("move", "takeover") else "free")
    rig.settle(rig.lease(), "fail", fatal=True)
    rig.command("discard", "acme", function="dies", id="dead")
    rig.enqueue("acme", "runs", count=3, key="k", env="test", data="x" * 3_000)
    rig.drain()
    rig.enqueue("acme", "waits", id="x", delay=HOUR)
    rig.command("cancel", "acme", function="waits", id="x")
    for kind, fields in (("cancel", {}), ("redrive", {}), ("reschedule", {"delay": 1})):
        rig.command(kind, "acme", function=kind, id="never enqueued", **fields)
    if then == "move":
        rig.move("free")
    elif then == "takeover":
        rig.replay("free", source="pro")
    elif then != "nothing":
        if then != "replay":
            take_snapshot(rig.backend, "free")
        rig.lose("free")
        rig.replay("free")
    rig.finish()
    assert len(rig.operations.functions("acme").functions) == 6
    rig.advance(2 * DAY)
    for name in ("free", "pro"):
        sweep(rig, name)
        assert spaces(rig, name) <= BARE | {layout.ENDED_MOVES}
    assert rig.operations.functions("acme").functions == []
    rig.enqueue("acme", "runs", id="again", key="k", env="test")
    assert rig.run_all() == {"again": 1}
    assert rig.operations.check().problems == []


@pytest.mark.parametrize("database", ["free", "pro"])
@pytest.mark.parametrize("snapshot", [False, True])
def test_a_held_newer_event_keeps_only_the_markers_of_its_account(rig, database, snapshot):
    finish_for_two(rig)
    rig.send(database, [REPEAT | {"v": 3}] * 1_100)
    rig.send(database, [{"v": 3}, {"v": 3, "account": ["other"]}])
    rig.pump()
    if snapshot:
        take_snapshot(rig.backend, database)
    rig.advance(3 * DAY)
    sweep(rig)
    assert (has_marker(rig, "acme"), has_marker(rig, "other")) == (True, False)
    stats, owner = rig.engines["free"].stats, rig.service.owners["free"]
    before = stats.writes - owner.holder.round  # each round renews the owner's row
    sweep(rig)
    assert stats.writes - owner.holder.round - before < 5

    rig.engines[database].transact(lambda tx: tx.clear_range(layout.HELD, layout.RECORDS))
    sweep(rig)
    assert has_marker(rig, "acme") == snapshot  # a replay would hold the event again
    take_snapshot(rig.backend, database)
    sweep(rig)
    assert not has_marker(rig, "acme")


@pytest.mark.parametrize("seen", ["never", "before the repeat", "holding the repeat"])
def test_a_database_that_is_down_keeps_only_the_markers_that_its_events_may_meet(rig, seen):
    finish_for_two(rig)
    rig.send("pro", REPEAT | {"account": "other"})
    rig.pump()
    if seen == "before the repeat":
        sweep(rig)
    rig.engines["free"].down = True  # it has the assignments, so `pro` holds the event
    rig.send("pro", REPEAT)
    rig.apply("pro")
    rig.engines["free"].down = False
    if seen == "holding the repeat":
        sweep(rig)
    rig.engines["pro"].down = True
    rig.advance(3 * DAY)
    sweep(rig)
    assert (has_marker(rig, "acme"), has_marker(rig, "other")) == (True, seen == "never")
    rig.engines["pro"].down = False
    assert rig.run_all() == {}
    sweep(rig)
    assert layout.RECORDS not in spaces(rig)


def test_nothing_is_set_aside_for_an_erased_account(rig):
    finish_for_two(rig)
    rig.advance(1)
    rig.command("erase", "acme")
    rig.pump()
    rig.send("pro", REPEAT)
    rig.engines["pro"].down = True
    rig.advance(3 * DAY)
    sweep(rig)
    assert not has_marker(rig, "other")
    assert traces({"free": rig.engines["free"]}, "acme") == []


def test_nothing_is_swept_once_the_log_no_longer_shows_what_a_database_may_hold(rig):
    finish_for_two(rig)
    sweep(rig)
    rig.send("pro", REPEAT)
    rig.trim("pro")()
    rig.engines["pro"].down = True
    rig.advance(3 * DAY)
    sweep(rig)
    assert has_marker(rig, "acme")


@pytest.mark.parametrize("trouble", ["no processor", "takes no writes"])
def test_a_database_that_answers_but_makes_no_progress_is_not_waited_for(rig, trouble):
    def refuse(*_, **__):
        raise Unavailable("the disk is full")

    finish_for_two(rig)
    rig.send("pro", REPEAT)
    if trouble == "takes no writes":
        rig.apply("pro")
        rig.engines["pro"].transact = refuse
    rig.advance(3 * DAY)
    rig.send("free", [])
    rig.apply("free")
    rig.service.scan()
    sweeper = Sweeper(rig.backend, rig.service.owners["free"])
    for _ in range(3):
        rig.clock.advance(600)
        while sweeper.step():
            pass
    assert (has_marker(rig, "acme"), has_marker(rig, "other")) == (True, False)


def test_a_stored_horizon_of_very_many_accounts_fits_a_row_and_is_later_for_none():
    times = {layout.digest(str(number)): 2**41 + number for number in range(20_000)}
    engine = SimulatedEngine()
    position = horizons.Position({}, horizons.Horizon(accounts=times))
    engine.transact(lambda tx: horizons.write_peer(tx, "pro", position))
    stored = engine.read(lambda tx: horizons.read_peer(tx, "pro")).horizon
    assert all(stored.of(account) <= time_ms for account, time_ms in times.items())


SCOPES = [{"env": "test"}, {"function": "f"}, {"function": "f", "key": "k"}]


def wait_days(rig, days, database="free", snapshots=True):
    for _ in range(days):
        rig.advance(DAY + HOUR)
        sweep(rig, database)
        if snapshots:
            rig.clock.advance(1)
            take_snapshot(rig.backend, database)


@pytest.mark.parametrize("scope", SCOPES)
def test_a_scope_stays_while_it_has_a_setting_and_goes_once_that_is_unset(engine, scope):
    rig = MovingRig({"free": engine})
    rig.command("configure", "acme", paused=True, **scope)
    before = rig.contents("free")
    wait_days(rig, 3)
    assert rig.contents("free") == before != {}
    rig.command("configure", "acme", paused=None, **scope)
    wait_days(rig, 3)
    assert spaces(rig) <= BARE


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize("unset_in", ["free", "pro"])
def test_an_unset_setting_does_not_come_back_by_a_move_or_a_replay(rig, scope, unset_in):
    rig.command("configure", "acme", paused=True, **scope)
    take_snapshot(rig.backend, "free")
    rig.move(unset_in)
    rig.finish()
    rig.command("configure", "acme", paused=None, **scope)
    wait_days(rig, 3, unset_in, snapshots=unset_in == "pro")
    for tier in ("pro", "free"):
        rig.move(tier)
        rig.finish()
    rig.lose("free")
    rig.replay("free")
    rig.enqueue("acme", id="x", key="k", env=scope.get("env", "default"))
    assert rig.run_all() == {"x": 1}


def test_throttle_state_stays_with_its_setting_and_goes_with_it(rig):
    yearly = {"limit": 1, "period": 365 * DAY}
    rig.command("configure", "acme", function="f", key_throttle=yearly)
    rig.enqueue("acme", key="k")
    rig.drain()
    wait_days(rig, 2)
    rig.move("free-1" if rig.place() != "free-1" else "free-0")
    rig.enqueue("acme", key="k", id="x")
    assert rig.run_all() == {}
    rig.command("cancel", "acme", function="f", id="x")
    rig.command("configure", "acme", function="f", key_throttle=None)
    wait_days(rig, 3)
    assert spaces(rig) <= BARE | {layout.ENDED_MOVES}


@pytest.mark.parametrize("event", [{"id": "new"}, {"type": "configure", "weight": 2}])
def test_a_function_that_is_used_while_it_is_being_removed_stays(rig, monkeypatch, event):
    remove = sweeping.forget_function

    def interrupted(state, function):
        monkeypatch.setattr(sweeping, "forget_function", remove)
        rig.publish({"account": "acme", "function": "f", **event})
        rig.apply("free")
        remove(state, function)

    finish_one(rig)
    rig.advance(2 * DAY)
    monkeypatch.setattr(sweeping, "forget_function", interrupted)
    sweep(rig)
    assert sweeping.forget_function is remove
    rig.pump()
    (function,) = rig.operations.functions("acme").functions
    assert (function.queued, function.weight) == (int("id" in event), event.get("weight", 1))
    assert rig.operations.check().problems == []


def test_retention_passing_what_the_sweeper_reads_only_puts_it_off(rig):
    read = rig.log.read

    def trimmed(topic, *arguments):
        if topic.database == "pro":
            rig.trim("pro")()
        return read(topic, *arguments)

    finish_one(rig)
    rig.send("pro", REPEAT)
    rig.engines["pro"].down = True
    rig.advance(3 * DAY)
    rig.log.read = trimmed
    sweep(rig)
    assert has_marker(rig, "acme")
