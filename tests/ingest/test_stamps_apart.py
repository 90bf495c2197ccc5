"""Two publishes that go different ways get different milliseconds, if their order may matter."""

from types import SimpleNamespace

import pytest

from fairlane.ingest import publisher
from fairlane.ingest.cache import LOCAL_TTL_MS, REDIS_TTL_SECONDS
from fairlane.schemas.event_json import parse_event
from tests.support.defaults import set_defaults
from tests.support.moving import MovingRig


@pytest.fixture
def rig(monkeypatch):
    """No time passes but what a publisher waits."""
    rig = MovingRig()
    monkeypatch.setattr(publisher, "time", SimpleNamespace(sleep=rig.clock.advance))
    set_defaults(rig, function="f", ordered=True)
    rig.enqueue("acme", "other", tier="free")
    rig.drain()
    return rig


def send(producer, id, bulk=False, key=b'"k"'):
    text = b'{"account":"acme","function":"f","key":%b,"id":"%d"}' % (key, id)
    producer.publish([parse_event(text)], bulk)


def started(rig):
    rig.wait(1)
    return [int(each.id) for each in rig.drain()]


def test_two_producers_take_turns_on_two_lanes(rig):
    producers = rig.publisher, rig.backend.publisher()
    for id in range(6):
        send(producers[id % 2], id, bulk=bool(id % 2))
    assert started(rig) == list(range(6))


@pytest.mark.parametrize("stale", ["trusted", "unconfirmed"])
def test_two_producers_take_turns_on_an_old_route_and_a_new_one(rig, stale, monkeypatch):
    rig.move("pro")
    producers = rig.publisher, rig.backend.publisher()
    if stale == "unconfirmed":
        send(producers[1], -1)
        rig.advance(2 * REDIS_TTL_SECONDS)
        monkeypatch.setattr(producers[0]._router, "_refresh", lambda *_: None)
    for id in range(6):
        send(producers[id % 2], id)
    assert started(rig)[-6:] == list(range(6))


def test_an_erase_lies_between_its_neighbours(rig):
    for bulk in (False, True):
        rig.publish({"account": "acme", "function": "f", "id": "0"}, bulk=bulk)
        rig.publish({"type": "erase", "account": "acme"}, bulk=not bulk)
        rig.publish({"account": "acme", "function": "f", "id": "1"}, bulk=bulk)
        rig.finish()
        assert started(rig) == [1]


def test_no_other_publish_waits(rig):
    def waited(**options):
        before_ms = rig.clock.now_ms()
        send(rig.publisher, 0, **options)
        return rig.clock.now_ms() - before_ms

    assert (waited(), waited(bulk=True, key=b"null")) == (0, 0)
    rig.move("pro")
    rig.advance(LOCAL_TTL_MS / 1000)
    assert (waited(), waited(key=b"null")) == (2, 0)
    rig.advance(2 * REDIS_TTL_SECONDS)
    assert waited() == 0


def test_a_keyed_publish_does_not_wait_for_a_moved_account_that_shares_its_write(rig):
    rig.move("pro")
    rig.advance(LOCAL_TTL_MS / 1000)
    texts = b'{"account":"acme","function":"f"}', b'{"account":"b","function":"f","key":"k"}'
    calls = [rig.publisher._prepare([parse_event(text)], False) for text in texts]
    before_ms = rig.clock.now_ms()
    assert (rig.publisher._write("events", calls), rig.clock.now_ms()) == ({}, before_ms)
