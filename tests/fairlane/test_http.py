"""The HTTP routes, on a whole embedded service."""

import json
import socket
import threading
import tracemalloc
from concurrent.futures import Future, ThreadPoolExecutor
from urllib.parse import quote

import jsonschema
import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from fairlane import InvalidInput, Unavailable
from fairlane._http import handlers
from fairlane._http.bodies import decode_body
from fairlane._http.routes import ROUTES
from fairlane._operations import Operations
from fairlane._operations.definition import operations_of
from fairlane._services import running
from fairlane.ingest.log.embedded import EmbeddedLog
from fairlane.runtime.config import load_config
from fairlane.schemas.event_json import encode_event, parse_event
from fairlane.schemas.limits import MAX_REQUEST_BYTES, MAX_REQUEST_EVENTS
from tests.support.running_service import Site, error_of, serving, until


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("http")) as site:
        yield site


def test_an_item_goes_through_with_its_data_as_sent(site):
    data = b'{"big": 123456789012345678901234567890, "exact": 0.10}'
    body = b'{"events": [{"account": "acme", "function": "through", "data": %b}]}' % data
    reply = site.post("/v1/events", body, {"Content-Type": "application/x-www-form-urlencoded"})
    assert reply.status == 202
    (id,) = reply.json()["ids"]
    reply = site.post("/v1/leases", {"executor": "e1", "functions": ["through"], "wait": 5})
    assert data in reply.data
    (lease,) = reply.json()["leases"]
    assert (lease["id"], lease["attempt"]) == (id, 1)
    assert site.item("acme", "through", id)["state"] == "running"
    results = [{"token": token, "outcome": "complete"} for token in (lease["token"], "stale")]
    reply = site.post("/v1/results", {"results": results})
    assert reply.json() == {"results": [{"status": "ok"}, {"status": "lost"}]}
    assert site.item("acme", "through", id)["state"] == "completed"

    activity = site.get("/v1/activity").json()
    assert min(activity[name] for name in ("published", "applied", "leased", "completed")) >= 1
    assert activity["waits"]["counts"][-1] == activity["leased"]
    families = text_string_to_metric_families(site.get("/metrics").data.decode())
    samples = [sample for family in families for sample in family.samples]
    for name in ("leases_total", "wait_seconds_count", "results_total", "database_writes_total"):
        assert sum(each.value for each in samples if each.name == f"fairlane_{name}") >= 1
    assert sum(each.value for each in samples if each.name == "fairlane_accounts") >= 1
    assert not {"acme", "through"} & {value for each in samples for value in each.labels.values()}


@pytest.mark.parametrize("name", ["a/b", "..", "a%2Fb", "null", "é ?#&+\n", "<script>", "{x}"])
def test_an_account_may_have_any_name(site, name):
    site.enqueue(name, "named", "1")
    by_path = site.get("/v1/accounts/" + quote(name, safe="").replace(".", "%2E"))
    if name != "..":  # which clients take out of a path
        assert by_path.json()["account"] == name
    found = site.get("/v1/account", account=name).json()
    assert (found["account"], found["queued"], found["move"]) == (name, 1, None)
    assert site.get("/v1/accounts", search=name).json()["total"] >= 1


def test_assignments_follow_the_tier_of_a_new_account(site):
    def database(tier):
        reply = site.post("/v1/assignments", {"accounts": [{"account": "rich", "tier": tier}]})
        return reply.json()["assignments"][0]["database"]

    assert [database("pro"), database("free")] == ["pro", "pro"]


def test_one_bad_event_publishes_nothing(site):
    good = {"account": "careful", "function": "f", "id": "never"}
    for bad, words in (({"dealy": 1}, "`delay`"), ({"tier": "prro"}, "`pro`")):
        status, code, message = error_of(site.post("/v1/events", {"events": [good, good | bad]}))
        assert (status, code) == (400, "invalid")
        assert "events[1]" in message and words in message
    site.enqueue("careful", "f", "later")
    assert site.item("careful", "f", "never")["error"]["code"] == "not_found"


