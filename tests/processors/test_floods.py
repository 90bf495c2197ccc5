"""A flood on the `events` lane holds up only its own account. These count work, not time."""

import asyncio
import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from random import Random

import pytest

from fairlane.dequeue.maintenance.sweeper import Sweeper
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import all_rows
from fairlane.fdb_layer.meta import read_cursors
from fairlane.ingest.log import open_log
from fairlane.ingest.log.partitioning import partition_of
from fairlane.processors import floods, outlines, reading
from fairlane.processors.apply import Processor
from fairlane.processors.gaps import accept_gaps
from fairlane.processors.replay.snapshot import take_snapshot
from fairlane.processors.runners.direct import run_direct
from fairlane.processors.runners.faust_app import run_faust
from fairlane.schemas.config import parse_config
from fairlane.schemas.routes import Topic
from tests.support.moving import HOUR, Killed, MovingRig, kill_points
from tests.support.scripted_service import eventually

EVENTS = Topic("free", "events")
PARTITION = partition_of("key", 2)


def events(account, numbers, **fields):
    """With no id, so that only its stamp keeps an event from being added twice."""
    return [{"account": account, "function": "f", "data": n, **fields} for n in numbers]


def flood(rig, account, count, call=200, start=0, **fields):
    """As a plain Kafka client would, all to one partition."""
    for first in range(start, start + count, call):
        batch = events(account, range(first, min(first + call, start + count)), **fields)
        rig.send("free", batch if call > 1 else batch[0])


def read_head(rig):
    """What a runner does before it gives those behind a turn."""
    processor = rig.processors["free"]
    offset = processor.position(EVENTS, PARTITION)
    while records := rig.log.read(EVENTS, PARTITION, offset, 256 << 10):
        offset = processor.apply_many(EVENTS, {PARTITION: records})[PARTITION]
    return processor


def numbers(leases, account):
    return [json.loads(bytes(each.data)) for each in leases if each.account == account]


@pytest.mark.parametrize(
    ("count", "call", "fields"),
    [
        (5_000, 1, {}),
        (5_000, 20, {}),
        (5_000, 200, {}),
        (5_000, 5_000, {}),
        (12, 1, {"data": "x" * 500_000}),
        (1_280, 128, {"data": "x" * 995}),
    ],
    ids=["singles", "20", "200", "5000", "large", "light but long records"],
)
def test_nothing_of_a_flood_is_applied_before_a_later_quiet_item(engine, count, call, fields):
    rig = MovingRig({"free": engine})
    flood(rig, "noisy", count, call, **fields)
    rig.send("free", events("quiet", [1]))
    processor = read_head(rig)
    assert processor.counts["applied"] == 1
    assert [lease.account for lease in rig.lease(10)] == ["quiet"]
    processor.catch_up(EVENTS, PARTITION)
    assert 1 < processor.counts["applied"] <= 101
    rig.apply("free")
    assert processor.counts["applied"] == count + 1
    assert rig.operations.check().problems == []


def test_passing_over_a_flood_writes_nothing():
    rig = MovingRig()
    flood(rig, "noisy", 10_000)
    before = rig.engines["free"].stats.writes
    read_head(rig)
    assert rig.engines["free"].stats.writes == before


def test_the_head_takes_large_calls_only_while_it_has_little_to_apply():
    rig = MovingRig()
    flood(rig, "noisy", 1_000)
    rig.send("free", events("quiet", [1]))
    assert read_head(rig).passing_over(EVENTS, PARTITION)
    for call in range(3):
        rig.send("free", [each for n in range(100) for each in events(f"small{call}-{n}", [1])])
    processor = read_head(rig)
    assert processor.behind(EVENTS, PARTITION) and not processor.passing_over(EVENTS, PARTITION)


def test_a_lone_call_of_a_hundred_is_applied_at_once():
    rig = MovingRig()
    flood(rig, "acme", 100)
    assert read_head(rig).counts["applied"] == 100


def test_a_flood_gets_its_turns_while_others_keep_falling_behind():
    rig = MovingRig()
    flood(rig, "noisy", 600)
    processor = read_head(rig)
    for number in range(20):
        flood(rig, f"bursty{number}", 200)
        offset = processor._places.known[EVENTS, PARTITION].reached.head.offset
        processor.apply_many(EVENTS, {PARTITION: rig.log.read(EVENTS, PARTITION, offset)})
        processor.catch_up(EVENTS, PARTITION)
    assert numbers(rig.lease(2_000), "noisy")


