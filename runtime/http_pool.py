"""Blocking HTTP/1.1 requests to one server, over connections that are kept open.

An executor makes two requests for a lone item, and a general client spends several times more
CPU on each than the executor spends on the item.
"""

import select
import socket
import ssl
from collections import deque
from contextlib import suppress
from functools import cached_property
from io import BytesIO
from pathlib import Path
from urllib.parse import quote, urlsplit

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

from fairlane.runtime.addresses import Address

_CONNECT_SECONDS = 5
_IDLE_CONNECTIONS = 32
_READ_BYTES = 256 * 1024
_URL_SYNTAX = "%/?&=+:@!$'()*,;"


def tls_context(authority: Path | None) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=authority)
    except OSError as error:
        raise ssl.SSLError(error.errno, f"cannot read {authority}: {error.strerror}") from None
    if authority:
        # From Python 3.13 the default refuses a self-made CA that states no key usage.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


class HttpPool:
    """Safe to share between threads. It follows no redirect and repeats no request."""

    def __init__(self, url: str, headers: dict[str, str], authority: Path | None) -> None:
        self._idle: deque[socket.socket] = deque()
        self._closed = False
        parts = urlsplit(url)
        self._address = Address.of_url(url)
        self._prefix = parts.path
        self._secure = parts.scheme == "https"
        self._authority = authority
        self._host = parts.netloc
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in headers.items())

    def request(self, method: str, path: str, body: bytes, timeout: float) -> tuple[int, bytes]:
        """Return the reply's status and body, or raise OSError."""
        target = quote(self._prefix + path, _URL_SYNTAX)
        length = "" if method == "GET" else f"Content-Length: {len(body)}\r\n"
        reply = _Reply()
        connection = self._take_idle() or self._connect(min(timeout, _CONNECT_SECONDS))
        try:
            if connection.gettimeout() != timeout:
                connection.settimeout(timeout)
            head = f"{method} {target} HTTP/1.1\r\n{self._host_header}{self._headers}{length}\r\n"
            # A server that refuses a body may answer and hang up before all of it is sent.
            with suppress(ConnectionError, ssl.SSLEOFError):
                connection.sendall(head.encode() + body)
            reply.read(connection)
        finally:
            if reply.keep_alive and not self._closed and len(self._idle) < _IDLE_CONNECTIONS:
                self._idle.append(connection)
            else:
                connection.close()
        return reply.status, reply.body.getvalue()

    def close(self) -> None:
        self._closed = True
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    __del__ = close

    @cached_property
    def _host_header(self) -> str:
        return f"Host: {self._host.encode('idna').decode()}\r\n"

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return tls_context(self._authority)

    def _take_idle(self) -> socket.socket | None:
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                return None
            poller = select.poll()
            poller.register(connection, select.POLLIN)
            if not poller.poll(0):
                return connection
            connection.close()  # The server has hung up since the last reply.

    def _connect(self, timeout: float) -> socket.socket:
        tls = self._tls if self._secure else None
        try:
            connection = socket.create_connection(self._address, timeout)
        except UnicodeError:
            raise OSError("that is not a host name") from None
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        name = self._address.host.rstrip(".")  # as certificates spell it
        return tls.wrap_socket(connection, server_hostname=name) if tls else connection


class _Reply:
    """The parser calls the `on_` methods."""

    def __init__(self) -> None:
        self.status = 0
        self.keep_alive = False
        self.body = BytesIO()
        self._states_length = self._whole = False

    def read(self, connection: socket.socket) -> None:
        self._parser = HttpResponseParser(self)
        try:
            while not self._whole and (data := connection.recv(_READ_BYTES)):
                self._parser.feed_data(data)
        except (HttpParserError, HttpParserUpgrade) as error:
            self.keep_alive = False
            if isinstance(error.__context__, KeyboardInterrupt | SystemExit):
                raise error.__context__ from None  # A signal came during an `on_` method.
            raise ConnectionError(f"the reply is not HTTP: {error}") from None
        finally:
            del self._parser  # The cycle would keep the body in memory until a collection.
        # A reply that states no length ends with its connection.
        if not self._whole and (self.status < 200 or self._states_length):
            raise ConnectionError("the connection closed before the whole reply had come")

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        self._states_length |= name in (b"content-length", b"transfer-encoding")
        if name == b"content-length":
            self.body = BytesIO(bytes(int(value)))  # Growing it would double a large reply's cost.

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()

    def on_body(self, chunk: bytes) -> None:
        self.body.write(chunk)

    def on_message_complete(self) -> None:
        self._whole = self.status >= 200  # Another reply follows a 1xx.
        self.keep_alive = self._whole and self._parser.should_keep_alive()
