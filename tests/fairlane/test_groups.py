"""Groups, as a user reaches them."""

import asyncio
import json

import pytest

from fairlane import Admin, Executor, Fatal, InvalidInput, LeaseClient, Producer
from fairlane.testing import MemoryQueue
from tests.support.running_service import error_of, serving, until

DONE = {"function": "done"}


def test_an_import_on_the_bulk_lane_ends_with_one_summary():
    queue, executor = MemoryQueue(), Executor()

    @executor.batch("row", size=500)
    def rows(items):
        return {item.id: Fatal("bad row") for item in items if item.data["n"] % 100 == 0}

    @executor.function("done", keep_result=True, isolate=True)
    def done(item):
        return item.group

    def read_file():
        row = {"function": "row", "data": {}}
        for row["data"]["n"] in range(1_100):
            yield row

    producer = queue.producer()
    ids = producer.enqueue_group("acme", read_file(), id="import-7", then=DONE, bulk=True)
    assert (len(ids), ids[7], queue.group("acme", "import-7").pending) == (
        1_100,
        "import-7/7",
        1_100,
    )
    assert [item.function for item in queue.drain(executor)] == ["row"] * 1_100 + ["done"]
    counts = {"size": 1_100, "completed": 1_089, "dead": 11, "cancelled": 0, "skipped": 0}
    assert producer.result("acme", "done", "import-7") == {"id": "import-7", **counts}


def test_then_waits_for_a_redriven_member_in_the_testing_kit():
    queue, executor, broken = MemoryQueue(), Executor(), {"g/0"}
    executor.function("done")(lambda item: None)

    @executor.function("row")
    def row(item):
        if item.id in broken:
            broken.clear()
            raise Fatal("bad row")

    rows = [{"function": "row"}, {"function": "row", "delay": 60}]
    queue.producer().enqueue_group("acme", rows, id="g", then=DONE)
    queue.drain(executor)
    with queue.capturing(), Admin() as admin:
        admin.redrive("acme", "row", "g/0")
    queue.producer().reschedule("acme", "row", "g/0", delay=120)
    ran = queue.drain(executor, within=200)
    assert [item.id for item in ran] == ["g/1", "g/0", "g"]
    assert (ran[-1].group.completed, ran[-1].group.dead) == (2, 0)


@pytest.mark.parametrize(
    "option",
    [{"singleton": "skip", "delay": 5}, {"singleton": "replace", "delay": 5}, {"debounce": 5}],
)
def test_each_then_follows_the_item_that_stands_in_for_its_member_in_the_testing_kit(option):
    queue, executor = MemoryQueue(), Executor()
    for name in ("row", "done"):
        executor.function(name)(lambda item: None)
    for name in "ab":
        rows = [{"function": "row", "key": "k"} | option]
        queue.producer().enqueue_group("acme", rows, id=name, then=DONE)
    assert [item.function for item in queue.drain(executor, within=10)] == ["row", "done", "done"]


def test_doctor_names_a_group_that_lacks_members(tmp_path, monkeypatch):
    monkeypatch.setattr("fairlane.dequeue.views.groups._STALLED_MS", 0)
    with serving(tmp_path) as site:
        site.enqueue("acme", "row", "a", group={"id": "g", "size": 2, "index": 0})
        until(lambda: "`g` of account `acme` lacks 1 of its 2" in site.run("doctor").stdout)
        assert site.report("group", "acme", "g")["missing"] == 1


def test_an_async_producer_makes_and_cancels_a_group_with_no_then():
    queue = MemoryQueue()

    async def main():
        producer = queue.async_producer()
        assert await producer.enqueue_group("acme", [{"function": "row"}], id="g") == ["g/0"]
        await producer.cancel_group("acme", "g")

    asyncio.run(main())
    found = queue.group("acme", "g")
    assert (found.cancelled, found.finished, found.was_cancelled) == (1, True, True)


@pytest.mark.parametrize(
    ("items", "options", "message"),
    [
        ([{"function": "row"}, {}], {}, r"items\[1\]: .*`function`"),
        ([{"function": "row", "account": "other"}], {}, "its own account"),
        ([{"function": "row", "id": "a", "type": "cancel"}], {}, "only enqueues"),
        (["row"], {}, "must be a dict"),
        ({"function": "row"}, {}, "must be a list"),
        ([], {}, "needs an item or a `then`"),
        ([], {"then": DONE | {"start_within": 5}}, "`then`: .*`start_within`"),
        ([DONE | {"id": "g"}], {"then": DONE}, "another `id`"),
        ([], {"then": DONE, "id": "é" * 121}, "the limit is 240"),
    ],
)
def test_a_wrong_group_publishes_nothing(items, options, message):
    queue = MemoryQueue()
    with pytest.raises(InvalidInput, match=message):
        queue.producer().enqueue_group("acme", items, **{"id": "g"} | options)
    assert queue.enqueued() == []


def test_a_group_from_a_file_over_http_and_the_command_line(tmp_path):
    place = {"id": "g", "size": 2}
    events = [{"function": "row", "group": place | {"index": n}} for n in range(2)]
    events.append(DONE | {"group": place | {"then": True}})
    file, table = tmp_path / "group.jsonl", tmp_path / "users.csv"
    file.write_text("\n".join(json.dumps({"account": "acme"} | each) for each in events))
    table.write_text("account,function,group\nacme,user,admins\n")
    with serving(tmp_path) as site, LeaseClient(site.config) as client:
        assert [site.run("publish", each).exit_code for each in (file, table)] == [0, 0]
        assert site.lease("user")[0]["data"] == {"group": "admins"}
        client.complete(*client.lease("e", functions=["row"], wait=10))
        assert site.get("/v1/groups", account="acme", id="g").json()["pending"] == 1
        assert "1 of its 2" in site.run("explain", "acme", "done", "g").stdout
        assert site.run("cancel-group", "acme", "g").exit_code == 0
        (then,) = site.lease("done", wait=15)
        assert then["group"] == place | {"completed": 1, "dead": 0, "cancelled": 1, "skipped": 0}
        assert site.report("group", "acme", "g")["finished"]
        assert "was cancelled" in site.run("group", "acme", "g").stdout
        with Producer(site.config) as producer, Admin(site.config) as admin:
            producer.enqueue_group("acme", [], id="empty", then=DONE)
            until(lambda: site.item("acme", "done", "empty").get("state"))
            assert admin.group("acme", "empty").finished
        assert error_of(site.get("/v1/groups", account="acme", id="other"))[0] == 404
        for wrong in (place, place | {"index": 2}, place | {"index": 0, "then": True}):
            event = {"account": "acme", "function": "row", "group": wrong}
            assert "`index`" in error_of(site.post("/v1/events", {"events": [event]}))[2]
