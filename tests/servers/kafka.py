"""A one-node Kafka cluster in KRaft mode."""

import base64
import fcntl
import logging
import os
import socket
import subprocess
import uuid
from pathlib import Path

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient

from tests.servers.base import Missing, Server, free_port, program
from tests.servers.hosts import Container, Process

VERSION = "4.1.0"

_POM = f"""\
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>fairlane</groupId><artifactId>test-broker</artifactId><version>1</version>
  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId>
      <version>{VERSION}</version>
    </dependency>
    <dependency>
      <groupId>org.slf4j</groupId><artifactId>slf4j-simple</artifactId><version>1.7.36</version>
    </dependency>
  </dependencies>
</project>
"""

_SETTINGS = {
    "node.id": 1,
    "process.roles": "broker,controller",
    "controller.listener.names": "CONTROLLER",
    "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT",
    "auto.create.topics.enable": "false",
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 1000,
    "offsets.topic.num.partitions": 1,
    "offsets.topic.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "transaction.state.log.replication.factor": 1,
    "log.initial.task.delay.ms": 500,
    "log.retention.check.interval.ms": 500,
    "log.cleaner.dedupe.buffer.size": 4 << 20,
    "log.index.size.max.bytes": 1 << 20,
    # After kill -9 the broker cannot register again until its old session has ended.
    "broker.heartbeat.interval.ms": 500,
    "broker.session.timeout.ms": 4000,
}

_JVM = [
    "-Xms64m",
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",
    "-Djava.net.preferIPv4Stack=true",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
]


def classpath():
    """The broker's and the Java client's jars, for `java -cp`. Maven resolves them once."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "fairlane" / f"kafka-{VERSION}"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "jars").exists():
            (folder / "pom.xml").write_text(_POM)
            goal = ["dependency:copy-dependencies", "-DoutputDirectory=partial"]
            _run([program("mvn"), "--batch-mode", "--quiet", *goal], folder)
            (folder / "partial").rename(folder / "jars")
    return str(folder / "jars" / "*")


def new_cluster_id():
    return base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")


def broker_process(server, settings, cluster_id, heap):
    """Format the server's folder, and return the process that will run a broker in it."""
    java = [program("java"), f"-Xmx{heap}", *_JVM, "-cp", classpath()]
    file = server.folder / "server.properties"
    settings = settings | {"log.dirs": "data"}
    file.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    tool = ["kafka.tools.StorageTool", "format", f"--cluster-id={cluster_id}", "--config", file]
    _run([*java, *tool], server.folder)
    return Process([*server.machine.enter, *java, "kafka.Kafka", file], server.folder / "kafka.log")


class Kafka(Server):
    @property
    def classpath(self):
        return classpath()

    def _settings(self, interface):
        controller = f"127.0.0.1:{free_port()}"
        return _SETTINGS | {
            "listeners": f"PLAINTEXT://{interface}:{self.port},CONTROLLER://{controller}",
            "advertised.listeners": f"PLAINTEXT://{self.address}",
            "controller.quorum.voters": f"1@{controller}",
        }

    def _container(self):
        env = {
            "KAFKA_" + name.upper().replace(".", "_"): str(value)
            for name, value in self._settings("").items()
        }
        return Container(f"apache/kafka:{VERSION}", self.port, env=env)

    def _process(self):
        return broker_process(self, self._settings("127.0.0.1"), new_cluster_id(), "768m")

    def _ready(self):
        try:
            socket.create_connection(("127.0.0.1", self.port), timeout=1).close()
            admin = AdminClient({"bootstrap.servers": self.address}, logger=logging.getLogger())
            cluster = admin.list_topics(timeout=2)
        except (OSError, KafkaException):
            return False
        partitions = [each for t in cluster.topics.values() for each in t.partitions.values()]
        return bool(cluster.brokers) and all(each.leader >= 0 for each in partitions)


def _run(command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=240)
    if done.returncode:
        output = (done.stdout + done.stderr)[-1000:]
        raise Missing(f"`{command[0]}` failed (Kafka needs Java 17 or later)\n{output}")
