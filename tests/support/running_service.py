"""A running service, and the ways in which a user reaches it."""

import json
import logging
import subprocess
import sys
import time
from contextlib import contextmanager
from unittest.mock import patch

import urllib3
from click.testing import CliRunner

from fairlane._cli import main
from fairlane._services import running_dev
from fairlane.runtime.config import load_config
from tests.servers import write_config


class Site:
    def __init__(self, folder, **settings):
        self.config = write_config(folder / "fairlane.toml", **settings)
        server = load_config(self.config).server
        self.url = server.url
        self.address = ("127.0.0.1", int(self.url.rpartition(":")[2]))
        self._pool = urllib3.PoolManager(ca_certs=server.tls_ca, retries=False, timeout=20)

    def get(self, path, headers=None, **query):
        return self.request("GET", path, fields=query, headers=headers)

    def post(self, path, body, headers=None):
        text = body if isinstance(body, bytes) else json.dumps(body).encode()
        return self.request("POST", path, body=text, headers=headers)

    def request(self, method, path, **options):
        return self._pool.request(method, self.url + path, **options)

    def enqueue(self, account, function, id, **fields):
        event = {"account": account, "function": function, "id": id} | fields
        assert self.post("/v1/events", {"events": [event]}).status == 202
        until(lambda: self.item(account, function, id).get("state"))

    def item(self, account, function, id):
        return self.get("/v1/items", account=account, function=function, id=id).json()

    def lease(self, function, **fields):
        request = {"executor": "test", "functions": [function], "wait": 5} | fields
        return self.post("/v1/leases", request).json()["leases"]

    def run(self, command, *arguments, **options):
        """Run a command that ends by itself, in this process."""
        root = logging.getLogger()
        with patch.object(root, "handlers", []), patch.object(root, "level", root.level):
            line = [command, "--config", str(self.config), *map(str, arguments)]
            return CliRunner().invoke(main, line, catch_exceptions=False, **options)

    def report(self, command, *arguments):
        result = self.run(command, *arguments, "--json")
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    @contextmanager
    def spawn(self, *arguments):
        line = [sys.executable, "-m", "fairlane", *arguments, "--config", self.config]
        with subprocess.Popen(
            line, cwd=self.config.parent, stderr=subprocess.PIPE, text=True
        ) as process:
            try:
                yield process
            finally:
                process.kill()


@contextmanager
def serving(folder, **settings):
    site = Site(folder, **settings)
    with running_dev(site.config):
        yield site


def until(condition, seconds=20):
    """Return the condition's first true value. A service that is not there yet is a false one."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            if value := condition():
                return value
        except urllib3.exceptions.NewConnectionError:
            pass
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


def error_of(reply):
    error = reply.json()["error"]
    assert error.keys() == {"code", "message"}
    return reply.status, error["code"], error["message"]
