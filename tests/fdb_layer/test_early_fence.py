"""The owner's fence on FoundationDB, where a commit begins from the version of the last one."""

from contextlib import closing
from functools import partial

import fdb
import pytest
from msgspec.structs import replace

from fairlane.fdb_layer.engines import foundationdb, open_engine
from fairlane.fdb_layer.owners import Deposed, Ownership, commit_round, take_ownership
from fairlane.fdb_layer.round_rows import RoundRows
from fairlane.schemas.config import DatabaseConfig
from tests.fdb_layer.test_engine_hints import handles  # noqa: F401
from tests.fdb_layer.test_engines import dump, number
from tests.servers import FdbCluster

OURS, THEIRS = Ownership(b"1", "ours", "", 0), Ownership(b"2", "theirs", "", 0)
UNKNOWN_RESULT = 1021


def take(engine, owner):
    engine.transact(partial(take_ownership, new=owner, is_gone=lambda _: True))


def commit(engine, round, meanwhile=bool):
    rows = RoundRows(engine, 5)
    rows.add(b"\xfecount", 1)

    def work(tx):
        commit_round(tx, "db", replace(OURS, round=round), rows)
        meanwhile()

    engine.transact(work, timeout=30)


def rounds(engine):
    return number(dump(engine)[b"\xfecount"])


@pytest.fixture(autouse=True)
def always_early(monkeypatch):
    monkeypatch.setattr(foundationdb, "_EARLY_SECONDS", 1e9)


@pytest.mark.parametrize("when", ["before", "during"])
def test_a_replaced_owner_commits_nothing(handles, when):  # noqa: F811
    ours, other = handles
    take(ours, OURS)
    commit(ours, 1)
    replaced = partial(take, other, THEIRS)
    if when == "before":
        replaced()
    with pytest.raises(Deposed):
        commit(ours, 2, replaced)
    assert rounds(other) == 1


@pytest.mark.parametrize("landed", [False, True])
def test_a_round_with_an_unknown_result_counts_once_and_the_next_follows(handles, landed):  # noqa: F811
    ours, _ = handles
    take(ours, OURS)

    def unknown(tx):
        del ours._commit
        if landed:
            tx.flush()
            tx.tr.commit().wait()
        raise fdb.FDBError(UNKNOWN_RESULT)

    ours._commit = unknown
    commit(ours, 1)
    commit(ours, 2)
    assert rounds(ours) == 2


@pytest.mark.slow
@pytest.mark.parametrize("replaced", [False, True])
def test_a_version_from_before_a_recovery_decides_nothing(fdb_clusters, tmp_path, replaced):
    with FdbCluster(tmp_path) as cluster:
        place = DatabaseConfig(cluster_file=cluster.cluster_file)
        with closing(open_engine(place, "n")) as ours, closing(open_engine(place, "n")) as other:
            take(ours, OURS)
            commit(ours, 1)
            cluster.kill()
            cluster.start()
            if replaced:
                take(other, THEIRS)
                with pytest.raises(Deposed):
                    commit(ours, 2)
            else:
                commit(ours, 2)
            assert rounds(other) == 2 - replaced
