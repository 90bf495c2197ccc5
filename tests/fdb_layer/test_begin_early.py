"""A transaction that begins early acts on nothing that is out of date."""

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


def test_it_sees_its_own_handles_commits(engine):
    def count(tx):
        tx.begin_early()
        tx.set(b"key", (tx.get(b"key", snapshot=True) or b"") + b".")

    for _ in range(5):
        engine.transact(count)
    assert dump(engine) == {b"key": b"....."}
