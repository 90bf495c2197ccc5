"""Real Kafka, Redis, FoundationDB and PostgreSQL servers for tests, benchmarks and development."""

from tests.servers.base import Missing, Server, free_port
from tests.servers.certificates import Certificates
from tests.servers.config import write_config
from tests.servers.foundationdb import FdbCluster
from tests.servers.kafka import Kafka
from tests.servers.kafka_cluster import KafkaCluster
from tests.servers.postgres import Postgres
from tests.servers.redis import Redis
from tests.servers.replicated_fdb import ReplicatedFdb

__all__ = [
    "Certificates",
    "FdbCluster",
    "Kafka",
    "KafkaCluster",
    "Missing",
    "Postgres",
    "Redis",
    "ReplicatedFdb",
    "Server",
    "free_port",
    "write_config",
]
