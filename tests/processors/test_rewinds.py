"""A log that loses its tail, and gives the same offsets to later records."""

import shutil
from contextlib import suppress

import pytest
from click.testing import CliRunner

from fairlane import Admin, Producer
from fairlane._cli import main
from fairlane._doctor import examine
from fairlane._services import running
from fairlane.dequeue.maintenance.snapshots import snapshot_is_due
from fairlane.dequeue.maintenance.sweeper import Sweeper
from fairlane.ingest.log.partitioning import partition_of
from fairlane.processors.replay.snapshot import take_snapshot
from fairlane.processors.runners.applier import Rewound
from fairlane.runtime.clock import ManualClock
from fairlane.runtime.config import load_config
from fairlane.schemas.routes import LANES, Topic
from tests.dequeue.test_sweeper import sweep
from tests.servers import write_config
from tests.support.moving import HOUR, MovingRig, once, rig_on
from tests.support.runners import await_queued

EVENTS = Topic("free", "events")
HOME = partition_of("acme", 2)


@pytest.fixture
def rig():
    return MovingRig()


def copy_log(rig, lanes=LANES, database="free"):
    """Return a function that puts these topics back as they are now, some seconds later."""
    ends = {lane: rig.log.bounds(Topic(database, lane)) for lane in lanes}

    def put_back():
        for lane, bounds in ends.items():
            for stored, (_, end) in zip(
                rig.log._topics[Topic(database, lane)], bounds, strict=True
            ):
                del stored.records[end - stored.first :]
        rig.clock.advance(5)

    rig.clock.advance(2)
    return put_back


def send(rig, prefix, count, **options):
    for number in range(count):
        rig.publish({"account": "acme", "function": "f", "id": f"{prefix}{number}"}, **options)


def lose_five(rig, lanes=LANES, **options):
    rig.enqueue("acme", id="done")
    rig.drain()
    put_back = copy_log(rig, lanes)
    send(rig, "old", 5, **options)
    rig.pump()
    put_back()


def warnings(rig):
    return " ".join(rig.operations.status().log_warnings)


@pytest.mark.parametrize("later", [0, 3, 5, 7])
@pytest.mark.parametrize("bulk", [False, True])
def test_what_is_published_after_a_loss_runs_once(rig, later, bulk):
    lose_five(rig, bulk=bulk)
    send(rig, "new", later, bulk=bulk)
    rig.restart()
    assert rig.run_all() == once("old", 5) | once("new", later)
    assert f"`free.{'bulk' if bulk else 'events'}` has lost records" in warnings(rig)
    assert "needs a new snapshot" in warnings(rig)
    take_snapshot(rig.backend, "free")
    assert "needs a new snapshot" not in warnings(rig)
    rig.advance(25 * HOUR)
    assert warnings(rig) == ""


@pytest.mark.parametrize("kind", ["lmdb", "fdb"])
def test_a_rewind_on_real_engines(kind, request):
    with rig_on(kind, request) as rig:
        lose_five(rig)
        send(rig, "new", 7)
        assert rig.run_all() == once("old", 5) | once("new", 7)


@pytest.mark.parametrize("later", [3, 7])
@pytest.mark.parametrize("slow_by", [5, 30, HOUR])  # at 5, it has stood still
def test_the_logs_clock_may_be_behind_after_the_loss(rig, later, slow_by):
    lose_five(rig)
    rig.log._clock = ManualClock(rig.clock.now_ms() - slow_by * 1000)
    send(rig, "new", later)
    assert rig.run_all() == once("old", 5) | once("new", later)


@pytest.mark.parametrize("jump", [0, HOUR])
def test_items_without_ids_are_not_made_again_by_a_rewind(rig, jump):
    rig.log._clock = ManualClock(rig.clock.now_ms() + jump * 1000)
    rig.send("free", b"[]", "acme")
    rig.log._clock = rig.clock
    for _ in range(30):
        rig.clock.advance(100)
        rig.send("free", {"account": "acme", "function": "f"}, "acme")
    assert len(rig.drain()) == 30
    lose_five(rig)
    send(rig, "new", 7)
    assert rig.run_all() == once("old", 5) | once("new", 7)


