"""The calls for steps, as the manual gives them to another language, and its mistakes."""

import json

import pytest

from tests.project.test_docs import ROOT, samples
from tests.support.running_service import serving, until

LAST = {"state": "waiting", "started_at": "2030-01-01T00:00:00Z", "at": "2030-01-01T00:00:00Z"}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("steps")) as site:
        yield site


@pytest.fixture
def send(site, request):
    function = request.node.name
    site.enqueue("acme", function, "r")
    (lease,) = site.lease(function, workflows=[function])

    def send(**result):
        other = {"token": "none", "outcome": "release"}  # or an invalid one would be a 400
        body = {"results": [result | {"token": lease["token"]}, other]}
        return site.post("/v1/results", body).json()["results"][0]

    send.explain = lambda: site.item("acme", function, "r")
    return send


def test_the_manuals_request_is_stored_once(send):
    (text,) = samples(ROOT / "docs/workflows.md", "json")
    (result,) = json.loads(text)["results"]
    first, again = send(**result)["steps"], send(**result)["steps"]
    assert [(each["name"], each["state"]) for each in first["entries"]] == [
        ("fetch", "done"),
        ("cool-off", "waiting"),
    ]
    assert (again["entries"], again["behind"]) == (first["entries"], True)
    waits = [{"name": "cool-off", "kind": "sleep", "last": first["entries"][1]}]
    assert send(outcome="park", cursor=first["cursor"], steps=waits) == {"status": "ok"}
    until(lambda: send.explain()["reason"] == "sleeping")


@pytest.mark.parametrize("at", ["0001-01-01T00:00:00Z", "9999-12-31T23:59:59.999999Z"])
def test_a_sleep_may_end_at_any_time(send, at):
    steps = send(outcome="step", steps=[{"name": "a", "kind": "sleep", "at": at}])["steps"]
    waits = [{"name": "a", "kind": "sleep", "last": steps["entries"][0]}]
    assert send(outcome="park", cursor=steps["cursor"], steps=waits) == {"status": "ok"}
    assert send.explain()["steps"][0]["state"] == ("waiting" if "9999" in at else "completed")


@pytest.mark.parametrize(
    ("kind", "fields", "complaint"),
    [
        ("step", {}, "needs `held`"),
        ("step", {"held": 1, "value": "x" * 600_000}, "the limit is 524288"),
        ("sleep", {}, "needs `delay` or `at`"),
        ("map", {"function": "f"}, "need `function` and `size`"),
        ("map", {"last": {"size": 1, "created": 2, "function": "f"}}, "`last`"),
        ("map", {"last": {"size": 10**9, "created": 1, "function": "f"}}, "`last`"),
        ("map", {"last": {"size": 1, "created": 1}}, "`last`"),
        ("map", {"last": {"started_at": "1900-01-01T00:00:00Z"}}, "`last`"),
        ("map", {"last": {"name": "other"}}, "`last`"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_wrong_change_is_invalid_and_stores_nothing(send, kind, fields, complaint):
    named = {"name": "a", "kind": kind}
    last = {"last": named | LAST | fields["last"]} if "last" in fields else {}
    status = send(outcome="step", steps=[named | fields | last])
    assert status["status"] == "invalid" and complaint in status["error"]
    assert send.explain()["steps"] == []


def test_a_cursor_that_no_reply_gave(send):
    send(outcome="step", steps=[{"name": "é", "kind": "step", "held": 0}])
    assert send(outcome="step", cursor=10)["status"] == "invalid"
    assert send(outcome="step", cursor=10**6)["status"] == "lost"
