"""A one-process FoundationDB cluster on the `ssd` engine."""

import functools
import secrets
import shutil
import subprocess
import threading

from tests.servers.base import Missing, Server, program
from tests.servers.hosts import Container, Process

OPTIONS = [
    "--cache-memory=256MiB",
    # By default, writes stop when under 5% of the disk is free, however large the disk.
    "--knob-min-available-space-ratio=0.0001",
    "--knob-min-available-space-ratio-safety-buffer=0",
    # Fairlane gathers its own commits, so few would arrive during these waits of 0.5 and 1 ms.
    "--knob-commit-transaction-batch-interval-from-idle=0.00001",
    "--knob-commit-transaction-batch-interval-min=0.0001",
]

_loading = threading.Lock()


class FdbCluster(Server):
    def __init__(self, folder):
        require_client_library()
        # A name of its own keeps a stale client out of a later cluster on the same port.
        self._name = f"fairlane:{secrets.token_hex(8)}"
        self._configured = False
        super().__init__(folder)
        self.cluster_file.write_text(f"{self._name}@{self.address}\n")

    @property
    def cluster_file(self):
        return self.folder / "fdb.cluster"

    def wipe(self):
        """Lose all data, and come back as an empty database under the same cluster file."""
        self._host.remove()
        if not self.in_container:
            shutil.rmtree(self.folder / "data")
        self._configured = False
        self.start()

    def _container(self):
        env = {
            "FDB_NETWORKING_MODE": "host",
            "FDB_PORT": str(self.port),
            "FDB_CLUSTER_FILE_CONTENTS": f"{self._name}@{self.address}",
        }
        return Container("foundationdb/foundationdb:7.3.63", self.port, env=env)

    def _process(self):
        program("fdbcli")
        command = [program("fdbserver"), "-C", self.cluster_file, "-p", self.address]
        return Process([*command, "--datadir", "data", *OPTIONS], self.folder / "fdbserver.log")

    def _ready(self):
        if not self._configured:
            reply = self._cli("configure new single ssd")
            self._configured = "Database created" in reply or "already exists" in reply
        return self._configured and "not found" in self._cli("get probe")

    def _cli(self, line):
        command = ["fdbcli", "--no-status", "--timeout", "10", "--exec", line]
        if self.in_container:
            return self._host.run(command)
        done = subprocess.run(
            [*command, "-C", self.cluster_file], capture_output=True, text=True, timeout=60
        )
        return done.stdout + done.stderr


def require_client_library():
    with _loading:
        error = _load_client_library()
    if error:
        raise Missing(f"no FoundationDB 7.3 client library: {error}")


@functools.cache
def _load_client_library():
    """Return the first attempt's error: a later one would hide the cause."""
    import fdb

    try:
        fdb.api_version(730)
    except Exception as error:  # the binding raises plain Exception
        return error