def test_a_rewind_stops_short_of_items_whose_markers_have_gone(rig):
    rig.enqueue("acme", id="done")
    put_back = copy_log(rig)
    rig.enqueue("acme", id="lost")
    rig.drain()
    rig.advance(48 * HOUR)
    rig.enqueue("other", tier="pro")
    rig.drain()
    sweep(rig, "free")
    assert rig.contents("free") == {}
    put_back()
    send(rig, "new", 3)
    assert rig.run_all() == once("new", 3)


def test_a_loss_inside_a_flood_that_is_being_passed_over(rig):
    def flood(prefix):
        for part in range(3):
            items = [
                {"account": "acme", "function": "f", "id": f"{prefix}{part * 200 + n}"}
                for n in range(200)
            ]
            rig.send("free", items, "acme")

    flood("kept")
    put_back = copy_log(rig)
    flood("lost")
    processor = rig.processors["free"]
    processor.apply_many(EVENTS, {HOME: rig.log.read(EVENTS, HOME, 0)})
    processor.catch_up(EVENTS, HOME)
    assert processor.behind(EVENTS, HOME)
    put_back()
    rig.send("free", {"account": "quiet", "function": "f", "id": "quiet"}, "acme")
    flood("new")
    assert rig.run_all() == once("kept", 600) | once("new", 600) | {"quiet": 1}


@pytest.mark.parametrize("applied", [True, False], ids=["between calls", "within a call"])
def test_a_running_processor_does_not_read_across_a_loss(rig, applied):
    rig.enqueue("acme", id="first")
    put_back = copy_log(rig)
    send(rig, "old", 5)
    fetched, processor = rig.log.read(EVENTS, HOME, 1), rig.processors["free"]
    if applied:
        processor.apply_many(EVENTS, {HOME: fetched})
    put_back()
    send(rig, "new", 7)
    with pytest.raises(Rewound):
        processor.apply_many(EVENTS, {HOME: fetched + rig.log.read(EVENTS, HOME, 6)})
    assert rig.run_all() == {"first": 1} | once("old", 5 * applied) | once("new", 7)


def test_a_log_that_grows_back_to_the_same_length_is_noticed(rig):
    lose_five(rig)
    send(rig, "new", 5)
    for _ in range(10):
        rig.clock.advance(2)
        with suppress(Rewound):
            rig.processors["free"].maintain()
    rig.service.scan()
    assert rig.operations.account("acme").queued == 10


def test_a_move_goes_through_a_moves_topic_that_has_lost_its_tail(rig):
    put_back = copy_log(rig, ["moves"], "pro")
    rig.enqueue("acme", count=3, id="i")
    for tier in ("pro", "free"):
        rig.move(tier)
        rig.finish()
    put_back()
    rig.move("pro")
    assert (rig.operations.moves().moves, rig.place()[:3]) == ([], "pro")
    assert rig.run_all() == once("i", 3)


def test_markers_wait_for_events_at_offsets_that_are_used_again(rig):
    lose_five(rig)
    rig.settle(rig.lease(5))
    rig.publish({"account": "acme", "function": "f", "id": "done"})
    rig.advance(48 * HOUR)
    rig.publish({"account": "other", "function": "f", "tier": "pro", "delay": HOUR})
    rig.apply("pro")

    sweeper = Sweeper(rig.backend, rig.service.owners["free"])
    rig.clock.advance(60)
    while sweeper.step():
        pass
    assert rig.run_all() == {}


@pytest.mark.parametrize("lanes", [LANES, ["events"]], ids=["all", "events"])
def test_a_replay_has_what_only_the_database_had(rig, lanes):
    lose_five(rig, lanes)
    send(rig, "new", 2)
    rig.pump()
    assert snapshot_is_due(rig.databases["free"])
    take_snapshot(rig.backend, "free")
    assert not snapshot_is_due(rig.databases["free"])
    send(rig, "last", 2)
    rig.lose("free")
    assert rig.replay("free").warning is None
    send(rig, "next", 1)
    assert rig.run_all() == once("old", 5) | once("new", 2) | once("last", 2) | once("next", 1)


