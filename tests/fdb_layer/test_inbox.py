"""Items in shared rows: which go there, and that every rule still holds for them."""

from collections import Counter

import pytest

from fairlane.dequeue.service import DequeueService
from fairlane.fdb_layer.inbox import intake
from fairlane.fdb_layer.inbox.scanning import LONGEST_WAIT_MS
from fairlane.fdb_layer.inbox.terms import KnownFunction, TermsCache
from fairlane.fdb_layer.queue.grants import parse_token
from fairlane.fdb_layer.queue.scan import read_grant_statuses
from fairlane.processors.replay.snapshot import take_snapshot
from fairlane.schemas.leases import LeaseRequest, Result
from fairlane.schemas.records import FunctionName
from tests.support.moving import MovingRig


@pytest.fixture
def rig(engine):
    rig = MovingRig({"free": engine})
    yield rig
    assert rig.operations.check().problems == []


def shared(rig):
    """How many items wait in the inbox, and how many run in shared grants."""
    return rig.databases["free"].view(
        lambda unit: tuple(
            rows.counts_by_account().total() for rows in (unit.inbox, unit.shared_grants)
        )
    )


def one_each(rig, accounts, id="1", **fields):
    rig.publish(*({"account": each, "function": "f", "id": id, **fields} for each in accounts))
    rig.pump()


def state(rig, account, id="1"):
    return rig.operations.explain(account, "f", id).state


def test_an_item_is_counted_and_explained_at_each_step(rig):
    def seen():
        status = rig.operations.account("a")
        return shared(rig), state(rig, "a"), status.queued, status.running

    one_each(rig, "abc", data={"n": 1})
    assert seen() == ((3, 0), "queued", 1, 0)
    leases = rig.lease(5)
    assert seen() == ((0, 3), "running", 0, 1)
    assert rig.settle(leases) == ["ok"] * 3
    assert seen() == ((0, 0), "completed", 0, 0)
    one_each(rig, "abc")
    assert rig.drain() == []


@pytest.mark.parametrize(
    ("settings", "fields"),
    [
        ({}, {"delay": 5}),
        ({}, {"data": "x" * 3000}),
        ({"paused": True}, {}),
        ({"env": "default", "weight": 2}, {}),
        ({"function": "f", "concurrency": 1}, {}),
        ({"function": "f", "ordered": True}, {"key": "k"}),
        ({"function": "f", "key": "k", "paused": True}, {"key": "k"}),
    ],
)
def test_an_item_that_needs_its_own_queue_goes_there(rig, settings, fields):
    one_each(rig, "a", "first")
    rig.drain()
    if settings:
        rig.command("configure", "a", **settings)
    one_each(rig, "a", **fields)
    assert shared(rig) == (0, 0)
    assert rig.operations.account("a").queued == 1


@pytest.mark.parametrize("scope", [{}, {"function": "f"}, {"function": "f", "key": "k"}])
@pytest.mark.parametrize(("setting", "starts"), [({"paused": True}, 0), ({"concurrency": 2}, 2)])
def test_a_new_setting_holds_for_what_waits_already(rig, scope, setting, starts):
    rig.enqueue("a", count=5, key="k")
    assert shared(rig) == (5, 0)
    rig.command("configure", "a", **scope, **setting)
    assert len(rig.lease(5) + rig.lease(5)) == starts


@pytest.mark.parametrize("scope", [{}, {"function": "f"}, {"function": "f", "key": "k"}])
def test_a_new_limit_counts_what_runs_already(rig, scope):
    rig.enqueue("a", count=5, key="k")
    running = rig.lease(1) + rig.lease(1)
    assert shared(rig) == (3, 2)
    rig.command("configure", "a", **scope, concurrency=2)
    assert rig.lease(5) == []
    rig.settle(running[:1])
    assert len(rig.lease(5)) == 1


@pytest.mark.parametrize(("before", "after"), ["fg", "gf"])
def test_a_new_throttle_holds_in_a_claim_with_items_from_before_it(rig, before, after):
    rig.command("configure", "a", concurrency=100)
    rig.enqueue("a", before)
    rig.command("configure", "a", throttle={"limit": 1, "period": 3600, "burst": 1})
    rig.enqueue("a", after, count=5)
    assert shared(rig) == (6, 0)
    assert len(rig.lease(20) + rig.lease(20)) == 1


def test_two_services_lease_each_item_once_and_keep_the_limit(rig):
    rig.command("configure", "a", concurrency=3)
    rig.enqueue("a", count=10)
    one_each(rig, "bcd")
    other = DequeueService(rig.backend)
    other.scan()
    leases = rig.lease(4)
    leases += other.lease(LeaseRequest("e2", 20)).leases + rig.lease(20)
    assert Counter(lease.account for lease in leases) == {"a": 3, "b": 1, "c": 1, "d": 1}
    rig.settle(leases)
    assert len({lease.id for lease in leases + rig.drain() if lease.account == "a"}) == 10


