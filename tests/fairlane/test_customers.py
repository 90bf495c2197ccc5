"""A customer's token reaches its own account, and learns nothing of any other."""

import asyncio
import json
import time
from base64 import urlsafe_b64decode
from concurrent.futures import ThreadPoolExecutor
from typing import get_args

import jwt
import msgspec
import pytest

from fairlane import Admin, Executor, Unavailable
from fairlane._http import customers
from fairlane._http.routes import ROUTES
from fairlane._operations import Operations
from fairlane._operations.paging import write_cursor
from fairlane.dequeue.views import search
from fairlane.fdb_layer import layout
from fairlane.schemas.events import Event
from tests.fairlane.test_forwarding import another
from tests.support.running_service import error_of, serving, until

KEY, ORIGIN = "k" * 64, "https://app.example.com"
SERVER = {"signing_key": KEY, "origins": [ORIGIN]}
# Every name and value of the other accounts, and of the installation, holds this.
SECRET = "unseen"
OTHERS = [f"{SECRET}-{number}" for number in range(6)]


def bearer(token, **more):
    return {"Authorization": f"Bearer {token}"} | more


def token_of(site, account="acme", **options):
    with Admin(site.config) as admin:
        return admin.token(account, **{"ttl": 600} | options)


def publish(site, token, *events, **body):
    return site.post("/v1/events", {"events": events} | body, bearer(token))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("customers")
    with serving(folder, server=SERVER) as site, Admin(site.config) as admin:
        admin.set_defaults(tier="free", function="shared", total_concurrency=1)
        for account in ["acme", *OTHERS]:
            id = "1" if account == "acme" else SECRET
            for each in (id, f"{id}b"):
                admin.schedule(account, "f", id, id=each, cron="0 0 1 1 *")
                site.enqueue(account, "f", each, data=id, group={"id": each, "size": 1, "index": 0})
        until(lambda: len(admin.schedules().schedules) == 14)
        until(lambda: admin.defaults().defaults)
        site.enqueue(OTHERS[0], "shared", SECRET)
        assert site.lease("shared", executor=SECRET, ttl=600)
        site.enqueue("acme", "shared", "1")
        until(lambda: site.lease("f", executor=SECRET, ttl=600, max=100))
        yield site


def ask(site, route, headers, account, **more):
    """Calls a route with each name that it takes, so that a new route needs no change here."""
    id = "1" if account in ("acme", None) else SECRET
    values = {"account": account, "function": "f", "id": id, "file": "index.html"}
    values |= {"start": "2020-01-01T00:00:00Z", "end": "2100-01-01T00:00:00Z"}
    if route.method == "POST":
        event = {name: values[name] for name in ("account", "function", "id")}
        return site.post(route.path, {"events": [event]}, headers)
    known = route.operation.parameters if route.operation else {}
    query = {
        name: value
        for name, value in values.items()
        if name in known and f"{{{name}}}" not in route.path
        if name == "account" or known[name].default is msgspec.NODEFAULT
    }
    query = {name: value for name, value in (query | more).items() if value is not None}
    return site.get(route.path.format(**values), headers, **query)


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.name)
def test_no_route_tells_of_another_account(site, route):
    headers = bearer(token_of(site, publish=["f"]))
    own, other, absent = (ask(site, route, headers, x) for x in ("acme", OTHERS[0], "nobody"))
    replies = [own, other, absent, ask(site, route, headers, None)]
    if route.token is None:
        assert own.status == other.status == absent.status == 200
    else:
        assert (other.status, other.data) == (403, absent.data)
        assert own.status == (route.status if route.customers else 403), own.data
    if route.customers and route.operation and "after" in route.operation.parameters:
        # An operator's cursors, from before and after its own rows, and ones that are made up.
        cursors = [ask(site, route, {}, x, limit=1).json()["next"] for x in OTHERS]
        assert all(cursors)
        cursors += [write_cursor(each) for each in (b"\0", b"\xff", (0, b"\0"), (0, b"\xff"))]
        replies += [ask(site, route, headers, None, after=each) for each in cursors]
    for reply in replies:
        assert SECRET.encode() not in reply.data and reply.status < 500


def test_customers_have_only_these_routes():
    assert {route.path for route in ROUTES if route.customers} == {
        *("/v1/events", "/v1/items", "/v1/account/items", "/v1/items/data"),
        *("/v1/groups", "/v1/schedules", "/v1/search", "/v1/usage"),
    }


