"""Tokens, TLS, addresses and other sites' pages."""

import asyncio
import logging
import socket
import subprocess
import threading

import pytest

from fairlane import (
    Admin,
    AsyncProducer,
    ConfigError,
    Denied,
    Executor,
    ItemFailed,
    LeaseClient,
    Producer,
    Unavailable,
)
from fairlane._http.routes import ROUTES
from fairlane._http.server import Listener
from fairlane._services import running_dev
from fairlane.runtime.addresses import Address
from fairlane.schemas.config import Secret, ServerConfig
from tests.servers import Certificates, free_port
from tests.support.running_service import Site, error_of, serving

TOKENS = {role: f"secret-{role}" for role in ("publish", "execute", "read", "admin")}
EVENTS = {"events": [{"account": "acme", "function": "f"}]}


def bearer(role):
    return {"Authorization": f"Bearer {TOKENS.get(role, role)}"}


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("secured")
    command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -keyout key.pem -out cert.pem "
        "-subj /CN=fairlane -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    server = {"tls_cert": "cert.pem", "tls_key": "key.pem", "tls_ca": "cert.pem"}
    server["tokens"] = {role: [token] for role, token in TOKENS.items()}
    with serving(folder, url=f"https://127.0.0.1:{free_port()}", server=server) as site:
        yield site


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("local")) as site:
        yield site


def test_each_route_needs_its_role(secured):
    roles = {"events": "publish", "assignments": "publish", "leases": "execute"}
    roles |= {"results": "execute", "schema": None, "full": "publish", "waiting": "execute"}
    for route in ROUTES:
        operator = "read" if route.method == "GET" else "admin"
        needed = roles.get(route.path[4:], operator) if route.path.startswith("/v1/") else None
        for role in [*TOKENS, "unknown", "", "secret-admin2", "é"]:
            reply = secured.request(route.method, route.path, body=b"-", headers=bearer(role))
            if needed is None or role in (needed, operator, "admin"):
                assert reply.status not in (401, 403), (route.path, role)
            else:
                assert error_of(reply)[:2] == (403 if role in TOKENS else 401, "denied")
            assert b"secret-" not in reply.data


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"type": "cancel", "function": "f", "id": "1"}, 202),
        ({"type": "reschedule", "function": "f", "id": "1", "delay": 1}, 202),
        ({"type": "schedule", "function": "f", "id": "1", "cron": "@yearly"}, 202),
        ({"type": "unschedule", "function": "f", "id": "1"}, 202),
        ({"type": "redrive", "function": "f", "id": "1"}, 403),
        ({"type": "discard", "function": "f", "id": "1"}, 403),
        ({"type": "configure", "weight": 100}, 403),
        ({"type": "move", "to": "pro"}, 403),
        ({"type": "purge"}, 403),
        ({"type": "erase"}, 403),
    ],
)
def test_an_operators_events_need_admin(secured, fields, status):
    body = {"events": [{"account": "other"} | fields]}
    assert secured.post("/v1/events", body, bearer("publish")).status == status
    assert secured.post("/v1/events", body, bearer("admin")).status == 202


def test_the_clients_speak_tls_with_their_tokens(secured, monkeypatch):
    monkeypatch.setenv("FAIRLANE_TOKEN", TOKENS["publish"])
    with Producer(secured.config) as producer:
        producer.enqueue("acme", "by-hand", tier="pro")
        producer.enqueue("acme", "handled", "hello")
    with Admin(secured.config) as admin, pytest.raises(Denied, match="`admin` role"):
        admin.status()
    with LeaseClient(secured.config, token=TOKENS["execute"]) as client:
        (item,) = client.lease("e", wait=10, functions=["by-hand"])
        assert client.complete(item)

    monkeypatch.setenv("FAIRLANE_TOKEN", TOKENS["execute"])
    executor, seen = Executor(secured.config), []
    executor.function("handled")(lambda item: (seen.append(item.data), executor.stop()))
    patience = threading.Timer(20, executor.stop)
    patience.start()
    executor.run()
    patience.cancel()
    assert seen == ["hello"]

    monkeypatch.setenv("FAIRLANE_TOKEN", TOKENS["admin"])
    assert secured.report("status", "acme")["database"] == "pro"


