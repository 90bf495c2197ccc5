"""What every test server can do."""

import fcntl
import os
import random
import shutil
import socket
import tempfile
import time
from abc import ABC, abstractmethod
from collections import namedtuple
from contextlib import suppress
from pathlib import Path

from tests.servers.hosts import docker_answers

START_SECONDS = 120

# Where a process runs: its address, and the words that put a command in its network namespace.
Machine = namedtuple("Machine", "ip enter")
LOOPBACK = Machine("127.0.0.1", ())


class Missing(Exception):
    """This machine cannot run the server."""


# Below the ephemeral range, so that no client takes a port while its server restarts.
_untried_ports = random.SystemRandom().sample(range(15_000, 32_000), 17_000)
# A process holds a port by locking that byte of this file, until it ends.
_PORTS_FILE = Path(tempfile.gettempdir(), f"fairlane-test-ports-{os.getuid()}")
_port_locks = os.open(_PORTS_FILE, os.O_CREAT | os.O_WRONLY, 0o600)


def free_port():
    """No other test gets the same port, even while nothing listens on it."""
    while _untried_ports:
        port = _untried_ports.pop()
        with socket.socket() as probe, suppress(OSError):
            fcntl.lockf(_port_locks, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("no free port on 127.0.0.1")


def free_ports(count):
    return [free_port() for _ in range(count)]


def program(name):
    if path := shutil.which(name):
        return path
    raise Missing(f"`{name}` is not on PATH")


class Server(ABC):
    """A server on a loopback port. It keeps its port and data across restarts.

    `with Server(folder) as server` starts it and removes it afterwards. Given a `machine`, it is
    a process there, and never a container.
    """

    def __init__(self, folder, machine=None, port=None):
        self.folder = Path(folder).absolute()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.machine = machine or LOOPBACK
        self.port = port or free_port()
        self.address = f"{self.machine.ip}:{self.port}"
        self.in_container = machine is None and docker_answers()
        self._host = self._container() if self.in_container else self._process()

    @abstractmethod
    def _container(self): ...

    @abstractmethod
    def _process(self): ...

    @abstractmethod
    def _ready(self): ...

    @property
    def pid(self):
        return self._host.pid

    def running(self):
        return self._host.running()

    def start(self, wait=True):
        """Return once the server answers. Harmless if it is running."""
        if not self._host.running():
            self._host.start()
        deadline = time.monotonic() + START_SECONDS
        while wait and not self._ready():
            if not self._host.running() or time.monotonic() > deadline:
                self.kill()
                tail = self._host.output()[-4000:]
                raise RuntimeError(f"{type(self).__name__} did not start:\n{tail}")
            time.sleep(0.05)
        return self

    def stop(self):
        """Shut down cleanly."""
        self._host.stop()

    def kill(self):
        """kill -9."""
        self._host.kill()

    def restart(self):
        self.stop()
        self.start()

    def pause(self):
        """Freeze the server: connections stay open and nothing is answered."""
        self._host.pause()

    def resume(self):
        self._host.resume()

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self._host.remove()
            raise

    def __exit__(self, *_):
        self._host.remove()


class Cluster(ABC):
    """Servers that work as one, each of which can fail by itself. Use it in a `with`."""

    in_container = False
    members: list[Server]

    @abstractmethod
    def whole(self):
        """Whether every member has caught up, so that any one may be lost."""

    def start(self):
        """Start or resume every member, and return once the cluster is whole."""
        for member in self.members:
            member.start(wait=False).resume()
        for member in self.members:
            member.start()
        return self.wait_until_whole()

    def wait_until_whole(self):
        deadline = time.monotonic() + 2 * START_SECONDS
        while not self.whole():
            if time.monotonic() > deadline:
                raise RuntimeError(f"the cluster in {self.members[0].folder.parent} is not whole")
            time.sleep(0.5)
        return self

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        for member in self.members:
            member.kill()
