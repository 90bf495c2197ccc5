import threading
from datetime import UTC, datetime, timedelta

import pytest

from fairlane.executor.client import LeaseClient
from fairlane.runtime.service_client import ServiceClient
from fairlane.schemas import errors
from fairlane.schemas.config import Secret, ServerConfig
from tests.support.scripted_service import ScriptedService, error_reply


@pytest.fixture
def service():
    with ScriptedService() as service:
        yield service


@pytest.fixture
def client(service):
    with LeaseClient(url=service.url) as client:
        yield client


@pytest.mark.parametrize(
    ("reply", "kind", "words"),
    [
        (error_reply(400, "invalid", "why"), errors.InvalidInput, "why"),
        (error_reply(403, "denied", "why"), errors.Denied, "why"),
        (error_reply(404, "not_found", "why"), errors.NotFound, "why"),
        (error_reply(409, "refused", "why"), errors.Refused, "why"),
        (error_reply(503, "unavailable", "why"), errors.Unavailable, "why"),
        (error_reply(500, "newer", "why"), errors.Unavailable, "why"),
        (error_reply(418, "newer", "why"), errors.FairlaneError, "why"),
        ((502, "<html>"), errors.Unavailable, "HTTP 502"),
        ((307, ""), errors.FairlaneError, "HTTP 307"),
        ((200, "<html>"), errors.FairlaneError, "server.url"),
        ("hang up", errors.Unavailable, r"no answer from http://127.0.0.1:\d+ .*fairlane serve"),
    ],
)
def test_an_error_reply_is_raised_after_one_request(service, client, reply, kind, words):
    service.intercept = lambda path, body: reply
    with pytest.raises(kind, match=words) as raised:
        client.lease("e")
    assert raised.type is kind
    assert len(service.headers) == 1


def test_a_silent_service_times_out(service):
    over = threading.Event()
    service.intercept = lambda path, body: over.wait(20) and "hang up"
    with pytest.raises(errors.Unavailable, match="timed out"):
        ServiceClient(ServerConfig(url=service.url)).call("POST", "/", b"{}", timeout=0.05)
    over.set()


def test_the_given_token_wins_over_the_environment(service, monkeypatch):
    monkeypatch.setenv("FAIRLANE_TOKEN", "ambient")
    LeaseClient(service.config).lease("e")
    LeaseClient(service.config, token="given").lease("e")
    assert [each["Authorization"] for each in service.headers] == ["Bearer ambient", "Bearer given"]


def test_a_malformed_token_is_not_quoted():
    with pytest.raises(errors.ConfigError) as raised:
        ServiceClient(ServerConfig(token=Secret("hunter2\n")))
    assert "hunter2" not in str(raised.value)


def test_every_call_over_one_connection(service, client):
    service.offer("a", data='{"n": 123456789012345678901234567890}')
    (item,) = client.lease(
        "e", max=5, wait=1, ttl=timedelta(minutes=1), functions=("f",), shards=["pro-0"]
    )
    assert service.requests == [
        {"executor": "e", "max": 5, "wait": 1, "ttl": 60, "functions": ["f"], "shards": ["pro-0"]}
    ]
    assert (item.account, item.env, item.function, item.id) == ("acme", "default", "f", "a")
    assert item.data == {"n": 123456789012345678901234567890}
    assert item.due_at == datetime(2030, 1, 1, tzinfo=UTC)
    assert client.complete(item)
    assert client.fail(item, KeyError("k"), delay=timedelta(seconds=2), fatal=True)
    assert client.snooze(item, 3)
    assert client.release(item)
    assert client.extend(item, 9)
    assert service.results == [
        {"token": "a", "outcome": "complete"},
        {"token": "a", "outcome": "fail", "error": "KeyError: 'k'", "delay": 2, "fatal": True},
        {"token": "a", "outcome": "snooze", "delay": 3},
        {"token": "a", "outcome": "release"},
        {"token": "a", "outcome": "extend", "ttl": 9},
    ]
    assert len(service.peers) == 1


def test_statuses_reach_the_caller(service, client):
    service.offer("ok", "lost", "retry")
    service.status = lambda result: {"status": result["token"], "cancelled": True}
    ok, lost, retry = client.lease("e", max=3)
    assert client.extend(ok) and ok.cancelled
    assert not client.complete(lost)
    with pytest.raises(errors.Unavailable):
        client.complete(retry)
    tokens = ["ok", "lost", "retry"] * 2000
    replies = client.report({"token": token, "outcome": "complete"} for token in tokens)
    assert [reply.status for reply in replies] == tokens


def test_an_unreadable_payload_fails_its_own_item(service, client):
    service.offer("bad", data="1e999")
    service.offer("good")
    assert [item.id for item in client.lease("e", max=2)] == ["good"]
    assert service.outcomes() == {"bad": "fail"}


@pytest.mark.parametrize("wrong", [{"max": 0}, {"wait": 61}, {"ttl": 0}, {"functions": "f"}])
def test_a_wrong_argument_is_named_and_not_sent(service, client, wrong):
    with pytest.raises(errors.InvalidInput, match=next(iter(wrong))):
        client.lease("e", **wrong)
    assert not service.headers
