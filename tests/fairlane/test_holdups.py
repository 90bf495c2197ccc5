"""What has held an item back over the last seconds, and the executors that all services know."""

import pytest

from fairlane._operations import Operations
from fairlane.dequeue.maintenance.history import remove_stale_reports
from fairlane.dequeue.service import DequeueService
from fairlane.fdb_layer.activity import read_polls, read_reports
from fairlane.fdb_layer.owners import commit_round
from fairlane.schemas.leases import LeaseRequest
from tests.support.rig import Rig

LEVELS = {"account": {}, "function": {"function": "f"}, "key": {"function": "f", "key": "k"}}
FAST = {"limit": 50, "period": 1}


@pytest.fixture
def rig():
    return Rig()


def why(rig, id="last"):
    """As a service that has leased nothing itself tells it."""
    rig.report()
    return Operations(rig.backend, with_executors=True).explain("acme", "f", id)


def backlog(rig, **fields):
    rig.enqueue("acme", count=400, **fields)
    rig.enqueue("acme", id="last", **fields)


def work(rig, rounds, slots, seconds):
    """Each round fills the slots, and ends with every limit having room again."""
    for _ in range(rounds):
        leases = rig.lease(slots)
        rig.advance(seconds)
        rig.settle(leases)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize(
    ("reason", "settings"), [("throttled", {"throttle": FAST}), ("concurrency", {"concurrency": 2})]
)
def test_a_limit_with_quick_turnover_is_named_while_it_has_room(rig, level, reason, settings):
    rig.command("configure", "acme", **settings, **LEVELS[level])
    backlog(rig, key="k")
    work(rig, 20, slots=10, seconds=0.05)
    assert Operations(rig.backend).explain("acme", "f", "last").reason == "turn"
    told = why(rig)
    assert (told.reason, told.level) == (reason, level)
    rig.command("configure", "acme", **dict.fromkeys(settings), **LEVELS[level])
    work(rig, 6, slots=1, seconds=1)
    assert why(rig).reason == "turn"


@pytest.mark.parametrize("count", [3, 400])
@pytest.mark.parametrize(
    ("reason", "settings"),
    [("throttled", {"total_throttle": FAST}), ("concurrency", {"total_concurrency": 1})],
)
def test_so_is_a_limit_for_a_whole_tier(rig, reason, settings, count):
    rig.publish({"type": "defaults", "tier": "free", "function": "f"} | settings)
    rig.pump()
    rig.enqueue("acme", count=count)
    rig.enqueue("acme", id="last")
    work(rig, 2, slots=10, seconds=0.05)
    assert (why(rig).reason, why(rig).level) == (reason, "total")


def test_a_throttle_is_named_when_it_refills_before_its_round_has_ended(rig, monkeypatch):
    def slowly(*arguments, **options):
        commit_round(*arguments, **options)
        rig.clock.advance(0.1)

    monkeypatch.setattr("fairlane.dequeue.owner.commit_round", slowly)
    rig.command("configure", "acme", throttle=FAST)
    backlog(rig)
    work(rig, 5, slots=10, seconds=0)
    assert why(rig).reason == "throttled"


def test_of_two_limits_the_one_that_is_used_up_is_named(rig):
    rig.command("configure", "acme", throttle={"limit": 1_000, "period": 1})
    rig.command("configure", "acme", function="f", concurrency=1)
    backlog(rig)
    work(rig, 40, slots=10, seconds=0.05)
    assert (why(rig).reason, why(rig).level) == ("concurrency", "function")


@pytest.mark.parametrize(("seconds", "reason"), [(0.02, "throttled"), (0.5, "turn")])
def test_with_no_slot_to_spare_a_throttle_is_named_only_at_its_full_rate(rig, seconds, reason):
    rig.command("configure", "acme", throttle=FAST)
    backlog(rig)
    rig.enqueue("other", count=400)
    work(rig, 150, slots=2, seconds=seconds)
    assert why(rig).reason == reason


@pytest.mark.parametrize("asked", [{"functions": ["g"]}, {"envs": ["qa"]}, {"shards": ["pro-0"]}])
def test_executors_that_ask_for_other_work_or_have_stopped_are_no_executor(rig, asked):
    rig.enqueue("acme", count=2, id="a")
    assert rig.lease(**asked) == []
    assert why(rig, "a1").reason == "no_executor"
    rig.settle(rig.lease())
    assert why(rig, "a1").reason == "turn"
    rig.advance(5)
    assert why(rig, "a1").reason == "no_executor"


def test_an_item_behind_full_executors_names_what_holds_their_slots(rig):
    rig.enqueue("acme", count=2, id="a")
    rig.lease(executor="stuck", ttl=3600)
    assert why(rig, "a1").reason == "turn"
    for seconds in (10, 1000):
        rig.advance(seconds)
        told = why(rig, "a1")
        assert told.reason == "executors_busy" and "`a0` has run on `stuck`" in told.message
        assert [each.id for each in told.holders] == ["a0"]


def test_an_executor_full_of_other_work_is_remembered_while_it_holds_it(rig):
    rig.enqueue("other", "g")
    leases = rig.lease(ttl=3600)
    rig.enqueue("acme", id="last")
    rig.report()
    database = rig.databases["free"]
    rig.advance(1000)
    remove_stale_reports(database)
    assert why(rig).reason == "executors_busy"
    rig.settle(leases)
    assert why(rig).reason == "no_executor"
    rig.advance(1000)
    remove_stale_reports(database)
    assert read_polls(database) == read_reports(database) == {}


def test_each_service_knows_the_executors_of_all(engine):
    rig = Rig({"free": engine})
    other, operations = DequeueService(rig.backend), Operations(rig.backend)
    rig.enqueue("acme", count=3, id="a")
    assert why(rig, "a2").reason == "no_executor"
    assert len(rig.lease(2, executor="there", functions=["f", "g"])) == 2
    rig.lease(1, other, "here", functions=["h"], envs=["qa"])
    rig.report(other)
    assert why(rig, "a2").reason == "turn"

    def listed(**paging):
        rows = operations.executors(**paging).executors
        return [(x.executor, x.state, x.running, x.functions, x.envs) for x in rows]

    assert listed() == [("here", "free", 0, ["h"], ["qa"]), ("there", "busy", 2, ["f", "g"], None)]
    assert listed(after=operations.executors(limit=1).next) == listed()[1:]
    rig.advance(12)
    assert listed() == [("there", "not_asking", 2, ["f", "g"], None)]


def test_a_filter_too_long_for_a_row_is_reported_as_any(rig):
    rig.lease(functions=[f"function-{n}" for n in range(20_000)])
    rig.report()
    assert [x.functions for x in Operations(rig.backend).executors().executors] == [None]


def test_a_throttle_is_still_named_while_its_executors_next_request_is_being_answered(rig):
    rig.command("configure", "acme", throttle=FAST)
    backlog(rig)
    work(rig, 20, slots=10, seconds=0.05)
    rig.service.ask(LeaseRequest("e1", max=10))
    assert why(rig).reason == "throttled"
