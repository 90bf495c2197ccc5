"""Defaults: which value holds, when it takes effect, and what it costs a small account."""

import logging
from itertools import permutations

import pytest

from fairlane.dequeue.scheduler.sweeping import sweep
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.horizons import Horizon
from fairlane.schemas.defaults import NO_DEFAULTS, Default
from fairlane.schemas.records import FunctionName
from fairlane.schemas.settings import Configured
from tests.support.defaults import by_account, has_filed, lease_all, set_defaults
from tests.support.evicting import evict
from tests.support.executor_pool import ExecutorPool, load
from tests.support.moving import HOUR, MovingRig

HOURLY = {"limit": 1, "period": HOUR, "burst": 2}
ONE_DATABASE = {
    "databases": {"free": {"path": "free"}},
    "tiers": {name: {"database": "free", "shards": 2} for name in ("free", "pro")},
}

# Each lets two items of a key start.
LIMITS = [
    {"tier": "free", "concurrency": 2},
    {"tier": "free", "throttle": HOURLY},
    {"function": "f", "concurrency": 2},
    {"function": "f", "throttle": HOURLY},
    {"function": "f", "key_concurrency": 2},
    {"function": "f", "key_throttle": HOURLY},
    {"tier": "free", "function": "f", "concurrency": 2},
]
each_limit = pytest.mark.parametrize("limit", LIMITS, ids=lambda limit: "-".join(limit))


def unset(limit):
    return {name: value if name in ("tier", "function") else None for name, value in limit.items()}


@pytest.fixture
def rig(engine):
    rig = MovingRig({"free": engine})
    yield rig
    assert rig.operations.check().problems == []


@each_limit
def test_a_default_holds_for_each_account_from_its_first_item(rig, limit):
    set_defaults(rig, **limit)
    for account in "ab":
        rig.enqueue(account, count=5, key="k")
    assert by_account(lease_all(rig)) == {"a": 2, "b": 2}


@each_limit
@pytest.mark.parametrize("filed", [False, True])
def test_a_default_reaches_a_backlog_and_its_removal_wakes_it(rig, limit, filed):
    for account in "abcde":
        rig.enqueue(account, count=5, key="k")
    if filed:
        rig.file_pending()
    set_defaults(rig, **limit)
    assert by_account(lease_all(rig)) == dict.fromkeys("abcde", 2)
    set_defaults(rig, **unset(limit))
    assert by_account(lease_all(rig)) == dict.fromkeys("abcde", 3)


def test_a_change_in_the_middle_of_a_review_reaches_the_pages_before_it(monkeypatch):
    monkeypatch.setattr("fairlane.dequeue.scheduler.loading._REVIEW_ROWS", 4)
    rig = MovingRig()
    owner = rig.service.owners["free"]
    set_defaults(rig, function="f", key_concurrency=0)
    for key in "abcdef":
        rig.enqueue("acme", count=3, key=key)
    evict(rig)
    assert lease_all(rig) == []
    rig.publish({"type": "defaults", "function": "f", "key_concurrency": 1})
    rig.apply("free")
    owner.step()
    node = layout.function_id(FunctionName("acme", "default", "f"))
    owner.run(lambda state: state.function(node))  # as a pick would
    owner.step()
    assert owner.state.reviews
    rig.publish({"type": "defaults", "function": "f", "key_concurrency": 3})
    rig.pump()
    assert sorted(lease.key for lease in lease_all(rig)) == sorted("abcdef" * 3)
    assert rig.operations.check().problems == []


def test_a_function_that_was_emptied_under_a_default_pause_is_not_reported_as_stranded():
    rig = MovingRig()
    rig.enqueue("a", key="k", delay=HOUR)
    set_defaults(rig, function="f", paused=True)
    rig.command("purge", "a")
    set_defaults(rig, function="f", paused=None)
    assert rig.operations.check().problems == []
    assert rig.enqueue("a", key="k") == [lease.id for lease in rig.drain()]


