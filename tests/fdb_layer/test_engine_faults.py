"""What is particular to each engine: injected faults, other processes, outages."""

import signal
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager
from random import Random

import pytest

from fairlane.fdb_layer.engines import lmdb_environment, open_engine
from fairlane.fdb_layer.engines.simulated import Faults, SimulatedEngine
from fairlane.schemas.config import DatabaseConfig
from fairlane.schemas.errors import ConfigError, Unavailable
from tests.fdb_layer.test_engines import dump, number, put
from tests.servers import FdbCluster

on_lmdb = pytest.mark.parametrize("engine", ["lmdb"], indirect=True)


def test_an_unknown_result_may_apply_twice_and_a_seed_repeats():
    def totals():
        for seed in range(30):
            faults = Faults(Random(seed), unknown=0.5, conflict=0.2, too_old=0.2)
            engine = SimulatedEngine(faults)
            engine.transact(lambda tx: (tx.get(b"x"), tx.add(b"n", 1)))
            yield number(dump(engine)[b"n"])

    assert {1, 2} <= set(totals())
    assert 0 not in totals()
    assert list(totals()) == list(totals())


@pytest.mark.parametrize("rival", [False, True])
def test_a_timed_out_commit_lands_later_or_never_and_still_conflicts(rival):
    endings = set()
    for seed in range(30):
        engine = SimulatedEngine(Faults(Random(seed), timeout=1))
        with pytest.raises(Unavailable):
            engine.transact(lambda tx: (tx.get(b"a"), tx.set(b"a", b"late")))
        engine.faults.timeout = 0
        if rival:
            put(engine, {b"a": b"rival"})
        engine.settle()
        endings.add(dump(engine).get(b"a"))
    assert endings == ({b"rival"} if rival else {b"late", None})


def test_interleaved_transactions_run_before_the_commit():
    engine = SimulatedEngine()
    rivals = [{b"a": b"rival"}]
    engine.interleave = lambda: rivals and put(engine, rivals.pop())
    engine.transact(lambda tx: tx.set(b"copy", tx.get(b"a") or b"nothing"))
    assert dump(engine)[b"copy"] == b"rival"


def test_the_simulated_engine_goes_down_and_loses_its_data():
    engine = SimulatedEngine()
    put(engine, {b"a": b"1"})
    engine.down = True
    with pytest.raises(Unavailable):
        dump(engine)
    engine.down = False
    assert dump(engine) == {b"a": b"1"}
    engine.wipe()
    assert dump(engine) == {}


@contextmanager
def other_process(path, namespace, script):
    opening = (
        "import os, pathlib, signal, sys\n"
        "from fairlane.fdb_layer.engines.lmdb import LmdbEngine\n"
        "engine = LmdbEngine(pathlib.Path(sys.argv[1]), sys.argv[2])\n"
    )
    command = [sys.executable, "-uc", opening + script, path, namespace]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


@on_lmdb
def test_processes_lose_no_update_and_wake_a_watch(engine, tmp_path, namespace):
    script = "for _ in range(50): engine.transact(lambda tx: tx.add(b'n', 1), timeout=30)"
    with ExitStack() as stack:
        writers = [
            stack.enter_context(other_process(tmp_path / "engine", namespace, script))
            for _ in range(3)
        ]
        engine.watch({b"n": None}, 600)
        assert dump(engine)
        assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert number(dump(engine)[b"n"]) == 150


@on_lmdb
def test_a_stuck_writer_is_an_outage_until_it_dies(engine, tmp_path, namespace):
    script = "engine.transact(lambda tx: (tx.set(b'half', b''), print(), signal.pause()))"
    with other_process(tmp_path / "engine", namespace, script) as writer:
        writer.stdout.readline()
        with pytest.raises(Unavailable, match="locked"):
            engine.transact(lambda tx: tx.set(b"a", b""), timeout=0.1)
        assert dump(engine) == {}
    put(engine, {b"a": b""})
    assert dump(engine) == {b"a": b""}


