"""A database that is put back to an older copy of itself."""

import shutil

import pytest

from fairlane import Admin, Producer
from fairlane._doctor import examine
from fairlane._services import running_dev
from fairlane.fdb_layer.database import Database
from fairlane.fdb_layer.setbacks import read_serials
from fairlane.processors.gaps import accept_gaps
from fairlane.processors.outcomes import compare_serials, logged_serial, outcome_entry
from fairlane.processors.replay.snapshot import take_snapshot
from fairlane.runtime.config import load_config
from fairlane.schemas.errors import Unavailable
from fairlane.schemas.messages import Checkpoint
from tests.servers import write_config
from tests.support.moving import HOUR, Killed, MovingRig, kill_points, once, rig_on
from tests.support.running_service import until


@pytest.fixture
def rig():
    return MovingRig()


def copy_database(rig, name="free"):
    """Return a function that puts it back as it is now, with every process restarted."""
    rows = rig.rows(name)

    def put_back():
        rig.lose(name)
        rig.engines[name].transact(lambda tx: [tx.set(*row) for row in rows.items()])
        rig.clock.advance(10)
        rig.reconfigure()

    rig.clock.advance(10)
    return put_back


@pytest.mark.parametrize("kind", ["simulated", "lmdb", "fdb"])
def test_finished_work_stays_finished_and_the_rest_runs_once(kind, request):
    with rig_on(kind, request) as rig:
        rig.enqueue("acme", count=3, id="before")
        rig.lease()
        put_back = copy_database(rig)
        rig.advance(HOUR)
        rig.enqueue("acme", count=2, id="since")
        rig.enqueue("newcomer", id="theirs")
        while rig.operations.account("acme").running or rig.operations.account("acme").queued:
            rig.advance(5)
            rig.drain()
        rig.enqueue("newcomer", id="waiting")
        put_back()
        rig.publish({"account": "acme", "function": "f", "id": "after"})
        assert sorted(each.id for each in rig.lease(10)) == ["after", "waiting"]
        rig.pump()
        assert rig.lease(10) == []
        assert "put back to an older copy" in rig.operations.status().log_warnings[0]
        assert rig.operations.check().problems == []


@pytest.mark.parametrize("replayed", [False, True])
def test_the_copy_gets_all_that_has_happened_since(rig, replayed):
    rig.enqueue("acme", "plain", id="done")
    put_back = copy_database(rig)
    rig.furnish(large="x")
    rig.move("free-3" if rig.place() != "free-3" else "free-2")
    rig.finish()
    before, shard = rig.contents("free"), rig.place()
    put_back()
    if replayed:
        take_snapshot(rig.backend, "free")
        rig.lose("free")
        assert rig.replay("free").warning is None
    rig.finish()
    assert (rig.contents("free"), rig.place()) == (before, shard)
    rig.expect_furnished(large="x", throttle_state=False)


def test_catching_up_goes_on_after_a_kill():
    for switch in kill_points(3):
        rig = MovingRig()
        rig.enqueue("acme", count=2, id="done")
        put_back = copy_database(rig)
        rig.drain()
        rig.enqueue("newcomer", count=2, id="i")
        put_back()
        try:
            with rig.wired(switch):
                rig.processors["free"].maintain()
        except Killed:
            rig.restart()
        assert rig.run_all() == once("i", 2)


def test_an_old_singleton_does_not_shut_out_a_new_one(rig):
    rig.enqueue("acme", id="old", key="k", singleton="skip")
    put_back = copy_database(rig)
    rig.drain()
    put_back()
    rig.enqueue("acme", id="new", key="k", singleton="skip")
    assert rig.run_all() == {"new": 1}


def test_purged_and_erased_items_do_not_come_back(rig):
    for account in ("purged", "erased", "kept"):
        rig.enqueue(account, id=account)
    put_back = copy_database(rig)
    rig.command("purge", "purged")
    rig.command("erase", "erased")
    rig.finish()
    put_back()
    assert [each.id for each in rig.lease(10)] == ["kept"]
    rig.finish()


def test_the_metadata_learns_again_of_accounts_in_other_databases(rig):
    rig.enqueue("other")
    put_back = copy_database(rig)
    rig.enqueue("acme", tier="pro")
    shard = rig.place()
    put_back()
    rig.pump()
    assert rig.place() == shard


