"""Creates Kafka topics that keep what they confirm, on as many replicas as the cluster holds."""

import logging
from collections.abc import Collection

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    AdminClient,
    AlterConfigOpType,
    ClusterMetadata,
    ConfigEntry,
    ConfigResource,
)
from confluent_kafka.cimpl import NewTopic

from fairlane.schemas.config import LogConfig
from fairlane.schemas.errors import Refused

logger = logging.getLogger(__name__)

_REPLICAS = 3
_LIMIT = {"request_timeout": 10}
_SETTING_REFUSED = (KafkaError.POLICY_VIOLATION, KafkaError.INVALID_CONFIG)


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


def _safeguards(replicas: int) -> dict[str, str]:
    """The settings without which a topic can lose what it has confirmed."""
    synced = {"flush.messages": "1"} if least_in_sync(replicas) == 1 else {}
    return {"unclean.leader.election.enable": "false"} | synced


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


def safeguard(admin: AdminClient, cluster: ClusterMetadata, names: Collection[str]) -> None:
    """Give existing topics the safeguards that they lack, one by one, as far as Kafka allows."""
    resources = [ConfigResource("topic", name) for name in names if name in cluster.topics]
    refusals: dict[str, str] = {}
    for resource, found in admin.describe_configs(resources, **_LIMIT).items() if resources else ():
        replicas = min(len(x.replicas) for x in cluster.topics[resource.name].partitions.values())
        for setting, value in _safeguards(replicas).items():
            entry = ConfigEntry(setting, value, incremental_operation=AlterConfigOpType.SET)
            change = ConfigResource("topic", resource.name, incremental_configs=[entry])
            try:
                present = found.result().get(setting)
                if present is None or present.value != value:
                    admin.incremental_alter_configs([change], **_LIMIT)[change].result()
            except KafkaException as error:
                refusals[f"{setting}={value}"] = error.args[0].str()
    for wanted, cause in refusals.items():
        logger.warning("cannot make sure that the topics have %s: %s", wanted, cause)


def _create(admin: AdminClient, settings: LogConfig, names: Collection[str], replicas: int) -> None:
    options = {
        "message.timestamp.type": "LogAppendTime",
        "cleanup.policy": "delete",
        "retention.ms": str(settings.retention.ms),
        "retention.bytes": "-1",
        "min.insync.replicas": str(least_in_sync(replicas)),
    }
    try:
        _ask(admin, settings, names, replicas, options | _safeguards(replicas))
    except KafkaException as error:
        if error.args[0].code() not in _SETTING_REFUSED:
            raise
        _ask(admin, settings, names, replicas, options)  # a managed cluster fixes some itself


def _ask(
    admin: AdminClient,
    settings: LogConfig,
    names: Collection[str],
    replicas: int,
    options: dict[str, str],
) -> None:
    wanted = [NewTopic(name, settings.partitions, replicas, config=options) for name in names]
    for future in admin.create_topics(wanted, request_timeout=30).values():
        try:
            future.result()
        except KafkaException as error:
            if error.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
                raise
