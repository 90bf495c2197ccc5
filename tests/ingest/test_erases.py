"""What is sent after an erase's publish has returned cannot overtake it, and so runs once."""

import re
from contextlib import closing
from datetime import UTC, datetime

import pytest

from fairlane.ingest.erases import send_erases
from fairlane.ingest.log import open_log
from fairlane.ingest.log.memory import _Partition
from fairlane.ingest.log.seam import Entry, LogRecord
from fairlane.processors import outlines
from fairlane.processors.reading import Reader
from fairlane.processors.replay.snapshot import take_snapshot
from fairlane.schemas.config import parse_config
from fairlane.schemas.errors import PublishError, Unavailable
from fairlane.schemas.events import Erase
from fairlane.schemas.routes import EVENT_LANES, Topic
from fairlane.schemas.stamps import Cursor
from tests.support.moving import MovingRig, rig_on
from tests.workflows.support import DAY, RigApp

ERASE = {"type": "erase", "account": "acme"}
NEW = b'{"account":"acme","function":"f","id":"new"}'
ALWAYS = datetime(1970, 1, 1, tzinfo=UTC), datetime(9000, 1, 1, tzinfo=UTC)


def job(id, function="f"):
    return {"account": "acme", "function": function, "id": id, "tier": "pro"}


def erased(rig, bulk=False):
    """Nobody has read the erase."""
    rig.enqueue("acme", "old", tier="pro")
    rig.advance(1)
    rig.publish(ERASE, bulk=bulk)
    rig.advance(1)
    return rig


def apply_only(rig, database, lane):
    topic, processor = Topic(database, lane), rig.processors[database]
    for number in range(rig.log.describe(topic).partitions):
        if records := rig.log.read(topic, number, processor.position(topic, number)):
            processor.apply(topic, number, records)
    rig.service.scan()


@pytest.mark.parametrize("key", ["acme", "a", "b", "c"])
@pytest.mark.parametrize("database", ["free", "pro"])
@pytest.mark.parametrize(("lane", "bulk"), [("events", True), ("bulk", False)])
def test_each_way_to_a_database_leads_past_the_erase(lane, bulk, database, key):
    rig = erased(MovingRig(), bulk)
    rig.send(database, job("new"), key, lane)
    for each in (database, "pro"):
        apply_only(rig, each, lane)
    assert rig.lease(10) == []
    rig.finish()
    assert rig.run_all() == {"new": 1}


@pytest.mark.parametrize("kind", ["simulated", "lmdb", "fdb"])
def test_a_stored_step_never_runs_again(kind, request):
    with rig_on(kind, request, real_log=kind != "simulated") as rig:
        app = RigApp(erased(rig))

        @app.workflow
        async def flow(run):
            await app.step(run, "first")
            await run.sleep("rest", DAY)
            return await app.step(run, "last")

        rig.send("pro", job("r", "flow"), lane="bulk")
        apply_only(rig, "pro", "bulk")
        app.drain(pump=False)
        for _ in range(2):
            rig.finish()
            app.drain()
            rig.advance(DAY)
        assert (app.result(), app.ran) == ("last", {"first": 1, "last": 1})
        assert rig.run_all() == {}


@pytest.mark.parametrize("upset", ["move", "replay", "takeover"])
def test_an_item_runs_once_though_its_account_changes_database(upset):
    rig = erased(MovingRig())
    move = [{"type": "move", "account": "acme", "to": "free"}] * (upset == "move")
    rig.send("pro", [job("new"), *move], lane="bulk")
    apply_only(rig, "pro", "bulk")
    early = rig.lease(10, functions=["f"])
    rig.settle(early)
    if upset != "move":
        take_snapshot(rig.backend, "pro")
        rig.lose("pro")
        if upset == "takeover":
            rig.replay("free", source="pro", source_lost=True)
        rig.replay("pro")
    rig.finish()
    assert [each.id for each in early + rig.drain()] == ["new"]
    usage = rig.operations.usage(*ALWAYS, by=["function"])
    assert [(each.function, each.completed) for each in usage.rows] == [("f", 1)]


def test_a_copy_spares_what_follows_the_erase_in_its_own_call():
    rig = MovingRig()
    other = {"account": "other", "function": "f", "id": "other", "data": ERASE}
    rig.publish(job("before"), other, ERASE, job("after"))
    for database in ("free", "pro"):
        apply_only(rig, database, "bulk")
    rig.finish()
    assert rig.run_all() == {"other": 1, "after": 1}


def test_a_publish_raises_unless_the_copies_are_in_the_log(monkeypatch):
    rig = MovingRig()
    append = rig.log.append

    def only_events(entries):
        if any(each.topic.lane == "bulk" for each in entries):
            raise Unavailable("no leader")
        append(entries)

    monkeypatch.setattr(rig.log, "append", only_events)
    with pytest.raises(PublishError, match="no leader"):
        rig.publish(ERASE)


