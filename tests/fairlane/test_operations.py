"""Status, accounts, listings and the progress of moves."""

import json
from functools import partial

import msgspec
import pytest

from fairlane._operations import Operations
from fairlane.schemas.assignments import AccountQuery
from fairlane.schemas.errors import InvalidInput, NotFound, Unavailable
from tests.support.rig import Rig


@pytest.fixture
def rig():
    return Rig()


@pytest.fixture
def operations(rig):
    return Operations(rig.backend)


def pages(fetch, field, limit):
    found, after = [], None
    while True:
        page = fetch(after=after, limit=limit)
        assert len(getattr(page, field)) <= limit
        found += getattr(page, field)
        if not (after := page.next):
            return found


def test_each_view_agrees_with_what_was_done(engine):
    rig = Rig({"free": engine})
    operations = Operations(rig.backend)
    rig.command("configure", "acme", weight=3, concurrency=5)
    rig.command("configure", "acme", env="qa", paused=True)
    rig.command("configure", "acme", function="f", key_concurrency=1)
    rig.enqueue("acme", id="dead", data={"big": "x" * 100_000})
    leases = rig.lease()
    rig.advance(2)
    rig.settle(leases, "fail", error="boom", fatal=True)
    rig.enqueue("acme", count=3, id="a", key="k")
    rig.lease()
    rig.enqueue("acme", id="later", delay=60)
    rig.enqueue("big", tier="pro")
    rig.advance(7)
    rig.publish({"account": "acme", "function": "unread"}, bulk=True)

    acme = operations.account("acme")
    assert (acme.database, acme.queued, acme.running, acme.dead) == ("free", 3, 1, 1)
    assert (acme.move, acme.epoch, acme.oldest_wait, acme.executor_time) == (None, 1, 7, 2)
    assert (acme.weight, acme.concurrency) == (3, 5)
    assert acme.settings == {"weight": 3, "concurrency": 5}
    assert acme.environments == {"qa": {"paused": True}}
    assert operations.accounts().accounts[0].oldest_wait == 7

    rig.report()
    status = operations.status()
    free, pro = status.databases
    assert (free.queued, free.running, free.dead, free.leases_ended) == (3, 1, 1, 1)
    assert free.lag == {"events": 0, "moves": 0, "bulk": 1}
    assert (pro.ready, pro.accounts, pro.queued, pro.last_snapshot_at) == (True, 1, 1, None)
    assert {x.name: x.queued for x in status.shards if x.accounts} == {
        acme.shard: 3,
        operations.account("big").shard: 1,
    }

    (function,) = operations.functions("acme").functions
    assert (function.function, function.queued, function.running, function.dead) == ("f", 3, 1, 1)
    (key,) = operations.keys("acme", "f").keys
    assert (key.key, key.queued, key.running, key.concurrency, key.oldest_wait) == ("k", 2, 1, 1, 7)
    items = operations.queue("acme", "f")
    assert [x.id for x in items.waiting] == ["a1", "a2", "later"]
    assert [(x.id, x.executor) for x in items.running] == [("a0", "e1")]
    assert [x.id for x in operations.queue("acme", "f", key="k", limit=1).waiting] == ["a1"]
    (letter,) = json.loads(msgspec.json.encode(operations.dead()))["dead"]
    assert (letter["data"], letter["error"]) == ({"big": "x" * 100_000}, "boom")
    rig.command("discard", "acme", function="f", id="dead", death=letter["death"])
    assert operations.dead("acme").dead == []


def test_an_account_exists_from_its_assignment(rig, operations):
    with pytest.raises(NotFound, match="`acme`"):
        operations.account("acme")
    (at,) = rig.backend.directory.lookup([AccountQuery("acme", "pro")])
    assert (operations.account("acme").shard, operations.account("acme").queued) == (at.shard, 0)
    assert operations.functions("acme").functions == []
    with pytest.raises(NotFound, match="no function `f`"):
        operations.keys("acme", "f")


