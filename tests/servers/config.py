"""The configuration file for a set of servers."""

import json
from pathlib import Path

from tests.servers.base import free_port
from tests.servers.kafka_cluster import KafkaCluster


def write_config(
    path, *, kafka=None, redis=None, clusters=(), namespace="fairlane", url=None, **settings
):
    """Write a configuration with tiers `free` and `pro` on a database each, and return its path.

    What has no server is embedded, beside the file. `url` defaults to a free port. `settings`
    are added at the top level, and a dict is merged into its section: `log={"partitions": 2}`.
    """
    path = Path(path).absolute()
    embedded = path.parent / ".fairlane"  # absolute, so that a copy of the file means the same
    places = [{"cluster_file": str(cluster.cluster_file)} for cluster in clusters]
    places += [{"path": str(embedded / name)} for name in ("free", "pro")[len(places) :]]
    log = {"kafka": kafka.address} if kafka else {"path": str(embedded / "log")}
    if isinstance(kafka, KafkaCluster):
        log |= kafka.security()
    table = {
        "namespace": namespace,
        "log": log,
        "cache": {"redis": redis.url} if redis else {},
        "server": {"url": url or f"http://127.0.0.1:{free_port()}"},
        "databases": {"free": places[0], "pro": places[1]},
        "tiers": {
            "free": {"database": "free", "shards": 4},
            "pro": {"database": "pro", "shards": 2},
        },
    }
    for name, value in settings.items():
        table[name] = table.get(name, {}) | value if isinstance(value, dict) else value
    path.write_text("\n".join(_toml(table)) + "\n", encoding="utf-8")
    return path


def _toml(table, section=()):
    values = {name: value for name, value in table.items() if not isinstance(value, dict)}
    if section and values:
        yield f"\n[{'.'.join(section)}]"
    for name, value in values.items():
        yield f"{name} = {json.dumps(value, ensure_ascii=False)}"
    for name, value in table.items():
        if name not in values:
            yield from _toml(value, (*section, name))