@pytest.mark.parametrize("path", ["/v1/search", "/v1/account/items"])
def test_a_page_that_ends_early_has_no_other_accounts_digest_in_its_cursor(site, monkeypatch, path):
    for account in OTHERS:  # ended items share rows of the index, and those of one round a time
        site.enqueue(account, "ended", path)
    leases = site.lease("ended", max=len(OTHERS))
    site.post(
        "/v1/results", {"results": [{"token": x["token"], "outcome": "complete"} for x in leases]}
    )
    for account in OTHERS:
        headers = bearer(token_of(site, account))
        whole = [(x["function"], x["id"]) for x in site.get(path, headers).json()["items"]]
        others = [layout.account_id(each) for each in ["acme", *OTHERS] if each != account]
        found, after = [], {}
        with monkeypatch.context() as patch:
            patch.setattr(search, "MOST_COST", 0)
            while True:
                page = site.get(path, headers, **after, limit=1).json()
                found += [(x["function"], x["id"]) for x in page["items"]]
                if page["next"] is None:
                    break
                after = {"after": page["next"]}
                assert not any(x in urlsafe_b64decode(page["next"] + "==") for x in others)
        assert found == whole and whole


def test_usage_is_its_own(site):
    for account in ("acme", OTHERS[0]):
        site.enqueue(account, "billed", "1")
        (lease,) = site.lease("billed")
        site.post("/v1/results", {"results": [{"token": lease["token"], "outcome": "complete"}]})

    def billed(headers):
        reply = site.get("/v1/usage", headers, start="1d", end="2100-01-01", by="account,function")
        return [x["account"] for x in reply.json()["rows"] if x["function"] == "billed"]

    until(lambda: len(billed({})) == 2)
    assert billed(bearer(token_of(site))) == ["acme"]


def test_a_limit_that_accounts_share_is_only_a_turn(site):
    assert site.item("acme", "shared", "1")["level"] == "total"
    told = site.get("/v1/items", bearer(token_of(site)), function="shared", id="1").json()
    assert (told["reason"], told["message"]) == ("turn", "It is queued (turn).")
    assert (told["level"], told["limit"], told["source"], told["holders"]) == (None, None, None, [])


def test_an_expired_lease_names_no_executor(site):
    site.enqueue("acme", "dropped", "1")
    site.lease("dropped", executor=SECRET, ttl=0.01)
    until(lambda: SECRET in (site.item("acme", "dropped", "1")["error"] or ""))
    reply = site.get("/v1/items", bearer(token_of(site)), function="dropped", id="1")
    assert reply.json()["history"] and SECRET.encode() not in reply.data


def test_nor_does_a_parent_that_quotes_the_expiry(site):
    site.enqueue("acme", "quoting", "1")
    [lease] = site.lease("quoting")
    error = f"ItemFailed: child 0: lease expired (expiry 1): executor `{SECRET}` stopped or froze"
    result = {"token": lease["token"], "outcome": "fail", "fatal": True, "error": error}
    assert site.post("/v1/results", {"results": [result]}).status == 200
    told = site.get("/v1/items", bearer(token_of(site)), function="quoting", id="1").json()
    assert told["error"] == told["history"][0]["error"] == "ItemFailed: child 0: lease expired"


def test_a_search_cannot_try_the_names_of_executors(site):
    assert site.get("/v1/search", bearer(token_of(site)), executor=SECRET).status == 403


def test_an_outage_names_no_server(site, monkeypatch):
    def fail(*_, **__):
        raise Unavailable(f"{SECRET} did not answer")

    monkeypatch.setattr(Operations, "schedules", fail)
    status, _, message = error_of(site.get("/v1/schedules", bearer(token_of(site))))
    assert status == 503 and SECRET not in message


def signed(key=KEY, algorithm="HS256", **changes):
    now = int(time.time())
    claims = {"sub": "acme", "aud": "fairlane:fairlane", "iat": now, "exp": now + 600} | changes
    return jwt.encode({x: y for x, y in claims.items() if y is not None}, key, algorithm)


