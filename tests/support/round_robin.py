"""An HTTP proxy on loopback that sends each request to the next service in turn."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle
from types import SimpleNamespace

import urllib3


@contextmanager
def round_robin(services):
    """Yields what `Deployment.work` takes as a service."""
    urls = cycle([each.url for each in services])

    class Forward(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            headers = {name: value for name, value in self.headers.items() if name != "Host"}
            reply = http.request("POST", next(urls) + self.path, body=body, headers=headers)
            self.send_response(reply.status)
            self.send_header("Content-Length", str(len(reply.data)))
            self.end_headers()
            self.wfile.write(reply.data)

        def log_message(self, *_):
            pass

    with (
        urllib3.PoolManager(maxsize=20, retries=False) as http,
        ThreadingHTTPServer(("127.0.0.1", 0), Forward) as server,
    ):
        threading.Thread(target=server.serve_forever).start()
        try:
            port = server.server_port
            yield SimpleNamespace(name=f"proxy{port}", url=f"http://127.0.0.1:{port}")
        finally:
            server.shutdown()
