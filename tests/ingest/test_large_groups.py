"""A group is published in parts, and still behaves as one call."""

import asyncio
import tempfile
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import pytest

from fairlane import AsyncProducer, Producer
from fairlane.schemas.errors import InvalidInput, PublishError, QueueFull, Refused, Unavailable
from tests.ingest.test_producer import PRO, log, publisher  # noqa: F401

COUNT = 2_500
IDS = [f"g/{n}" for n in range(COUNT)]


def rows(count=COUNT, size=0):
    return ({"function": "row", "data": f"{n}\n" + "x" * size} for n in range(count))


@pytest.fixture(params=[Producer, AsyncProducer])
def site(request, publisher, log):  # noqa: F811
    def send(items, **then):
        producer = request.param._on(publisher)
        ids = producer.enqueue_group("a", items, id="g", then={"function": "done"} | then)
        return asyncio.run(ids) if request.param is AsyncProducer else ids

    return SimpleNamespace(send=send, log=log, publisher=publisher)


def test_it_arrives_whole_and_in_order_where_its_tier_says(site):
    assert site.send(rows(size=2_000), tier="pro") == IDS
    *members, then = site.log.events(PRO)
    assert [each["data"] for each in members] == [row["data"] for row in rows(size=2_000)]
    places = [{"id": "g", "size": COUNT, "index": n} for n in range(COUNT)]
    assert [each["group"] for each in members] == places
    assert then["group"] == {"id": "g", "size": COUNT, "then": True}


def test_memory_does_not_grow_with_the_group(site, monkeypatch):
    monkeypatch.setattr(site.log, "append", lambda entries: None)

    def peak(count):
        tracemalloc.start()
        try:
            site.send(rows(count, 50_000))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(2_000) < 1.5 * peak(200)


@pytest.mark.parametrize("wrong", [{"tier": "por"}, {"delay": -1}])
def test_a_wrong_last_item_publishes_nothing(site, wrong):
    with pytest.raises(InvalidInput, match=rf"items\[{COUNT}\]"):
        site.send([*rows(), {"function": "row"} | wrong])
    assert site.log.events() == []


def test_with_no_temporary_folder_only_a_large_group_is_refused(site, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(Refused, match="TMPDIR"):
        site.send(rows(100, 50_000))
    assert site.log.events() == []
    assert site.send(rows()) == IDS


def test_a_failed_part_ends_the_call_with_every_id(site):
    def fail_after_one(topic):
        if site.log.records():
            raise Unavailable("no leader")

    site.log.before = fail_after_one
    with pytest.raises(PublishError, match="no leader") as raised:
        site.send(rows())
    assert raised.value.ids == [*IDS, "g"]


def test_an_account_that_fills_meanwhile_takes_the_rest(site):
    def limits():
        return {"a": 1} if site.log.records() else {}

    site.publisher._full = SimpleNamespace(
        limits=limits, limits_async=lambda: asyncio.to_thread(limits)
    )
    assert site.send(rows()) == IDS
    with pytest.raises(QueueFull):
        site.send(rows())
    assert len(site.log.events()) == COUNT + 1


def test_close_waits_for_every_part(site):
    writing, go = threading.Event(), threading.Event()
    site.log.before = lambda topic: (writing.set(), go.wait(30))
    with ThreadPoolExecutor(2) as pool:
        sent = pool.submit(site.send, rows())
        assert writing.wait(30)
        closed = pool.submit(site.publisher.close)
        assert not wait([closed], 0.05).done
        go.set()
        assert sent.result() == IDS