@pytest.mark.parametrize("lane", EVENT_LANES)
def test_a_partition_that_is_added_later_leads_past_the_erase(lane):
    rig = erased(MovingRig())
    topic, processor = Topic("pro", lane), rig.processors["pro"]
    rig.log._topics[topic].append(_Partition(records=[LogRecord(0, rig.clock.now_ms(), NEW)]))
    processor.apply(topic, 2, rig.log.read(topic, 2, 0))
    rig.service.scan()
    assert rig.lease(10) == []
    rig.restart()
    rig.finish()
    assert rig.run_all() == {"new": 1}


def test_a_publish_raises_while_its_client_lacks_a_partition():
    rig = MovingRig()
    rig.log._topics[Topic("pro", "bulk")].append(_Partition())  # to which the log writes nothing
    with pytest.raises(PublishError, match="just been added; send it again"):
        rig.publish(ERASE)


def test_each_partition_of_kafka_gets_a_copy_with_the_erases_own_stamp(kafka, namespace, tmp_path):
    settings = {"namespace": namespace, "log": {"kafka": kafka.address, "partitions": 3}}
    with closing(open_log(parse_config(settings, tmp_path))) as log:
        rig = MovingRig(real_log=log)
        rig.publish(job("before"), ERASE)
        stamps = [
            each.stamp
            for database in ("free", "pro")
            for place, (topic, number, *_) in rig.backend.partitions(database, EVENT_LANES).items()
            for chunk in Reader(topic, number, place).chunks(log.read(topic, number, 0), Cursor())
            for each in chunk.events
            if isinstance(each.event, Erase)
        ]
    assert stamps == stamps[:1] * (1 + 2 * 2 * 3)


def test_many_erases_share_a_record_in_each_partition():
    rig = MovingRig()
    rig.publish(*({"type": "erase", "account": f"a{number}"} for number in range(50)))
    ends = [end for x in ("free", "pro") for _, end in rig.log.bounds(Topic(x, "bulk"))]
    assert set(ends) == {rig.log.describe(Topic("free", "events")).partitions}


def erase_many(rig, count):
    names = [f"leaver-{number}" for number in range(count)]
    rig.publish(*({"account": name, "function": "f", "id": "old"} for name in names), bulk=True)
    rig.pump()
    rig.advance(1)
    rig.publish(*({"type": "erase", "account": name} for name in names))
    rig.advance(1)
    return names


def test_nothing_overtakes_the_copies_of_a_flood_of_erases_and_they_leave_no_name(monkeypatch):
    monkeypatch.setattr(outlines, "FLOOD_WEIGHT", 2)
    rig = MovingRig()
    names = erase_many(rig, 30)
    rig.publish({"account": names[-1], "function": "f", "id": "new"}, bulk=True)
    rig.publish({"account": "other", "function": "f", "id": "other"}, bulk=True)
    topic, processor = Topic("free", "bulk"), rig.processors["free"]
    numbers = range(rig.log.describe(topic).partitions)
    processor.apply_many(topic, {number: rig.log.read(topic, number, 0) for number in numbers})
    assert any(processor.behind(topic, number) for number in numbers)
    rig.service.scan()
    early = rig.lease(100)
    assert {each.id for each in early} == {"old", "other"}
    rig.settle(early)
    rig.finish()
    assert rig.run_all() == {"new": 1}
    stored = b"".join(x + y for name in rig.databases for x, y in rig.rows(name).items())
    assert set(re.findall(rb"leaver-\d\d?", stored)) == {names[-1].encode()}


def test_the_copies_of_an_erase_cost_the_cache_nothing(monkeypatch):
    rig, forgotten = MovingRig(), []
    monkeypatch.setattr(rig.backend.cache, "forget", forgotten.append)
    rig.publish(ERASE)
    rig.finish()
    assert forgotten == ["acme"] * len(rig.databases)


def test_a_replay_passes_an_erase_on_once_and_not_for_each_copy():
    rig = erased(MovingRig())
    before = sum(end for lane in EVENT_LANES for _, end in rig.log.bounds(Topic("free", lane)))
    rig.lose("pro")
    rig.replay("free", source="pro", source_lost=True)
    after = sum(end for lane in EVENT_LANES for _, end in rig.log.bounds(Topic("free", lane)))
    assert after - before == 1


def test_a_publish_raises_if_a_partition_is_added_while_it_copies(monkeypatch):
    rig = MovingRig()
    append, topic = rig.log.append, Topic("pro", "bulk")

    def and_add_one(entries):
        append(entries)
        if any(each.topic == topic for each in entries):
            rig.log._topics[topic].append(_Partition())

    monkeypatch.setattr(rig.log, "append", and_add_one)
    with pytest.raises(PublishError, match="just been added; send it again"):
        rig.publish(ERASE)


def test_an_embedded_log_gets_the_copies_before_any_service_has_run(tmp_path):
    config = parse_config({"log": {"path": "log", "partitions": 2}}, tmp_path)
    with closing(open_log(config)) as log:
        entry = Entry(Topic("free", "events"), "acme", b'[{"type":"erase","account":"acme"}]')
        send_erases(log, config.databases, [entry]).result()
        assert log.bounds(Topic("pro", "bulk")) == [(0, 1)] * 2
