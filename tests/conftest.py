"""Fixtures for real servers and engines, and the report of which ones a run tested."""

import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import HealthCheck, settings

from fairlane.schemas.config import DatabaseConfig
from tests.servers import FdbCluster, Kafka, Missing, Postgres, Redis
from tests.servers.shared import Keeper, shared_server
from tests.support.deployment import new_namespace

pytest_plugins = ["tests.parallel"]

settings.register_profile(
    "fairlane",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("fairlane")

IN_CI = os.environ.get("CI", "").lower() in ("true", "1")

# Without cached bytecode, each of the hundreds of processes that tests start compiles Fairlane.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

_SERVERS = {FdbCluster: "FoundationDB", Kafka: "Kafka", Redis: "Redis", Postgres: "PostgreSQL"}
_coverage = {}
_KEEPER = pytest.StashKey[str]()


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        config.stash[_KEEPER] = config.workerinput["keeper"]
    else:
        keeper = Keeper()
        config.add_cleanup(keeper.close)
        config.stash[_KEEPER] = keeper.server_address


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["keeper"] = node.config.stash[_KEEPER]


def _cover(name, state):
    """A server that failed anywhere in the run is never reported as tested."""
    if not _coverage.get(name, "").startswith("NOT TESTED"):
        _coverage[name] = state


def _started(kind, start):
    name = _SERVERS[kind]
    try:
        server = start()
    except Missing as reason:
        _cover(name, f"NOT TESTED: {str(reason).splitlines()[0]}")
        required = IN_CI and kind is not FdbCluster
        (pytest.fail if required else pytest.skip)(f"{name} is missing: {reason}")
    except BaseException:
        _cover(name, "NOT TESTED: it did not start")
        raise
    _cover(name, f"tested ({'container' if server.in_container else 'local process'})")
    return server


def _shared(config, kind, number=0):
    return _started(kind, lambda: shared_server(config.stash[_KEEPER], kind, number))


@contextmanager
def _running(kind, folder):
    with ExitStack() as stack:
        yield _started(kind, lambda: stack.enter_context(kind(folder)))


@pytest.fixture(scope="session")
def kafka(pytestconfig):
    """Other tests use it at the same time, so it cannot be stopped. So too `fdb_clusters`."""
    return _shared(pytestconfig, Kafka)


@pytest.fixture(scope="session")
def fdb_clusters(pytestconfig):
    with ThreadPoolExecutor() as threads:
        return list(threads.map(partial(_shared, pytestconfig, FdbCluster), range(2)))


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    """Each worker has its own: a test may stop it, and must start it again. So too `postgres`."""
    with _running(Redis, tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="session")
def postgres():
    # Under root it runs as another user, who cannot enter pytest's own temporary folder.
    with (
        TemporaryDirectory(prefix="fairlane-postgres-") as folder,
        _running(Postgres, Path(folder, "server")) as server,
    ):
        yield server


@pytest.fixture
def own_server(tmp_path_factory):
    """`own_server(Kafka)` or `own_server(FdbCluster)` starts one that this test may damage."""
    with ExitStack() as stack:
        yield lambda kind: stack.enter_context(_running(kind, tmp_path_factory.mktemp("server")))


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
        _cover("simulated", "tested")
    elif request.param == "lmdb":
        opened = open_engine(DatabaseConfig(path=tmp_path / "engine"), namespace)
        _cover("LMDB", "tested")
    else:
        cluster = request.getfixturevalue("fdb_clusters")[0]
        opened = open_engine(DatabaseConfig(cluster_file=cluster.cluster_file), namespace)
    with closing(opened):
        yield opened


def pytest_collection_finish():
    """Else each full collection of garbage walks every test and module, and stalls all threads."""
    gc.freeze()


def pytest_sessionfinish(session):
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["engines"] = _coverage


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    for name, state in getattr(node, "workeroutput", {}).get("engines", {}).items():
        _cover(name, state)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("engines")
    for name in ("simulated", "LMDB", *_SERVERS.values()):
        terminalreporter.line(f"{name:<13} {_coverage.get(name, 'not asked for by these tests')}")
