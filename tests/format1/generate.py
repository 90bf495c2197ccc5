"""How installation.jsonl was made: `python -m tests.format1.generate NEW_FILE`.

That file is never made again. A later format gets a folder and a file of its own.
"""

import json
import sys
from base64 import b64encode
from contextlib import suppress

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Span
from fairlane.fdb_layer.meta import take_leadership
from fairlane.fdb_layer.queue.pointer_leases import lease_pointers
from fairlane.processors.replay.rebuild import replay
from fairlane.processors.replay.snapshot import take_snapshot
from fairlane.schemas.records import FunctionName
from fairlane.schemas.routes import LANES, Topic
from tests.support.rig import Rig

HOUR = 3_600
TRACEPARENT = f"00-{'1' * 32}-{'2' * 16}-01"


def settled_account(rig):
    """`acme` has settings at each level, and items in each state."""
    throttle = {"limit": 100, "period": 1, "burst": 10}
    rig.command("configure", "acme", weight=2, concurrency=5, throttle=throttle)
    rig.command("configure", "acme", env="test", paused=True)
    rig.command("configure", "acme", function="steps", ordered=True, backoff={"base": 2, "max": 9})
    rig.command("configure", "acme", function="steps", key="k", throttle=throttle, weight=None)
    for name, outcome, fields in (
        ("done", "complete", {}),
        ("dead", "fail", {"fatal": True, "error": "no such user"}),
        ("discarded", "fail", {"fatal": True}),
        ("retrying", "fail", {"delay": HOUR}),
    ):
        rig.enqueue("acme", id=name, data={"name": name})
        rig.settle(rig.lease(), outcome, **fields)
    rig.command("discard", "acme", function="f", id="discarded")
    rig.command("cancel", "acme", function="f", id="cancelled")
    rig.enqueue("acme", id="running", data=[1, 2])
    (running,) = rig.lease(ttl=HOUR)
    rig.enqueue("acme", id="large", data="x" * 2_100, delay=HOUR, traceparent=TRACEPARENT)
    rig.enqueue("acme", id="postponed")
    rig.command("reschedule", "acme", function="f", id="postponed", delay=2 * HOUR)
    rig.enqueue("acme", id="paused", env="test")
    rig.enqueue("acme", "steps", id="first", key="k", delay=HOUR)
    rig.enqueue("acme", "steps", id="second", key="k")
    rig.send("pro", {"account": "acme", "function": "f", "id": "forwarded", "delay": HOUR})
    rig.send("free", b"not JSON")
    rig.send("free", {"v": 1_000, "account": "acme"})
    rig.pump()
    return running.token


def moving_account(rig):
    """`mover` is leaving `free`, and a long job keeps one of its functions there."""
    rig.enqueue("mover", "slow", count=2, id="job")
    long, short = rig.lease(2, ttl=HOUR, functions=["slow"])
    rig.enqueue("mover", "slow", id="left", delay=HOUR)
    rig.enqueue("mover", "quick", id="copied", delay=HOUR)
    rig.command("move", "mover", to="pro")
    rig.settle([short])
    rig.enqueue("mover", "slow", id="held")
    assert long.id == "job0"
    return long.token


def interrupted_replay(rig):
    """`taken` is being replayed from `pro` into `free`."""

    def interrupt(phase, *_):
        if phase == "outcomes":
            raise InterruptedError

    rig.enqueue("taken", id="replayed", tier="pro", delay=HOUR)
    with suppress(InterruptedError):
        replay(rig.backend, "free", "pro", ["taken"], source_lost=True, progress=interrupt)


def lines():
    rig = Rig()
    tokens = [settled_account(rig), moving_account(rig)]
    for name in rig.databases:
        take_snapshot(rig.backend, name)
    interrupted_replay(rig)
    rig.publish({"account": "acme", "function": "f", "id": "unread"}, bulk=True)
    free, now_ms = rig.databases["free"], rig.clock.now_ms()
    free.engine.transact(lambda tx: take_leadership(tx, b"service", now_ms, 6_000))
    lease_pointers(free, b"service", [layout.function_id(FunctionName("acme", "default", "f"))])
    yield {"time_ms": now_ms, "tokens": tokens}
    for name, engine in rig.engines.items():
        for key, value in engine.read(lambda tx: tx.scan(Span(b"", b"\xff", 10_000))):
            yield {"database": name, "key": key.hex(), "value": b64encode(value).decode()}
        for topic in (Topic(name, lane) for lane in LANES):
            partitions = [
                [b64encode(record.value).decode() for record in rig.log.read(topic, number, 0)]
                for number in range(rig.log.describe(topic).partitions)
            ]
            yield {"topic": topic, "id": rig.log.describe(topic).id.hex(), "records": partitions}


if __name__ == "__main__":
    with open(sys.argv[1], "x", encoding="ascii") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines())
