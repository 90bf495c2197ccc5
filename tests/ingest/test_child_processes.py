"""Producers among other processes: forked, spawned and suspended ones."""

import fcntl
import json
import os
import signal
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import pytest

from fairlane import Admin, Producer, PublishError
from fairlane._services import ROLES, running
from fairlane.ingest.log import open_log
from fairlane.ingest.log.partitioning import partition_of
from fairlane.ingest.log.seam import pages
from fairlane.runtime.config import load_config
from fairlane.schemas.routes import Topic
from tests.servers import write_config


@pytest.mark.parametrize("kind", ["embedded", "kafka"])
def test_open_clients_work_in_every_kind_of_child(kind, request, tmp_path, namespace):
    kafka = request.getfixturevalue("kafka") if kind == "kafka" else None
    path = write_config(tmp_path / "fairlane.toml", kafka=kafka, namespace=namespace)
    config = load_config(path)
    with Admin(config) as admin:
        admin.init()
    command = [sys.executable, Path(__file__).with_name("forking.py"), path]
    with running(config, roles=ROLES), subprocess.Popen(command, start_new_session=True) as program:
        try:
            assert program.wait(180) == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(program.pid, signal.SIGKILL)
    topic, partition = Topic("free", "events"), partition_of("a", config.log.partitions)
    with closing(open_log(config)) as log:
        found = pages(log, topic, partition, *log.bounds(topic)[partition])
        ids = [event["id"] for page in found for each in page for event in json.loads(each.value)]
    names = "parent from-c child grandchild fork spawn forkserver afterwards"
    expected = [f"{name}-{n}" for name in names.split() for n in (*range(5), "async")]
    assert [id for id in ids if id != "busy"] == expected


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_suspended_holder_of_the_logs_lock_is_named(tmp_path):
    path = write_config(tmp_path / "fairlane.toml")
    program = """if True:
        import os, signal, sys
        from fairlane import Producer
        from fairlane.ingest.log.embedded import EmbeddedLog
        EmbeddedLog._store = lambda *_, **__: os.kill(os.getpid(), signal.SIGSTOP)
        Producer(sys.argv[1]).enqueue("a", "f")
    """
    with subprocess.Popen([sys.executable, "-c", program, path]) as holder, Producer(path) as other:
        try:
            os.waitpid(holder.pid, os.WUNTRACED)
            with pytest.raises(PublishError, match=f"is suspended.*kill -CONT {holder.pid}"):
                other.enqueue("a", "f")
        finally:
            holder.send_signal(signal.SIGCONT)
        other.enqueue("a", "f")


def test_a_producer_suspended_while_it_waits_for_the_lock_stops_nobody(tmp_path):
    config = load_config(write_config(tmp_path / "fairlane.toml"))
    with Producer(config) as producer, (config.log.path / "turn.lock").open("ab") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        assert producer.enqueue("a", "f", id="passed") == "passed"
