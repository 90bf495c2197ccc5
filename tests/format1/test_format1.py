"""Today's code opens what format version 1 stored, and refuses a format that it does not know."""

from hashlib import sha256

import pytest

from fairlane._operations import Operations
from fairlane.fdb_layer import layout
from fairlane.processors.prepare import prepare
from fairlane.processors.replay.rebuild import replay
from fairlane.processors.replay.snapshot import take_snapshot
from fairlane.schemas.errors import Refused
from fairlane.schemas.routes import Topic
from tests.format1.fixture import (
    HEADER,
    RUNNING,
    STORED,
    WAITING,
    finish_replay,
    load,
    run_to_the_end,
)
from tests.support.rig import Rig
from tests.support.stored import upgrade, wipe


@pytest.fixture
def rig(engine):
    rig = load({"free": engine})
    upgrade(rig)
    return rig


def test_the_fixture_is_never_changed():
    assert sha256(STORED.text.encode()).hexdigest()[:16] == "5d41caea0ed6bf53"


def test_it_has_every_kind_of_row_and_record():
    assert STORED.spaces() == set("!aefksconidpgxrhuzvwtyj")
    log = STORED.log_bytes()
    kinds = "Parcel Receipt Fence Ended Homed Assigned Progress SnapshotPart SnapshotEnd"
    assert [kind for kind in [*kinds.split(), '{"forward"'] if kind.encode() not in log] == []


def test_it_opens_whole_and_runs_to_the_end(rig):
    prepare(rig.backend)
    operations = Operations(rig.backend)
    assert operations.check().problems == []
    acme = operations.account("acme")
    assert (acme.queued, acme.running, acme.dead) == (7, 1, 1)
    assert [each.first_bytes for each in operations.rejected().rejected] == ["not JSON"]
    finish_replay(rig)
    statuses = rig.reported(HEADER["tokens"])
    assert [each.status for each in statuses] == ["ok", "ok"]
    run_to_the_end(rig, WAITING)


@pytest.mark.parametrize("lost", [["free"], ["free", "pro"]])
def test_its_topics_rebuild_its_databases(rig, lost):
    for name in lost:
        wipe(rig.engines[name])
    for name in lost:
        assert replay(rig.backend, name).snapshot_ms == HEADER["time_ms"]
    finish_replay(rig)
    run_to_the_end(rig, WAITING | RUNNING)


@pytest.mark.parametrize("engine", ["simulated"], indirect=True)
@pytest.mark.parametrize(
    "use",
    [
        lambda rig: prepare(rig.backend),
        lambda rig: rig.apply("free"),
        lambda rig: rig.service.scan(),
        lambda rig: rig.relays["free"].drain(),
        lambda rig: take_snapshot(rig.backend, "free"),
        lambda rig: replay(rig.backend, "free"),
        lambda rig: replay(rig.backend, "pro", "free"),
        lambda rig: rig.backend.directory.find(["acme"]),
    ],
)
def test_a_newer_format_is_refused_by_name(rig, use):
    engine, newer = rig.engines["free"], layout.FORMAT_VERSION + 1
    engine.transact(lambda tx: tx.set(layout.FORMAT, str(newer).encode()))
    writes = engine.stats.writes
    with pytest.raises(Refused, match=f"`free` has format version {newer}.*upgrade Fairlane"):
        use(rig)
    assert engine.stats.writes == writes


@pytest.mark.parametrize("use", ["apply", "lease", "settle", "move"])
def test_a_running_process_writes_nothing_once_the_format_is_newer(engine, use):
    rig = Rig({"free": engine})
    rig.enqueue("acme", count=2)
    leases = rig.lease()
    rig.publish({"type": "move", "account": "acme", "to": "pro"})
    rig.apply("free")
    rig.publish({"account": "acme", "function": "f"})
    topic = Topic("free", "events")
    steps = {
        "apply": lambda: [
            rig.processors["free"].apply(topic, number, rig.log.read(topic, number, 0))
            for number in range(2)
        ],
        "lease": rig.lease,
        "settle": lambda: rig.settle(leases),
        "move": rig.movers["free"].step,
    }
    engine.transact(lambda tx: tx.set(layout.FORMAT, b"%d" % (layout.FORMAT_VERSION + 1)))
    writes = engine.stats.writes
    with pytest.raises(Refused, match="upgrade Fairlane"):
        steps[use]()
    assert engine.stats.writes == writes