def test_what_is_down_hides_only_itself(rig, operations):
    rig.enqueue("small")
    rig.enqueue("big", tier="pro")
    rig.engines["free"].down = rig.log.down = True
    status = operations.status()
    assert [(x.reachable, x.queued, x.lag) for x in status.databases] == [
        (False, 0, None),
        (True, 1, None),
    ]
    assert status.log_error == "the log is down"
    assert operations.account("big").queued == 1
    listed = operations.accounts()
    assert ([x.account for x in listed.accounts], listed.unreachable) == (["big"], ["free"])
    assert operations.dead().unreachable == operations.moves().unreachable == ["free"]
    with pytest.raises(Unavailable, match="`free`"):
        operations.account("small")


def test_an_emptied_database_is_reachable_but_not_ready(rig, operations):
    rig.engines["pro"].wipe()
    pro = operations.status().databases[1]
    assert (pro.reachable, pro.ready) == (True, False) and "replay" in pro.error


def test_accounts_are_searched_ordered_and_paged(rig, operations):
    sizes = {f"Shop-{n:02}": 1 + n % 4 for n in range(23)}
    for place, (name, size) in enumerate(sizes.items()):
        rig.publish(
            *[{"account": name, "function": "f", "tier": ["free", "pro"][place % 2]}] * size
        )
    rig.pump()
    assert [x.account for x in pages(operations.accounts, "accounts", 5)] == list(sizes)
    by_backlog = pages(partial(operations.accounts, order="queued"), "accounts", 4)
    assert [x.account for x in by_backlog] == sorted(sizes, key=lambda name: -sizes[name])
    found = operations.accounts("shop-1", limit=3)
    assert (found.total, found.accounts[0].account) == (10, "Shop-10")


def test_functions_keys_and_dead_letters_are_paged(rig, operations):
    for account, tier in [("acme", "free"), ("big", "pro")]:
        for function in "fgh":
            rig.enqueue(account, function, 3, id="d", tier=tier)
    rig.enqueue("acme", env="qa")
    rig.settle(rig.lease(100), "fail", fatal=True)
    assert len({(x.account, x.function, x.id) for x in pages(operations.dead, "dead", 4)}) == 19
    counts = [("acme", None, None), ("acme", "f", None), ("acme", None, "qa"), ("big", "h", None)]
    assert [len(operations.dead(a, f, env=env).dead) for a, f, env in counts] == [10, 3, 1, 3]
    functions = pages(partial(operations.functions, "acme"), "functions", 2)
    assert sorted(x.env + x.function for x in functions) == [f"default{x}" for x in "fgh"] + ["qaf"]

    rig.enqueue("acme", key="running")
    rig.lease()
    rig.command("configure", "acme", function="f", key="set", weight=2)
    rig.enqueue("acme", count=400, key="long")
    rig.publish(*({"account": "acme", "function": "f", "key": str(n)} for n in range(200)))
    rig.pump()
    expected = sorted(
        {"running": 0, "set": 0, "long": 100, **{str(n): 1 for n in range(200)}}.items()
    )
    for limit in (60, 1000):
        keys = pages(partial(operations.keys, "acme", "f"), "keys", limit)
        assert sorted((x.key, x.queued) for x in keys) == expected


@pytest.mark.parametrize("priority", [0, 5])
def test_a_key_whose_items_are_all_far_off_is_listed(rig, operations, priority):
    rig.enqueue("acme", count=2, key="later", delay=86_400, priority=priority)
    for options in ({}, {"key": "later"}):
        keys = operations.keys("acme", "f", **options).keys
        assert [(x.key, x.queued) for x in keys] == [("later", 2)]


def test_a_key_inherits_its_functions_limits_with_or_without_items(rig, operations):
    throttle = {"limit": 5, "period": 2, "burst": 1}
    rig.command("configure", "acme", function="f", key_concurrency=3, key_throttle=throttle)
    rig.command("configure", "acme", function="f", key="own", concurrency=7)
    rig.enqueue("acme", count=2, key="busy")
    for name, queued, concurrency in [("own", 0, 7), ("busy", 2, 3), ("unused", 0, 3)]:
        (key,) = operations.keys("acme", "f", key=name).keys
        assert (key.key, key.queued, key.concurrency) == (name, queued, concurrency)
        assert key.inherited == {"concurrency": 3, "throttle": throttle}
    rig.command("configure", "acme", function="f", ordered=True, key_throttle=None)
    assert [x.inherited for x in operations.keys("acme", "f").keys] == [{"concurrency": 1}] * 2


