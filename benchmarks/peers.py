"""The other queues. Their settings are in programs/."""

import asyncio
import subprocess
import sys
import time
from functools import partial
from importlib.util import find_spec

import redis

from benchmarks.session import ROOT, Failed, Session
from tests.servers import Missing
from tests.servers.base import program

_PROGRAMS = ROOT / "benchmarks" / "programs"
_NODE_PACKAGES = ["bullmq@6.9.0", "ioredis@6.2.0"]


class _Peer(Session):
    package: str
    server: str

    def command(self):
        _require(self.package)
        return [sys.executable, "-m", f"benchmarks.programs.with_{self.package}"]

    def start(self):
        self._command = self.command()
        self.env["BENCH_URL"] = self.prepare(self.servers[self.server].url)
        self.server_pids = self.servers.pids(self.server)
        self.spawn("worker", [*self._command, "work"])

    def publisher_command(self):
        return [*self._command, "publish"]


class _OnPostgres(_Peer):
    """Each session has a database of its own."""

    server = "postgres"
    tables: tuple[str, ...]  # those that a run fills
    unfinished: str  # a query for the jobs that are waiting or running

    def prepare(self, url):
        _require("asyncpg")
        import asyncpg

        self._run = self._stack.enter_context(asyncio.Runner()).run
        url = self.servers[self.server].new_database()
        self._connection = self._run(asyncpg.connect(url))
        self._stack.callback(lambda: self._run(self._connection.close()))
        self.install(url)
        return url

    def tidy(self):
        for table in self.tables:  # one at a time, or this could deadlock with the worker
            self._run(self._connection.execute(f"truncate {table}"))

    def drained(self):
        return self._run(self._connection.fetchval(f"select not exists ({self.unfinished})"))


class PgQueuer(_OnPostgres):
    package = "pgqueuer"
    tables = ("pgqueuer", "pgqueuer_log")
    unfinished = "select from pgqueuer"

    def install(self, url):
        from pgqueuer import AsyncpgDriver, Queries

        async def install():
            queries = Queries(AsyncpgDriver(self._connection))
            await queries.install()
            await queries.optimize_autovacuum()

        self._run(install())


class River(_OnPostgres):
    tables = ("river_job",)
    unfinished = "select from river_job where state in ('available', 'running')"

    def command(self):
        binary, source = ROOT / "build" / "with_river", _PROGRAMS / "with_river"
        build = [program("go"), "build", "-o", binary, "."]
        if (done := subprocess.run(build, cwd=source, capture_output=True, text=True)).returncode:
            raise Missing(f"`go build` failed: {done.stderr[-500:]}")
        return [binary]

    def install(self, url):
        command, env = [*self._command, "install"], {"BENCH_URL": url}
        if (done := subprocess.run(command, env=env, capture_output=True, text=True)).returncode:
            raise Failed(f"River's migration failed:\n{done.stderr}")


class _OnRedis(_Peer):
    bulk_only = True
    unfinished: tuple[str, ...]  # the keys that exist while any job is waiting or running

    def prepare(self, url):
        self._redis = self._stack.enter_context(redis.Redis.from_url(url))
        self._redis.flushall()
        return url

    def drained(self):
        return not self._redis.exists(*self.unfinished)


class Dramatiq(_OnRedis):
    package, server, share = "dramatiq", "dramatiq-redis", 0.2
    unfinished = ("dramatiq:default.msgs",)

    def start(self):
        self.env["dramatiq_queue_prefetch"] = "1000"
        super().start()


class Celery(_OnRedis):
    package, server, share = "celery", "celery-redis", 0.2
    unfinished = ("celery", "unacked")

    def __init__(self, *given, children=0):
        """With `children` it uses the prefork pool."""
        super().__init__(*given)
        self.env["BENCH_CHILDREN"] = str(children)

    def stored(self, count, workload):
        """Publish items while the worker is frozen, and wait until Redis has them."""
        self.publish(count, workload)
        waiting = partial(self._redis.llen, "celery")
        for _ in self.waiting(lambda: waiting() >= count, "the items to be stored", waiting):
            time.sleep(0.1)


class BullMq(_OnRedis):
    """On Node, its faster runtime. Its Python port cannot be installed beside PgQueuer."""

    server = "bullmq-redis"
    unfinished = ("bull:bench:wait", "bull:bench:active")

    def command(self):
        node, folder = program("node"), ROOT / "build" / "-".join(_NODE_PACKAGES)
        if not (folder / "package-lock.json").exists():
            install = [program("npm"), "install", "--ignore-scripts", "--prefix", folder]
            done = subprocess.run([*install, *_NODE_PACKAGES], capture_output=True, text=True)
            if done.returncode:
                raise Missing(f"`npm install` failed: {done.stderr[-500:]}")
        self.env["NODE_PATH"] = str(folder / "node_modules")
        return [node, _PROGRAMS / "with_bullmq.cjs"]


def _require(package):
    if not find_spec(package):
        raise Missing(f"{package} is not installed; it comes with the `bench` extra")


PEERS = {
    "pgqueuer": PgQueuer,
    "river": River,
    "bullmq": BullMq,
    "dramatiq": Dramatiq,
    "celery": Celery,
}
