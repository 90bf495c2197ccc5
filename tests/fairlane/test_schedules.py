"""Schedules and timed pauses from the testing kit, the command line, files and HTTP."""

import asyncio
from datetime import timedelta
from zoneinfo import ZoneInfo

import pytest

from fairlane import Executor
from fairlane.testing import MemoryQueue
from tests.support.running_service import error_of, serving, until


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("schedules")) as site:
        yield site


def test_the_kit_runs_a_month_of_a_daily_schedule():
    queue, executor = MemoryQueue(), Executor()
    executor.function("digest")(lambda item: None)
    zone = "Asia/Kathmandu"
    queue.producer().schedule("acme", "digest", {"n": 1}, id="d", cron="0 9 * * *", timezone=zone)
    ran = queue.drain(executor, within=timedelta(days=30))
    assert [f"{each.due_at.astimezone(ZoneInfo(zone)):%T}" for each in ran] == ["09:00:00"] * 30
    assert len({each.id for each in ran}) == 30 and ran[0].data == {"n": 1}
    (listed,) = queue.schedules()
    assert listed.next_tick_at - listed.last_tick_at == timedelta(days=1)
    queue.producer().unschedule("acme", "digest", "d")
    assert queue.drain(executor, within=timedelta(days=30)) == []


def test_the_async_producer_takes_timedeltas():
    queue, minute = MemoryQueue(), timedelta(minutes=1)

    async def publish():
        producer = queue.async_producer()
        for name in ("kept", "removed"):
            await producer.schedule("acme", "f", id=name, every=5 * minute, jitter=minute)
        await producer.unschedule("acme", "f", "removed")

    asyncio.run(publish())
    assert [(x.id, x.every, x.jitter) for x in queue.schedules("acme")] == [("kept", 300, 60)]


def test_commands_set_list_and_remove_a_schedule(site):
    site.report("schedule", "acme", "sync", "crm", "--every", "1s", "--data", '{"a": 1}')
    lease = until(lambda: site.lease("sync"))[0]
    assert lease["id"].startswith("crm@") and lease["data"] == {"a": 1}
    (listed,) = site.report("schedules", "acme")["schedules"]
    assert listed["last_tick"] >= lease["id"] and listed["next_tick_at"] > listed["last_tick_at"]
    assert "every 1 s" in site.run("schedules").stdout
    site.report("unschedule", "acme", "sync", "crm")
    until(lambda: "No schedules." in site.run("schedules", "acme").stdout)
    refused = site.run("schedule", "acme", "sync", "crm", "--cron", "0 0 30 2 *")
    assert refused.exit_code == 2 and "never fires" in refused.stderr


def test_a_csv_file_sets_schedules(site, tmp_path):
    file = tmp_path / "schedules.csv"
    file.write_text(
        "type,account,function,id,cron,timezone,every,jitter,catch_up\n"
        "schedule,filed,f,7,0 9 * * 1-5,Europe/Oslo,,5m,none\n"
        "schedule,filed,f,8,,,2h,,\n"
    )
    assert site.report("publish", file)["published"] == 2
    listed = until(lambda: site.get("/v1/schedules", account="filed").json().get("schedules"))
    assert sorted((x["id"], x["cron"], x["every"], x["jitter"]) for x in listed) == [
        ("7", "0 9 * * 1-5", None, 300),
        ("8", None, 7_200, 0),
    ]


def test_http_refuses_a_wrong_zone_by_name(site):
    event = {"type": "schedule", "account": "a", "function": "f", "id": "s", "cron": "@daily"}
    status, _, message = error_of(site.post("/v1/events", {"events": [event | {"timezone": "Oz"}]}))
    assert status == 400 and "`timezone`: unknown time zone `Oz`" in message


def test_a_pause_by_command_or_by_result_shows_its_end_and_ends(site):
    site.report("pause", "timed", "--duration", "10m")
    site.enqueue("timed", "call", "a", key="k")
    assert (
        site.report("status", "timed")["paused_until"] == site.item("timed", "call", "a")["until"]
    )
    assert "paused until" in site.run("status", "timed").stdout
    site.report("pause", "timed", "--duration", "100ms")
    (lease,) = until(lambda: site.lease("call"))
    result = {"token": lease["token"], "outcome": "fail", "delay": 600, "pause": "key"}
    assert "only a snooze" in error_of(site.post("/v1/results", {"results": [result]}))[2]
    site.post("/v1/results", {"results": [result | {"outcome": "snooze"}]})
    site.enqueue("timed", "call", "b", key="k")
    assert site.item("timed", "call", "b")["message"].startswith("Its key is paused until")