@pytest.mark.parametrize("database", ["free", "pro"])
def test_a_copy_from_before_a_move_leases_nothing_until_it_is_replayed(rig, database):
    rig.enqueue("acme", count=3, id="i")
    put_back = copy_database(rig, database)
    rig.move("pro")
    rig.finish()
    put_back()
    with pytest.raises(Unavailable, match=f"`acme` has moved .* replay --into {database}"):
        rig.processors[database].maintain()
    held = rig.lease(10)
    assert len(held) == (3 if database == "free" else 0)
    assert [x.name for x in rig.operations.status().databases if not x.ready] == [database]
    rig.settle(held, "release")
    rig.lose(database)
    rig.replay(database)
    assert rig.run_all() == once("i", 3)


def test_a_copy_that_retention_has_passed_is_not_taken_for_a_gap(rig):
    rig.enqueue("acme", id="before")
    put_back = copy_database(rig)
    rig.enqueue("acme", id="since")
    cut = rig.trim("free")
    take_snapshot(rig.backend, "free")
    cut()
    put_back()
    for command in (accept_gaps, take_snapshot):
        with pytest.raises(Unavailable, match="replay --into free"):
            command(rig.backend, "free")
    rig.lose("free")
    rig.replay("free")
    assert rig.run_all() == {"before": 1, "since": 1}


def test_a_copy_of_a_live_installation_with_each_folder_from_another_moment(tmp_path):
    config = load_config(write_config(tmp_path / "fairlane.toml"))
    copy = tmp_path / "copy"

    def enqueue(prefix, total):
        with Producer(config) as producer:
            for tier in ("free", "pro"):
                producer.enqueue(tier, "f", id=prefix, tier=tier)
        until(lambda: [(x.queued, x.outbox) for x in admin.status().databases] == [(total, 0)] * 2)

    for total, name in enumerate(("free", "log", "pro"), 1):
        with running_dev(config), Admin(config) as admin:
            enqueue(name, total)
            admin.snapshot()
        shutil.copytree(tmp_path / ".fairlane" / name, copy / name)
    shutil.rmtree(tmp_path / ".fairlane")
    copy.rename(tmp_path / ".fairlane")
    failures = " ".join(each.message for each in examine(config) if each.status == "fail")
    assert "`free` has been put back to an older copy" in failures
    assert "`pro.events` has lost records" in failures
    with running_dev(config), Admin(config) as admin, Producer(config) as producer:
        for tier in ("free", "pro"):
            producer.enqueue(tier, "f", id="after")
        until(lambda: [each.queued for each in admin.status().databases] == [3, 4])
        assert admin.check().ok


def test_a_replays_late_repeat_of_opening_the_database_takes_nothing_back(monkeypatch):
    rig, works, change = MovingRig(), {}, Database.change

    def noting(database, work, *arguments, **options):
        works[getattr(work, "__name__", "")] = work
        return change(database, work, *arguments, **options)

    monkeypatch.setattr(Database, "change", noting)
    rig.lose("pro")
    rig.replay("pro")
    rig.enqueue("acme", tier="pro")
    assert len(rig.drain()) == 1
    database = rig.backend.databases["pro"]
    serials = database.engine.read(read_serials)
    database.change(works["open_up"])  # as after a commit whose result was unknown
    assert serials.confirmed and database.engine.read(read_serials) == serials


def test_retention_that_passes_while_the_last_serial_is_read_stops_nothing(rig, monkeypatch):
    rig.enqueue("acme", tier="pro")
    rig.drain()
    cut, read = rig.trim("pro", ["outcomes"]), rig.log.read
    monkeypatch.setattr(rig.log, "read", lambda *given: (cut(), read(*given))[1])
    assert logged_serial(rig.log, "pro") is None


def test_a_late_checkpoint_of_a_lost_database_does_not_make_its_replacement_an_older_copy():
    rig = MovingRig()
    rig.enqueue("acme")
    rig.lose("free")
    late = Checkpoint({}, rig.clock.now_ms() + 500, 0)
    rig.replay("free")
    rig.log.append([outcome_entry("free", [late])])
    assert compare_serials(rig.log, rig.databases["free"]) is None
