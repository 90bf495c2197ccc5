"""A loopback stand-in for the dequeue service, with scripted replies."""

import json
import re
import threading
import time
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from pathlib import Path

from fairlane.schemas.config import parse_config

MOMENT = "2030-01-01T00:00:00Z"


def lease_json(id, function="f", data="null", **others):
    """The token is the id, and `data` is JSON text."""
    fields = {"token": id, "account": "acme", "env": "default", "function": function, "id": id}
    fields |= {"key": None, "attempt": 1, "due_at": MOMENT, "expires_at": MOMENT} | others
    return json.dumps(fields)[:-1] + f', "data": {data}}}'


def error_reply(status, code, message):
    return status, json.dumps({"error": {"code": code, "message": message}})


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


class ScriptedService:
    """Hands out `offers` and answers each result with `status(result)`.

    `intercept(path, body)` may answer instead, with (status, text) or with "hang up".
    """

    def __init__(self):
        self.offers = deque()
        self._lock = threading.Lock()
        self.requests = []
        self.headers = []
        self.peers = set()
        self.results = []
        self.status = lambda result: {"status": "ok"}
        self.intercept = lambda path, body: None
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.service = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.config = parse_config({"server": {"url": self.url}}, Path())

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def offer(self, *ids, **fields):
        self.offers.extend([lease_json(id, **fields) for id in ids])

    def ends(self):
        return {each["token"]: each for each in list(self.results) if each["outcome"] != "extend"}

    def outcomes(self):
        return {token: result["outcome"] for token, result in self.ends().items()}

    def renewals(self, token):
        return [(each["token"], each["outcome"]) for each in self.results].count((token, "extend"))

    def answer(self, path, body):
        if reply := self.intercept(path, body):
            return reply
        if path == "/v1/results":
            statuses = [self.status(result) for result in body["results"]]
            self.results += body["results"]
            return 200, json.dumps({"results": statuses})
        self.requests.append(body)
        with self._lock:
            wanted = body.get("functions")
            offers = (
                each
                for each in list(self.offers)
                if not wanted or re.search(r'"function": "(.*?)"', each)[1] in wanted
            )
            if "busy" in body:
                firsts = {}
                for each in offers:
                    firsts.setdefault(re.search(r'"account": "(.*?)"', each)[1], each)
                offers = (each for name, each in firsts.items() if name not in body["busy"])
            leases = list(islice(offers, body.get("max", 1)))
            for each in leases:
                self.offers.remove(each)
        return 200, f'{{"leases": [{",".join(leases)}]}}'


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        service = self.server.service
        service.headers.append(self.headers)
        service.peers.add(self.client_address)
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = service.answer(self.path, body)
        if reply == "hang up":
            self.close_connection = True
            return
        status, text = reply
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass
