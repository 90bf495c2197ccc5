"""How installation.jsonl was made, at commit 9cae748: `python -m tests.format2.generate NEW_FILE`.

That file is never made again. Each account is named for what it holds.
"""

import json
import sys
from base64 import b64encode
from contextlib import suppress

from msgspec import Raw

from fairlane.dequeue.maintenance.history import take_sample
from fairlane.dequeue.service import DequeueService
from fairlane.fdb_layer.meta import take_leadership
from fairlane.ingest.groups import group_events
from fairlane.ingest.log.partitioning import partition_of
from fairlane.processors.replay.rebuild import replay
from fairlane.processors.replay.snapshot import take_snapshot
from fairlane.schemas.routes import LANES, Topic
from tests.dequeue.test_sweeper import sweep
from tests.processors.test_configuration_changes import init
from tests.support.moving import MovingRig

HOUR = 3_600
tokens = {}


def start(rig, function, count=1):
    """Lease a function's next items, and keep the tokens of those that are never settled."""
    leases = rig.lease(count, ttl=HOUR, functions=[function])
    assert len(leases) == count
    tokens.update({lease.id: lease.token for lease in leases})
    return leases


def run(rig, function, outcome="complete", **fields):
    (lease,) = rig.lease(functions=[function])
    assert rig.settle([lease], outcome, **fields) == ["ok"]
    rig.pump()


def held(rig):
    """An event of a later release keeps its account's marker past the dedupe window."""
    rig.enqueue("held", id="kept")
    run(rig, "f")
    rig.send("free", {"v": 1_000, "account": "held"})
    rig.wait(48 * HOUR)
    for name in rig.databases:
        sweep(rig, name)


def defaults(rig):
    for fields in (
        {"tier": "free", "max_queued": 1_000},
        {"function": "serial", "ordered": True},
        {"tier": "free", "function": "api", "total_concurrency": 1},
    ):
        rig.publish({"type": "defaults", **fields})
    rig.pump()


def schedules(rig):
    """The clock moves for the last time, for one tick."""
    for id, rule in {
        "minutely": {"every": 60, "overlap": "skip", "data": [1]},
        "zoned": {"cron": "30 3 * * *", "timezone": "Asia/Kolkata"},
        "long-step": {"cron": "*/90 * * * *"},
        "removed": {"every": HOUR},
    }.items():
        rig.command("schedule", "schedules", function="tick", id=id, **rule)
    rig.command("unschedule", "schedules", function="tick", id="removed")
    rig.command("configure", "schedules", function="paused-tick", paused=True)
    rig.command("schedule", "schedules", function="paused-tick", id="paused", every=60)
    rig.wait(60)


def states(rig):
    throttle = {"limit": 100, "period": 1, "burst": 10}
    rig.command("configure", "states", weight=2, concurrency=5, throttle=throttle)
    rig.command("configure", "states", env="test", paused=True)
    rig.command("configure", "states", function="serial", key="k", throttle=throttle)
    for id, outcome, fields in (
        ("done", "complete", {"result": Raw(b'{"url":"a.pdf"}')}),
        ("dead", "fail", {"fatal": True, "error": "no such user"}),
        ("discarded", "fail", {"fatal": True}),
        ("retrying", "fail", {"delay": HOUR, "error": "not yet", "progress": Raw(b"[3,10]")}),
    ):
        rig.enqueue("states", id=id, data={"name": id})
        run(rig, "f", outcome, **fields)
    rig.command("discard", "states", function="f", id="discarded")
    rig.command("cancel", "states", function="f", id="cancelled")
    rig.enqueue("states", id="running", data=[1, 2])
    rig.settle(start(rig, "f"), "extend", ttl=HOUR, progress=Raw(b"0.5"))
    rig.enqueue("states", id="large", data="x" * 2_100, delay=HOUR)
    rig.enqueue("states", id="postponed")
    rig.command("reschedule", "states", function="f", id="postponed", delay=2 * HOUR)
    rig.enqueue("states", id="paused", env="test")
    rig.enqueue("states", "serial", id="first", key="k", delay=HOUR)
    rig.enqueue("states", "serial", id="second", key="k")
    rig.send("pro", {"account": "states", "function": "f", "id": "forwarded", "delay": HOUR})
    rig.send("free", b"not JSON")
    rig.pump()


def options(rig):
    for id in ("debounced", "debounce"):
        rig.enqueue("options", "index", id=id, data=id, key="k", debounce=HOUR)
    rig.enqueue("options", "sync", id="singleton", key="k", singleton="skip")
    start(rig, "sync")
    rig.enqueue("options", "sync", id="shut-out", key="k", singleton="skip")
    rig.enqueue("options", "rank", id="low", priority=-1)
    rig.enqueue("options", "rank", id="high", priority=1)
    rig.command("configure", "options", function="nap", paused=True, duration=HOUR)
    rig.enqueue("options", "nap", id="after-pause")
    rig.enqueue("options", "nap", id="too-late", start_within=HOUR / 2)


