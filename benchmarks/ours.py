"""Fairlane's services and executors, each a process of the command line."""

import secrets
import subprocess
import sys
import time

import urllib3
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.session import Failed, Session, numbered
from fairlane import Producer
from tests.servers import free_port, write_config

CONCURRENCY = 1_000

_CLI = [sys.executable, "-m", "fairlane"]
_OPERATIONS = ("transactions", "conflicts", "reads", "rows", "writes")


class Fairlane(Session):
    """On Kafka, faust, Redis and FoundationDB."""

    runner = "faust"

    def __init__(
        self,
        *given,
        services=1,
        executors=1,
        admin=False,
        roles="dequeue,metadata",
        settings=None,
        program="with_fairlane",
        publisher="with_fairlane",
        serving="fairlane",
        **rest,
    ):
        """`settings` are added to the configuration file. `program` has the executor.

        `serving` is the module that the dequeue services are started by.
        """
        super().__init__(*given, **rest)
        self._services = [f"127.0.0.1:{free_port()}" for _ in range(services)]
        self._processor = f"127.0.0.1:{free_port()}"
        self._executors = executors
        self._settings = settings or {}
        self._admin = admin and f"127.0.0.1:{free_port()}"
        self._defaults = ()
        self._roles = roles
        self._program = program
        self._publisher = publisher
        self._serving = serving
        self._http = self._stack.enter_context(urllib3.PoolManager(retries=False, timeout=30))

    def engines(self):
        clusters = [self.servers["fdb-free"], self.servers["fdb-pro"]]
        self.server_pids = self.servers.pids("kafka", "cache", "fdb-free", "fdb-pro")
        return {
            "kafka": self.servers["kafka"],
            "redis": self.servers["cache"],
            "clusters": clusters,
        }

    def start(self):
        settings = self.engines() | {"namespace": f"bench{secrets.token_hex(3)}"} | self._settings
        self._configs = [
            write_config(self.folder / f"{index}.toml", url=f"http://{address}", **settings)
            for index, address in enumerate(self._services)
        ]
        self.config_file = self._configs[0]
        self.env["FAIRLANE_CONFIG"] = str(self.config_file)
        self.env["BENCH_CONCURRENCY"] = str(self.options.concurrency)
        init = [*_CLI, "init", "--config", self.config_file]
        if (done := subprocess.run(init, capture_output=True, text=True)).returncode:
            raise Failed(f"`fairlane init` failed:\n{done.stderr}")
        process = ["process", "--runner", self.runner, "--metrics", self._processor]
        self.spawn("processor", [*_CLI, *process])
        for index, config in enumerate(self._configs):
            serve = ["serve", "--role", self._roles, "--config", config]
            self.spawn(numbered("dequeue", index), [sys.executable, "-m", self._serving, *serve])
        if self._admin:
            self.spawn("admin", [*_CLI, "serve", "--role", "admin", "--listen", self._admin])
        self.await_services()
        self.start_executors()

    def await_services(self):
        for _ in self.waiting(self._answering, "the services to answer"):
            time.sleep(0.05)

    def use_defaults(self, defaults):
        if defaults == self._defaults:
            return False
        scope = ("tier", "function")
        unset = [{k: v if k in scope else None for k, v in x.items()} for x in self._defaults]
        events = [{"type": "defaults"} | each for each in (*unset, *defaults)]
        goal, self._defaults = self.applied() + len(events), defaults
        with Producer(self.config_file) as producer:
            producer.enqueue_many(events)
        self.reach(self.applied, goal, "the defaults to be applied")
        self.settle(30)
        return True

    def start_executors(self):
        for index in range(self._executors):
            config = self._configs[index % len(self._configs)]
            self.work(numbered("executor", index), self._program, FAIRLANE_CONFIG=config)

    def work(self, name, program, **env):
        self.spawn(name, [*_CLI, "work", f"benchmarks.programs.{program}:executor"], **env)

    def stop_executors(self):
        for index in range(self._executors):
            self.processes.pop(numbered("executor", index)).stop()

    def publisher_command(self):
        return [sys.executable, "-m", f"benchmarks.programs.{self._publisher}"]

    def drained(self):
        return self.completed() >= self.issued

    def completed(self):
        return _total(self._scrape(self._services), "results_total", outcome="complete")

    def applied(self):
        return _total(self._scrape([self._processor]), "processed_events_total", result="applied")

    def queued(self):
        """It needs `admin`."""
        return _total(self._scrape([self._admin]), "items", state="queued")

    def stored(self, count, workload):
        """Publish items that will not be handled, and wait until the database has them."""
        goal = self.applied() + count * (2 if workload.limit else 1)
        self.publish(count, workload)
        self.reach(self.applied, goal, f"{count:,} items to be stored")

    def reach(self, count, goal, what):
        for _ in self.waiting(lambda: count() >= goal, what, count):
            time.sleep(0.2)

    def counters(self):
        samples = self._scrape([self._processor, *self._services])
        totals = {what: _total(samples, f"database_{what}_total") for what in _OPERATIONS}
        return totals | {"leases": _total(samples, "leases_total")}

    def _answering(self):
        try:
            self._scrape(filter(None, [*self._services, self._processor, self._admin]))
        except urllib3.exceptions.HTTPError:
            return False
        return True

    def _scrape(self, addresses):
        pages = (self._http.request("GET", f"http://{each}/metrics").data for each in addresses)
        return [
            sample
            for page in pages
            for family in text_string_to_metric_families(page.decode())
            for sample in family.samples
        ]


class FairlaneDirect(Fairlane):
    runner = "direct"


class FairlaneEmbedded(FairlaneDirect):
    def engines(self):
        return {}


def _total(samples, name, **labels):
    return sum(
        sample.value
        for sample in samples
        if sample.name == f"fairlane_{name}" and labels.items() <= sample.labels.items()
    )


OURS = {
    "fairlane": Fairlane,
    "fairlane-direct": FairlaneDirect,
    "fairlane-embedded": FairlaneEmbedded,
}
