"""A PostgreSQL server with durable commits, always as a local process."""

import os
import secrets
import shutil
import signal
import subprocess
from pathlib import Path

import psycopg

from tests.servers.base import Missing, Server
from tests.servers.hosts import Process


class Postgres(Server):
    options = ()

    @property
    def url(self):
        return f"postgresql://tester@{self.address}/postgres"

    def new_database(self, options=""):
        """Create an empty database, and return its URL."""
        name = f"d{secrets.token_hex(5)}"
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} {options}")
        return f"{self.url.rpartition('/')[0]}/{name}"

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
        create = [*as_user, self._programs / "initdb", "-D", "data", "-U", "tester", "-A", "trust"]
        create += ["--encoding=UTF8", "--no-locale", "--no-sync"]
        done = subprocess.run(create, cwd=self.folder, capture_output=True)
        if done.returncode:
            raise Missing(f"`initdb` failed: {done.stderr.decode()}")
        listen = ["-h", "127.0.0.1", "-p", self.port, "-k", ""]
        command = [*as_user, self._programs / "postgres", "-D", "data", *listen, *self.options]
        return Process(command, self.folder / "postgres.log")

    _container = _process

    def _ready(self):
        return not subprocess.call([self._programs / "pg_isready", "-q", "-d", self.url])

    def stop(self):
        """SIGINT ends the clients' sessions, for which SIGTERM would wait."""
        if self.running():
            os.kill(self.pid, signal.SIGINT)
        super().stop()

    def __exit__(self, *_):
        self.stop()  # a kill would leave its shared memory behind
