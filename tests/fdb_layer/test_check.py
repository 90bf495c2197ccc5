"""The audit finds each planted fault, repairs what is derived, and raises no false alarm."""

from random import Random

import pytest

from fairlane._operations import Operations
from fairlane.dequeue.audit import counters
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.simulated import Faults, SimulatedEngine
from fairlane.processors.replay.rebuild import replay
from fairlane.schemas.homes import Home
from fairlane.schemas.records import FunctionName
from fairlane.schemas.routes import Assignment
from tests.support.rig import Rig

ACCOUNT = layout.account_id("acme")
PLAIN, KEYED, BUSY = (
    layout.function_id(FunctionName("acme", "default", name)) for name in ("plain", "keyed", "busy")
)
WAITING_KEY, RUNNING_KEY = layout.key_queue_id(KEYED, "k"), layout.key_queue_id(BUSY, "k")


def populated(**engines):
    """Ten items: five due, one later, one dead, two running and one parked behind them."""
    rig = Rig(engines)
    rig.command("configure", "acme", function="busy", key_concurrency=2)
    rig.enqueue("acme", "plain", id="dead")
    rig.settle(rig.lease(), "fail", fatal=True)
    rig.enqueue("acme", "busy", 3, key="k")
    assert len(rig.lease(3)) == 2
    rig.enqueue("acme", "plain", 2, id="p")
    rig.enqueue("acme", "plain", id="large", data="x" * 100_000)
    rig.enqueue("acme", "keyed", 2, key="k")
    rig.enqueue("acme", "keyed", key="k", delay=5)
    rig.file_pending()
    return rig


def clear(prefix):
    return lambda tx: tx.clear_range(prefix, layout.end_of(prefix))


def add(node, field, delta, width):
    return lambda tx: tx.add(layout.scope_prefix(node) + field, delta, width)


def shift_pointers(tx):
    for back, pointer in tx.scan(layout.under(layout.scope_prefix(PLAIN) + layout.FILED, 9)):
        shard, _, rest = pointer.partition(b"\0")
        later = shard + b"\0" + layout.time(layout.time_at(rest, 0) + 3_600_000) + rest[6:]
        tx.set(later, tx.get(pointer))
        tx.clear(pointer)
        tx.set(back, later)


DERIVED = {
    "late pointer": ("no_pointer", shift_pointers),
    "pointers": ("no_pointer", clear(layout.POINTERS)),
    "children": ("no_child_pointer", clear(layout.CHILDREN)),
    "pointer's entry": ("stray_pointer", clear(layout.scope_prefix(PLAIN) + layout.FILED)),
    "child's entry": ("stray_pointer", clear(layout.scope_prefix(WAITING_KEY) + layout.FILED)),
    "expiries": ("no_expiry", clear(layout.EXPIRIES)),
    "extra expiry": (
        "stray_expiry",
        lambda tx: tx.set(layout.EXPIRIES + layout.time(5) + BUSY + bytes(14), layout.time(1)),
    ),
    "records": ("no_record", clear(layout.RECORDS)),
    "names": ("no_name", clear(layout.NAMES + PLAIN)),
    "order": ("wrong_order", clear(layout.ORDER)),
    "extra order": (
        "wrong_order",
        lambda tx: tx.set(layout.ORDER + WAITING_KEY + bytes(22), layout.time(5)),
    ),
    "function queued": ("wrong_count", add(PLAIN, layout.BACKLOG, -7, 16)),
    "function dead": ("wrong_count", add(KEYED, layout.BACKLOG, layout.counters(0, 1), 16)),
    "function running": ("wrong_running", add(BUSY, layout.LOAD, -3, 24)),
    "busy key running": ("wrong_running", add(RUNNING_KEY, layout.LOAD, 1, 8)),
    "idle key running": ("wrong_running", add(WAITING_KEY, layout.LOAD, 1, 8)),
    "account queued": ("wrong_count", add(ACCOUNT, layout.BACKLOG, 1, 16)),
    "account running": ("wrong_count", add(ACCOUNT, layout.LOAD, 4, 24)),
    "assignments": ("wrong_assignment", clear(layout.ASSIGNMENTS)),
}


