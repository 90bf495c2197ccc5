"""Debounce, singleton, `start_within` and priority, as a user reaches them."""

import asyncio
import json
import re
from datetime import UTC, datetime, timedelta

import pytest

from fairlane import Executor, InvalidInput, LeaseClient, Producer
from fairlane.ingest.encoding import to_event
from fairlane.ingest.files import open_events
from fairlane.schemas.event_json import encode_event, parse_event
from tests.support.running_service import error_of, serving, until


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("options")) as site:
        yield site


@pytest.fixture
def executor():
    executor = Executor()
    executor.function("f")(lambda item: None)
    return executor


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"debounce": 5}, "`debounce` needs `key`"),
        ({"singleton": "skip"}, "`singleton` needs `key`"),
        ({"key": "k", "max_delay": 5}, "`max_delay` needs `debounce`"),
        ({"key": "k", "debounce": 5, "max_delay": 4}, "at least `debounce`"),
        ({"key": "k", "debounce": 5, "singleton": "replace"}, "not both"),
        ({"key": "k", "debounce": 5, "delay": 0}, "no `at` or `delay`"),
        ({"key": "k", "debounce": 5, "at": datetime(2030, 1, 1, tzinfo=UTC)}, "no `at` or `delay`"),
        ({"key": "k", "debounce": 0}, "debounce"),
        ({"key": "k", "singleton": True}, "singleton"),
        ({"key": "k", "singleton": "cancel"}, "singleton"),
        ({"start_within": timedelta(0)}, "start_within"),
        ({"start_within": -1}, "start_within"),
    ],
)
def test_what_makes_no_sense_is_refused_at_the_call(fairlane_queue, options, complaint):
    with pytest.raises(InvalidInput, match=complaint):
        fairlane_queue.producer().enqueue("acme", "f", **options)
    assert fairlane_queue.enqueued() == []


def test_the_kit_debounces_on_its_clock(fairlane_queue, executor):
    queue, producer = fairlane_queue, fairlane_queue.async_producer()
    waits = {"debounce": timedelta(seconds=5), "max_delay": timedelta(minutes=1)}
    for n in range(3):
        asyncio.run(producer.enqueue("acme", "f", n, id=str(n), key="doc", **waits))
    assert {item.due_at - queue.now() for item in queue.enqueued()} == {waits["debounce"]}
    assert queue.drain(executor, within=4) == []
    assert [item.data for item in queue.drain(executor, within=5)] == [2]
    assert {item.id for item in queue.items("acme", state="skipped")} == {"0", "1"}
    assert len(queue.items("acme")) == 3


def test_the_kit_follows_priority_singleton_and_start_within(fairlane_queue, executor):
    queue, enqueue = fairlane_queue, fairlane_queue.producer().enqueue
    enqueue("acme", "f", id="late", start_within=timedelta(minutes=2))
    enqueue("acme", "f", id="low", priority=-1)
    enqueue("acme", "f", id="first", key="crm", singleton="skip")
    enqueue("acme", "f", id="second", key="crm", singleton="skip")
    enqueue("acme", "f", id="high", priority=3)
    queue.advance(121)
    told = {id: queue.explain("acme", "f", id) for id in ("late", "low", "second", "high")}
    assert [each.reason for each in told.values()] == [
        "start_within",
        "priority",
        "singleton",
        "turn",
    ]
    assert (told["low"].priority, told["high"].priority) == (-1, 3)
    assert [item.id for item in queue.drain(executor)] == ["high", "first", "low"]


def test_over_http_and_in_the_commands(site):
    site.enqueue("acme", "sync", "a", key="crm", singleton="skip", priority=2, start_within=600)
    site.enqueue("acme", "sync", "b", key="crm", singleton="skip")
    first, second = (site.item("acme", "sync", id) for id in "ab")
    assert (first["priority"], first["start_by"] > first["due_at"]) == (2, True)
    assert (second["state"], second["reason"], second["skipped_by"]) == (
        "skipped",
        "singleton",
        "a",
    )
    shown = site.run("explain", "acme", "sync", "a").stdout
    assert re.search(r"priority +2\n", shown) and "start by" in shown
    assert "`a`" in site.run("explain", "acme", "sync", "b").stdout
    wrong = {"account": "acme", "function": "sync", "debounce": 5}
    status, _, message = error_of(site.post("/v1/events", {"events": [wrong]}))
    assert status == 400 and "`debounce` needs `key`" in message


def test_a_replaced_handler_is_told_to_stop_and_the_new_one_follows(site):
    with Producer(site.config) as producer, LeaseClient(site.config) as client:
        producer.enqueue("acme", "build", id="old", key="main", singleton="replace")
        (old,) = client.lease("e", functions=["build"], wait=10)
        producer.enqueue("acme", "build", id="new", key="main", singleton="replace")
        until(lambda: site.item("acme", "build", "new").get("reason") == "key_busy")
        assert client.report([{"token": old.token, "outcome": "extend"}])[0].cancelled
        client.release(old)
        assert [item.id for item in client.lease("e", functions=["build"], wait=10)] == ["new"]
    assert site.item("acme", "build", "old")["skipped_by"] == "new"


def csv_events(tmp_path, text):
    path = tmp_path / "events.csv"
    path.write_text(text, encoding="utf-8")
    with open_events(str(path)) as events:
        return [entry.event for entry in events]


def test_a_csv_file_takes_them_as_columns(tmp_path):
    first, second, wrong = csv_events(
        tmp_path,
        "account,function,key,Debounce,Max Delay,singleton,start_within\n"
        "a,f,k,5s,2m,,\na,f,k,,,Skip,1h\na,f,k,soon,,,\n",
    )
    assert (first.debounce, first.max_delay, bytes(first.data)) == (5, 120, b"null")
    assert (second.singleton, second.start_within) == ("skip", 3600)
    assert "`debounce` is 'soon'" in str(wrong)


def test_a_csv_priority_is_only_a_field(tmp_path):
    good, wrong = csv_events(tmp_path, "account,function,priority\na,f,-2\na,f,9\n")
    assert (good.priority, bytes(good.data)) == (-2, b"null")
    assert "`priority`" in str(wrong)


@pytest.mark.parametrize("version", [{}, {"v": 1}, {"v": 2}])
def test_an_option_is_read_under_any_stored_version_and_adds_none(version):
    fields = {"account": "a", "function": "f", "key": "k", "debounce": 1}
    event = parse_event(json.dumps(fields | version).encode())
    assert event.debounce == 1
    assert "v" not in json.loads(encode_event(to_event(fields)))