def test_the_nearest_value_holds_and_null_uncovers_the_next():
    rig = MovingRig()
    rig.enqueue("a", count=20)
    steps = [
        ({"type": "defaults", "function": "f", "concurrency": 1}, 1),
        ({"type": "defaults", "tier": "pro", "function": "f", "concurrency": 9}, 1),
        ({"type": "defaults", "tier": "free", "function": "f", "concurrency": 2}, 2),
        ({"type": "configure", "account": "a", "function": "f", "concurrency": 3}, 3),
        ({"type": "configure", "account": "a", "function": "f", "concurrency": "none"}, 20),
        ({"type": "defaults", "tier": "free", "concurrency": 7}, 7),
        ({"type": "configure", "account": "a", "concurrency": "none"}, 20),
        ({"type": "configure", "account": "a", "function": "f", "concurrency": None}, 2),
        ({"type": "defaults", "tier": "free", "function": "f", "concurrency": "none"}, 20),
        ({"type": "defaults", "tier": "free", "function": "f", "concurrency": None}, 1),
        ({"type": "defaults", "function": "f", "concurrency": None}, 20),
    ]
    for event, starts in steps:
        rig.publish(event)
        rig.pump()
        leases = lease_all(rig)
        assert len(leases) == starts, event
        rig.settle(leases, "release")


@pytest.mark.parametrize(("name", "value"), [("concurrency", 2), ("throttle", HOURLY)])
def test_none_lifts_a_limit_for_one_key(name, value):
    rig = MovingRig()
    set_defaults(rig, function="f", **{f"key_{name}": value})
    rig.command("configure", "a", function="f", key="free", **{name: "none"})
    for key in ("free", "held"):
        rig.enqueue("a", count=4, key=key)
    assert sorted(each.key for each in lease_all(rig)) == ["free"] * 4 + ["held"] * 2


def test_a_function_is_ordered_and_retried_as_its_default_says(rig):
    rig.enqueue("a", "sync", 2, id="early", key="k")
    set_defaults(rig, function="sync", ordered=True, max_attempts=2, backoff={"base": 0})
    rig.enqueue("a", "sync", id="late", key="k", env="default")
    rig.enqueue("a", "other", 2, key="k")
    assert len(lease_all(rig, functions=["other"])) == 2
    ran = []
    while leases := lease_all(rig):
        (lease,) = leases
        ran.append((lease.id, lease.last_attempt))
        rig.settle(leases, "fail")
    assert ran == [(id, last) for id in ("early0", "early1", "late") for last in (False, True)]


@pytest.mark.parametrize("scope", [{"tier": "free"}, {"function": "f"}], ids=str)
def test_a_default_pause_holds_all_but_those_that_opt_out(scope):
    rig = MovingRig()
    set_defaults(rig, **scope, paused=True)
    rig.command("configure", "b", function=scope.get("function"), paused=False)
    for account in "ab":
        rig.enqueue(account)
    assert by_account(rig.drain()) == {"b": 1}
    set_defaults(rig, **scope, paused=None)
    assert by_account(rig.drain()) == {"a": 1}


def test_a_tier_s_weight_reaches_accounts_that_are_already_being_served():
    rig = MovingRig()
    for tier in ("free", "pro"):
        load(rig, tier, 1_500, tier=tier, data=100)
    pool = ExecutorPool(rig, 10)
    pool.run(1)
    set_defaults(rig, tier="pro", weight=3)
    assert pool.shares(10)["pro"] == pytest.approx(0.75, abs=0.08)


@pytest.mark.parametrize("settings", [{}, ONE_DATABASE], ids=["two databases", "one"])
@pytest.mark.parametrize("name", ["concurrency", "key_concurrency"])
def test_an_account_takes_the_defaults_of_the_tier_that_it_moves_to(settings, name):
    rig = MovingRig(**settings)
    for tier, account, function in (("free", 2, 0), ("pro", 5, 3)):
        set_defaults(rig, tier=tier, concurrency=account)
        set_defaults(rig, tier=tier, function="f", **{name: function})
    for function in "fg":
        rig.enqueue("acme", function, 8, key="k")
    for tier, of_f, of_g in (("free", 0, 2), ("pro", 3, 2), ("free", 0, 2)):
        rig.move(tier)
        rig.finish()
        leases = [lease_all(rig, functions=[function]) for function in "fg"]
        assert list(map(len, leases)) == [of_f, of_g]
        rig.settle(leases[0] + leases[1], "release")