def test_a_burst_does_not_wait_for_a_flood():
    rig = MovingRig()
    flood(rig, "noisy", 10_000)
    flood(rig, "bursty", 300)
    processor = read_head(rig)
    for _ in range(6):
        processor.catch_up(EVENTS, PARTITION)
    assert sorted(numbers(rig.lease(2_000), "bursty")) == list(range(300))
    rig.send("free", events("bursty", [300]))
    processor.apply_many(EVENTS, {PARTITION: rig.log.read(EVENTS, PARTITION, 0)})
    assert numbers(rig.lease(2_000), "bursty") == [300]


def test_a_new_processor_goes_on_at_the_head_and_the_cursor_stays_with_the_flood():
    rig = MovingRig()
    rig.send("free", events("quiet", [0]))
    read_head(rig)
    flood(rig, "noisy", 1_000)
    rig.send("free", events("quiet", [1]))
    read_head(rig)
    rig.restart()
    processor = rig.processors["free"]
    assert processor.position(EVENTS, PARTITION) == 7
    assert processor.stored(EVENTS, PARTITION) == 1
    assert [each.offset for each in rig.engines["free"].read(read_cursors).values()] == [1]
    assert Counter(lease.account for lease in rig.drain()) == {"noisy": 1_000, "quiet": 2}
    assert processor.counts["applied"] == 1_000


def test_a_processor_that_is_overtaken_leaves_the_rest_to_its_runner():
    """If it has lost the partition, it must not keep setting the new holder back."""
    rig = MovingRig()
    for number in range(3):
        rig.send("free", events("quiet", [number]))
    processor, records = rig.processors["free"], rig.log.read(EVENTS, PARTITION, 0)
    processor.position(EVENTS, PARTITION)
    Processor(rig.backend, "free").apply(EVENTS, PARTITION, records[:1])
    assert processor.apply_many(EVENTS, {PARTITION: records}) == {PARTITION: 1}
    assert processor.apply_many(EVENTS, {PARTITION: records}) == {PARTITION: 3}
    assert numbers(rig.drain(), "quiet") == [0, 1, 2]


def test_a_flood_that_was_passed_over_is_read_again_after_another_processors_commit():
    """The runner has let go of those records, and no later one may come."""
    rig = MovingRig()
    rig.send("free", events("quiet", [0]))
    flood(rig, "noisy", 1_000)
    rival = Processor(rig.backend, "free")
    processor, records = rig.processors["free"], rig.log.read(EVENTS, PARTITION, 0)
    processor.apply_many(EVENTS, {PARTITION: records[:1]})
    processor.apply_many(EVENTS, {PARTITION: records[1:]})
    rival.apply(EVENTS, PARTITION, records[:2])
    processor.catch_up(EVENTS, PARTITION)
    assert not processor.behind(EVENTS, PARTITION)
    while processor.maintain() or processor.behind(EVENTS, PARTITION):
        processor.catch_up(EVENTS, PARTITION)
    assert processor.stored(EVENTS, PARTITION) == len(records)
    assert numbers(rig.lease(2_000), "noisy") == list(range(1_000))


def stored_rows(rig, space):
    return [row for page in all_rows(rig.databases["free"], space) for row in page]


