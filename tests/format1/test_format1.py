"""Today's code opens what format version 1 stored, and refuses a format that it does not know."""

import json
from base64 import b64decode
from hashlib import sha256
from pathlib import Path

import pytest

from fairlane._operations import Operations
from fairlane.fdb_layer import layout
from fairlane.ingest.log.seam import LogRecord
from fairlane.processors.prepare import prepare
from fairlane.processors.replay.rebuild import replay
from fairlane.processors.replay.snapshot import take_snapshot
from fairlane.schemas.errors import Refused
from fairlane.schemas.leases import Result
from fairlane.schemas.routes import Topic
from tests.support.rig import Rig

TEXT = (Path(__file__).parent / "installation.jsonl").read_text(encoding="ascii")
HEADER, *LINES = map(json.loads, TEXT.splitlines())
HOUR = 3_600

# When each item is due, in hours, with its attempt and its data.
WAITING = {
    "unread": (0, 1, None),
    "held": (0, 1, None),
    "retrying": (1, 2, {"name": "retrying"}),
    "large": (1, 1, "x" * 2_100),
    **dict.fromkeys(("first", "second", "forwarded", "left", "copied", "replayed"), (1, 1, None)),
    "postponed": (2, 1, None),
}
RUNNING = {"running": (0, 1, [1, 2]), "job0": (0, 1, None)}


def wipe(engine):
    engine.transact(lambda tx: tx.clear_range(b"", b"\xff"))


@pytest.fixture
def rig(engine):
    rig = Rig({"free": engine})
    assert rig.clock.now_ms() == HEADER["time_ms"]
    for each in rig.engines.values():
        wipe(each)
    for line in LINES:
        if "key" in line:
            row = bytes.fromhex(line["key"]), b64decode(line["value"])
            rig.engines[line["database"]].transact(lambda tx, row=row: tx.set(*row))
            continue
        topic = Topic(*line["topic"])
        assert rig.log.describe(topic).id.hex() == line["id"]
        for partition, values in zip(rig.log._topics[topic], line["records"], strict=True):
            partition.records = [
                LogRecord(offset, HEADER["time_ms"], b64decode(value))
                for offset, value in enumerate(values)
            ]
    rig.restart()
    return rig


def finish_replay(rig):
    assert replay(rig.backend, "free", "pro", ["taken"], source_lost=True).accounts == 1


def run_to_the_end(rig, expected):
    ran = []
    for hour in range(3):
        for _ in range(3):
            rig.advance(5)
            ran += [(x.id, (hour, x.attempt, json.loads(bytes(x.data)))) for x in rig.drain()]
        rig.advance(HOUR)
    assert dict(ran) == expected
    assert len(ran) == len(expected)
    names = [name for name, _ in ran]
    assert names.index("first") < names.index("second")

    operations = Operations(rig.backend)
    assert operations.check().problems == []
    assert operations.moves().moves == []
    homes = [operations.account(name).database for name in ("acme", "mover", "taken")]
    assert homes == ["free", "pro", "free"]
    assert operations.explain("acme", "f", "dead").error == "no such user"
    for name in ("done", "cancelled", "discarded"):
        rig.enqueue("acme", id=name)
    rig.enqueue("mover", "slow", id="job1")
    rig.command("redrive", "acme", function="f", id="dead")
    rig.command("configure", "acme", env="test", paused=False)
    assert sorted(lease.id for lease in rig.drain()) == ["dead", "paused"]
    rig.enqueue("acme", count=9)
    assert len(rig.lease(9)) == 5


def test_the_fixture_is_never_changed():
    assert sha256(TEXT.encode()).hexdigest()[:16] == "5d41caea0ed6bf53"


def test_it_has_every_kind_of_row_and_record():
    spaces = {bytes.fromhex(line["key"])[:1].decode() for line in LINES if "key" in line}
    assert spaces == set("!aefksconidpgxrhuzvwtyj")
    records = [line["records"] for line in LINES if "topic" in line]
    log = b"".join(b64decode(value) for topic in records for values in topic for value in values)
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
    statuses = rig.service.settle([Result(token, "complete") for token in HEADER["tokens"]])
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