def limits(rig):
    rig.enqueue("total-a", "api", id="in-total")
    start(rig, "api")
    rig.enqueue("total-b", "api", id="behind-total")
    rig.command("configure", "full", max_queued=2)
    rig.enqueue("full", "fill", 2, id="fill", priority=1)


def groups(rig):
    def events(id, size, function):
        members = [{"function": function}] * size
        return list(group_events("groups", members, id, {"function": "then"}))

    rig.publisher.publish(events("mixed", 4, "member"))
    rig.publisher.publish(events("half", 2, "half-member")[1:])
    rig.publisher.publish(events("dropped", 2, "dropped-member"))
    rig.command("cancel_group", "groups", id="dropped")
    run(rig, "member")
    run(rig, "member", "fail", fatal=True)
    start(rig, "member")


def moves(rig):
    """`moved` has left `free`. `moving` is leaving it, and a long job keeps a function there."""
    rig.enqueue("moved", "move", id="moved", delay=HOUR)
    rig.move("pro", "moved")
    rig.enqueue("moving", "slow", count=2, id="job")
    _, short = start(rig, "slow", 2)
    rig.enqueue("moving", "quick", id="copied", delay=HOUR)
    rig.move("pro", "moving")
    rig.settle([short])
    del tokens[short.id]
    rig.enqueue("moving", "slow", id="job1")
    rig.enqueue("moving", "slow", id="held")


def interrupted_replay(rig):
    """`replaying` is being replayed from `pro` into `free`."""

    def interrupt(phase, *_):
        if phase == "outcomes":
            raise InterruptedError

    rig.enqueue("replaying", "replay", id="replayed", tier="pro", delay=HOUR)
    with suppress(InterruptedError):
        replay(rig.backend, "free", "pro", ["replaying"], source_lost=True, progress=interrupt)


def inbox(rig):
    """Small accounts' items in shared rows. One ends at a service that did not lease it."""
    for account in ("small-a", "small-b"):
        rig.enqueue(account, "shared", id=f"{account}-running")
    start(rig, "shared", 2)
    rig.enqueue("small-a", "elsewhere", id="unrelayed")
    rig.publish(*({"account": f"small-{x}", "function": "inbox", "id": f"in-{x}"} for x in "ab"))
    rig.pump()
    return rig.lease(functions=["elsewhere"])


def cut_short(rig):
    """A purge and an erase that are applied but not cleared, a flood, and an unread event."""
    rig.publish({"type": "purge", "account": "purging"}, {"type": "erase", "account": "erasing"})
    rig.apply("free")
    flood = [{"account": "flood", "function": "flood", "id": f"flood{n}"} for n in range(150)]
    rig.send("free", flood)
    rig.send("free", {"account": "quiet", "function": "flood", "id": "past-flood"})
    topic, partition = Topic("free", "events"), partition_of("key", 2)
    processor = rig.processors["free"]
    records = rig.log.read(topic, partition, processor.position(topic, partition))
    processor.apply_many(topic, {partition: records})
    assert processor.behind(topic, partition)
    rig.publish({"account": "states", "function": "f", "id": "unread"}, bulk=True)


def lines():
    rig = MovingRig()
    for fill in (init, held, defaults, schedules, states, options, limits, groups, moves):
        fill(rig)
    for account in ("purging", "erasing", "erased"):
        rig.enqueue(account, "doomed", 2, id=account, delay=HOUR)
    rig.command("erase", "erased")
    for name in rig.databases:
        take_snapshot(rig.backend, name)
    interrupted_replay(rig)
    elsewhere = inbox(rig)
    assert rig.settle(elsewhere, service=DequeueService(rig.backend)) == ["ok"]
    rig.report()
    free, now_ms = rig.databases["free"], rig.clock.now_ms()
    take_sample(rig.backend, free)
    free.engine.transact(lambda tx: take_leadership(tx, b"service", now_ms, 6_000))
    cut_short(rig)
    yield {"time_ms": now_ms, "tokens": tokens}
    for name in rig.engines:
        for key, value in rig.rows(name).items():
            yield {"database": name, "key": key.hex(), "value": b64encode(value).decode()}
        for topic in (Topic(name, lane) for lane in LANES):
            info = rig.log.describe(topic)
            partitions = [rig.log.read(topic, number, 0) for number in range(info.partitions)]
            yield {
                "topic": topic,
                "id": info.id.hex(),
                "records": [[b64encode(x.value).decode() for x in each] for each in partitions],
                "times": [[x.time_ms for x in each] for each in partitions],
            }


if __name__ == "__main__":
    with open(sys.argv[1], "x", encoding="ascii") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines())