@pytest.mark.parametrize("outcome", ["fail", "snooze", "release", "extend"])
def test_one_result_leaves_the_other_leases_of_its_grant_alone(rig, outcome):
    one_each(rig, "abc")
    first, *others = rig.lease(5)
    assert rig.settle([first], outcome, delay=1) == ["ok"]
    assert shared(rig) == (0, 2)
    assert rig.settle(others) == ["ok", "ok"]
    assert rig.settle([first]) == ["ok" if outcome == "extend" else "lost"]


def test_a_cancel_reaches_an_item_that_waits_or_runs(rig):
    one_each(rig, "ab")
    (running,) = rig.lease()
    for account in "ab":
        rig.command("cancel", account, function="f", id="1")
    assert rig.service.settle([Result(running.token, "extend")])[0].cancelled
    rig.settle([running], "fail")
    assert rig.drain() == []
    assert [state(rig, account) for account in "ab"] == ["cancelled"] * 2


def test_a_long_lease_leaves_its_shared_grant_and_keeps_its_token_and_its_end(rig):
    one_each(rig, "ab")
    kept, lost = rig.lease(2, ttl=30)
    for _ in range(29):
        rig.advance(1)
    assert shared(rig) == (0, 0)
    assert rig.lease() == []
    assert rig.settle([kept]) == ["ok"]
    for _ in range(3):
        rig.advance(1)
    assert [lease.account for lease in rig.drain()] == [lost.account]


def test_a_backlog_goes_to_its_queues_in_order(rig):
    for id in "123":
        one_each(rig, "a", id)
    rig.advance(LONGEST_WAIT_MS / 1000 + 1)
    assert shared(rig) == (0, 0)
    one_each(rig, "a", "4")
    assert [rig.lease()[0].id for _ in range(4)] == list("1234")


def test_a_full_inbox_sends_items_to_their_queues(rig, monkeypatch):
    monkeypatch.setattr(intake, "INBOX_ROOM", 1)
    one_each(rig, "ab")
    one_each(rig, "cd")
    assert shared(rig) == (2, 0)
    assert sorted(lease.account for lease in rig.drain()) == list("abcd")
    one_each(rig, "e")
    assert shared(rig) == (1, 0)


@pytest.mark.parametrize("to", ["pro", "free-1"])
def test_a_move_takes_its_own_items_out_of_shared_rows(rig, to):
    for id in "12":
        one_each(rig, ["acme", "other"], id)
    running = rig.lease(2)
    rig.move(to)
    assert rig.settle(running) == ["ok", "ok"]
    rig.finish()
    ran = Counter((lease.account, lease.id) for lease in running + rig.drain())
    assert ran == {(account, id): 1 for account in ("acme", "other") for id in "12"}
    assert rig.place().startswith(to)


def test_a_snapshot_holds_what_is_in_shared_rows(rig):
    one_each(rig, "abc", data="kept")
    rig.lease()
    cut = rig.trim("free")
    take_snapshot(rig.backend, "free")
    cut()
    rig.lose("free")
    rig.replay("free")
    rig.finish()
    assert sorted(lease.account for lease in rig.drain()) == list("abc")


def test_results_that_split_many_shared_grants_take_several_transactions(rig):
    firsts = []
    for batch in range(25):
        one_each(rig, "a", str(batch))
        firsts += rig.lease()
    stats = rig.engines["free"].stats
    before = stats.transactions
    assert set(rig.settle(firsts, "fail")) == {"ok"}
    assert stats.transactions - before == 2


def test_a_process_forgets_functions_whose_accounts_have_changed():
    cache = TermsCache()
    for number in range(10_000):
        revision, name = number.to_bytes(4), FunctionName("a", "default", str(number))
        known = KnownFunction(revision, b"", True, 1)
        cache.update(TermsCache({"a": (revision, None)}, {name: known}))
        assert cache.functions[name] is known
    assert len(cache.functions) <= 2_000


def test_a_service_sees_which_shared_leases_another_has_ended(rig):
    rig.enqueue("a", count=3)
    ended, *running = rig.lease(3)
    rig.settle([ended], service=DequeueService(rig.backend))
    tokens = [parse_token(lease.token) for lease in (ended, *running)]
    statuses = rig.databases["free"].view(
        lambda unit: read_grant_statuses(unit, [reference for _, reference, _ in tokens])
    )
    found = [token[2] in status.running for token, status in zip(tokens, statuses, strict=True)]
    assert (found, shared(rig)) == ([False, True, True], (0, 2))
