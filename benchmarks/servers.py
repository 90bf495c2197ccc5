"""The servers of a whole run. Each starts when it is first needed."""

import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import psutil

from fairlane.runtime.addresses import Address
from fairlane.runtime.config import load_config
from fairlane.schemas.errors import InvalidInput
from tests.servers import FdbCluster, Kafka, Missing, Redis, Server
from tests.servers.hosts import Process

# The jobs fit in memory, no checkpoint is forced during a run, and no query waits to be compiled.
_TUNING = ["--shared_buffers=512MB", "--max_wal_size=4GB", "--jit=off"]


class DurableRedis(Redis):
    def _options(self):
        return [*super()._options(), "--appendonly", "yes", "--appendfsync", "everysec"]


class Postgres(Server):
    """PostgreSQL with durable commits, always as a local process."""

    @property
    def url(self):
        return f"postgresql://bench@{self.address}/postgres"

    def _process(self):
        self.in_container = False
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True)
        if not (initdb := shutil.which("initdb") or next(iter(debian), None)):
            raise Missing("PostgreSQL's `initdb` is neither on PATH nor in /usr/lib/postgresql")
        self._programs = Path(initdb).resolve().parent
        as_user = []
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            as_user = ["setpriv", "--reuid=nobody", "--regid=65534", "--clear-groups"]
            self.folder.parent.chmod(0o711)
            shutil.chown(self.folder, "nobody")
        create = [*as_user, self._programs / "initdb", "-D", "data", "-U", "bench", "-A", "trust"]
        done = subprocess.run([*create, "--no-sync"], cwd=self.folder, capture_output=True)
        if done.returncode:
            raise Missing(f"`initdb` failed: {done.stderr.decode()}")
        listen = ["-h", "127.0.0.1", "-p", self.port, "-k", ""]
        command = [*as_user, self._programs / "postgres", "-D", "data", *listen, *_TUNING]
        return Process(command, self.folder / "postgres.log")

    _container = _process

    def _ready(self):
        return not subprocess.call([self._programs / "pg_isready", "-q", "-d", self.url])

    def __exit__(self, *_):
        self.stop()  # a kill would leave its shared memory behind


_KINDS = {
    "kafka": Kafka,
    "cache": Redis,
    "fdb-free": FdbCluster,
    "fdb-pro": FdbCluster,
    "postgres": Postgres,
    "bullmq-redis": DurableRedis,
    "celery-redis": DurableRedis,
    "dramatiq-redis": DurableRedis,
}


class Servers:
    def __init__(self, folder, stack, config=None):
        """With `config`, Fairlane uses the running servers that it names."""
        self.folder = folder
        self._stack = stack
        self._known = _named_in(load_config(config)) if config else {}

    def __getitem__(self, name):
        if name not in self._known:
            try:
                self._known[name] = self._stack.enter_context(_KINDS[name](self.folder / name))
            except Missing as reason:
                self._known[name] = reason
        if isinstance(self._known[name], Missing):
            raise self._known[name]
        return self._known[name]

    def pids(self, *names):
        """Of those that are local processes."""
        return {name: self[name].pid for name in names if not self[name].in_container}


def _named_in(config):
    found = {
        name: Missing(f"--config names no server for `{name}`")
        for name in ("kafka", "cache", "fdb-free", "fdb-pro")
    }
    if config.log.kafka:
        found["kafka"] = _running(config.log.kafka)
    if config.cache.redis:
        url = config.cache.redis.reveal()
        found["cache"] = _running(urlsplit(url).netloc.rpartition("@")[2], url=url)
    files = [each.cluster_file for each in config.databases.values() if each.cluster_file]
    for name, file in zip(("fdb-free", "fdb-pro"), files, strict=False):
        found[name] = _running(file.read_text().strip().rpartition("@")[2], cluster_file=file)
    return found


def _running(address, **more):
    place = Address.parse(address)
    if not place.loopback:
        raise InvalidInput(f"--config names {address}; benchmarks load only servers on loopback")
    try:
        listeners = [each for each in psutil.net_connections("tcp") if each.status == "LISTEN"]
    except psutil.AccessDenied:  # macOS shows sockets only to root
        listeners = []
    pid = next((each.pid for each in listeners if each.laddr.port == place.port), None)
    return SimpleNamespace(address=address, pid=pid, in_container=pid is None, **more)