@pytest.mark.parametrize("seed", range(12))
def test_taking_turns_stores_just_what_the_logs_order_would(seed, monkeypatch):
    """With records that mix accounts, bad events, a clock that goes back, and two processors."""
    rng = Random(seed)
    monkeypatch.setattr(reading, "_CHUNK_WEIGHT", 20)
    monkeypatch.setattr(floods, "_PAGE_BYTES", rng.choice((1, 1_500, 1 << 20)))
    monkeypatch.setattr(floods, "_KEPT_BYTES", rng.choice((1, 3_000, 1 << 20)))
    monkeypatch.setattr(floods, "_MOST_SPANS", rng.choice((1, 16)))
    monkeypatch.setattr(floods, "_NAMED_ACCOUNTS", named := rng.choice((1, 64)))
    odd = [7, {"account": 5}, {"account": "a"}, {"account": "b", "v": 99}, {"account": "c" * 300}]

    def entry():
        account = rng.choice("aaaabbc")
        return rng.choice(odd) if rng.random() < 0.1 else events(account, [rng.random()])[0]

    values = [
        rng.choice((entry(), [entry() for _ in range(rng.randrange(25))], b"{", None))
        for _ in range(60)
    ]
    steps = [rng.choice((0, 10, 3_000, -3_000)) for _ in values]

    def stored(flood_weight):
        monkeypatch.setattr(outlines, "FLOOD_WEIGHT", flood_weight)
        rig = MovingRig()
        for value, step in zip(values, steps, strict=True):
            rig.send("free", value)
            rig.clock._now_ms += step
        rig.clock.advance(1_000)
        rivals = [Processor(rig.backend, "free") for _ in range(2)]
        for _ in range(60):
            processor = rng.choice(rivals)
            records = rig.log.read(EVENTS, PARTITION, 0)[: rng.randrange(len(values))]
            processor.apply_many(EVENTS, {PARTITION: records})
            for _ in range(rng.randrange(3)):
                processor.catch_up(EVENTS, PARTITION)
        rig.pump()
        counts = sum((each.counts for each in (*rivals, rig.processors["free"])), Counter())
        leases = sorted((each.id, bytes(each.data), each.due_at) for each in rig.drain())
        rejects, held = Topic("free", "rejected"), stored_rows(rig, layout.HELD)
        rejected = sorted(x.value for n in range(2) for x in rig.log.read(rejects, n, 0, 1 << 30))
        if named == 1:  # a rival begins again at the lowest cursor, and so rejects some twice
            return leases, set(rejected), held
        return leases, rejected, held, counts["held"]

    assert stored(3) == stored(1 << 30)


@pytest.fixture
def small_turns(monkeypatch):
    monkeypatch.setattr(reading, "_SMALL_CHUNK_WEIGHT", 20)
    monkeypatch.setattr(floods, "_KEPT_BYTES", 4_000)
    monkeypatch.setattr(outlines, "_LIGHT_FLOODS", 1)


def ordered_flood(rig):
    """Half applied, with a quiet account's items among it and a few of its own after it."""
    rig.command("configure", "noisy", function="f", ordered=True)
    for start in (0, 40):
        flood(rig, "noisy", 40, 20, start, key="k")
        rig.send("free", events("quiet", [start]))
    processor = read_head(rig)
    processor.catch_up(EVENTS, PARTITION)
    flood(rig, "noisy", 2, 1, 80, key="k")
    assert processor.behind(EVENTS, PARTITION)


def check_order(rig, done=()):
    leases = [*done, *rig.drain()]
    assert numbers(leases, "noisy") == list(range(82))
    assert sorted(numbers(leases, "quiet")) == [0, 40]
    assert rig.operations.check().problems == []


def test_ordered_keys_keep_their_order_through_a_kill_at_any_point(small_turns, monkeypatch):
    for switch in kill_points(2):
        rig = MovingRig()
        ordered_flood(rig)
        engine = rig.engines["free"]
        with monkeypatch.context() as patch, suppress(Killed):
            patch.setattr(engine, "transact", switch.around_commits(engine))
            read_head(rig)
            rig.apply("free")
        rig.restart()
        done = rig.lease(10)
        rig.settle(done)
        check_order(rig, done)


@pytest.mark.parametrize("to", ["pro", "free-1"])
def test_ordered_keys_keep_their_order_through_a_move(small_turns, to):
    rig = MovingRig()
    ordered_flood(rig)
    rig.send("free", {"type": "move", "account": "noisy", "to": to}, lane="bulk")
    bulk = Topic("free", "bulk")
    rig.processors["free"].apply(bulk, PARTITION, rig.log.read(bulk, PARTITION, 0))
    for _ in range(6):  # the move overtakes what is behind, which is then forwarded
        rig.service.scan()
        rig.movers["free"].step()
        rig.apply("pro")
        moves = Topic("free", "moves")
        for number in range(2):
            rig.processors["free"].apply(moves, number, rig.log.read(moves, number, 0))
    rig.finish()
    assert rig.place("noisy").startswith(to)
    assert bool(rig.processors["free"].counts["forwarded"]) == (to == "pro")
    check_order(rig)


@pytest.mark.parametrize("snapshot", [False, True])
@pytest.mark.parametrize("into", ["free", "pro"])
def test_a_replay_restores_what_was_behind_and_repeats_nothing(small_turns, into, snapshot):
    rig = MovingRig()
    ordered_flood(rig)
    done = rig.lease(10)
    rig.settle(done)
    rig.relays["free"].drain()
    if snapshot:
        take_snapshot(rig.backend, "free")
    if into == "free":
        rig.lose("free")
    rig.replay(into, source="free")
    rig.finish()
    check_order(rig, done)


