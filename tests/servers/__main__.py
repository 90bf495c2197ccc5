"""Start Kafka, Redis and two FoundationDB clusters, and write a configuration for them."""

import argparse
import signal
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from fairlane.schemas.config import ServerConfig
from tests.servers import (
    Certificates,
    FdbCluster,
    Kafka,
    KafkaCluster,
    Missing,
    Redis,
    ReplicatedFdb,
    write_config,
)


def serve(hours, production, stack):
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fairlane-servers-")))

    def start(kind, name, *shared):
        try:
            server = stack.enter_context(kind(folder / name, *shared))
        except Missing as reason:
            print(f"{name:<9} left out: {reason}", flush=True)
            return None
        print(f"{name:<9} {server.address}", flush=True)
        return server

    broker, database = (KafkaCluster, ReplicatedFdb) if production else (Kafka, FdbCluster)
    tls = [Certificates(folder / "tls")] if production else []
    kafka, redis = start(broker, "kafka", *tls), start(Redis, "redis")
    clusters = [start(database, name, *tls) for name in ("fdb-free", "fdb-pro")]
    config = write_config(
        folder / "fairlane.toml",
        kafka=kafka,
        redis=redis,
        clusters=filter(None, clusters),
        url=ServerConfig().url,
    )
    print(publish(config, stack))
    print(f"Ctrl-C stops the servers and deletes their data; so does the end of {hours:g} hours.")
    if production and any(clusters):
        print("FoundationDB's clients need its certificates:")
        print("export", *(f"{name}={value}" for name, value in tls[0].fdb_env.items()))
    print("Next, in another terminal: fairlane dev", flush=True)
    time.sleep(hours * 3600)


def publish(config, stack):
    """Copy the configuration to ./fairlane.toml for as long as the servers run, if it is free."""
    target, text = Path("fairlane.toml"), config.read_bytes()
    try:
        with target.open("xb") as file:
            file.write(text)
    except FileExistsError:
        return f"./{target} exists and is left alone. Use: export FAIRLANE_CONFIG={config}"

    @stack.callback
    def remove_unless_edited():
        if target.exists() and target.read_bytes() == text:
            target.unlink()

    return f"Wrote ./{target}"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.servers", description=__doc__)
    parser.add_argument("--hours", type=float, default=8, help="stop after this long (default 8)")
    parser.add_argument(
        "--production",
        action="store_true",
        help="three brokers with SASL over TLS, and three processes with TLS in each FoundationDB",
    )
    options = parser.parse_args()
    if not 0 < options.hours <= 1000:
        parser.error("--hours must be above 0 and at most 1000")
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        serve(options.hours, options.production, stack)


if __name__ == "__main__":
    main()
