"""Creates Kafka topics, with as many replicas as the cluster can hold when it is whole."""

from collections.abc import Collection

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient, ClusterMetadata  # type: ignore[attr-defined]
from confluent_kafka.cimpl import NewTopic

from fairlane.schemas.config import LogConfig
from fairlane.schemas.errors import Refused

_REPLICAS = 3


def least_replicas(settings: LogConfig, cluster: ClusterMetadata) -> int:
    """A cluster lists only the brokers that are up, so look for signs of the others too."""
    holders = {
        broker
        for topic in cluster.topics.values()
        for partition in topic.partitions.values()
        for broker in partition.replicas
    }
    named = {address.strip() for address in str(settings.kafka).split(",")} - {""}
    return settings.replication or min(
        _REPLICAS, max(len(named), len({*holders, *cluster.brokers}))
    )


def least_in_sync(replicas: int) -> int:
    return replicas // 2 + 1 if replicas > 2 else 1


def create_topics(
    admin: AdminClient, settings: LogConfig, cluster: ClusterMetadata, names: Collection[str]
) -> None:
    """Ask for the most replicas first: a KRaft cluster also counts the brokers that are down."""
    least = least_replicas(settings, cluster)
    for replicas in range(settings.replication or _REPLICAS, least - 1, -1):
        try:
            return _create(admin, settings, names, replicas)
        except KafkaException as error:
            if error.args[0].code() != KafkaError.INVALID_REPLICATION_FACTOR:
                raise
    raise Refused(
        f"the topics need {least} replicas, and Kafka at {settings.kafka} has only "
        f"{len(cluster.brokers)} up; start its other brokers, or set `log.replication` lower"
    )


def _create(admin: AdminClient, settings: LogConfig, names: Collection[str], replicas: int) -> None:
    options = {
        "message.timestamp.type": "LogAppendTime",
        "cleanup.policy": "delete",
        "retention.ms": str(settings.retention.ms),
        "retention.bytes": "-1",
        "min.insync.replicas": str(least_in_sync(replicas)),
    }
    wanted = [NewTopic(name, settings.partitions, replicas, config=options) for name in names]
    for future in admin.create_topics(wanted, request_timeout=30).values():
        try:
            future.result()
        except KafkaException as error:
            if error.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
                raise
