"""Today's code opens what format version 2 stored. `generate.py` says what each account holds."""

from collections import Counter
from hashlib import sha256
from pathlib import Path

import msgspec
import pytest

from fairlane import NotFound
from fairlane.processors.prepare import prepare
from fairlane.processors.replay.rebuild import replay
from tests.support.stored import Installation, upgrade, wipe

STORED = Installation(Path(__file__).with_name("installation.jsonl"))
TOKENS = STORED.header["tokens"]
HOUR = 3_600

# What starts, by the hour after the recording. Ticks and `then` items have tests of their own.
WAITING = [
    [
        *("unread", "high", "low", "behind-total", "fill0", "fill1", "mixed/3", "half/1", "held"),
        *("in-a", "in-b", "past-flood", *(f"flood{n}" for n in range(150))),
    ],
    [
        *("retrying", "large", "first", "second", "forwarded", "debounce", "after-pause"),
        *("moved", "copied", "replayed"),
    ],
    ["postponed"],
]


def plain(value):
    return msgspec.json.decode(msgspec.json.encode(value))


def opened(engine):
    rig = STORED.load({"free": engine})
    upgrade(rig)
    prepare(rig.backend)
    return rig


def rebuilt(engine):
    rig = STORED.load({"free": engine})
    for name in rig.databases:
        wipe(rig.engines[name])
    for name in rig.databases:
        assert replay(rig.backend, name).snapshot_ms == STORED.header["time_ms"]
    rig.restart()
    return rig


def run_to_the_end(rig, first_hour=()):
    """Return each id's lease."""
    assert replay(rig.backend, "free", "pro", ["replaying"], source_lost=True).accounts == 1
    ran = []
    for expected in ([*WAITING[0], *first_hour], *WAITING[1:]):
        leases = []
        for _ in range(3):
            rig.advance(5)
            leases += rig.drain()
        items = [x.id for x in leases if x.function not in ("tick", "then")]
        assert Counter(items) == Counter(expected)
        ran += leases
        rig.advance(HOUR)
    ids = [lease.id for lease in ran]
    assert len(ids) == len(set(ids))
    assert ids.index("first") < ids.index("second")
    assert ids.index("high") < ids.index("low")
    return {lease.id: lease for lease in ran}


def expect_the_rest(rig, leases):
    operations = rig.operations
    assert operations.check().problems == []
    assert operations.moves().moves == []
    homes = [operations.account(name).database for name in ("moved", "moving", "replaying")]
    assert homes == ["pro", "pro", "free"]
    for name in ("erased", "erasing"):
        with pytest.raises(NotFound):
            operations.account(name)

    retried = leases["retrying"]
    assert (retried.attempt, plain(retried.progress)) == (2, [3, 10])
    assert [plain(leases[id].data) for id in ("large", "debounce")] == ["x" * 2_100, "debounce"]
    assert plain(operations.explain("states", "f", "done").result) == {"url": "a.pdf"}
    assert operations.explain("states", "f", "dead").error == "no such user"
    for function, id in (("index", "debounced"), ("sync", "shut-out"), ("nap", "too-late")):
        assert operations.explain("options", function, id).state == "skipped"

    mixed, dropped = leases["mixed"].group, leases["dropped"].group
    assert (mixed.completed, mixed.dead, dropped.cancelled) == (3, 1, 2)
    assert operations.group("groups", "half").pending == 1

    ticks = [id for id, lease in leases.items() if lease.function == "tick"]
    assert "minutely@2027-01-17T08:03:00Z" in ticks
    assert [id[-9:] for id in ticks if id.startswith("long-step")] == ["09:00:00Z", "10:00:00Z"]
    kept = {each.id: each.timezone for each in operations.schedules("schedules").schedules}
    assert kept.keys() == {"minutely", "zoned", "long-step", "paused"}
    assert kept["zoned"] == "Asia/Kolkata"

    for id in ("done", "cancelled", "discarded", "running"):
        rig.enqueue("states", id=id)
    rig.enqueue("moving", "slow", id="job1")
    rig.command("redrive", "states", function="f", id="dead")
    rig.command("configure", "states", env="test", paused=False)
    assert sorted(x.id for x in rig.drain() if x.function != "tick") == ["dead", "paused"]
    rig.enqueue("states", count=9)
    rig.enqueue("total-b", "api", count=2)
    assert Counter(x.function for x in rig.lease(99, functions=["f", "api"])) == {"f": 5, "api": 1}


def test_the_fixture_is_never_changed():
    assert sha256(STORED.text.encode()).hexdigest()[:16] == "cdcba5907a4bc95d"


def test_it_has_every_kind_of_row():
    assert STORED.spaces() == set("!ABCDEFGHIJLMNPQRSTUWXYZabcdefghijklmnopqstuvwxyz")


def test_it_opens_whole_and_runs_to_the_end(engine):
    rig = opened(engine)
    states = rig.operations.account("states")
    assert (states.queued, states.running, states.dead) == (7, 1, 1)
    assert plain(rig.operations.explain("states", "f", "running").progress) == 0.5
    assert rig.operations.explain("held", "f", "kept").state == "completed"
    assert [each.first_bytes for each in rig.operations.rejected().rejected] == ["not JSON"]
    assert rig.lease(functions=["api", "sync", "shared"]) == []
    statuses = rig.reported(TOKENS.values())
    assert [each.status for each in statuses] == ["ok"] * 7
    expect_the_rest(rig, run_to_the_end(rig))


def test_its_topics_rebuild_its_databases(engine):
    rig = rebuilt(engine)
    expect_the_rest(rig, run_to_the_end(rig, [*TOKENS, "unrelayed"]))
