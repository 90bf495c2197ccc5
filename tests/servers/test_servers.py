"""The test servers themselves: other tests' faults mean nothing unless these are real."""

import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import redis

from fairlane.runtime.config import load_config
from tests.servers import Redis, write_config


def test_a_server_pauses_dies_and_returns_on_its_port(redis_server, tmp_path):
    with Redis(tmp_path) as server, redis.Redis.from_url(server.url, socket_timeout=0.2) as client:
        server.pause()
        with pytest.raises(redis.TimeoutError):
            client.ping()
        server.resume()
        server.kill()
        with pytest.raises(redis.ConnectionError):
            client.ping()
        server.start()
        assert client.ping()


def test_a_server_dies_with_its_parent(redis_server, tmp_path):
    if redis_server.in_container:
        pytest.skip("testcontainers removes containers in its own time")
    script = (
        "import os, sys; from tests.servers import Redis;"
        "server = Redis(sys.argv[1]).start(); print(server.port, flush=True);"
        "os.kill(os.getpid(), 9)"
    )
    command = [sys.executable, "-c", script, tmp_path]
    port = int(
        subprocess.run(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE).stdout
    )
    with pytest.raises(ConnectionError):
        for _ in range(200):
            socket.create_connection(("127.0.0.1", port)).close()
            time.sleep(0.05)


def test_the_written_configuration_loads(tmp_path):
    path = write_config(tmp_path / "f.toml", dedupe_window="1h", log={"partitions": 2})
    config = load_config(path)
    assert (config.dedupe_window, config.log.partitions) == (3600, 2)
    assert config.databases["pro"].path == tmp_path / ".fairlane/pro"
