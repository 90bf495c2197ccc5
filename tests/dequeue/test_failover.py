"""Who owns a database, and what a change of owner keeps."""

import threading
from collections import Counter
from contextlib import ExitStack
from heapq import heappop, heappush
from types import SimpleNamespace

import pytest
from pytest import approx

from fairlane.dequeue.commands import stand_in
from fairlane.dequeue.presence import present
from fairlane.dequeue.scheduler.shares.pool import PoolFilter
from fairlane.dequeue.service import DequeueService
from fairlane.dequeue.spreading import Meter, Splitter
from fairlane.fdb_layer.arrivals import read_applied, read_sequence
from fairlane.fdb_layer.owners import TERM_MS, Ownership, read_owner
from fairlane.schemas.leases import Waiting
from tests.support.rig import Rig

TERM = TERM_MS / 1000
ANY = PoolFilter(None, None, None)


@pytest.fixture
def rig():
    rig = Rig()
    rig.service.crew.has_ended = lambda _: False
    rig.pump()
    return rig


def started(rig, *arguments):
    rig.clock.advance(0.01)
    service = DequeueService(rig.backend, *arguments)
    service.scan()
    return service


def owned(service):
    return [name for name, owner in service.owners.items() if owner.leasing]


def test_a_standby_takes_over_leases_limits_and_throttles_after_the_term(rig):
    rig.command("configure", "limited", concurrency=1)
    rig.command("configure", "throttled", throttle={"limit": 1, "period": 60})
    for account in ("limited", "throttled"):
        rig.enqueue(account, count=2)
    running, standby = rig.lease(10), started(rig)
    assert (len(running), owned(standby)) == (2, [])
    rig.clock.advance(TERM)
    standby.scan()
    assert owned(standby) == ["free", "pro"]
    assert rig.lease(10, standby) == []
    assert rig.settle(running, service=standby) == ["ok", "ok"]
    assert [lease.account for lease in rig.lease(10, standby)] == ["limited"]


def test_a_frozen_owner_that_wakes_commits_nothing(rig):
    rig.enqueue("a", count=3, id="i")
    first = rig.lease()
    rig.clock.advance(TERM)
    standby = started(rig)
    second = rig.lease(service=standby)
    assert rig.lease(5) == []
    assert rig.settle(first) == ["retry"]
    rig.service.scan()
    assert owned(rig.service) == []
    third = rig.lease(5, standby)
    assert [lease.id for lease in first + second + third] == ["i0", "i1", "i2"]
    assert rig.settle(first, "fail", standby, error="still mine") == ["ok"]


@pytest.mark.parametrize("lasted", ["between rounds", "within a round"])
def test_a_lone_owner_that_was_frozen_expires_no_lease_for_that(rig, lasted):
    rig.service.crew.stopwatch = lambda: rig.clock.now_ms() / 1000
    rig.enqueue("a", count=2)
    leases = rig.lease(ttl=5)
    if lasted == "between rounds":
        rig.clock.advance(60)
    else:
        rig.engines["free"].interleave = lambda: rig.clock.advance(60)
        rig.lease()
        rig.engines["free"].interleave = None
    rig.service.scan()
    assert rig.settle(leases) == ["ok"]


def test_databases_gather_in_the_oldest_owner_and_stay_there(rig):
    rig.service.owners["pro"].release()
    younger = started(rig)
    assert (owned(rig.service), owned(younger)) == (["free"], ["pro"])
    for _ in range(3):
        rig.service.scan()
        rig.clock.advance(TERM / 2)
        younger.scan()
        assert (owned(rig.service), owned(younger)) == (["free", "pro"], [])


def test_a_service_takes_only_the_databases_that_it_may(rig):
    rig.service.close()
    older, younger = (started(rig, "", frozenset([name])) for name in ("free", "pro"))
    older.scan()
    assert (owned(older), owned(younger)) == (["free"], ["pro"])
    assert older.available() == {"free": True, "pro": True}