@pytest.mark.parametrize("noticed", [False, True])
def test_a_replay_before_the_new_snapshot_says_what_it_lacks(rig, noticed):
    lose_five(rig, LANES if noticed else ["events"])
    send(rig, "new", 7)
    if noticed:
        rig.pump()
    rig.lose("free")
    assert "had lost records" in rig.replay("free").warning
    assert rig.run_all() == once("new", 7)
    assert "had lost records" in warnings(rig)


@pytest.mark.parametrize("later", [3, 7])
def test_a_replay_reads_offsets_that_were_used_again_below_its_snapshot(rig, later):
    rig.enqueue("acme", id="first")
    put_back = copy_log(rig, ["events"])
    send(rig, "old", 5)
    rig.pump()
    take_snapshot(rig.backend, "free")
    put_back()
    send(rig, "new", later)
    rig.lose("free")
    rig.replay("free")
    assert rig.run_all() == {"first": 1} | once("old", 5) | once("new", later)


def test_a_replay_reads_offsets_that_were_used_again_below_an_accounts_return(rig):
    put_back = copy_log(rig, ["events"])
    send(rig, "old", 5)
    rig.drain()
    for tier in ("pro", "free"):
        rig.move(tier)
        rig.finish()
    put_back()
    send(rig, "new", 3)
    rig.lose("free")
    rig.replay("free")
    assert rig.run_all() == once("new", 3)


def test_a_takeover_brings_along_what_only_the_source_has(rig):
    lose_five(rig)
    rig.replay("pro", source="free")
    assert rig.run_all() == once("old", 5)


def test_results_that_the_log_has_lost_are_logged_again(rig):
    rig.enqueue("acme", count=3, id="i")
    put_back = copy_log(rig, ["outcomes"])
    rig.drain()
    put_back()
    rig.enqueue("acme", id="new")
    assert "`free.outcomes` has lost" in warnings(rig)
    assert snapshot_is_due(rig.databases["free"])


def test_a_snapshot_that_has_lost_a_part_does_not_count(rig):
    rig.enqueue("acme", count=4, id="i", data="x" * 300_000)
    put_back = [copy_log(rig, ["outcomes"])]
    take_snapshot(rig.backend, "free", lambda _: put_back and put_back.pop()())
    rig.lose("free")
    rig.replay("free")
    assert rig.run_all() == once("i", 4)


@pytest.mark.parametrize("later", [3, 7])
def test_an_older_copy_of_the_embedded_log(tmp_path, later, caplog):
    path = write_config(tmp_path / "fairlane.toml")
    config = load_config(path)

    def enqueue(prefix, count):
        with Producer(config) as producer:
            for number in range(count):
                producer.enqueue("acme", "f", id=f"{prefix}{number}")

    def process_until(queued):
        with running(config, databases=["free"]):
            await_queued(config, queued)

    def doctor(status):
        return " ".join(each.message for each in examine(config) if each.status == status)

    enqueue("first", 1)
    process_until(1)
    shutil.copytree(config.log.path, tmp_path / "copy")
    enqueue("old", 5)
    process_until(6)
    shutil.rmtree(config.log.path)
    shutil.move(tmp_path / "copy", config.log.path)
    enqueue("new", later)
    assert "`free.events` has lost records" in doctor("fail")
    process_until(6 + later)
    assert "`free.events` has lost records" in caplog.text
    assert (doctor("fail"), "has lost records" in doctor("warn")) == ("", True)
    assert "has lost records" in CliRunner().invoke(main, ["status", "--config", path]).output


def test_a_log_that_is_lost_whole_is_made_again_from_the_databases(tmp_path):
    config = load_config(write_config(tmp_path / "fairlane.toml"))
    for total in (1, 2):
        with running(config, databases=["free"]), Admin(config) as admin:
            with Producer(config) as producer:
                producer.enqueue("acme", "f")
            await_queued(config, total)
            admin.snapshot()
        shutil.rmtree(config.log.path if total == 1 else config.databases["free"].path)
    with Admin(config) as admin:
        assert admin.replay("free").warning is None
        assert admin.status().databases[0].queued == 2
