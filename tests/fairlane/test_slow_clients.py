"""Clients that go silent at any point of a request cost the service little, and others nothing."""

import json
import resource
import socket
import ssl
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psutil
import pytest

from fairlane._http import bodies, connections
from fairlane.schemas.limits import MAX_REQUEST_BYTES
from tests.servers import Certificates, free_port
from tests.support.deployment import Deployment
from tests.support.running_service import Site, serving, until


def upload(length, sent=0):
    head = f"POST /v1/events HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {length}\r\n\r\n"
    return head.encode() + b" " * sent


HEALTH = b"GET /healthz HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n"
LAST_WORDS = {
    "nothing": b"",
    "half a head": HEALTH[:20],
    "a whole request": HEALTH,
    "half a body": upload(100, 50),
    "half a large body": upload(1 << 20, 300_000),
}


@pytest.fixture
def connect():
    with ExitStack() as stack:

        def connected(address, words=b""):
            client = stack.enter_context(socket.create_connection(address, timeout=20))
            with suppress(ConnectionError):
                client.sendall(words)
            return client

        yield connected


def read_to_end(client):
    """Times out unless the service closes the connection."""
    with suppress(ConnectionError), client.makefile("rb") as stream:
        return stream.read()


def publish(site, megabytes):
    events = [{"account": "acme", "function": "f", "data": "x" * 100_000}] * (10 * megabytes)
    return site.post("/v1/events", {"events": events}).status


def test_every_silent_connection_is_closed_but_not_a_long_poll(tmp_path, monkeypatch, connect):
    monkeypatch.setattr(connections, "_PATIENCE_SECONDS", 0.5)
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.5)
    with serving(tmp_path) as site:
        clients = [connect(site.address, words) for words in LAST_WORDS.values()]
        assert site.lease("f", wait=1.5) == []
        replies = [read_to_end(client) for client in clients]
        assert [bool(reply) for reply in replies] == [w == HEALTH for w in LAST_WORDS.values()]


def test_a_connection_between_requests_outlasts_a_balancers(tmp_path, monkeypatch, connect):
    monkeypatch.setattr(connections, "_PATIENCE_SECONDS", 0.3)
    with serving(tmp_path) as site:
        idle, stalled = connect(site.address, HEALTH), connect(site.address, HEALTH)
        assert idle.recv(12) == stalled.recv(12) == b"HTTP/1.1 200"
        assert read_to_end(connect(site.address)) == b""  # so the patience has run out
        stalled.sendall(LAST_WORDS["half a body"])
        read_to_end(stalled)
        idle.sendall(HEALTH.replace(b"Host", b"Connection: close\r\nHost"))
        assert b"HTTP/1.1 200" in read_to_end(idle)
    assert connections.IDLE_SECONDS > 600  # Google's keep theirs for that long


def test_a_reply_that_is_never_read_is_given_up(tmp_path, monkeypatch, connect):
    monkeypatch.setattr(connections, "_PATIENCE_SECONDS", 1)
    with serving(tmp_path) as site:
        assert publish(site, 12) == 202
        until(lambda: site.get("/v1/status").json()["databases"][0]["queued"] == 120)
        body = json.dumps({"executor": "e", "functions": ["f"], "max": 120, "wait": 5}).encode()
        client = connect(site.address, upload(len(body)).replace(b"events", b"leases") + body)
        assert client.recv(12) == b"HTTP/1.1 200"
        ends = (site.address, client.getsockname())
        sockets = psutil.Process().net_connections
        until(lambda: all((each.laddr, each.raddr) != ends for each in sockets()))


def test_a_tls_handshake_that_never_ends_is_closed(tmp_path, monkeypatch, connect):
    monkeypatch.setattr(connections, "_PATIENCE_SECONDS", 0.5)
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.5)
    tls = Certificates(tmp_path)
    server = {"tls_cert": str(tls.cert), "tls_key": str(tls.key)}
    with serving(tmp_path, url=f"https://127.0.0.1:{free_port()}", server=server) as site:
        assert read_to_end(connect(site.address, b"\x16\x03")) == b""
        context = ssl.create_default_context(cafile=tls.ca)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        with context.wrap_socket(connect(site.address), server_hostname="127.0.0.1") as client:
            client.sendall(HEALTH)
            assert read_to_end(client).startswith(b"HTTP/1.1 200")


def test_more_silent_connections_than_files_stop_nothing(tmp_path, connect):
    files = 128
    with Deployment(tmp_path) as deployment:
        limited = ["sh", "-c", f'ulimit -n {files}; exec "$@"', "-", sys.executable, "-m"]
        service = deployment.spawn("dev", program=[*limited, "fairlane"], url=deployment.url)
        assert resource.prlimit(service.pid, resource.RLIMIT_NOFILE)[0] == files
        site = Site(tmp_path, url=deployment.url)
        body = b'{"executor": "e", "functions": ["f"], "wait": 60}'
        poll = connect(site.address, upload(len(body)).replace(b"events", b"leases") + body)
        idle = connect(site.address, HEALTH)
        assert idle.recv(12) == b"HTTP/1.1 200"  # so the poll has been read too
        for _ in range(2 * files):
            connect(site.address)
        assert connect(site.address, HEALTH).recv(12) == b"HTTP/1.1 200"
        idle.sendall(HEALTH.replace(b"Host", b"Connection: close\r\nHost"))
        assert b"HTTP/1.1 200" in read_to_end(idle)
        for words in LAST_WORDS.values():
            for _ in range(files):
                connect(site.address, words[:1000])
            assert site.get("/readyz", {"Connection": "close"}).status == 200
        site.enqueue("acme", "f", "1")
        assert poll.recv(12) == b"HTTP/1.1 200"
        assert "the most that `ulimit -n` leaves" in service.output()
        assert "Too many open files" not in service.output()


@pytest.mark.parametrize(("count", "sent"), [(8, 300_000), (5, MAX_REQUEST_BYTES - 1), (150, 1e6)])
def test_stalled_uploads_block_no_other(tmp_path, monkeypatch, connect, count, sent):
    monkeypatch.setattr(bodies, "_STEP_SECONDS", 0.5)
    with serving(tmp_path) as site:
        words = upload(MAX_REQUEST_BYTES, int(sent))
        clients = [connect(site.address, words) for _ in range(count)]
        assert publish(site, 3) == 202
        for client in clients:
            client.close()  # or the service would wait for them as it stops


def test_large_uploads_beyond_the_memory_for_them_all_get_through(tmp_path):
    body = b'{"events": [' + b" " * (MAX_REQUEST_BYTES - 100) + b'{"account":"a","function":"f"}]}'
    with serving(tmp_path) as site, ThreadPoolExecutor(8) as pool:
        statuses = pool.map(lambda _: site.post("/v1/events", body).status, range(8))
        assert list(statuses) == [202] * 8
