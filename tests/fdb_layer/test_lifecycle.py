"""An item's life from the executor's side: delays, results, expiry, cancels and dead letters."""

from random import Random

import pytest

from fairlane._operations import Operations
from fairlane.dequeue.service import DequeueService
from fairlane.fdb_layer.engines.simulated import Faults
from fairlane.ingest.log.partitioning import partition_of
from fairlane.schemas.leases import LeaseRequest, Result
from fairlane.schemas.times import to_datetime
from tests.support.rig import Rig

each_key = pytest.mark.parametrize("key", [None, "k"])


@pytest.fixture
def rig():
    rig = Rig()
    yield rig
    assert Operations(rig.backend).check().problems == []


def state(rig, id="1"):
    return Operations(rig.backend).explain("a", "f", id).state


def act(rig, kind, id="1", **fields):
    rig.command(kind, "a", function="f", id=id, **fields)


def wait_for_lease(rig, step):
    """The next lease, and how many seconds it took to come."""
    for steps in range(1000):
        if leases := rig.lease():
            return leases[0], round(steps * step, 3)
        rig.advance(step)
    raise AssertionError("nothing became due")


@each_key
def test_a_delay_longer_than_the_lease_gives_one_start_and_not_early(rig, key):
    services = [DequeueService(rig.backend) for _ in range(3)]
    rig.enqueue("a", delay=10, key=key)
    starts = []
    for half_seconds in range(40):
        for service in services:
            for lease in rig.lease(service=service, ttl=2):
                starts.append(half_seconds / 2)
                rig.settle([lease], service=service)
        rig.clock.advance(0.5)
    assert starts == [10]


def test_a_delay_counts_from_the_logs_clock_and_not_the_producers(rig):
    class Fast:
        def now_ms(self):
            return rig.clock.now_ms() + 120_000

    rig.publisher._clock = Fast()
    rig.enqueue("a", delay=3)
    assert wait_for_lease(rig, 0.1)[1] == 3


def test_an_item_that_backs_off_does_not_block_its_key(rig):
    rig.command("configure", "a", function="f", key_concurrency=1)
    rig.enqueue("a", count=2, id="i", key="k")
    rig.settle(rig.lease(5), "fail", delay=3600)
    assert [lease.id for lease in rig.lease(5)] == ["i1"]


@pytest.mark.parametrize("outcome", ["fail", "snooze", "release", "expire"])
def test_an_ordered_key_waits_for_its_unfinished_item(rig, outcome):
    rig.command("configure", "a", function="f", ordered=True)
    rig.publish(*({"account": "a", "function": "f", "key": "k", "id": id} for id in "ABC"))
    rig.pump()
    (first,) = rig.lease(5, ttl=2)
    if outcome != "expire":
        rig.settle([first], outcome, delay=2)
    if outcome != "release":
        rig.advance(1)
        assert not rig.lease(5)
        rig.advance(1)
    assert [lease.id for lease in [first, *rig.drain()]] == list("AABC")


@pytest.mark.parametrize("cancel_first", [False, True])
@pytest.mark.parametrize("plain", ["cancel", "enqueue"])
@pytest.mark.parametrize("applied_between", [False, True])
def test_a_cancel_on_another_partition_ends_its_item(rig, cancel_first, plain, applied_between):
    elsewhere = next(key for key in "bcdefg" if partition_of(key, 2) != partition_of("a", 2))
    for kind in ("cancel", "enqueue") if cancel_first else ("enqueue", "cancel"):
        event = {"type": kind, "account": "a", "function": "f", "id": "1"}
        rig.send("free", event, elsewhere) if kind == plain else rig.publish(event)
        rig.advance(0.01)
        if applied_between:
            rig.pump()
    assert rig.drain() == []
    assert state(rig) == "cancelled"


