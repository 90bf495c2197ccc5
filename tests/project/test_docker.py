"""What can be known of the Docker files without an engine."""

import os
import subprocess
import sys
import tomllib
from ipaddress import ip_address, ip_network
from pathlib import Path

import pytest
import urllib3
import yaml

from fairlane.runtime.config import load_config
from tests.project.test_docs import ROOT, parse_command
from tests.servers import free_port, write_config
from tests.servers.hosts import Process
from tests.support.running_service import until

DOCKER = ROOT / "docker"
COMPOSE = yaml.safe_load((DOCKER / "compose.yaml").read_text())
SERVICES = COMPOSE["services"]
INSIDE = load_config(DOCKER / "config/fairlane.toml")
HOST = load_config(DOCKER / "config/host.toml")


def published(name):
    (mapping,) = SERVICES[name]["ports"]
    return mapping.rpartition(":")[0]


def test_the_commands_are_real_and_their_health_checks_ask_where_they_listen():
    assert parse_command(SERVICES["init"]["command"])["config"] is None
    processed = []
    for name, service in SERVICES.items():
        if "build" in service and name != "init":
            options = parse_command(["serve"] * (name == "serve") + service["command"])
            port = (options.get("listen") or options["metrics"]).port
            assert f"127.0.0.1:{port}/healthz" in service["healthcheck"]["test"][-1]
            processed += options.get("databases", [])
    assert processed == list(INSIDE.databases)


def test_both_configurations_name_the_same_installation():
    listeners = SERVICES["kafka"]["environment"]["KAFKA_ADVERTISED_LISTENERS"]
    assert listeners == f"INSIDE://{INSIDE.log.kafka},HOST://{HOST.log.kafka}"
    assert HOST.log.kafka == published("kafka")
    assert HOST.cache.redis.reveal() == f"redis://{published('redis')}"
    assert HOST.server.url == f"http://{published('serve')}"
    for setting in ("namespace", "databases", "tiers"):
        assert getattr(HOST, setting) == getattr(INSIDE, setting)


@pytest.mark.parametrize("database", INSIDE.databases)
def test_a_cluster_file_names_its_servers_fixed_address(database):
    service = SERVICES[f"fdb-{database}"]
    address = service["networks"]["default"]["ipv4_address"]
    contents = INSIDE.databases[database].cluster_file.read_text().strip()
    assert contents == service["environment"]["FDB_CLUSTER_FILE_CONTENTS"]
    assert contents.endswith(f"@{address}:4500")
    (network,) = COMPOSE["networks"]["default"]["ipam"]["config"]
    assert ip_address(address) in ip_network(network["subnet"])
    assert ip_address(address) not in ip_network(network["ip_range"])


def test_clients_can_rewrite_their_cluster_files():
    for service in SERVICES.values():
        assert "build" not in service or "config:/etc/fairlane" in service["volumes"]
    assert "--uid 10001" in (DOCKER / "Dockerfile").read_text()
    assert "chown -R 10001 ." in SERVICES["fdb-init"]["entrypoint"][-1]


def test_an_init_reaps_the_orphans_of_handlers():
    text = (DOCKER / "Dockerfile").read_text()
    assert 'ENTRYPOINT ["tini", "--", "fairlane"]' in text
    assert "install --yes --no-install-recommends tini" in text
    assert SERVICES["serve"]["entrypoint"][:2] == ["tini", "--"]


def test_ports_are_on_loopback_and_no_token_has_a_default():
    for service in SERVICES.values():
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", []))
        assert ("healthcheck" in service) == ("restart" in service)
    for name in ("PUBLISH_TOKEN", "EXECUTE_TOKEN", "ADMIN_TOKEN"):
        assert SERVICES["serve"]["environment"][name].startswith(f"${{{name}:?")
    assert not INSIDE.server.tokens


def test_the_build_is_sent_every_folder_of_the_package():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    folders = {
        Path(each).parts[0] for each in project["tool"]["setuptools"]["package-dir"].values()
    }
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    sent = {line[1:] for line in lines if line.startswith("!")}
    assert sent == folders | {project["project"]["readme"], "pyproject.toml", "constraints.txt"}


def test_the_script_gives_the_service_its_tokens(tmp_path):
    (tmp_path / "config").mkdir()
    address = f"127.0.0.1:{free_port()}"
    env = os.environ | {
        "FAIRLANE_CONFIG": str(write_config(tmp_path / "config/fairlane.toml")),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "TMPDIR": str(tmp_path),
        **{f"{role.upper()}_TOKEN": f"{role}-token" for role in ("publish", "execute", "admin")},
    }
    service = Process(["sh", DOCKER / "serve.sh", "--listen", address], tmp_path / "log", env)
    check = SERVICES["serve"]["healthcheck"]["test"][-1].replace("127.0.0.1:7480", address)

    def status(token):
        headers = {"Authorization": f"Bearer {token}"}
        return urllib3.request("GET", f"http://{address}/v1/status", headers=headers).status

    service.start()
    try:
        until(lambda: "serving" in service.output())
        subprocess.run([sys.executable, "-c", check], check=True)
        assert [status(f"{role}-token") for role in ("no", "publish", "admin")] == [401, 403, 200]
    finally:
        service.stop()
    assert service.returncode == 0
