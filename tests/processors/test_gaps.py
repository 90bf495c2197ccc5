"""Retention that passes unread events, the warning before it, and a clock that jumps."""

import time

import pytest
from click.testing import CliRunner

from fairlane import Admin, Producer
from fairlane._cli import main
from fairlane._doctor import examine
from fairlane._operations import Operations
from fairlane._services import running
from fairlane.ingest.log.partitioning import partition_of
from fairlane.processors.backend import open_backend
from fairlane.runtime.clock import ManualClock
from fairlane.runtime.config import load_config
from fairlane.schemas.errors import Refused
from fairlane.schemas.routes import Topic
from tests.servers import write_config
from tests.support.rig import Rig
from tests.support.runners import await_queued

EVENTS = Topic("free", "events")
ITEM = {"account": "a", "function": "f"}


def warnings(rig):
    return Operations(rig.backend).status().log_warnings


def failures(config):
    return " ".join(each.message for each in examine(config) if each.status == "fail")


@pytest.mark.parametrize("kind", ["embedded", "kafka"])
def test_accepting_a_gap_names_the_loss_and_lets_all_go_on(kind, request, tmp_path, namespace):
    kafka = request.getfixturevalue("kafka") if kind == "kafka" else None
    path = write_config(tmp_path / "fairlane.toml", kafka=kafka, namespace=namespace)
    config = load_config(path)
    partition = partition_of("a", config.log.partitions)

    def command(*words):
        return CliRunner().invoke(main, [*words, "--config", str(path)])

    with Admin(config) as admin, Producer(config) as producer, open_backend(config) as backend:
        admin.init()
        for id in ("lost-1", "lost-2", "kept"):
            producer.enqueue("a", "f", id=id)
        backend.log.trim(EVENTS, partition, 2)
        with pytest.raises(Refused, match="accept-gap"), running(config, databases=["free"]) as run:
            assert run.halted.wait(60)
        assert "accept-gap" in failures(config)
        refused = command("replay", "--into", "free")
        assert (refused.exit_code, "accept-gap" in refused.output) == (1, True)

        accepted = command("accept-gap")
        assert accepted.exit_code == 0
        assert f"offsets 0 to 1 of partition {partition} of `free.events`" in accepted.output
        assert "no gap" in command("accept-gap").output
        operations = Operations(backend)
        with running(config, databases=["free"]):
            await_queued(config, 1)
        assert operations.status().log_warnings == []
        assert "retention removed" in operations.rejected(limit=10).rejected[0].reason
        assert admin.replay("pro", source="free").accounts == 1


def test_an_event_that_waits_long_is_warned_of_but_a_quiet_partition_is_not():
    rig = Rig()
    rig.enqueue("a")
    rig.clock.advance(86_400)
    rig.publish(ITEM)
    assert warnings(rig) == []
    rig.clock.advance(86_400)
    [warning] = warnings(rig)
    assert "`free.events` have waited since" in warning
    rig.pump()
    assert warnings(rig) == []


def test_a_clock_that_jumps_ahead_and_back_delays_no_later_event():
    rig = Rig()
    rig.log._clock = ManualClock(rig.clock.now_ms() + 3_600_000)
    rig.enqueue("a", id="during")
    rig.log._clock = rig.clock
    rig.enqueue("a", id="now")
    rig.enqueue("a", id="soon", delay=5)
    rig.enqueue("a", id="moved", delay=86_400)
    rig.command("reschedule", "a", function="f", id="moved", delay=6)
    for seconds, ids in [(0, ["now"]), (4.9, []), (0.1, ["soon"]), (1, ["moved"])]:
        rig.advance(seconds)
        assert [lease.id for lease in rig.drain()] == ids
    assert "3594 s or more ahead" in warnings(rig)[0]


def test_a_debounced_event_is_applied_after_the_clock_has_gone_back():
    rig = Rig()
    rig.log._clock = ManualClock(rig.clock.now_ms() + 60_000)
    rig.enqueue("a", id="during")
    rig.log._clock = rig.clock
    for edit in ("first", "last"):
        rig.enqueue("a", id=edit, key="doc", debounce=5)
    rig.advance(65)
    assert sorted(lease.id for lease in rig.drain()) == ["during", "last"]


def test_doctor_reports_a_jump_of_the_embedded_logs_clock(tmp_path):
    config = load_config(write_config(tmp_path / "fairlane.toml"))
    with Producer(config) as producer, Admin(config) as admin, running(config, databases=["free"]):
        log = producer._publisher._log
        log._clock, right = ManualClock(int(time.time() + 3600) * 1000), log._clock
        producer.enqueue("a", "f", id="during")
        log._clock = right
        producer.enqueue("a", "f", id="now")
        await_queued(config, 2)
        assert admin.explain("a", "f", "during").reason == "not_due"
        assert admin.explain("a", "f", "now").reason != "not_due"
    assert "clock has been" in failures(config)
