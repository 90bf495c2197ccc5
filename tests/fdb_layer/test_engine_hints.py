"""The hints that save round trips: a transaction still acts on nothing that is out of date."""

from contextlib import closing

import pytest

from fairlane.fdb_layer.engines import open_engine
from fairlane.schemas.config import DatabaseConfig
from tests.fdb_layer.test_engines import dump, put


@pytest.fixture
def handles(fdb_clusters, namespace):
    place = DatabaseConfig(cluster_file=fdb_clusters[0].cluster_file)
    with (
        closing(open_engine(place, namespace)) as ours,
        closing(open_engine(place, namespace)) as other,
    ):
        yield ours, other


@pytest.mark.parametrize("ending", ["writes", "returns", "raises"])
def test_another_handles_later_commit_is_seen_however_the_work_ends(handles, ending):
    ours, other = handles
    seen = []

    def work(tx):
        tx.begin_early()
        seen.append(value := tx.get(b"key"))
        if ending == "writes":
            tx.set(b"copy", value)
        if ending == "raises" and value == b"old":
            raise LookupError
        return value

    put(ours, {b"key": b"old"})
    put(other, {b"key": b"new"})
    assert ours.transact(work) == b"new"
    assert seen[-1] == dump(ours).get(b"copy", b"new") == b"new"


@pytest.mark.parametrize(("snapshot", "copied"), [(False, b"new"), (True, b"old")])
def test_a_prefetched_key_conflicts_only_once_it_is_plainly_read(handles, snapshot, copied):
    ours, other = handles

    def work(tx):
        tx.prefetch([b"key"])
        if not tx.attempt:
            put(other, {b"key": b"new"})
        tx.set(b"copy", tx.get(b"key", snapshot=snapshot))

    put(ours, {b"key": b"old"})
    ours.transact(work)
    assert dump(ours)[b"copy"] == copied


def test_a_prefetched_key_shows_the_transactions_own_writes(engine):
    keys = [b"a", b"b", b"c", b"d", b"e"]

    def work(tx):
        tx.prefetch(keys)
        tx.set(b"a", b"2")
        tx.clear(b"b")
        tx.clear_range(b"c", b"d")
        tx.add(b"d", 2, 1)
        return [tx.get(key) for key in keys]

    put(engine, dict.fromkeys(keys, b"1"))
    assert engine.transact(work) == [b"2", None, None, b"3", b"1"]


def test_it_sees_its_own_handles_commits(engine):
    def count(tx):
        tx.begin_early()
        tx.set(b"key", (tx.get(b"key", snapshot=True) or b"") + b".")

    for _ in range(5):
        engine.transact(count)
    assert dump(engine) == {b"key": b"....."}
