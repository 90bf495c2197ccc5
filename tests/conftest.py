"""Fixtures for real servers and engines, and the report of which ones a run tested."""

import os
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import HealthCheck, settings

from fairlane.schemas.config import DatabaseConfig
from tests.servers import FdbCluster, Kafka, Missing, Postgres, Redis
from tests.support.deployment import new_namespace

settings.register_profile(
    "fairlane",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("fairlane")

IN_CI = os.environ.get("CI", "").lower() in ("true", "1")

_coverage = dict.fromkeys(
    ["simulated", "LMDB", "FoundationDB", "Kafka", "Redis", "PostgreSQL"],
    "not asked for by these tests",
)


@contextmanager
def _running(name, kind, folders, *, required):
    with ExitStack() as stack:
        _coverage[name] = "NOT TESTED: it did not start"
        try:
            servers = [stack.enter_context(kind(folder)) for folder in folders]
        except Missing as reason:
            _coverage[name] = f"NOT TESTED: {str(reason).splitlines()[0]}"
            (pytest.fail if required else pytest.skip)(f"{name} is missing: {reason}")
        _coverage[name] = f"tested ({'container' if servers[0].in_container else 'local process'})"
        yield servers


@pytest.fixture(scope="session")
def kafka(tmp_path_factory):
    """Shared by the whole run: a test that stops it must start it again. So too the next two."""
    with _running("Kafka", Kafka, [tmp_path_factory.mktemp("kafka")], required=IN_CI) as servers:
        yield servers[0]


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    with _running("Redis", Redis, [tmp_path_factory.mktemp("redis")], required=IN_CI) as servers:
        yield servers[0]


@pytest.fixture(scope="session")
def fdb_clusters(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("fdb") for _ in range(2)]
    with _running("FoundationDB", FdbCluster, folders, required=False) as servers:
        yield servers


@pytest.fixture(scope="session")
def postgres():
    # Under root it runs as another user, who cannot enter pytest's own temporary folder.
    with (
        TemporaryDirectory(prefix="fairlane-postgres-") as folder,
        _running("PostgreSQL", Postgres, [Path(folder, "server")], required=IN_CI) as servers,
    ):
        yield servers[0]


@pytest.fixture
def namespace():
    """Keeps a test's topics, keys and cache entries apart on the shared servers."""
    return new_namespace()


@pytest.fixture(params=["simulated", "lmdb", "fdb"])
def engine(request, namespace, tmp_path):
    """An empty database on each engine in turn."""
    from fairlane.fdb_layer.engines import open_engine
    from fairlane.fdb_layer.engines.simulated import SimulatedEngine

    if request.param == "simulated":
        opened = SimulatedEngine()
        _coverage["simulated"] = "tested"
    elif request.param == "lmdb":
        opened = open_engine(DatabaseConfig(path=tmp_path / "engine"), namespace)
        _coverage["LMDB"] = "tested"
    else:
        cluster = request.getfixturevalue("fdb_clusters")[0]
        opened = open_engine(DatabaseConfig(cluster_file=cluster.cluster_file), namespace)
    with closing(opened):
        yield opened


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("engines")
    for name, state in _coverage.items():
        terminalreporter.line(f"{name:<13} {state}")
