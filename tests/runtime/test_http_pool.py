"""The client against the ways in which servers and proxies frame and end their replies."""

import socket
import threading
from contextlib import closing, contextmanager

import pytest

from fairlane.runtime.service_client import Oversized, ServiceClient
from fairlane.schemas.config import ServerConfig
from fairlane.schemas.errors import Unavailable

OK = b"HTTP/1.1 200 OK\r\n"
HELLO = OK + b"Content-Length: 5\r\n\r\nhello"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n2\r\nhe\r\n3\r\nllo\r\n"


@contextmanager
def answering(*replies, prefix=""):
    """Each reply has a connection to itself, which is closed after it."""
    requests, hung_up = [], threading.Semaphore(0)

    def serve():
        for reply in replies:
            with listener.accept()[0] as connection:
                requests.append(connection.recv(4096))
                connection.sendall(reply)
            hung_up.release()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}{prefix}"
        with closing(ServiceClient(ServerConfig(url=url))) as client:
            yield client, requests, hung_up


@pytest.mark.parametrize(
    "reply",
    [
        HELLO,
        CHUNKED + b"0\r\n\r\n",
        b"HTTP/1.0 200 OK\r\n\r\nhello",
        b"HTTP/1.1 100 Continue\r\n\r\n" + HELLO,
    ],
)
def test_every_framing_gives_the_body(reply):
    with answering(reply) as (client, _, _):
        assert client.call("GET", "/", timeout=20) == b"hello"


@pytest.mark.parametrize(
    "reply", [b"", OK, HELLO[:-1], CHUNKED, b"HTTP/1.1 100 Continue\r\n\r\n", b"-ERR unknown\r\n"]
)
def test_a_reply_that_is_cut_or_is_not_http_is_an_outage(reply):
    with answering(reply) as (client, _, _), pytest.raises(Unavailable, match="no answer"):
        client.call("GET", "/", timeout=20)


def test_a_connection_that_the_server_closed_while_idle_is_not_used():
    with answering(HELLO, HELLO) as (client, _, hung_up):
        for _ in range(2):
            assert client.call("POST", "/", b"{}", timeout=20) == b"hello"
            assert hung_up.acquire(timeout=20)


def test_a_refusal_that_comes_before_the_body_is_sent_is_heard():
    refusal = b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n"
    with answering(refusal) as (client, _, _), pytest.raises(Oversized):
        client.call("POST", "/", bytes(20_000_000), timeout=20)


def test_the_target_keeps_the_urls_path_and_stays_on_one_line():
    with answering(HELLO, prefix="/queue/") as (client, requests, _):
        client.call("GET", "/v1/item?id=é %2F\r\n&n=1", timeout=20)
    assert requests[0].startswith(b"GET /queue/v1/item?id=%C3%A9%20%2F%0D%0A&n=1 HTTP/1.1\r\n")


def test_a_missing_authority_file_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"https://127.0.0.1:{listener.getsockname()[1]}"
        client = ServiceClient(ServerConfig(url=url, tls_ca=tmp_path / "absent.pem"))
        with pytest.raises(Unavailable, match=r"absent\.pem.*tls_ca"):
            client.call("GET", "/", timeout=20)