def codes(report):
    return {problem.code for problem in report.problems}


def assert_all_run(rig):
    rig.restart()
    done = rig.drain()
    for _ in range(3):
        rig.advance(31)
        done += rig.drain()
    assert len(done) == 9
    status = Operations(rig.backend).account("acme")
    assert (status.queued, status.running, status.dead) == (0, 0, 1)


@pytest.mark.parametrize("name", DERIVED)
def test_what_is_derived_is_found_wrong_and_repaired(name):
    code, corrupt = DERIVED[name]
    rig = populated()
    operations = Operations(rig.backend)
    rig.engines["free"].transact(corrupt)
    found = operations.check()
    assert not found.ok and code in codes(found)
    assert {problem.account for problem in found.problems} == {"acme"}
    assert operations.check() == found
    repaired = operations.check(repair=True)
    assert repaired.ok and code in codes(repaired)
    assert operations.check().problems == []
    assert_all_run(rig)


def test_every_engine_is_audited_and_repaired(engine):
    rig = populated(free=engine)
    operations = Operations(rig.backend)
    clean = operations.check()
    assert (clean.ok, clean.accounts, clean.functions, clean.items) == (True, 1, 3, 10)
    for _, corrupt in DERIVED.values():
        engine.transact(corrupt)
    assert operations.check(repair=True).ok
    assert operations.check().problems == []
    assert_all_run(rig)


def requeue_leased(rig):
    engine = rig.engines["free"]
    rows = engine.read(
        lambda tx: tx.scan(layout.under(layout.scope_prefix(PLAIN) + layout.ITEMS, 1))
    )
    rig.lease(functions=["plain"])
    engine.transact(lambda tx: tx.set(*rows[0]))


def set_home(rig, database, home):
    rig.databases[database].change(lambda unit: unit.set_home(home))


def abandon(rig):
    set_home(rig, "free", Home("acme", "gone", Assignment("pro-0", "pro", 2), since=1))


def in_free(work):
    return lambda rig: rig.engines["free"].transact(work)


@pytest.mark.parametrize(
    ("code", "corrupt"),
    [
        ("lost_item", in_free(clear(layout.scope_prefix(PLAIN) + layout.ITEMS))),
        ("lost_item", in_free(clear(layout.GRANTS))),
        ("lost_payload", in_free(clear(layout.PAYLOADS))),
        ("leased_twice", requeue_leased),
        ("ownerless", abandon),
        ("no_owner", abandon),
        (
            "two_owners",
            lambda rig: set_home(
                rig, "pro", Home("acme", "owner", Assignment("pro-0", "pro", 2), 2)
            ),
        ),
    ],
)
def test_what_cannot_be_derived_stays_a_problem(code, corrupt):
    rig = populated()
    corrupt(rig)
    report = Operations(rig.backend).check(repair=True)
    assert not report.ok
    assert code in {problem.code for problem in report.problems if not problem.repaired}


def test_a_move_that_the_mover_cannot_see_is_resumed():
    rig = populated()
    rig.publish({"type": "move", "account": "acme", "to": "pro", "force": True})
    rig.apply("free")
    rig.engines["free"].transact(clear(layout.UNSETTLED))
    assert codes(Operations(rig.backend).check(repair=True)) == {"stalled_move"}
    rig.pump()
    assert Operations(rig.backend).account("acme").database == "pro"


def test_a_database_that_is_down_is_named_and_the_other_is_checked():
    rig = populated()
    rig.engines["pro"].down = True
    report = Operations(rig.backend).check()
    assert not report.ok and report.items == 10
    assert [(each.database, each.code) for each in report.problems] == [("pro", "unreachable")]


@pytest.mark.parametrize("seed", range(5))
def test_a_repair_whose_commit_is_unknown_is_added_once(seed):
    rig = populated()
    for name in ("function queued", "function running", "account running"):
        rig.engines["free"].transact(DERIVED[name][1])
    rig.engines["free"].faults = Faults(Random(seed), unknown=0.6)
    assert Operations(rig.backend).check(repair=True).ok
    assert Operations(rig.backend).check().problems == []


