"""The servers of a whole run. Each starts when it is first needed."""

from types import SimpleNamespace
from urllib.parse import urlsplit

import psutil

from fairlane.runtime.addresses import Address
from fairlane.runtime.config import load_config
from fairlane.schemas.errors import InvalidInput
from tests.servers import FdbCluster, Kafka, Missing, Postgres, Redis


class DurableRedis(Redis):
    def _options(self):
        return [*super()._options(), "--appendonly", "yes", "--appendfsync", "everysec"]


class TunedPostgres(Postgres):
    # The jobs fit in memory, no checkpoint is forced in a run, and no query waits to be compiled.
    options = ("--shared_buffers=512MB", "--max_wal_size=4GB", "--jit=off")


_KINDS = {
    "kafka": Kafka,
    "cache": Redis,
    "fdb-free": FdbCluster,
    "fdb-pro": FdbCluster,
    "postgres": TunedPostgres,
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