def test_a_failed_publish_carries_the_ids(site, monkeypatch):
    def send(self, entries):
        future = Future()
        future.set_exception(Unavailable("the log is down"))
        return future

    events = [{"account": "a", "function": "f"}, {"account": "a", "function": "f", "id": "mine"}]
    monkeypatch.setattr(EmbeddedLog, "send", send)
    reply = site.post("/v1/events", {"events": events})
    assert error_of(reply)[:2] == (503, "unavailable")
    assert [len(id) for id in reply.json()["ids"]] == [32, 4]


@pytest.mark.parametrize(
    ("method", "path", "status", "words"),
    [
        ("GET", "/v2/events", 404, "/openapi.json"),
        ("GET", "/v1/events", 405, "POST"),
        ("DELETE", "/v1/accounts/x", 405, "GET"),
        ("GET", "/v1/accounts/nobody", 404, "nobody"),
        ("GET", "/v1/items?account=a&function=f", 400, "`id`"),
        ("GET", "/v1/dead?acount=a", 400, "`account`"),
        ("GET", "/v1/dead?limit=0", 400, "`limit`"),
        ("GET", "/v1/dead?account=a&account=b", 400, "twice"),
        ("POST", "/v1/rebalance?apply=true", 400, "JSON body"),
        ("POST", "/v1/leases", 400, "`executor`"),
        ("GET", "/static/..%2Fapp.py", 404, "no such file"),
    ],
)
def test_errors_name_their_cause(site, method, path, status, words):
    found, _, message = error_of(site.request(method, path))
    assert found == status and words in message


def test_a_fault_shows_only_in_the_log(site, monkeypatch, caplog):
    monkeypatch.setattr(Operations, "moves", lambda self: {}["private"])
    status, code, message = error_of(site.get("/v1/moves"))
    assert (status, code) == (500, "internal")
    assert "private" not in message and "private" in caplog.text


def test_a_large_body_is_refused_before_it_is_sent(site):
    with socket.create_connection(site.address, timeout=5) as client:
        scope = "POST /v1/events HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
        client.sendall((scope % (MAX_REQUEST_BYTES + 1)).encode())
        assert client.recv(4096).startswith(b"HTTP/1.1 413")


def test_a_large_body_of_unknown_length_is_refused(site):
    chunks = (b" " * (1 << 20) for _ in range(33))
    assert error_of(site.request("POST", "/v1/events", body=chunks))[:2] == (413, "invalid")


@pytest.mark.parametrize("element", [b"0", b"{}"])
def test_millions_of_events_are_refused_without_being_built(element):
    body = b'{"events": [%b]}' % b",".join([element] * 2_000_000)
    tracemalloc.start()
    try:
        with pytest.raises(InvalidInput, match="events"):
            decode_body(body, handlers.EventsRequest, "events")
        assert tracemalloc.get_traced_memory()[1] < len(body)
    finally:
        tracemalloc.stop()


def test_the_limit_on_events_is_exact():
    def decode(count):
        body = b'{"events":[%b]}' % b",".join([b"{}"] * count)
        return decode_body(body, handlers.EventsRequest, "events")

    assert len(decode(MAX_REQUEST_EVENTS).events) == MAX_REQUEST_EVENTS
    with pytest.raises(InvalidInput, match="more than 100000 events"):
        decode(MAX_REQUEST_EVENTS + 1)


def test_the_long_poll_of_a_client_that_left_takes_nothing(site):
    body = json.dumps({"executor": "gone", "functions": ["left"], "wait": 30, "ttl": 600})
    with socket.create_connection(site.address) as client:
        client.sendall(f"POST /v1/leases HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n".encode())
        client.sendall(body.encode())
        site.get("/healthz")
    site.enqueue("acme", "left", "1")
    assert [lease["attempt"] for lease in site.lease("left")] == [1]