@pytest.mark.parametrize(("outcome", "ending"), [("complete", "completed"), ("fail", "cancelled")])
def test_a_cancelled_item_that_is_running_keeps_its_slot(rig, outcome, ending):
    rig.command("configure", "a", concurrency=1)
    rig.enqueue("a", count=2, id="i")
    (lease,) = rig.lease(5)
    act(rig, "cancel", "i0")
    assert rig.service.settle([Result(lease.token, "extend")])[0].cancelled
    assert not rig.lease()
    assert rig.settle([lease], outcome) == ["ok"]
    rig.advance(100)
    assert [each.id for each in rig.drain()] == ["i1"]
    assert state(rig, "i0") == ending


@each_key
@pytest.mark.parametrize(("first", "then"), [(0, 5), (3600, 5), (3600, 0)])
def test_a_reschedule_moves_an_item_either_way(rig, key, first, then):
    rig.enqueue("a", id="1", delay=first, key=key)
    act(rig, "reschedule", delay=then)
    assert wait_for_lease(rig, 0.5)[1] == then


@each_key
def test_a_snooze_uses_no_attempt(rig, key):
    rig.enqueue("a", max_attempts=1, key=key)
    rig.settle(rig.lease(), "snooze", delay=7)
    lease, waited = wait_for_lease(rig, 0.5)
    assert (lease.attempt, waited) == (1, 7)


@each_key
def test_retries_back_off_and_end_in_a_dead_letter(rig, key):
    rig.command("configure", "a", function="f", max_attempts=5, backoff={"base": 2, "max": 10})
    rig.enqueue("a", id="1", data={"n": 1}, key=key)
    for attempt, ceiling in enumerate([0, 2, 4, 8, 10], 1):
        lease, waited = wait_for_lease(rig, 0.25)
        assert lease.attempt == attempt and ceiling / 2 <= waited <= ceiling
        rig.settle([lease], "fail", error="no")
    rig.advance(3600)
    assert not rig.lease()
    (letter,) = Operations(rig.backend).dead().dead
    assert (letter.attempts, letter.error, bytes(letter.data)) == (5, "no", b'{"n": 1}')


def test_expiries_use_no_attempt_and_have_a_budget_of_their_own(rig):
    rig.enqueue("a", id="1")
    for _ in range(3):
        assert [lease.attempt for lease in rig.lease(ttl=2)] == [1]
        rig.advance(2)
    (letter,) = Operations(rig.backend).dead().dead
    assert letter.expiries == 3 and "lease expired" in letter.error


def test_an_extended_lease_outlives_the_others_of_its_request(rig):
    rig.enqueue("a", count=2, id="i")
    kept, dropped = rig.lease(2, ttl=2)
    (status,) = rig.service.settle([Result(kept.token, "extend", ttl=10)])
    assert status.expires_at == to_datetime(rig.clock.now_ms() + 10_000)
    rig.advance(9)
    assert [lease.id for lease in rig.lease(2)] == [dropped.id]
    assert rig.settle([kept, dropped]) == ["ok", "lost"]


@each_key
def test_a_dead_letter_is_redriven_or_discarded(rig, key):
    rig.enqueue("a", count=2, id="i", key=key)
    rig.settle(rig.lease(2), "fail", fatal=True)
    deaths = {letter.id: letter.death for letter in Operations(rig.backend).dead().dead}
    act(rig, "redrive", "i0", death=deaths["i0"])
    act(rig, "discard", "i1")
    (lease,) = rig.lease(2)
    assert (lease.id, lease.attempt) == ("i0", 1)
    rig.settle([lease], "fail", fatal=True)
    act(rig, "redrive", "i0", death=deaths["i0"])
    act(rig, "redrive", "i1")
    assert not rig.lease()
    assert [letter.id for letter in Operations(rig.backend).dead().dead] == ["i0"]


@pytest.mark.parametrize("named", [True, False])
def test_a_discard_spares_a_dead_letter_that_has_been_redriven(rig, named):
    rig.enqueue("a", id="1")
    rig.settle(rig.lease(), "fail", fatal=True)
    death = {"death": Operations(rig.backend).dead().dead[0].death} if named else {}
    act(rig, "redrive", "1", **death)
    act(rig, "discard", "1", **death)
    assert state(rig) == "queued"
    rig.settle(rig.lease(), "fail", fatal=True)
    assert state(rig) == "dead"