def test_only_a_whole_and_current_token_is_taken(site):
    assert site.get("/v1/schedules", bearer(signed())).status == 200
    head, _, signature = signed().split(".")
    bad = {
        "expired": token_of(site, ttl=0.000_001),
        "altered": f"{head}.{signed(sub=OTHERS[0]).split('.')[1]}.{signature}",
        "unsigned": signed(None, "none"),
        "cut": signed().rpartition(".")[0] + ".",
        "another key": signed("x" * 64),
        "another algorithm": signed(algorithm="HS512"),
        "another installation": signed(aud="fairlane:staging"),
        "from the future": signed(iat=int(time.time()) + 60),
        "for ever": signed(exp=None),
        "undated": signed(iat=None),
        "for nobody": signed(sub=""),
        "one function as text": signed(publish="f"),
        "no token at all": "é",
    }
    statuses = {name: site.get("/v1/schedules", bearer(each)).status for name, each in bad.items()}
    assert statuses == dict.fromkeys(bad, 401)


def test_a_token_ends_with_an_erase_and_never_reads_the_next_owner(site):
    event = {"account": "reused", "function": "r", "id": "1"}
    site.enqueue(**event)
    old = token_of(site, "reused", publish=["r"])

    def read(token, **more):
        return site.get("/v1/items", bearer(token), **event, **more).status

    assert read(old) == 200
    with Admin(site.config) as admin, ThreadPoolExecutor() as pool:
        waiting = pool.submit(site.get, "/v1/items", bearer(old), **event | {"id": "2"}, wait=15)
        admin.erase("reused", wait=True, timeout=20)
        assert read(old) == publish(site, old, event).status == 401
        site.enqueue(**event)
        admin.cancel("reused", "r", "2")
        assert waiting.result().status == read(old) == 401
        assert read(token_of(site, "reused")) == 200
        admin.move("reused", "pro", wait=True, timeout=20)
        assert read(old) == 401


def test_it_enqueues_and_cancels_for_the_named_functions(site):
    token, event = token_of(site, publish=["p"]), {"account": "acme", "function": "p", "id": "1"}
    assert publish(site, token, event | {"data": 1, "key": "k", "delay": 60}).status == 202
    until(lambda: site.item(**event).get("reason") == "not_due")
    assert publish(site, token, event | {"type": "cancel"}).status == 202
    until(lambda: site.item(**event)["state"] == "cancelled")
    assert publish(site, token_of(site), event).status == 403
    staging = token_of(site, publish=["p"], env="staging")
    assert [publish(site, staging, event | x).status for x in ({"env": "staging"}, {})] == [
        202,
        403,
    ]


def test_it_signals_a_workflow_and_sees_its_steps_but_not_their_values(site):
    executor = Executor(site.config)
    token, run = token_of(site, publish=["w"]), {"account": "acme", "function": "w", "id": "1"}

    @executor.workflow("w", keep_result=True)
    async def approval(run):
        await run.step("log in", lambda: SECRET)
        return await run.receive("approved")

    def follow():
        def read(**more):
            return site.get("/v1/items", bearer(token), **run, **more)

        assert publish(site, token, run).status == 202
        until(lambda: read().json().get("reason") == "signal")
        steps = [(x["name"], x["state"]) for x in read().json()["steps"]]
        assert steps == [("log in", "completed"), ("approved", "waiting")]
        assert SECRET in json.dumps(site.item(**run)) and SECRET.encode() not in read().data
        signal = run | {"type": "signal", "name": "approved", "data": "yes", "signal_id": "s"}
        assert publish(site, token, signal).status == 202
        assert read(wait=15).json()["result"] == "yes"

    async def main():
        async with executor.running():
            await asyncio.to_thread(follow)

    asyncio.run(main())


@pytest.mark.parametrize(
    "change",
    [
        {"function": "f"},
        {"env": "another"},
        {"tier": "pro"},
        {"group": {"id": "1", "size": 1, "then": True}},
        {"max_attempts": 1000},
        {"priority": 5},
        {"at": "1999-01-01T00:00:00Z"},
        {"type": "cancel", "force": True},
        {"type": "cancel", "function": "f"},
        {"type": "schedule", "every": 1},
        {"type": "reschedule", "delay": 0},
        {"type": "redrive"},
        {"type": "signal", "name": "go", "function": "f"},
    ],
    ids=json.dumps,
)
def test_an_event_reaches_nothing_else(site, change):
    token, event = token_of(site, publish=["q"]), {"account": "acme", "function": "q", "id": "1"}
    before = site.get("/v1/activity").json()["published"]
    status, _, message = error_of(publish(site, token, event, event | change))
    assert status == 403 and message.startswith("events[1]")
    assert site.get("/v1/activity").json()["published"] == before


