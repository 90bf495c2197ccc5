"""A service takes any lease request or result, whichever service owns the database."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from copy import copy

import pytest

from fairlane._http import peers
from fairlane._services import ROLES, running, running_dev
from fairlane.runtime.addresses import Address
from fairlane.runtime.config import load_config
from tests.servers import Certificates, free_port
from tests.support.running_service import Site, error_of, until

FREE, PRO = ["free-0", "free-1", "free-2", "free-3"], ["pro-0", "pro-1"]


@contextmanager
def another(site, host="127.0.0.1", **options):
    """Yields the site as it is reached through a further service."""
    other, config = copy(site), load_config(site.config)
    other.address = Address(host, free_port())
    other.url = f"{site.url.partition(':')[0]}://{other.address}"
    with running(config, roles=ROLES, listen=other.address, **options):
        yield other


def owners(site):
    checks = site.report("doctor")
    checks = checks["checks"] if isinstance(checks, dict) else checks
    return [x["message"].rpartition(" ")[2] for x in checks if x["message"].startswith("owned")]


def complete(site, leases):
    results = [{"token": lease["token"], "outcome": "complete"} for lease in leases]
    return [x["status"] for x in site.post("/v1/results", {"results": results}).json()["results"]]


def polling(site, executor):
    return any(x["executor"] == executor for x in site.get("/v1/executors").json()["executors"])


@pytest.fixture(scope="module", params=["standby", "spread"])
def pair(request, tmp_path_factory):
    """Two services. The second owns nothing, or only `pro`."""
    first, spread = Site(tmp_path_factory.mktemp("pair")), request.param == "spread"
    config = load_config(first.config)
    with running(config, roles=ROLES, databases=config.databases, shards=FREE if spread else ()):
        until(lambda: len(owners(first)) == 2 - spread)
        with another(first, shards=PRO if spread else ()) as second:
            until(lambda: owners(first) == [first.url, second.url if spread else first.url])
            yield first, second


def test_one_request_is_served_from_every_database_and_results_go_anywhere(pair):
    for site, other in (pair, pair[::-1]):
        name = f"every-{site.address[1]}"
        for account, tier in (("a", "free"), ("b", "pro")):
            for id in "123":
                site.enqueue(account, name, id, tier=tier, data={"n": 1.5})
        until(
            lambda: (
                not any(
                    any(x["lag"].values()) for x in pair[0].get("/v1/status").json()["databases"]
                )
            )
        )
        own = site.lease(name, shards=PRO)
        leases = site.lease(name, max=4)
        assert [lease["account"] for lease in own] == ["b"]
        assert {lease["account"] for lease in leases} == {"a", "b"}
        leases += own + site.lease(name, max=9, wait=0)
        assert [lease["data"] for lease in leases] == [{"n": 1.5}] * 6
        assert complete(other, leases[:3]) == ["ok"] * 3
        assert complete(site, [{"token": "junk"}, *leases[3:]]) == ["lost", "ok", "ok", "ok"]


def test_a_long_poll_is_listed_and_woken(pair):
    first, second = pair
    with ThreadPoolExecutor() as pool:
        poll = pool.submit(second.lease, "later", executor="patient", wait=19)
        until(lambda: polling(first, "patient"))
        first.enqueue("a", "later", "1", tier="free")
        assert [lease["id"] for lease in poll.result()] == ["1"]


def test_a_poll_whose_caller_has_gone_takes_nothing(pair):
    first, second = pair
    body = json.dumps({"executor": "gone", "functions": ["left"], "wait": 50, "ttl": 600})
    head = f"POST /v1/leases HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(second.address) as caller:
        caller.sendall((head + body).encode())
        until(lambda: polling(first, "gone"))
    first.enqueue("a", "left", "1", tier="free")
    assert [(lease["id"], lease["attempt"]) for lease in first.lease("left")] == [("1", 1)]


def test_a_request_that_was_meant_for_another_process_goes_no_further(pair):
    reply = pair[1].post("/v1/leases", {"executor": "e"}, {peers.FORWARDED: "0" * 16})
    assert error_of(reply)[:2] == (503, "unavailable")


def test_a_poll_outlasts_its_owner(tmp_path):
    first = Site(tmp_path)
    with ExitStack() as owner, ThreadPoolExecutor() as pool:
        owner.enter_context(running_dev(first.config))
        first.enqueue("a", "f", "1")
        first.enqueue("a", "f", "2")
        assert first.run("configure", "a", "--concurrency", 1).exit_code == 0
        until(lambda: first.get("/v1/accounts/a").json()["settings"].get("concurrency") == 1)
        with another(first) as second:
            held = second.lease("f")
            poll = pool.submit(second.lease, "f", executor="patient", wait=19)
            until(lambda: polling(first, "patient"))
            owner.close()
            assert until(lambda: complete(second, held) == ["ok"])
            assert [lease["id"] for lease in held + poll.result()] == ["1", "2"]


def test_the_owner_is_checked_by_the_urls_name_and_gets_the_callers_token(tmp_path):
    tls = Certificates(tmp_path / "tls")  # it names only 127.0.0.1
    server = {"tls_cert": str(tls.cert), "tls_key": str(tls.key), "tls_ca": str(tls.ca)}
    server["tokens"] = {"execute": ["worker"], "publish": ["sender"]}
    site = Site(tmp_path, url=f"https://127.0.0.1:{free_port()}", server=server)
    config, port = load_config(site.config), free_port()
    options = {"listen": Address("127.0.0.1", port), "advertise": f"https://localhost:{port}"}
    with running(config, roles=ROLES, databases=config.databases, **options):
        until(lambda: owners(site) == [options["advertise"]] * 2)
        with running(config, roles=ROLES):
            events = {"events": [{"account": "a", "function": "f", "id": "1"}]}
            assert site.post("/v1/events", events, {"Authorization": "Bearer sender"}).status == 202
            request = {"executor": "e", "wait": 15}
            assert site.post("/v1/leases", request).status == 401
            reply = site.post("/v1/leases", request, {"Authorization": "Bearer worker"})
            assert [lease["id"] for lease in reply.json()["leases"]] == ["1"]


def test_an_owner_that_cannot_be_reached_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(peers, "_UNREACHABLE_SECONDS", 0.01)
    site = Site(tmp_path)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))  # and never listens
        wrong = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        with running(load_config(site.config), roles=ROLES, advertise=wrong):
            until(lambda: owners(site) == [wrong] * 2)
            with another(site) as second:
                reply = second.post("/v1/leases", {"executor": "e", "wait": 1})
    status, _, message = error_of(reply)
    assert status == 503 and wrong in message and "--advertise" in message


def test_doctor_says_which_database_has_no_owner(tmp_path):
    site = Site(tmp_path)
    with running(load_config(site.config), roles=ROLES, shards=PRO):
        until(lambda: owners(site) == [site.url])
        (line,) = [x for x in site.run("doctor").stdout.splitlines() if "no service owns" in x]
        assert "warn" in line and "database free" in line
        assert 'fairlane_database_owned{database="free"} 0' in site.get("/metrics").data.decode()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--shard", "pro-0"], "for `pro`, also give pro-1"),
        (["--shard", "pro-2"], "pro-2"),
        (["--role", "admin", "--shard", "pro-0"], "need the `dequeue` role"),
        *((["--advertise", x], "a URL that") for x in ("a:1", "http://0.0.0.0:1", "http://a:x")),
    ],
)
def test_serve_refuses_what_cannot_work(tmp_path, arguments, words):
    result = Site(tmp_path).run("serve", *arguments)
    assert result.exit_code and words in result.stderr


def test_a_service_that_listens_everywhere_advertises_one_address(tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: [(0, 0, 0, "", ("192.0.2.7", 0))])
    config = load_config(Site(tmp_path).config)
    assert peers.own_host(config, Address("0.0.0.0", 7480)) == "192.0.2.7"
    assert peers.own_host(config, Address("192.0.2.9", 7480)) == "192.0.2.9"