@pytest.mark.parametrize("setback", ["replay", "gap"])
def test_what_ended_ahead_of_a_flood_is_remembered_until_the_flood_is_applied(setback):
    """Either sets the whole partition back to the flood's cursor, long after the dedupe window."""
    rig = MovingRig()
    flood(rig, "noisy", 1_000)
    rig.send("free", events("quiet", [1]))
    read_head(rig)
    assert rig.settle(rig.lease(10)) == ["ok"]
    sweeper = Sweeper(rig.backend, rig.service.owners["free"])
    rig.clock.advance(72 * HOUR)
    rig.send("free", events("other", [1]))
    read_head(rig)
    for _ in range(20):
        sweeper.step()
    if setback == "replay":
        rig.relays["free"].drain()
        take_snapshot(rig.backend, "free")
        rig.lose("free")
        rig.replay("free")
    else:
        rig.log.trim(EVENTS, PARTITION, 1)
        assert [(gap.first, gap.last) for gap in accept_gaps(rig.backend, "free")] == [(0, 0)]
    kept = 1_000 if setback == "replay" else 800
    assert Counter(lease.account for lease in rig.drain()) == {"noisy": kept, "other": 1}


@pytest.mark.parametrize("runner", ["embedded", "direct", "faust"])
def test_a_runner_applies_a_quiet_item_between_two_turns_of_a_flood(
    runner, request, tmp_path, namespace, monkeypatch
):
    """The flood is larger than a runner's buffer, and gets a turn only when the test allows."""
    monkeypatch.chdir(tmp_path)
    place = {"path": "log"}
    if runner != "embedded":
        place = {"kafka": request.getfixturevalue("kafka").address}
    config = parse_config({"namespace": namespace, "log": place | {"partitions": 2}}, tmp_path)
    with closing(open_log(config)) as log:
        rig, stop, turns = MovingRig(real_log=log), threading.Event(), threading.Semaphore(2)
        processor = rig.processors["free"]
        read_behind = processor.read_behind
        processor.read_behind = lambda *place: turns.acquire() and read_behind(*place)
        flood(rig, "noisy", 1_200, 50, data="x" * 10_000)
        rig.send("free", events("quiet", [1]))

        def run():
            if runner == "faust":
                asyncio.run(run_faust(config, [processor], stop))
            else:
                run_direct(config, log, [processor], stop)

        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(run)
            try:
                eventually(lambda: any(each.account == "quiet" for each in rig.lease(100)), 90)
                assert processor.counts["applied"] <= 41
                turns.release(10_000)
                eventually(
                    lambda: not rig.service.scan() and processor.stored(EVENTS, PARTITION) == 25, 90
                )
            finally:
                turns.release(10_000)
                stop.set()
            running.result()
        assert processor.counts["applied"] == 1_201


def read_whole_backlog(rig):
    """In one call, as a runner does while it is passing over a flood."""
    processor = rig.processors["free"]
    offset = processor.position(EVENTS, PARTITION)
    processor.apply_many(EVENTS, {PARTITION: rig.log.read(EVENTS, PARTITION, offset, 1 << 30)})
    return processor


def test_a_large_call_takes_no_steady_small_account_for_a_flood():
    rig = MovingRig()
    for number in range(60):
        flood(rig, "noisy", 100, data="x" * 600)
        rig.send("free", events("quiet", [number]))
    assert read_whole_backlog(rig).counts["applied"] == 60
    assert sorted(numbers(rig.drain(), "quiet")) == list(range(60))


def test_a_large_call_keeps_no_more_of_a_flood_in_memory(monkeypatch):
    monkeypatch.setattr(floods, "_KEPT_BYTES", 500_000)
    rig = MovingRig()
    flood(rig, "noisy", 3_000, data="x" * 600)
    processor = read_whole_backlog(rig)
    kept = processor._places.known[EVENTS, PARTITION].floods._kept.values()
    assert 0 < sum(len(each.record.value) for each in kept) <= 500_000
    rig.apply("free")
    assert processor.counts["applied"] == 3_000


def test_unreadable_records_are_work_for_the_head():
    rig = MovingRig()
    flood(rig, "noisy", 1_000)
    for _ in range(300):
        rig.send("free", None)
    assert not read_whole_backlog(rig).passing_over(EVENTS, PARTITION)
