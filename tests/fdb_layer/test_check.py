"""The audit finds each planted fault, repairs what is derived, and raises no false alarm."""

from random import Random

import pytest

from fairlane._operations import Operations
from fairlane.dequeue.audit import counters
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.simulated import Faults, SimulatedEngine
from fairlane.fdb_layer.queues import Info, key_pointer, pointer_key, pointer_ms
from fairlane.processors.replay.rebuild import replay
from fairlane.schemas.events import LAST_MS
from fairlane.schemas.homes import Home
from fairlane.schemas.messages import pack
from fairlane.schemas.records import FunctionName
from fairlane.schemas.routes import Assignment, Topic
from tests.support.rig import Rig

ACCOUNT = layout.account_id("acme")
PLAIN, KEYED, BUSY = (
    layout.function_id(FunctionName("acme", "default", name)) for name in ("plain", "keyed", "busy")
)
WAITING_KEY = layout.key_queue_id(KEYED, "k")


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


def add(node, delta):
    return lambda tx: tx.add(layout.scope_prefix(node) + layout.BACKLOG, delta, 24)


def put_off_function(tx):
    field = layout.scope_prefix(PLAIN) + layout.POINTER
    pointer = tx.get(field)
    later = pointer_key("free-0", pointer_ms(pointer) + 3_600_000, PLAIN)
    tx.set(later, tx.get(pointer) or b"")
    tx.clear(pointer)
    tx.set(field, later)


def put_off_key(tx):
    clear(layout.KEY_POINTERS + KEYED)(tx)
    tx.set(key_pointer(WAITING_KEY, 0, LAST_MS), b"")
    tx.set(layout.scope_prefix(WAITING_KEY) + layout.POINTER, pack({0: LAST_MS}))


def forget_keys(tx):
    info = Info(FunctionName("acme", "default", "keyed"))
    tx.set(layout.scope_prefix(KEYED) + layout.INFO, pack(info))


DERIVED = {
    "late pointer": ("no_pointer", put_off_function),
    "late key": ("no_child_pointer", put_off_key),
    "pointers": ("no_pointer", clear(layout.POINTERS)),
    "unknown keys": ("no_pointer", forget_keys),
    "keys' pointers": ("no_child_pointer", clear(layout.KEY_POINTERS)),
    "pointer's entry": ("stray_pointer", clear(layout.scope_prefix(PLAIN) + layout.POINTER)),
    "key's entry": ("stray_pointer", clear(layout.scope_prefix(WAITING_KEY) + layout.POINTER)),
    "records": ("no_record", clear(layout.RECORDS + PLAIN)),
    "names": ("no_name", clear(layout.NAMES + PLAIN)),
    "order": ("wrong_order", clear(layout.ORDER)),
    "extra order": (
        "wrong_order",
        lambda tx: tx.set(layout.ORDER + WAITING_KEY + bytes(22), layout.time(5)),
    ),
    "function queued": ("wrong_count", add(PLAIN, -7)),
    "function dead": ("wrong_count", add(KEYED, layout.counters(0, 1))),
    "account queued": ("wrong_count", add(ACCOUNT, 1)),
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
        ("lost_item", in_free(clear(layout.LEASES))),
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


def test_an_owner_that_has_loaded_a_fault_sees_its_repair():
    rig = populated()
    rig.engines["free"].transact(clear(layout.POINTERS))
    rig.restart()
    assert rig.drain() == []
    assert Operations(rig.backend).check(repair=True).ok
    rig.advance(6)
    assert len(rig.drain()) == 6


def test_a_running_item_whose_record_is_gone_is_a_loss_and_holds_up_no_other():
    rig = populated()
    rig.engines["free"].transact(clear(layout.RECORDS + BUSY))
    report = Operations(rig.backend).check(repair=True)
    assert {(each.code, each.repaired) for each in report.problems} == {
        ("no_record", True),
        ("stray_member", True),
        ("lost_item", False),
    }
    rig.restart()
    rig.advance(6)
    assert len(rig.drain()) == 7


def test_items_that_the_owner_has_yet_to_see_or_to_file_are_counted_and_are_no_fault():
    rig = Rig()
    rig.enqueue("acme", "pending", 3)
    rig.publish(*({"account": "acme", "function": "new", "data": "x" * 1_900},) * 200)
    topic, processor = Topic("free", "events"), rig.processors["free"]
    for number in range(2):
        processor.apply(topic, number, rig.log.read(topic, number, 0))
    report = Operations(rig.backend).check()
    assert (report.problems, report.items) == ([], 203)
    for space, function in ((layout.PENDING, "pending"), (layout.ARRIVALS, None)):
        rig.engines["free"].transact(clear(space))
        assert function in {each.function for each in Operations(rig.backend).check().problems}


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
    for name in ("function queued", "function dead", "account queued"):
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
    rig.engines["free"].transact(add(PLAIN, 1))
    rig.engines["free"].transact(add(ACCOUNT, 1))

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
        if rng.random() < 0.3:
            rig.file_pending()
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