class Restless(SimulatedEngine):
    """Lets the system go on between any two of the audit's reads."""

    between = None

    def read(self, work, **options):
        between, Restless.between = Restless.between, None
        try:
            if between:
                between()
            return super().read(work, **options)
        finally:
            Restless.between = between


@pytest.fixture
def restless(monkeypatch):
    monkeypatch.setattr(Restless, "between", None)
    monkeypatch.setattr(counters, "_SMALL_ROWS", 4)
    monkeypatch.setattr(counters, "_COUNT_ROWS", 10)
    return Rig({"free": Restless(), "pro": Restless()})


@pytest.mark.parametrize("paused", [False, True])
def test_a_large_function_is_verified_only_while_it_is_quiet(restless, paused):
    rig, operations = restless, Operations(restless.backend)
    rig.command("configure", "acme", function="plain", paused=paused)
    ids = rig.enqueue("acme", "plain", 60, id="n")
    rig.file_pending()
    rig.engines["free"].transact(add(PLAIN, layout.BACKLOG, 1, 16))
    rig.engines["free"].transact(add(ACCOUNT, layout.BACKLOG, 1, 16))

    def swap():  # leaves every counter as it was
        rig.command("cancel", "acme", function="plain", id=ids.pop(0))
        ids.extend(rig.enqueue("acme", "plain"))
        rig.file_pending()

    Restless.between = swap
    busy = operations.check()
    assert busy.ok and [each.function for each in busy.unverified] == ["plain"]
    Restless.between = None
    quiet = operations.check(repair=True)
    assert codes(quiet) == {"wrong_count"} and quiet.unverified == []
    assert operations.account("acme").queued == 60


@pytest.mark.parametrize("seed", range(3))
def test_traffic_and_moves_raise_no_false_alarm(restless, seed, monkeypatch):
    monkeypatch.setattr("fairlane.fdb_layer.moves.transfers._BATCH_ROWS", 3)
    monkeypatch.setattr("fairlane.fdb_layer.moves.transfers._LEAST_ROWS", 3)
    rig, rng, leases = restless, Random(seed), []
    settings = [
        {"concurrency": 1},
        {"concurrency": None},
        {"key_concurrency": 1},
        {"key_throttle": {"limit": 1}},
        {"throttle": {"limit": 2}},
        *({name: value} for name in ("ordered", "paused") for value in (True, False, False)),
    ]

    def act():
        account = {"account": rng.choice("ab")}
        where = account | {"function": rng.choice("fg")}
        item = where | {"id": str(rng.randrange(150))}
        key = {"key": rng.choice([None, "k", "l"]), "delay": rng.choice([0, 0, 3])}
        event = rng.choice(
            [
                *[item | key | {"data": "x" * rng.choice([1, 3000])}] * 9,
                item | {"type": rng.choice(["cancel", "redrive"])},
                item | {"type": "reschedule", "delay": 2},
                where | {"type": "configure"} | rng.choice(settings),
            ]
        )
        if rng.random() < 0.04:
            event = account | {"type": "move", "to": rng.choice(["free-0", "free-1", "pro-0"])}
        rig.publish(event)
        rig.step()
        rig.advance(0.2)
        if rng.random() < 0.3:
            leases.extend(rig.lease(2, ttl=2))
        if leases and rng.random() < 0.4:
            outcome = rng.choice(["complete", "fail", "release"])
            rig.settle([leases.pop()], outcome, fatal=rng.random() < 0.3)

    Restless.between = act
    for _ in range(8):
        assert Operations(rig.backend).check().problems == []
    Restless.between = None
    assert max(Operations(rig.backend).account(name).epoch for name in "ab") > 1


def test_a_replay_is_reported_as_one_and_raises_no_alarm():
    rig = populated()
    operations, reasons = Operations(rig.backend), set()

    def look(*_):
        assert operations.check().problems == []
        if (move := operations.account("acme").move) and move.step == "replaying":
            reasons.add((move.source, move.destination, move.waiting_for))

    replay(rig.backend, "pro", "free", progress=look, pause=lambda _: None)
    look()
    rig.pump()
    look()
    assert reasons == {("free", "pro", "replay")}
    assert operations.account("acme").queued == 9