@on_lmdb
def test_a_dead_reader_does_not_make_the_file_grow(engine, tmp_path, namespace, monkeypatch):
    monkeypatch.setattr(lmdb_environment, "_READER_CHECK_SECONDS", 0)
    script = "engine.read(lambda tx: os.kill(os.getpid(), signal.SIGKILL))"
    with other_process(tmp_path / "engine", namespace, script) as reader:
        assert reader.wait() == -signal.SIGKILL
    for _ in range(50):
        put(engine, {b"a": bytes(100_000)})
    assert (tmp_path / "engine/data.mdb").stat().st_size < 2_000_000


def test_the_map_grows_here_and_after_another_process(tmp_path, monkeypatch):
    monkeypatch.setattr(lmdb_environment, "INITIAL_MAP_BYTES", 1 << 17)
    script = "engine.transact(lambda tx: [tx.set(b'b%d' % i, bytes(99_000)) for i in range(80)])"
    with closing(open_engine(DatabaseConfig(path=tmp_path), "n")) as engine:
        put(engine, {b"a%d" % i: bytes(99_000) for i in range(10)})
        with other_process(tmp_path, "n", script) as writer:
            assert writer.wait() == 0
        assert len(dump(engine)) == 90


@pytest.mark.parametrize("setting", ["path", "cluster_file"])
def test_an_unusable_place_is_named(tmp_path, setting):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="file/below"):
        open_engine(DatabaseConfig(**{setting: tmp_path / "file/below"}), "n")


def test_a_malformed_cluster_file_is_named(fdb_clusters, tmp_path):
    (tmp_path / "bad.cluster").write_text("nonsense")
    # The client library reads the file only when the first transaction starts.
    engine = open_engine(DatabaseConfig(cluster_file=tmp_path / "bad.cluster"), "n")
    with pytest.raises(Unavailable, match=r"bad\.cluster: Connection string invalid"):
        dump(engine)


def test_a_cluster_outage_is_named_and_the_handle_outlives_it(fdb_clusters, tmp_path):
    with FdbCluster(tmp_path) as cluster:
        engine = open_engine(DatabaseConfig(cluster_file=cluster.cluster_file), "n")
        put(engine, {b"a": b"1"})
        for fail, mend in [(cluster.pause, cluster.resume), (cluster.kill, cluster.start)]:
            fail()
            with pytest.raises(Unavailable, match=r"fdb\.cluster"):
                engine.read(lambda tx: tx.get(b"a"), timeout=0.2)
            mend()
            assert engine.read(lambda tx: tx.get(b"a"), timeout=30) == b"1"
        cluster.wipe()
        engine.transact(lambda tx: (tx.get(b"a"), tx.set(b"b", b"2")), timeout=30)
        assert dump(engine) == {b"b": b"2"}


def test_watches_that_time_out_are_given_back(fdb_clusters, tmp_path, namespace):
    import fdb

    # A copy of the cluster file gets a connection of its own, so the low limit stays in this test.
    copy = tmp_path / "fdb.cluster"
    copy.write_bytes(fdb_clusters[0].cluster_file.read_bytes())
    engine = open_engine(DatabaseConfig(cluster_file=copy), namespace)
    db = fdb.open(str(copy))
    db.options.set_max_watches(3)
    for key in range(10):
        engine.watch({b"%d" % key: None, b"other": None}, 0.01)
    tr = db.create_transaction()
    watch = tr.watch(namespace.encode())
    tr.commit().wait()
    db[namespace.encode()] = b"changed"
    assert watch.wait() is None  # over the limit, this raises


def test_opening_an_embedded_engine_loads_no_foundationdb(tmp_path):
    with other_process(tmp_path, "n", "print('fdb' in sys.modules)") as process:
        assert process.stdout.read() == b"False\n"
