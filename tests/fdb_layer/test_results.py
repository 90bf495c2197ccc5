"""A result is kept with its marker, and progress with its item, wherever the account goes."""

import json
import threading
from contextlib import ExitStack

import pytest
from msgspec import UNSET, Raw

from fairlane._operations.ends import watch_item
from fairlane.dequeue.maintenance.sweeper import Sweeper
from fairlane.fdb_layer import layout
from fairlane.processors.replay.snapshot import take_snapshot
from fairlane.schemas.leases import Result
from fairlane.schemas.limits import MAX_RESULT_BYTES
from fairlane.schemas.records import FunctionName
from tests.support.moving import MovingRig


def largest(id):
    return json.dumps(id.ljust(MAX_RESULT_BYTES - 2, "x")).encode()


def told(rig, id="a"):
    return rig.operations.explain("acme", "f", id)


def test_large_results_outlive_a_replay_a_move_and_a_snapshot(engine):
    rig = MovingRig({"free": engine})
    ids = rig.enqueue("acme", id="a", count=30, data="x" * 3_000)
    for lease in rig.lease(15):
        rig.settle([lease], result=Raw(largest(lease.id)))
    rig.pump()
    rig.lose("free")
    rig.replay("free")
    running = rig.lease(15, ttl=600)
    rig.ask_move("pro")
    rig.step_to("free", "leaving")
    for lease in running:
        rig.settle([lease], result=Raw(largest(lease.id)))
    rig.finish()
    cut = rig.trim("pro")
    take_snapshot(rig.backend, "pro")
    cut()
    rig.lose("pro")
    rig.replay("pro")
    assert [id for id in ids if bytes(told(rig, id).result) != largest(id)] == []
    assert rig.drain() == []


def test_a_request_of_more_results_than_a_transaction_holds_is_taken():
    rig = MovingRig()
    rig.enqueue("acme", id="a", count=120)
    results = [Result(x.token, "complete", result=Raw(largest(x.id))) for x in rig.lease(120)]
    assert [each.status for each in rig.service.settle(results)] == ["ok"] * 120
    assert bytes(told(rig, "a119").result) == largest("a119")


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (largest("") + b" ", "the limit is 65536"),
        (b'"\xff"', "not UTF-8"),
        (b"[" * 99 + b"]" * 99, "nested"),
    ],
    ids=["large", "bytes", "deep"],
)
def test_a_value_that_cannot_be_kept_still_completes_its_item(value, reason):
    rig = MovingRig()
    rig.enqueue("acme", id="a")
    assert rig.settle(rig.lease(), result=Raw(value), progress=Raw(value)) == ["ok"]
    found = told(rig)
    assert (found.state, bytes(found.result), bytes(found.progress)) == (
        "completed",
        b"null",
        b"null",
    )
    assert reason in found.result_error


def test_a_result_goes_with_its_marker():
    rig = MovingRig(dedupe_window=10)
    sweeper = Sweeper(rig.backend, rig.service.owners["free"])
    rig.enqueue("acme", id="a")
    rig.settle(rig.lease(), result=Raw(b"1"))
    rig.enqueue("acme", id="stays", delay=600)
    assert [key for key in rig.rows("free") if key.startswith(layout.PAYLOADS)]
    rig.wait(200)
    rig.enqueue("other")
    while sweeper.step():
        pass
    assert not [key for key in rig.rows("free") if key.startswith(layout.PAYLOADS)]


def test_progress_reaches_the_next_run_after_an_expiry_a_move_and_a_replay(engine):
    rig = MovingRig({"free": engine})
    rig.enqueue("acme", id="a")
    leases = rig.lease(ttl=1)
    assert leases[0].progress is UNSET
    for value in (b"1", b"2"):
        rig.settle(leases, "extend", progress=Raw(value))
        assert (told(rig).state, bytes(told(rig).progress)) == ("running", value)
    for _ in range(3):
        rig.wait(4)
    assert rig.settle(leases, "extend", progress=Raw(b"3")) == ["lost"]
    rig.move("pro")
    rig.finish()
    (lease,) = rig.lease()
    assert bytes(lease.progress) == b"2"
    rig.settle([lease], "snooze", delay=0, progress=Raw(b"4"))
    rig.pump()
    rig.lose("pro")
    rig.replay("pro")
    assert bytes(rig.lease()[0].progress) == b"4"
    assert rig.operations.check().problems == []


@pytest.mark.parametrize("end", ["complete", "fail", "cancel"])
def test_a_watcher_hears_of_any_end_and_of_no_other_item(engine, end):
    rig, changed = MovingRig({"free": engine}), threading.Event()
    rig.enqueue("acme", id="a")
    leases = rig.lease() if end != "cancel" else []
    with ExitStack() as watches:
        watch = (rig.backend, FunctionName("acme", "default", "f"), "a", changed.set, watches)
        assert not watch_item(*watch)
        rig.enqueue("acme", id="b")
        assert not changed.wait(0.05)
        if end == "cancel":
            rig.command("cancel", "acme", function="f", id="a")
        rig.settle(leases, end, fatal=True)
        assert changed.wait(10)
        assert watch_item(*watch)