def test_leases_that_cannot_be_written_are_released(site, monkeypatch):
    site.enqueue("acme", "unwritten", "1")
    write = web.Response.write_eof

    async def break_once(self):
        monkeypatch.setattr(web.Response, "write_eof", write)
        raise ConnectionResetError

    monkeypatch.setattr(web.Response, "write_eof", break_once)
    (first,) = site.lease("unwritten", ttl=600)
    (second,) = site.lease("unwritten")
    assert second["attempt"] == 1 and second["token"] != first["token"]


def test_calls_stuck_on_a_database_hold_up_no_other_route(site, monkeypatch):
    stuck, freed = [], threading.Event()
    monkeypatch.setattr(Operations, "moves", lambda self: (stuck.append(1), freed.wait(20)))
    with ThreadPoolExecutor(handlers._THREADS + 5) as pool:
        calls = [pool.submit(site.get, "/v1/moves") for _ in range(handlers._THREADS + 5)]
        until(lambda: len(stuck) == handlers._THREADS)
        site.enqueue("acme", "unstuck", "1")
        assert len(site.lease("unstuck")) == 1 and site.get("/readyz").status == 200
        assert not any(call.done() for call in calls)
        freed.set()


def test_a_service_answers_only_for_its_roles(tmp_path):
    site = Site(tmp_path)
    with running(load_config(site.config), roles=["metadata"]):
        assert site.post("/v1/assignments", {"accounts": []}).status == 200
        assert site.get("/readyz").json()["ready"] is True
        assert site.get("/metrics").status == 200
        assert "--role dequeue" in error_of(site.post("/v1/leases", {"executor": "e"}))[2]
        assert "--role admin" in error_of(site.get("/v1/status"))[2]


def test_the_dashboard_is_served_under_a_strict_policy(site, tmp_path, monkeypatch):
    (tmp_path / "index.html").write_text("<p>")
    (tmp_path / "app.js").write_text("0")
    monkeypatch.setattr(handlers, "_STATIC", tmp_path)
    page, script = site.get("/"), site.get("/static/app.js")
    assert (page.data, page.headers["Content-Type"]) == (b"<p>", "text/html")
    assert "javascript" in script.headers["Content-Type"]
    policy = page.headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy


def test_every_operation_has_a_route():
    served = {route.operation.name for route in ROUTES if route.operation}
    assert served == {name for name in dir(Operations) if not name.startswith("_")}


def test_the_openapi_document_matches_the_service(site):
    document = site.get("/openapi.json").json()
    site.enqueue("documented", "f", "1", key="k")
    values = {"account": "documented", "function": "f", "id": "1"}
    bodies = {
        "publish": {"events": [values, values | {"type": "cancel", "id": "2"}]},
        "assign": {"accounts": [{"account": "documented"}]},
        "lease": {"executor": "e", "functions": ["f"]},
        "waiting": {"executor": "e"},
        "report": {"results": [{"token": "t", "outcome": "complete"}]},
        "check": {},
        "rebalance": {"window": 0.01},
    }
    site.enqueue("documented", "member", "1", group={"id": "1", "size": 1, "index": 0})
    for action in ("redrive", "discard"):
        site.enqueue(action, action, "1")
        result = {"token": site.lease(action)[0]["token"], "outcome": "fail", "error": "boom"}
        site.post("/v1/results", {"results": [result | {"fatal": True}]})
        group = site.get("/v1/dead/groups", account=action).json()["matching"]
        bodies[f"{action}_dead"] = {"seen": group["seen"]}

    def validate(value, content):
        schema = content["application/json"]["schema"] | {"components": document["components"]}
        jsonschema.Draft202012Validator(schema).validate(value)

    assert list(document["paths"]) == [route.path for route in ROUTES]
    for path, methods in document["paths"].items():
        ((method, operation),) = methods.items()
        status, response = next(iter(operation["responses"].items()))
        if "application/json" not in response["content"]:
            continue
        if method == "post":
            validate(body := bodies[operation["operationId"]], operation["requestBody"]["content"])
            reply = site.post(path, body)
        else:
            needed = [p["name"] for p in operation["parameters"] if p["required"]]
            known = values | {"start": "1d", "end": "0s"}
            query = {name: known[name] for name in needed if f"{{{name}}}" not in path}
            reply = site.get(path.format(**values), **query)
        assert reply.status == int(status), (path, reply.data)
        validate(reply.json(), response["content"])
        validate(site.request("PUT", path).json(), operation["responses"]["default"]["content"])