@pytest.mark.parametrize("outcome", ["complete", "fail", "snooze", "release", "extend"])
def test_a_stale_token_changes_nothing(rig, outcome):
    rig.enqueue("a", id="1")
    stale = rig.lease(ttl=1)
    rig.advance(1)
    fresh = rig.lease()
    assert rig.settle(stale, outcome, delay=0) == ["lost"]
    assert state(rig) == "running" and not rig.lease()
    assert rig.settle(fresh) == ["ok"]


@pytest.mark.parametrize("outcome", ["complete", "fail", "snooze", "release"])
def test_a_repeated_result_counts_once(rig, outcome):
    rig.command("configure", "a", concurrency=1)
    rig.enqueue("a", count=3)
    leases = rig.lease(5)
    assert rig.settle(leases * 2, outcome, delay=0) == ["ok", "ok"]
    assert rig.settle(leases, outcome, rival := rig.rival(), delay=0) == ["ok"]
    assert len(rig.lease(5, rival)) == 1


def test_a_token_that_was_never_given_is_lost(rig):
    tokens = ["", "a.b.c", f"free.{'0' * 80}.{'0' * 24}", f"nowhere.{'0' * 80}.{'0' * 24}"]
    statuses = rig.service.settle([Result(token, "complete") for token in tokens])
    assert [each.status for each in statuses] == ["lost"] * 4


@each_key
def test_a_claim_whose_commit_result_is_unknown_leases_each_item_once(rig, key):
    rig.enqueue("a", count=60, key=key, data="x" * 3000)
    rig.engines["free"].faults = Faults(Random(1), unknown=0.5)
    leases = [lease for _ in range(20) for lease in rig.lease(3)]
    assert len({lease.id for lease in leases}) == len(leases) == 60
    assert {len(lease.data) for lease in leases} == {3002}
    assert set(rig.settle(leases)) == {"ok"}


@pytest.mark.parametrize("seed", range(8))
def test_a_claim_that_timed_out_costs_nothing_whenever_it_lands(rig, seed):
    engine = rig.engines["free"]
    rig.command("configure", "a", function="f", concurrency=2, max_expiries=1)
    rig.enqueue("a", count=2)
    engine.faults = Faults(Random(seed), timeout=1)
    assert rig.service.lease(LeaseRequest("e", 2)).leases == []
    engine.faults.timeout = 0
    rig.service.scan()
    engine.settle()
    assert [lease.attempt for lease in rig.lease(2)] == [1, 1]


@pytest.mark.parametrize("down", [False, True])
def test_an_undelivered_reply_is_released(rig, down):
    rig.enqueue("a", id="1")
    delivery = rig.service.lease(LeaseRequest("e"))
    rig.engines["free"].down = down
    rig.service.undelivered(delivery)
    rig.engines["free"].down = False
    rig.service.scan()
    assert [lease.attempt for lease in rig.lease()] == [1]


def test_an_outage_stops_no_other_database_and_cuts_no_lease(rig):
    rig.enqueue("a", count=2, id="i")
    rig.enqueue("b", tier="pro")
    kept, dropped = rig.lease(2, ttl=5, shards=rig.config.shards_of("free"))
    rig.enqueue("a", id="waiting")
    rig.engines["free"].down = True
    other = rig.lease(5)
    assert [lease.account for lease in other] == ["b"]
    assert rig.settle([kept, *other]) == ["retry", "ok"]
    rig.advance(60)
    rig.engines["free"].down = False
    rig.service.scan()
    rig.advance(4.9)
    assert rig.settle([kept]) == ["ok"]
    assert [lease.id for lease in rig.drain()] == ["waiting"]
    rig.advance(0.1)
    assert [(lease.id, lease.attempt) for lease in rig.drain()] == [(dropped.id, 1)]
