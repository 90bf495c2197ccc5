"""Publishes with Kafka's own Java client, as a producer in another language would."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest


def send_with_java(kafka, topic_name, events):
    """Send each event as a record keyed by its account. Return their partitions."""
    if shutil.which("javac") is None:
        pytest.skip("running a Java source file needs a JDK")
    source = Path(__file__).with_name("SendEvents.java")
    java = ["java", "-XX:TieredStopAtLevel=1", "-cp", kafka.classpath]
    done = subprocess.run(
        [*java, source, kafka.address, topic_name],
        input="".join(f"{event['account']}\t{json.dumps(event)}\n" for event in events),
        capture_output=True,
        encoding="utf-8",
        timeout=120,
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return [int(line) for line in done.stdout.split()]