def test_the_fields_that_customers_may_set_exist():
    kinds = {kind.__struct_config__.tag: kind for kind in get_args(Event)}
    for tag in customers._EVENTS:
        assert set(customers._EVENTS[tag]) <= set(kinds[tag].__struct_fields__)


def test_a_request_is_small(site):
    token, event = token_of(site, publish=["q"]), {"account": "acme", "function": "q"}
    assert publish(site, token, *[event] * 101).status == 403
    assert publish(site, token, event, bulk=False).status == 403
    length = bearer(token, **{"Content-Length": str(2 << 20), "Connection": "close"})
    assert site.request("POST", "/v1/events", headers=length).status == 413


def test_one_accounts_calls_leave_room_for_the_others(site, monkeypatch):
    monkeypatch.setattr(customers, "_OPEN_CALLS", 2)
    headers, item = bearer(token_of(site, "busy")), {"function": "f", "id": "1"}
    with ThreadPoolExecutor() as pool, Admin(site.config) as admin:
        waits = [pool.submit(site.get, "/v1/items", headers, **item, wait=15) for _ in range(3)]
        assert until(lambda: [x.result().status for x in waits if x.done()]) == [503]
        assert site.get("/v1/items", bearer(token_of(site)), **item).status == 200
        admin.cancel("busy", **item)
        assert sorted(x.result().status for x in waits) == [200, 200, 503]
    assert site.get("/v1/items", headers, **item).status == 200


def test_a_read_keeps_its_turn_after_its_caller_has_gone():
    async def main():
        crowd, started, release = customers.Crowd(), [], asyncio.Event()

        async def work():
            started.append(1)
            await release.wait()

        async def settle():
            for _ in range(5):
                await asyncio.sleep(0)

        calls = [asyncio.create_task(crowd.in_turn("a", work)) for _ in range(5)]
        await settle()
        calls[0].cancel()
        await settle()
        assert len(started) == 4
        release.set()
        await calls[4]

    asyncio.run(main())


@pytest.mark.parametrize("tokens", [{}, {"admin": ["root"]}], ids=["open", "with tokens"])
def test_only_listed_pages_call_and_only_as_customers(tmp_path, tokens):
    with serving(tmp_path, server=SERVER | {"tokens": tokens}) as site:
        token = token_of(site)

        def call(origin, token, method="GET", path="/v1/account/items"):
            headers = {"Origin": origin} | (bearer(token) if token else {})
            reply = site.request(method, path, headers=headers)
            return reply.status, reply.headers.get("Access-Control-Allow-Origin")

        assert call(ORIGIN, None, "OPTIONS") == (204, ORIGIN)
        assert call(ORIGIN, token) == (404, ORIGIN)  # it has no event yet
        assert call(ORIGIN, token + "x") == (401, ORIGIN)  # so that the page can get a new one
        assert call(ORIGIN, None)[0] == 403
        assert call(ORIGIN, "root")[0] == (403 if tokens else 401)
        assert call(ORIGIN, None, "OPTIONS", "/v1/accounts") == (405, None)
        assert call(ORIGIN, token, path="/metrics") == (403, None)
        assert call(f"{ORIGIN}.evil.example", None, "OPTIONS") == (405, None)
        assert call(f"{ORIGIN}.evil.example", token) == (403, None)


def test_a_service_that_owns_nothing_takes_it_too(site):
    token, event = token_of(site, publish=["s"]), {"account": "acme", "function": "s", "id": "1"}
    with another(site) as second:
        assert publish(second, token, event).status == 202
        (lease,) = second.lease("s")
        done = {"results": [{"token": lease["token"], "outcome": "complete", "result": 7}]}
        assert second.post("/v1/results", done, bearer(token)).status == 403
        assert second.post("/v1/results", done).status == 200
        assert second.get("/v1/items", bearer(token), **event, wait=10).json()["result"] == 7


def test_the_command_and_the_testing_kit_make_tokens(site, fairlane_queue):
    made = site.report("token", "acme", "--ttl", "10m", "--publish", "f")["token"]
    assert publish(site, made, {"account": "acme", "function": "f", "id": "1"}).status == 202
    with fairlane_queue.capturing():
        made = Admin().token("acme", ttl=60)
    assert jwt.decode(made, options={"verify_signature": False})["sub"] == "acme"
