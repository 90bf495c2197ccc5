"""A Redis server. It is only a cache, so it saves nothing and restarts empty."""

import redis

from tests.servers.base import Server, program
from tests.servers.hosts import Container, Process


class Redis(Server):
    @property
    def url(self):
        return f"redis://{self.address}"

    def _options(self):
        return ["--port", str(self.port), "--save", "", "--protected-mode", "no"]

    def _container(self):
        return Container("redis:7", self.port, command=["redis-server", *self._options()])

    def _process(self):
        command = [program("redis-server"), "--bind", self.machine.ip, *self._options()]
        return Process([*self.machine.enter, *command], self.folder / "redis.log")

    def _ready(self):
        try:
            with redis.Redis.from_url(self.url, socket_timeout=1) as client:
                return client.ping()
        except redis.RedisError:
            return False
