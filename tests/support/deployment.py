"""Real `fairlane` processes on one configuration, embedded or on the servers of tests/servers.

with Deployment(tmp_path, kafka=kafka, namespace=namespace) as site:
    site.init()
    processor, service, executor = site.process(), site.serve(), site.work()
    site.publish([{"account": "acme", "function": "f", "id": "1"}])
    site.until(lambda: site.runs("end"), "the item to end")
    service.kill()
    service.start()
"""

import json
import os
import shutil
import subprocess
import sys
import time
import uuid
from collections import Counter, namedtuple
from pathlib import Path

import urllib3

from fairlane import Admin
from fairlane.runtime.config import load_config
from tests.servers import free_port, write_config
from tests.servers.hosts import Process

FULL = os.environ.get("FAIRLANE_FULL") == "1"
FAIRLANE = [sys.executable, "-m", "fairlane"]
RECORDING = Path(__file__).with_name("recording.py")

# A line of tests/support/recording.py. `what` is start, end or fail; `at` is time.time().
Run = namedtuple("Run", "what account env function id key attempt token executor at")


def new_namespace():
    return f"t{uuid.uuid4().hex[:10]}"


class Service(Process):
    """One long-running command: `start`, `kill`, `stop` (SIGTERM), `pause`, `resume`, `output`."""

    def __init__(self, site, name, command, url, env):
        super().__init__(command, site.folder / f"{name}.log", env)
        self.name, self.url, self._site = name, url, site

    def start(self, wait=True):
        """Start it, with the same arguments and port as before. Harmless if it is running."""
        if not self.running():
            super().start()
        return self.wait_until_ready() if wait else self

    def restart(self):
        self.stop()
        return self.start()

    def wait_until_ready(self):
        def ready():
            assert self.running(), f"{self.name} ended with status {self.returncode}"
            return self.url is None or self.get("/healthz") is not None

        self._site.until(ready, f"{self.name} to answer")
        return self

    def get(self, path):
        """The body of a 200 reply, else None."""
        try:
            reply = urllib3.request("GET", self.url + path, retries=False, timeout=5)
        except urllib3.exceptions.HTTPError:
            return None
        return reply.data.decode() if reply.status == 200 else None


class Deployment:
    """`settings` are those of `write_config`. Logs stay in `folder`, and a failure shows them.

    `process`, `serve` and `work` return once the process answers, unless `wait=False`.
    """

    def __init__(self, folder, **settings):
        self.folder = Path(folder).absolute()
        self.folder.mkdir(parents=True, exist_ok=True)
        self._settings = settings
        self.config_file = write_config(self.folder / "fairlane.toml", **settings)
        self.config = load_config(self.config_file)
        self.url = self.config.server.url
        self.admin = Admin(self.config)
        self.services = []
        self._env = {k: v for k, v in os.environ.items() if not k.startswith("FAIRLANE_")}
        self._started = Counter()
        self._runs = {"start": [], "end": [], "fail": []}
        self._bytes_read = Counter()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        for service in self.services:
            service.kill()
            if kind is not None:
                print(f"--- {self.folder / service.name}.log\n{service.output()[-3000:]}")
        self.admin.close()

    def run(self, *arguments, status=0, input=None, timeout=240):
        """Run a command to its end and return its output. `status=None` accepts any."""
        done = subprocess.run(
            [*FAIRLANE, *map(str, arguments)],
            cwd=self.folder,
            env=self._env,
            input=input,
            capture_output=True,
            encoding="utf-8",
            timeout=timeout,
        )
        assert status in (None, done.returncode), f"{arguments}: {done.stdout}{done.stderr}"
        return done.stdout

    def report(self, *arguments, **options):
        return json.loads(self.run(*arguments, "--json", **options))

    def init(self):
        self.run("init")

    def publish(self, events):
        return self.report("publish", "-", input="".join(f"{json.dumps(e)}\n" for e in events))

    def spawn(self, *arguments, url=None, env=None, wait=True, program=FAIRLANE):
        """Start any command. It is ready when `url` answers /healthz."""
        name = self._next_name(arguments[0])
        self._started[arguments[0]] += 1
        service = Service(self, name, [*program, *arguments], url, self._env | (env or {}))
        self.services.append(service)
        return service.start(wait)

    def process(self, *arguments, **options):
        return self._spawn_with_metrics("process", *arguments, **options)

    def serve(self, *arguments, **options):
        """The first listens on `server.url`, and each later one on a port of its own."""
        url = f"http://127.0.0.1:{free_port()}" if self._started["serve"] else self.url
        address = url.removeprefix("http://")
        return self.spawn("serve", "--listen", address, *arguments, url=url, **options)

    def work(
        self, *arguments, service=None, functions=("f",), module=RECORDING, wait=True, **options
    ):
        """Run `module` against `service`, else `server.url`. `options` are Executor's."""
        name = self._next_name("work")
        shutil.copy(module, self.folder / f"{name}.py")
        env = {"RECORDING": json.dumps({"name": name, "functions": functions} | options)}
        arguments = (f"{name}:executor", "--config", self.config_for(service), *arguments)
        return self._spawn_with_metrics("work", *arguments, env=env, wait=wait)

    def wait_until_ready(self):
        """For processes that were started together, with `wait=False`."""
        for service in self.services:
            if service.returncode is None:
                service.wait_until_ready()

    def config_for(self, service):
        """A configuration file whose `server.url` is that of `service`."""
        if service is None:
            return self.config_file
        path = self.folder / f"{service.name}.toml"
        return (
            path if path.exists() else write_config(path, **self._settings | {"url": service.url})
        )

    def runs(self, what):
        """Every `start`, `end` or `fail` that the executors have recorded so far."""
        for path in self.folder.glob("*.runs"):
            with path.open("rb") as file:
                file.seek(self._bytes_read[path])
                text = file.read()
            whole = text[: text.rfind(b"\n") + 1]
            self._bytes_read[path] += len(whole)
            for run in map(Run._make, map(json.loads, whole.splitlines())):
                self._runs[run.what].append(run)
        return list(self._runs[what])

    def until(self, condition, what="the condition", timeout=90, pause=0.1):
        """Return the condition's first true value."""
        deadline = time.monotonic() + timeout
        while not (value := condition()):
            assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
            time.sleep(pause)
        return value

    def drained(self):
        """Whether all that was published has been applied and has ended. Needs `serve`."""
        # A record may be applied between the reading of the counts and that of the lag.
        return all(self._idle(self.admin.status()) for _ in range(2))

    def drain(self, timeout=120):
        self.until(self.drained, "the queue to drain", timeout, pause=0.3)

    def check(self):
        """Assert that `fairlane check` finds nothing wrong, and return its report."""
        report = self.report("check", status=None)
        assert report["ok"], report
        return report

    @staticmethod
    def _idle(status):
        return not status.moves and all(
            each.ready
            and each.lag is not None
            and not any([each.queued, each.running, each.held, each.outbox, *each.lag.values()])
            for each in status.databases
        )

    def _next_name(self, command):
        return f"{command}{self._started[command] + 1}"

    def _spawn_with_metrics(self, *arguments, **options):
        address = f"127.0.0.1:{free_port()}"
        return self.spawn(*arguments, "--metrics", address, url=f"http://{address}", **options)
