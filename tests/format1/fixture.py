"""What must become of the work in installation.jsonl."""

import json
from pathlib import Path

from fairlane._operations import Operations
from fairlane.processors.replay.rebuild import replay
from tests.support.stored import Installation

STORED = Installation(Path(__file__).with_name("installation.jsonl"))
HEADER, load = STORED.header, STORED.load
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
