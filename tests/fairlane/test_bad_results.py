"""Each result of a request stands alone."""

import json

import pytest

from fairlane import InvalidInput, LeaseClient
from tests.support.running_service import error_of, serving, until

FIRST_HALF, SECOND_HALF, WHOLE = "\ud83d", "\ude00", "\N{GRINNING FACE}"
MARK = "\N{REPLACEMENT CHARACTER}"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("results")) as site:
        yield site


@pytest.fixture
def three(site, request):
    """The tokens of three running items, and a way to read each."""
    function, leases = request.node.name[-100:], {}
    events = [{"account": "acme", "function": function, "id": id} for id in "abc"]
    assert site.post("/v1/events", {"events": events}).status == 202
    until(
        lambda: leases.update({x["id"]: x for x in site.lease(function, max=3)}) or len(leases) == 3
    )
    return [leases[id]["token"] for id in "abc"], lambda id: site.item("acme", function, id)


def between_good_ones(tokens, middle):
    first, last = ({"token": token, "outcome": "complete"} for token in tokens[::2])
    return [first, {"token": tokens[1]} | middle if isinstance(middle, dict) else middle, last]


@pytest.mark.parametrize(
    ("sent", "kept"),
    [
        (f"cut {FIRST_HALF}", f"cut {MARK}"),
        (f"{SECOND_HALF} cut", f"{MARK} cut"),
        (f"{FIRST_HALF}{WHOLE}{SECOND_HALF}", f"{MARK}{WHOLE}{MARK}"),
        (rf"\ud83d \{FIRST_HALF}", rf"\ud83d \{MARK}"),
        ("cut BYTES", f"cut {MARK}"),
    ],
    ids=["end", "start", "beside a pair", "backslashes", "utf-8"],
)
def test_text_that_was_cut_inside_a_character_is_repaired(site, three, sent, kept):
    tokens, item = three
    failure = {"outcome": "fail", "error": sent, "progress": [sent], "fatal": True}
    results = between_good_ones(tokens, failure)
    results[0]["result"] = kept if "BYTES" in sent else sent
    results[2] |= {"outcome": "extend", "progress": sent}
    body = json.dumps({"results": results}).encode().replace(b"BYTES", WHOLE.encode()[:2])
    assert [each["status"] for each in site.post("/v1/results", body).json()["results"]] == [
        "ok"
    ] * 3
    assert (item("a")["result"], item("b")["error"], item("c")["progress"]) == (kept, kept, kept)


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ({"outcome": "done"}, "outcome"),
        ({"outcome": "fail", "eror": "x"}, "`error`"),
        ({"outcome": "fail", "error": {"code": 1}}, "`error`"),
        ({"outcome": "snooze", "delay": -1}, "`delay`"),
        ({"outcome": "extend", "ttl": 0}, "`ttl`"),
        ({"outcome": "extend", "progress": "x" * 5000}, "`progress` is 5002 bytes"),
        (None, "object"),
    ],
    ids=range(7),
)
def test_an_invalid_result_costs_the_others_nothing(site, three, bad, words):
    tokens, item = three
    results = between_good_ones(tokens, bad)
    first, middle, last = site.post("/v1/results", {"results": results}).json()["results"]
    assert (first, middle["status"], last) == ({"status": "ok"}, "invalid", {"status": "ok"})
    assert words in middle["error"]
    assert [item(id)["state"] for id in "abc"] == ["completed", "running", "completed"]
    status, _, message = error_of(site.post("/v1/results", {"results": [results[1]]}))
    assert status == 400 and words in message


def test_the_lease_client_treats_results_as_the_service_does(site, three):
    tokens, item = three
    results = between_good_ones(tokens, {"outcome": "extend", "progress": {1}})
    results[0]["result_error"] = f"cut {FIRST_HALF}"
    with LeaseClient(url=site.url) as client:
        replies = client.report(results)
        with pytest.raises(InvalidInput, match="progress"):
            client.report(results[1:2])
    assert [reply.status for reply in replies] == ["ok", "invalid", "ok"]
    assert "progress" in replies[1].error
    assert [item(id)["state"] for id in "abc"] == ["completed", "running", "completed"]