_TEXT = st.text(st.characters(), max_size=6) | st.sampled_from(
    ["", "f", "free", "pro-1", "complete", "fail", "extend", "2030-01-01T00:00:00Z", "é" * 200]
)
_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | _TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_TEXT, inner, max_size=2),
    max_leaves=4,
)


def _objects(fields, **good):
    """A valid object with up to two fields spoilt, so that many get past the first check."""
    changes = st.dictionaries(st.sampled_from([*fields.split(), *good]), _TEXT | _JSON, max_size=2)
    return changes.map(lambda changed: good | changed)


_ITEM = {"account": "fuzz", "function": "f", "id": "1"}
_EVENTS = st.one_of(
    _objects("v type env data key at delay max_attempts tier", **_ITEM),
    _objects("at delay", type="reschedule", delay=1, **_ITEM),
    _objects("death", type="redrive", **_ITEM),
    _objects("env function key throttle backoff paused", type="configure", account="z", weight=1),
    _objects("force", type="move", account="fuzz", to="free"),
)
_RESULTS = _objects("error delay fatal ttl", token="t", outcome="fail")
_POSTS = st.one_of(
    st.tuples(st.just("events"), st.fixed_dictionaries({"events": st.lists(_EVENTS, max_size=2)})),
    st.tuples(st.just("leases"), _objects("max ttl functions envs shards", executor="e")),
    st.tuples(st.just("results"), _RESULTS.map(lambda result: {"results": [result]})),
    st.tuples(
        st.just("assignments"), _objects("tier", account="q").map(lambda q: {"accounts": [q]})
    ),
    st.tuples(st.sampled_from(["events", "leases", "results", "check"]), _JSON | st.binary()),
)


@settings(max_examples=300)
@given(_EVENTS.map(lambda event: json.dumps(event).encode()), st.data())
def test_the_parser_gives_an_event_or_a_clear_error(text, data):
    place = data.draw(st.integers(0, len(text)))
    for candidate in (text, text[:place] + data.draw(st.binary(max_size=2)) + text[place + 1 :]):
        try:
            event = parse_event(candidate)
        except InvalidInput as error:
            assert 0 < len(str(error)) < 1000
        else:
            assert parse_event(encode_event(event)) == event


def test_no_post_causes_a_5xx_or_stalls_a_partition(site):
    @settings(max_examples=300)
    @given(_POSTS)
    def post(call):
        reply = site.post(f"/v1/{call[0]}", call[1])
        assert reply.status < 300 or error_of(reply)[0] == 400

    post()
    until(
        lambda: not any(any(d["lag"].values()) for d in site.get("/v1/status").json()["databases"])
    )


@settings(max_examples=300)
@given(st.sampled_from([x for x in operations_of(Operations) if x.method == "GET"]), st.data())
def test_no_get_causes_a_5xx(site, call, data):
    fields = call.arguments.__struct_fields__
    good = {name: _ITEM[name] for name in fields if name in _ITEM}
    changes = st.dictionaries(st.sampled_from([*fields, "other"]), _TEXT | st.binary(), max_size=2)
    values = (good | data.draw(changes)).items()
    query = "&".join(f"{name}={quote(value, errors=_errors(value))}" for name, value in values)
    reply = site.request("GET", f"{call.path}?{query}")
    assert reply.status == 200 or error_of(reply)[0] in (400, 404)


def _errors(value):
    return "surrogatepass" if isinstance(value, str) else None