def test_a_plain_self_made_authority_is_trusted_on_every_python(tmp_path):
    tls = Certificates(tmp_path)
    server = {"tls_cert": str(tls.cert), "tls_key": str(tls.key), "tls_ca": str(tls.ca)}
    url = f"https://127.0.0.1:{free_port()}"
    with serving(tmp_path, url=url, server=server) as site, LeaseClient(site.config) as client:
        assert client.lease("e") == []


def test_an_unknown_certificate_is_refused(secured):
    with LeaseClient(url=secured.url) as client, pytest.raises(Unavailable, match="tls_ca"):
        client.lease("e")


def test_a_malformed_request_leaves_no_token_in_the_log(local, caplog):
    caplog.set_level(logging.DEBUG)
    with socket.create_connection(local.address, timeout=5) as client:
        client.sendall(b"GET / HTTP/1.1\r\nAuthorization : Bearer secret-admin\r\n\r\n")
        assert b" 400 " in client.recv(4096)
    assert "secret-admin" not in caplog.text


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "rebound.example", "Origin": "http://rebound.example"},
        {"Host": "127.0.0.1.rebound.example:80", "Sec-Fetch-Site": "same-origin"},
    ],
)
def test_another_sites_page_is_refused(local, headers):
    assert error_of(local.post("/v1/events", EVENTS, headers))[:2] == (403, "denied")
    assert local.get("/v1/status", headers).status == 403


def test_the_services_own_page_is_admitted(local):
    for host in (local.url.removeprefix("http://"), "localhost:8000", "[::1]:8000"):
        headers = {"Host": host, "Origin": f"http://{host}", "Sec-Fetch-Site": "same-origin"}
        assert local.post("/v1/events", EVENTS, headers).status == 202
    assert local.get("/", {"Sec-Fetch-Site": "cross-site"}).status != 403


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "queue.example"])
@pytest.mark.parametrize("tokens", [{}, {"admin": []}])
def test_another_address_needs_tokens(host, tokens, monkeypatch):
    bound = []
    monkeypatch.setattr(socket, "create_server", lambda address, **_: bound.append(address))
    with pytest.raises(ConfigError, match=r"server\.tokens"):
        Listener.for_services(ServerConfig(tokens=tokens), Address(host, 7480))
    assert not bound
    Listener.for_services(ServerConfig(tokens={"admin": [Secret("t")]}), Address(host, 7480))
    assert bound == [(host, 7480)]


def test_a_proxys_url_needs_tokens_even_on_loopback(monkeypatch):
    bound = []
    monkeypatch.setattr(socket, "create_server", lambda address, **_: bound.append(address))
    url, listen = "https://queue.example", Address("127.0.0.1", 7480)
    with pytest.raises(ConfigError, match=r"queue\.example:443 with no tokens"):
        Listener.for_services(ServerConfig(url=url), listen)
    assert not bound
    Listener.for_services(ServerConfig(url=url, tokens={"admin": [Secret("t")]}), listen)
    assert bound == [listen]


@pytest.mark.parametrize("server", [{}, {"tls_cert": "none.pem", "tls_key": "none.pem"}])
def test_https_needs_a_certificate(tmp_path, server):
    site = Site(tmp_path, url=f"https://127.0.0.1:{free_port()}", server=server)
    with pytest.raises(ConfigError, match="tls_cert"), running_dev(site.config):
        pass


def test_waiting_for_a_result_goes_over_tls_and_needs_the_read_role(secured, monkeypatch):
    async def cancel_and_wait(role):
        monkeypatch.setenv("FAIRLANE_TOKEN", TOKENS[role])
        async with AsyncProducer(secured.config) as producer:
            await producer.cancel("acme", "f", "awaited")
            await producer.result("acme", "f", "awaited", wait=20)

    with pytest.raises(Denied, match="`read`"):
        asyncio.run(cancel_and_wait("publish"))
    with pytest.raises(ItemFailed, match="cancelled"):
        asyncio.run(cancel_and_wait("admin"))
