"""Three Kafka brokers in KRaft mode, with SASL over TLS and Kafka's own failover times.

with KafkaCluster(folder, users=["producer"]) as kafka:
    kafka.allow("producer", "topic", "fairlane.", ["write"], prefixed=True)
    write_config(path, kafka=kafka, log=kafka.security("producer"))
    kafka.members[0].kill()  # or stop, pause, resume, start
    kafka.start()
"""

import logging
import secrets
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from confluent_kafka import KafkaException
from confluent_kafka.admin import (
    AclBinding,
    AclBindingFilter,
    AclOperation,
    AclPermissionType,
    AdminClient,
    ResourcePatternType,
    ResourceType,
)

from tests.servers.base import LOOPBACK, Cluster, Server, free_ports
from tests.servers.certificates import Certificates
from tests.servers.kafka import broker_process, new_cluster_id

SUPERUSER = "admin"

_SETTINGS = {
    "process.roles": "broker,controller",
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "CLIENT",
    "listener.security.protocol.map": "CLIENT:SASL_SSL,CONTROLLER:SASL_SSL,CERTIFIED:SSL",
    "listener.name.certified.ssl.client.auth": "required",
    "listener.name.client.sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER",
    "sasl.enabled.mechanisms": "PLAIN",
    "sasl.mechanism.controller.protocol": "PLAIN",
    "sasl.mechanism.inter.broker.protocol": "PLAIN",
    "ssl.keystore.type": "PEM",
    "ssl.truststore.type": "PEM",
    "super.users": f"User:{SUPERUSER}",
    "auto.create.topics.enable": "false",
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 1000,
    # The rest only make a broker smaller.
    "offsets.topic.num.partitions": 3,
    "transaction.state.log.num.partitions": 1,
    "log.cleaner.dedupe.buffer.size": 4 << 20,
    "log.index.size.max.bytes": 1 << 20,
    "background.threads": 2,
    "num.io.threads": 2,
    "num.network.threads": 1,
}
_LOGIN = "org.apache.kafka.common.security.{} required {};"


class Broker(Server):
    def __init__(self, folder, machine, port, settings, cluster_id):
        self.id = settings["node.id"]
        self._settings, self._cluster_id = settings, cluster_id
        super().__init__(folder, machine, port)

    def _container(self):
        raise NotImplementedError

    def _process(self):
        return broker_process(self, self._settings, self._cluster_id, "384m")

    def _ready(self):
        """A broker listens only once it has joined the cluster."""
        try:
            socket.create_connection((self.machine.ip, self.port), timeout=1).close()
        except OSError:
            return False
        return True


class KafkaCluster(Cluster):
    """With `users`, ACLs are on, and each of them may do nothing until `allow` says so.

    `address` takes SASL over TLS, and `certified_address` a client's certificate instead.
    """

    def __init__(self, folder, certificates=None, machines=(LOOPBACK,) * 3, *, users=()):
        folder = Path(folder).absolute()
        self.certificates = certificates or Certificates(folder / "tls")
        self.passwords = {user: secrets.token_hex(12) for user in (SUPERUSER, *users)}
        ports = iter(free_ports(3 * len(machines)))
        clients, controllers, certified = (
            [f"{machine.ip}:{next(ports)}" for machine in machines] for _ in range(3)
        )
        self.address, self.certified_address = ",".join(clients), ",".join(certified)
        common = _SETTINGS | self._security_settings(acls=bool(users))
        common["controller.quorum.voters"] = ",".join(
            f"{number}@{address}" for number, address in enumerate(controllers)
        )
        cluster_id = new_cluster_id()

        def broker(n):
            public = f"CLIENT://{clients[n]},CERTIFIED://{certified[n]}"
            own = {"node.id": n, "advertised.listeners": public}
            own["listeners"] = f"{public},CONTROLLER://{controllers[n]}"
            port = int(clients[n].partition(":")[2])
            return Broker(folder / f"broker-{n}", machines[n], port, common | own, cluster_id)

        with ThreadPoolExecutor() as pool:
            self.members = list(pool.map(broker, range(len(machines))))

    def security(self, user=SUPERUSER):
        """A client's settings, under the names that librdkafka and `[log]` share."""
        return {
            "security.protocol": "sasl_ssl",
            "sasl.mechanism": "PLAIN",
            "sasl.username": user,
            "sasl.password": self.passwords[user],
            "ssl.ca.location": str(self.certificates.ca),
        }

    def admin(self):
        """A new client, which therefore remembers no broker that has since failed."""
        settings = {"bootstrap.servers": self.address, "log_level": 0} | self.security()
        return AdminClient(settings, logger=logging.getLogger())

    def allow(self, user, resource, name, operations, *, prefixed=False):
        """`resource` is topic, group, transactional_id, or broker for `kafka-cluster`."""
        pattern = ResourcePatternType.PREFIXED if prefixed else ResourcePatternType.LITERAL
        scope = (ResourceType[resource.upper()], name, pattern, f"User:{user}", "*")
        wanted = [
            AclBinding(*scope, AclOperation[operation.upper()], AclPermissionType.ALLOW)
            for operation in operations
        ]
        admin = self.admin()
        for future in admin.create_acls(wanted, request_timeout=30).values():
            future.result()
        query = AclBindingFilter(*scope, AclOperation.ANY, AclPermissionType.ALLOW)
        while not set(wanted) <= set(admin.describe_acls(query, request_timeout=30).result()):
            time.sleep(0.1)

    def whole(self):
        try:
            cluster = self.admin().list_topics(timeout=5)
        except KafkaException:
            return False
        return len(cluster.brokers) == len(self.members) and all(
            partition.leader >= 0 and len(partition.isrs) == len(partition.replicas)
            for topic in cluster.topics.values()
            for partition in topic.partitions.values()
        )

    def _security_settings(self, acls):
        own = f'username="{SUPERUSER}" password="{self.passwords[SUPERUSER]}"'
        known = " ".join(f'user_{user}="{word}"' for user, word in self.passwords.items())
        plain = _LOGIN.format("plain.PlainLoginModule", f"{own} {known}")
        scram = _LOGIN.format("scram.ScramLoginModule", "")
        oauth = _LOGIN.format("oauthbearer.OAuthBearerLoginModule", "")  # takes unsigned tokens
        authorizer = "org.apache.kafka.metadata.authorizer.StandardAuthorizer"
        return {
            "authorizer.class.name": authorizer if acls else "",
            "listener.name.controller.plain.sasl.jaas.config": plain,
            "listener.name.client.plain.sasl.jaas.config": plain,
            "listener.name.client.scram-sha-256.sasl.jaas.config": scram,
            "listener.name.client.scram-sha-512.sasl.jaas.config": scram,
            "listener.name.client.oauthbearer.sasl.jaas.config": oauth,
            "ssl.keystore.location": self.certificates.bundle,
            "ssl.truststore.location": self.certificates.ca,
        }