def test_changes_merge_to_the_same_in_any_order():
    changes = [
        Default("free", None, Configured.of("", fields, bytes([stamp])))
        for stamp, fields in enumerate(
            [{"concurrency": 1, "weight": 2}, {"concurrency": 5, "paused": True}, {"paused": None}]
        )
    ]
    for order in permutations(changes * 2):
        table = NO_DEFAULTS
        for change in order:
            table = table.including([change])
        assert table.inherited("free-0").values == {"concurrency": 5, "weight": 2}


GENEROUS = {"limit": 100, "burst": 100}


@pytest.mark.parametrize(
    "limit",
    [
        {"tier": "free", "concurrency": 2, "weight": 2},
        {"tier": "free", "throttle": GENEROUS},
        {"function": "f", "concurrency": 1, "max_attempts": 3},
        {"function": "f", "key_concurrency": 1},
        {"tier": "free", "function": "f", "throttle": GENEROUS},
    ],
    ids=lambda limit: "-".join(limit),
)
def test_a_limit_that_is_not_reached_files_no_item(rig, limit):
    set_defaults(rig, **limit)
    leases = []
    for function in "gf":  # the account's other work must not count against the function
        rig.publish(*({"account": f"a{n}", "function": function, "key": "k"} for n in range(10)))
        rig.pump()
        assert not has_filed(rig)
        leases += lease_all(rig)
    assert rig.settle(leases) == ["ok"] * 20
    assert not has_filed(rig)


@pytest.mark.parametrize("scope", [{"tier": "free"}, {"function": "f"}], ids=str)
def test_a_concurrency_limit_that_is_not_reached_costs_an_item_nothing(scope):
    def cost(**limit):
        rig = MovingRig()
        if limit:
            set_defaults(rig, **scope, **limit)
        stats = rig.engines["free"].stats
        for _ in range(3):  # by the last round the accounts are known
            reads, writes = stats.reads, stats.writes
            rig.publish(*({"account": f"a{n}", "function": "f"} for n in range(200)))
            assert len(rig.drain()) == 200
        return (stats.reads - reads) / 200, (stats.writes - writes) / 200

    (reads, writes), (limited_reads, limited_writes) = cost(), cost(concurrency=5)
    assert limited_reads <= reads + 0.05
    assert limited_writes <= writes + 0.05


@pytest.mark.parametrize("name", ["concurrency", "key_concurrency"])
@pytest.mark.parametrize("first_filed", [False, True])
def test_a_function_s_limit_counts_leases_of_pending_and_of_filed_items(rig, name, first_filed):
    set_defaults(rig, function="f", **{name: 3})
    leases = []
    for filed in (first_filed, not first_filed):
        rig.enqueue("a", count=2, key="k")
        if filed:
            rig.file_pending()
        leases += lease_all(rig)
    assert len(leases) == 3
    rig.settle(leases[:1])
    assert len(lease_all(rig)) == 1


def test_an_owner_that_has_been_replaced_cannot_take_the_last_slot_too():
    rig = MovingRig()
    set_defaults(rig, function="f", concurrency=1)
    rig.enqueue("a", count=2)
    replaced = rig.service
    rig.restart()
    rig.pump()
    assert len(rig.lease()) == 1
    assert rig.lease(service=replaced) == []


def test_a_function_is_not_swept_while_its_default_throttle_remembers_a_start():
    rig = MovingRig(dedupe_window=5)
    set_defaults(rig, function="f", throttle={"limit": 1, "period": 24 * HOUR})
    rig.enqueue("a")
    assert len(rig.drain()) == 1
    rig.advance(HOUR)
    horizon = Horizon(rig.clock.now_ms())
    rig.service.owners["free"].run(lambda state: sweep(state, horizon, 0, 100))
    assert not [key for key in rig.rows("free") if key.startswith(layout.RECORDS)]
    rig.enqueue("a")
    assert rig.drain() == []


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("settings", [{}, {"weight": 4}], ids=str)
def test_configure_places_a_new_account(plain, settings, caplog):
    rig = MovingRig()
    event = {"type": "configure", "account": "acme", "tier": "pro", **settings}
    rig.send("free", event) if plain else rig.publish(event)
    rig.pump()
    rig.enqueue("acme", tier="pro")
    status = rig.operations.account("acme")
    assert (status.database, status.settings) == ("pro", settings)
    assert not [each for each in caplog.records if each.levelno >= logging.WARNING]