def test_rejected_events_come_newest_first(rig, operations):
    for number in range(6):
        rig.send(["free", "pro"][number % 2], b"bad %d" % number, key=str(number))
        rig.advance(1)
    rig.send("free", b"not ours", lane="rejected")
    rig.pump()
    assert [x.first_bytes for x in operations.rejected(limit=3).rejected] == [
        "bad 5",
        "bad 4",
        "bad 3",
    ]
    assert [x.database for x in operations.rejected("free").rejected] == ["free"] * 3


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda x: x.accounts(limit=0), "limit"),
        (lambda x: x.dead(limit=1001), "limit"),
        (lambda x: x.accounts(order="queue"), "queued"),
        (lambda x: x.accounts(after="é"), "after"),
        (lambda x: x.dead(after="abcd"), "after"),
        (lambda x: x.dead(function="f"), "account"),
        (lambda x: x.account("a" * 257), "account"),
        (lambda x: x.explain("a", "f", "\ud800"), "id"),
        (lambda x: x.rejected("fre"), "free"),
        (lambda x: x.rebalance(window=-1), "window"),
    ],
)
def test_bad_arguments_are_named(operations, call, named):
    with pytest.raises(InvalidInput, match=f"`{named}`"):
        call(operations)


def test_a_move_within_a_database_waits_for_no_job(rig, operations):
    rig.enqueue("acme", count=3)
    leases = rig.lease()
    rig.command("move", "acme", to="free-3")
    found = operations.account("acme")
    assert (found.shard, found.move, found.queued, found.running) == ("free-3", None, 2, 1)
    assert rig.settle(leases) == ["ok"]


def test_a_move_is_reported_until_it_has_ended(rig, operations):
    to = "pro-1"
    rig.enqueue("acme", count=3, id="a")
    assert operations.account("acme").shard != to
    rig.lease(executor="slow")
    rig.publish({"type": "move", "account": "acme", "to": to})
    rig.apply("free")
    move = operations.account("acme").move
    assert (move.step, move.to, move.waiting_for) == ("requested", to, "mover")
    with rig.moving_slowly(to):
        move = operations.account("acme").move
    assert (move.step, move.left, move.running_item) == ("copying", 3, None)
    assert operations.moves().moves == operations.status().moves == [move]
    rig.pump()
    assert (operations.account("acme").shard, operations.account("acme").move) == (to, None)


def test_a_move_names_the_receipt_or_the_metadata_that_it_waits_for(rig, operations):
    rig.enqueue("acme", tier="pro", count=3)
    rig.engines["free"].down = True
    rig.send("pro", {"type": "move", "account": "acme", "to": "free"})
    rig.pump()
    move = operations.account("acme").move
    assert (move.step, move.waiting_for, move.left) == ("preparing", "receipt", 3)
    other = {"pro-0": "pro-1", "pro-1": "pro-0"}[operations.account("acme").shard]
    rig.send("pro", {"type": "move", "account": "acme", "to": other})
    rig.pump()
    move = operations.account("acme").move
    assert (move.step, move.waiting_for, move.to) == ("rehoming", "metadata", other)


def test_no_item_goes_uncounted_at_any_step_of_a_move(rig, operations, monkeypatch):
    monkeypatch.setattr("fairlane.fdb_layer.moves.transfers._BATCH_ROWS", 10)
    rig.command("configure", "acme", weight=2)
    rig.enqueue("acme", count=35)
    for to, total in [("pro", 36), ("free", 37)]:
        rig.publish({"type": "move", "account": "acme", "to": to})
        rig.step()
        copied, sent = set(), False
        while (status := operations.account("acme")).move:
            # A batch that awaits its receipt is in both databases.
            assert total - 1 <= status.queued <= total + 10 and status.weight == 2
            assert operations.functions("acme").functions[0].queued >= 35
            copied.add(status.move.copied)
            if status.move.step == "copying" and not sent:
                sent = bool(rig.publish({"account": "acme", "function": "f"}))
            rig.step()
        assert (status.database, status.queued) == (to, total) and len(copied) > 3
        assert [x.queued for x in operations.accounts().accounts] == [total]