def test_a_restart_at_the_same_address_does_not_wait(rig):
    rig.service.close()
    assert owned(started(rig, "http://one"))
    assert not owned(started(rig, "http://two"))
    assert owned(started(rig, "http://one"))


def test_a_process_that_is_alone_on_its_files_knows_that_the_last_owner_has_ended(tmp_path):
    rig = Rig(databases={"free": {"path": str(tmp_path)}}, tiers={"free": {"database": "free"}})
    with ExitStack() as first:
        first.enter_context(present(rig.backend))
        holder = Ownership(b"", "first", "", 0, started_ms=rig.clock.now_ms())
        rig.clock.advance(1)
        with present(rig.backend) as has_ended:
            assert not has_ended(holder)
    with present(rig.backend) as has_ended:
        assert has_ended(holder)
        assert not has_ended(Ownership(b"", "later", "", 0, started_ms=rig.clock.now_ms()))


def pile_up(rig):
    rig.service.close()
    rig.publish(*[{"account": "large", "function": "f"}] * 1_000)
    rig.publish({"account": "small", "function": "f"})
    rig.apply("free")


def test_a_processor_leaves_no_pile_while_no_service_runs(rig):
    pile_up(rig)
    database = rig.databases["free"]
    stand_in(rig.backend, database, threading.Event())
    read = database.engine.read
    assert (read(read_applied), read(read_owner)) == (read(read_sequence), None)
    rig.restart()
    rig.service.owners["free"].step(look=False)
    assert rig.service.owners["free"].state.unfiled <= 200
    assert "small" in [lease.account for lease in rig.lease(3)]
    assert len(rig.drain()) == 998


def test_a_service_takes_over_from_a_command_at_once(rig):
    pile_up(rig)
    services = []

    def start_one(_):
        services[:] = services or [started(rig)]

    stand_in(rig.backend, rig.databases["free"], SimpleNamespace(wait=start_one))
    assert owned(services[0]) == ["free", "pro"]
    assert len(rig.lease(1_000, services[0])) == 1_000


@pytest.mark.parametrize("slots", [1, 4, 50])
@pytest.mark.parametrize(("accounts", "job_ms"), [(1, 1_000), (3, 20), (30, 300)])
def test_two_owners_get_time_by_the_weight_that_waits_at_each(slots, accounts, job_ms):
    """One account with jobs of 100 ms is at one owner, and the others are at the second."""
    weights, lengths = {"a": 1, "b": accounts}, {"a": 100, "b": job_ms}
    nodes = {name: SimpleNamespace(weight=weight, running=0) for name, weight in weights.items()}
    meters, splitter, spent = {name: Meter() for name in nodes}, Splitter(), Counter()

    def survey(now_ms):
        roots = {name: SimpleNamespace(line={0: node}) for name, node in nodes.items()}
        pools = {name: SimpleNamespace(filter=ANY, root=root) for name, root in roots.items()}
        return {name: meters[name].read(pool, now_ms) for name, pool in pools.items()}

    ends, now_ms = [], 0
    for _ in range(3_000):
        for name, part in splitter.split(ANY, slots - len(ends), survey(now_ms)).items():
            nodes[name].running += part
            spent[name] += part * lengths[name]
            for _ in range(part):
                heappush(ends, (now_ms + lengths[name], name))
        survey(now_ms)
        now_ms, name = heappop(ends)
        nodes[name].running -= 1
    assert spent["a"] / spent.total() == approx(1 / (1 + accounts), abs=0.02)


def test_a_newcomer_at_another_owner_gets_the_next_slot():
    splitter = Splitter()
    for served in range(5):
        splitter.split(ANY, 1, {"busy": Waiting(1_000, 0, served), "idle": Waiting()})
    parts = splitter.split(ANY, 1, {"busy": Waiting(1_000, 0, 5), "idle": Waiting(1)})
    assert parts == {"busy": 0, "idle": 1}
