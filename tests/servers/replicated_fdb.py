"""A FoundationDB cluster of three processes, with `double` redundancy and TLS.

Its clients need `certificates.fdb_env` in their environment.
"""

import json
import os
import secrets
import shutil
import socket
import ssl
import subprocess
from pathlib import Path

from tests.servers.base import LOOPBACK, Cluster, Server, free_ports, program
from tests.servers.certificates import Certificates
from tests.servers.foundationdb import OPTIONS, require_client_library
from tests.servers.hosts import Process


class FdbProcess(Server):
    def __init__(self, folder, machine, port, connection, certificates):
        self._env = os.environ | certificates.fdb_env
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._tls.load_verify_locations(certificates.ca)
        self._tls.load_cert_chain(certificates.bundle)
        super().__init__(folder, machine, port)
        (self.folder / "fdb.cluster").write_text(connection)

    def lose(self):
        """kill -9, and its disk is gone. It starts again empty."""
        self.kill()
        shutil.rmtree(self.folder / "data")

    def _container(self):
        raise NotImplementedError

    def _process(self):
        command = [program("fdbserver"), "-C", "fdb.cluster", "-p", f"{self.address}:tls"]
        # Copies go to different machines, and by default one host's processes count as one.
        command += ["--locality-machineid", self.folder.name, "--locality-zoneid", self.folder.name]
        command += ["--datadir", "data", *OPTIONS]
        return Process([*self.machine.enter, *command], self.folder / "fdbserver.log", self._env)

    def _ready(self):
        """With a whole handshake: after a failed one, the server shuns the address for 9 s."""
        try:
            with socket.create_connection((self.machine.ip, self.port), timeout=10) as plain:
                self._tls.wrap_socket(plain, server_hostname=self.machine.ip).close()
        except OSError:
            return False
        return True


class ReplicatedFdb(Cluster):
    """Each process is also a coordinator."""

    def __init__(self, folder, certificates=None, machines=(LOOPBACK,) * 3):
        require_client_library()
        program("fdbcli")
        folder = Path(folder).absolute()
        self.certificates = certificates or Certificates(folder / "tls")
        self._env = os.environ | self.certificates.fdb_env
        self._configured = False
        places = list(zip(machines, free_ports(len(machines)), strict=True))
        self.address = ",".join(f"{machine.ip}:{port}:tls" for machine, port in places)
        connection = f"fairlane:{secrets.token_hex(8)}@{self.address}\n"
        self.members = [
            FdbProcess(folder / f"process-{number}", *place, connection, self.certificates)
            for number, place in enumerate(places)
        ]
        self.cluster_file = folder / "fdb.cluster"
        # fdbcli has a copy, so that clients must follow a change of coordinators by themselves.
        self._cli_file = folder / "fdbcli.cluster"
        for file in (self.cluster_file, self._cli_file):
            file.write_text(connection)

    def renew_coordinators(self):
        """Write the cluster's state to every coordinator, as an operator must after a lost disk.

        One that returns empty may stay so, and two empty ones would start a new database.
        """
        reply = self.cli(f"coordinators description=fairlane_{secrets.token_hex(4)}")
        assert "Coordination state changed" in reply, reply

    def cli(self, line):
        command = ["fdbcli", "-C", self._cli_file, "--no-status", "--timeout", "20"]
        done = subprocess.run(
            [*command, "--exec", line], env=self._env, capture_output=True, text=True, timeout=60
        )
        return done.stdout + done.stderr

    def status(self):
        """The `cluster` part of `status json`, or nothing if the cluster does not answer."""
        reply = self.cli("status json")
        if "{" not in reply:
            return {}
        return json.JSONDecoder().raw_decode(reply, reply.index("{"))[0].get("cluster", {})

    def whole(self):
        if not self._configured:
            reply = self.cli("configure new double ssd")
            self._configured = "Database created" in reply or "already exists" in reply
        status = self.status()
        tolerance = status.get("fault_tolerance", {})
        processes = status.get("processes", {}).values()
        return (
            len(processes) == len(self.members)
            and all(map(_stores_data, processes))
            and status.get("database_available", False)
            and status.get("recovery_state", {}).get("name") == "fully_recovered"
            and status.get("data", {}).get("state", {}).get("min_replicas_remaining", 0) >= 2
            and tolerance.get("max_zone_failures_without_losing_data", 0) > 0
        )


def _stores_data(process):
    """A lost disk's storage server has no figures, but for a minute counts as a copy."""
    stores = [role for role in process["roles"] if role["role"] == "storage"]
    return bool(stores) and all("data_version" in role for role in stores)
