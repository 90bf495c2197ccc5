"""Edits of the configuration while the databases hold work."""

import json
from collections import Counter
from contextlib import suppress

import pytest

from fairlane.dequeue.maintenance.rebalancer import start_moves
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.simulated import SimulatedEngine
from fairlane.fdb_layer.meta import read_topology
from fairlane.fdb_layer.rosters import listed_under
from fairlane.processors.prepare import prepare
from fairlane.processors.rejections import rejected_lines
from fairlane.processors.removals import FormerTopics
from fairlane.processors.retirement import Retirement
from fairlane.schemas.assignments import AccountQuery
from fairlane.schemas.errors import InvalidInput, Refused, Unavailable
from fairlane.schemas.reports import PlannedMove
from fairlane.schemas.routes import Topic
from tests.format1 import fixture as format1
from tests.support.configurations import FREE, PRO, fill, init, open_with, retire, serve, stored
from tests.support.moving import HOUR, Killed, MovingRig, kill_points, rig_on
from tests.support.rig import copying_stalled

EDITS = {
    "fewer shards": {"free": ("free", 2), "pro": PRO},
    "a renamed tier": {"free": FREE, "gold": PRO},
    "a tier on another database": {"free": FREE, "pro": ("free", 2), "idle": ("pro", 1)},
    "a removed database": {"free": FREE},
    "a removed metadata database": {"pro": PRO},
}
each_engine = pytest.mark.parametrize("kind", ["simulated", "lmdb", "fdb"])


@pytest.fixture
def rig():
    rig = MovingRig()
    serve(rig)
    return rig


@pytest.mark.parametrize("start", [serve, init])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_that_would_strand_work_is_refused_and_leaves_no_mark(rig, edit, start):
    items, before = fill(rig), stored(rig)
    with pytest.raises(Refused, match=r"would strand accounts|lacks database `free`"):
        start(rig, EDITS[edit])
    assert stored(rig) == before
    serve(rig)
    assert rig.run_all() == items


def test_an_account_that_has_only_an_assignment_is_not_stranded(rig):
    rig.backend.directory.lookup([AccountQuery("acme", "pro")])
    with pytest.raises(Refused, match=r"such as `acme`, on shard `pro-\d` of database `pro` \(1\)"):
        init(rig, {"free": FREE})
    assert retire(rig, database="pro", to="free") == 1
    init(rig, {"free": FREE})


@each_engine
@pytest.mark.parametrize("start", [serve, init])
@pytest.mark.parametrize("stores", [("pro", "free"), ("free", "free")], ids=["swapped", "shared"])
def test_a_store_is_refused_under_another_name(kind, start, stores, request):
    with rig_on(kind, request) as rig:
        serve(rig)
        items, before = fill(rig), stored(rig)
        engines = {"free": rig.engines[stores[0]], "pro": rig.engines[stores[1]]}
        with pytest.raises(Refused, match=r"`databases\.\w+` names .*, which holds database"):
            start(rig, engines=engines)
        assert stored(rig) == before
        assert rig.run_all() == items


def test_two_names_for_one_empty_store_are_refused(rig):
    one = SimulatedEngine()
    with pytest.raises(Refused, match=r"`databases\.pro` names .*, which holds database `free`"):
        init(rig, engines={"free": one, "pro": one})
    init(rig, engines={"free": one, "pro": SimulatedEngine()})


def test_a_database_that_was_down_at_the_start_is_compared_when_it_answers(rig):
    fill(rig)
    before = stored(rig)
    for engine in rig.engines.values():
        engine.down = True
    serve(rig, engines={"free": rig.engines["pro"], "pro": rig.engines["free"]})
    for engine in rig.engines.values():
        engine.down = False
    for use in (rig.lease, lambda: rig.apply("free"), rig.relays["pro"].drain):
        with pytest.raises(Refused, match="may be swapped"):
            use()
    assert stored(rig) == before


@pytest.mark.parametrize("start", [serve, init])
@pytest.mark.parametrize("edit", ["swapped", "shared", "fewer shards", "a removed database"])
def test_a_format_1_database_is_judged_by_its_accounts(edit, start):
    rig = format1.load({})
    stores = {"swapped": ("pro", "free"), "shared": ("pro", "pro")}.get(edit, ("free", "pro"))
    engines = {"free": rig.engines[stores[0]], "pro": rig.engines[stores[1]]}
    tiers = {"free": ("free", 1), "pro": ("pro", 1)} if edit == "fewer shards" else EDITS.get(edit)
    writes = [engine.stats.writes for engine in rig.engines.values()]
    with pytest.raises(Refused, match=r"would strand|may be swapped"):
        start(rig, tiers, engines)
    assert [engine.stats.writes for engine in rig.engines.values()] == writes


def test_a_format_1_database_gets_its_topology_when_it_is_migrated():
    rig = format1.load({})
    rig.clock.advance(10)  # the old services have stopped
    init(rig)
    for name, engine in rig.engines.items():
        topology = engine.read(read_topology)
        assert (topology.name, topology.databases) == (name, ["free", "pro"])
        assert {x: tier.shards for x, tier in topology.tiers.items()} == {"free": 4, "pro": 2}


def test_a_store_with_no_accounts_takes_no_name_from_a_wrong_file():
    rig = MovingRig()
    rig.enqueue("acme", tier="pro")
    with pytest.raises(Refused):
        serve(
            rig,
            {"pro": PRO, "free": FREE},
            {"pro": rig.engines["free"], "free": rig.engines["pro"]},
        )
    serve(rig)
    assert len(rig.drain()) == 1


def test_additions_need_no_command_and_an_outdated_file_is_then_refused(rig):
    items, old = fill(rig), rig.backend
    grown = {"free": ("free", 8), "pro": PRO, "gold": ("pro", 1)}
    open_with(rig, grown).directory.find(["acme"])  # a command with a draft stores nothing
    serve(rig)
    serve(rig, grown)
    rig.enqueue("acme", id="new", tier="gold")
    assert rig.run_all() == items | {"new": 1}
    with pytest.raises(Refused, match="shard `gold-0`"):
        serve(rig)
    rig.engines["free"].down = True
    with pytest.raises(Unavailable):
        old.directory.find(["acme"])
    rig.engines["free"].down = False
    assert old.directory.find(["acme"])["acme"].shard == "gold-0"  # it goes on until its restart


def test_only_init_removes_shards_or_brings_them_back(rig, caplog):
    def shards_of_new_accounts(prefix):
        queries = [AccountQuery(f"{prefix}{n}") for n in range(40)]
        return {at.shard for at in rig.backend.directory.lookup(queries)}

    with pytest.raises(Refused, match=r"lacks shards 2 to 3 of tier `free`.*`fairlane init`"):
        serve(rig, EDITS["fewer shards"])
    prepare(open_with(rig, EDITS["fewer shards"]))
    assert shards_of_new_accounts("a") == {"free-0", "free-1"}
    serve(rig)
    assert "no account is placed on free-2, free-3" in caplog.text
    assert shards_of_new_accounts("b") == {"free-0", "free-1"}
    init(rig)
    assert len(shards_of_new_accounts("c")) == 4


RETIREMENTS = {
    "shrink": ({"tier": "free", "keep": 2}, EDITS["fewer shards"]),
    "rename": ({"tier": "pro", "to": "gold"}, EDITS["a renamed tier"]),
    "database": ({"database": "pro", "to": "gold"}, {"free": FREE, "gold": ("free", 2)}),
}


@each_engine
@pytest.mark.parametrize("way", RETIREMENTS)
def test_what_has_been_retired_can_be_removed_and_nothing_is_lost(kind, way, request):
    arguments, after = RETIREMENTS[way]
    with rig_on(kind, request) as rig:
        serve(rig)
        items, stale = fill(rig), rig.publisher
        serve(rig, after | {"free": FREE, "pro": PRO})
        arrivals = []

        def meanwhile(seconds):
            for tier in ("free", "pro") if len(arrivals) < 10 else ():
                arrivals.append(f"new{len(arrivals)}")
                rig.enqueue(arrivals[-1], id=arrivals[-1], tier=tier)
            rig.wait(seconds)

        assert retire(rig, **arguments, pause=meanwhile) > 0
        assert retire(rig, **arguments) == 0
        unread = [
            {"account": "pro0", "function": "f", "id": "unread", "tier": "pro"},
            {"account": "unmet", "function": "f", "id": "unmet", "tier": "pro"},
            {"account": "free0", "type": "move", "to": "free-3" if way == "shrink" else "pro-1"},
        ]
        rig.publisher = stale
        rig.publish(*unread)
        init(rig, after)
        rig.send("pro", {"account": "pro1", "function": "f", "id": "late", "tier": "pro"})
        FormerTopics(rig.backend).step()
        rig.finish()
        assert rig.run_all() == items | dict.fromkeys([*arrivals, "unread", "unmet", "late"], 1)
        assert rig.operations.rejected().rejected == []
        if way != "shrink":
            assert {rig.place(x)[:4] for x in ("pro0", "unmet", "free0", "new1")} == {"gold"}


@pytest.mark.parametrize("way", RETIREMENTS)
def test_items_that_wait_or_run_in_rosters_leave_with_their_accounts(rig, way):
    def listed(space):
        return [each.read(lambda tx: listed_under(tx, space)) for each in rig.engines.values()]

    arguments, after = RETIREMENTS[way]
    serve(rig, after | {"free": FREE, "pro": PRO})
    rig.publish(
        *(
            {"account": f"{tier}{n}", "function": "f", "id": f"{tier}{n}", "tier": tier}
            for tier in ("free", "pro")
            for n in range(12)
        )
    )
    rig.pump()
    running = rig.lease(16, ttl=HOUR)
    assert all(listed(layout.PENDING)) and all(listed(layout.LEASES))
    with pytest.raises(Refused, match="would strand"):
        init(rig, after)
    retire(rig, **arguments)
    init(rig, after)
    assert set(rig.settle(running)) == {"ok"}
    rig.finish()
    ran = rig.run_all() + Counter(lease.id for lease in running)
    assert len(ran) == 24 and set(ran.values()) == {1}


def test_a_retirement_keeps_few_accounts_in_a_move_at_once(rig):
    rig.publish(*({"account": f"a{n}", "function": "f", "tier": "pro"} for n in range(40)))
    rig.pump()
    moving = []

    def step(seconds):
        rig.advance(seconds)
        rig.step()
        moving.append(len(rig.operations.moves().moves))

    assert retire(rig, database="pro", to="free", pause=step) == 40
    assert max(moving) == 25 and len(rig.drain()) == 40


def test_a_retirement_that_is_killed_at_any_point_goes_on():
    for switch in kill_points(7):
        rig = MovingRig()
        serve(rig)
        rig.enqueue("acme", id="job", tier="pro")
        with suppress(Killed), rig.wired(switch):
            retire(rig, database="pro", to="free")
        serve(rig)
        retire(rig, database="pro", to="free")
        with suppress(Killed), rig.wired(switch):
            init(rig, {"free": FREE})
        init(rig, {"free": FREE})
        assert rig.run_all() == {"job": 1}


def test_a_retirement_waits_for_its_moves_and_can_be_called_off(rig):
    rig.enqueue("acme", id="job", tier="pro")
    leases = rig.lease(ttl=HOUR)
    with copying_stalled(), pytest.raises(Unavailable, match=r"not empty yet.*`acme`"):
        retire(rig, database="pro", to="free", timeout=5)
    with pytest.raises(Refused, match="database `pro`"):
        init(rig, {"free": FREE})
    Retirement(rig.backend, database="pro").cancel()
    rig.settle(leases)
    rig.enqueue("other", tier="pro")
    rig.finish()
    assert (rig.place("acme")[:3], rig.place("other")[:3]) == ("fre", "pro")


def test_no_plan_or_replay_fills_shards_that_are_being_retired(rig):
    items = fill(rig)
    retire(rig, "free", keep=1)
    rig.advance(2 * HOUR)
    move = PlannedMove(account="free0", source="free-0", to="free-3", reason="backlog")
    assert start_moves(rig.backend, [move]) == []
    rig.replay("free", source="pro")
    rig.finish()
    init(rig, {"free": ("free", 1)})
    assert rig.run_all() == items


def test_a_lost_database_can_be_removed_once_its_accounts_are_replayed(rig):
    items = fill(rig)
    rig.engines["pro"].down = True
    rig.replay("free", source="pro", source_lost=True)
    rig.send("pro", {"account": "pro0", "function": "f"})
    init(rig, {"free": FREE})
    ran = rig.run_all()
    assert len(ran) == len(items) + 1 and set(ran.values()) == {1}
    forwards = rig.records("free", "events")
    FormerTopics(rig.backend).step()
    assert rig.records("free", "events") == forwards


def test_a_removed_database_returns_only_by_init_and_repeats_nothing(rig):
    items = fill(rig)
    retire(rig, database="pro", to="free")
    init(rig, {"free": FREE})
    rig.send("pro", {"account": "pro0", "function": "f", "id": "late"})
    FormerTopics(rig.backend).step()
    assert rig.run_all() == items | {"late": 1}
    with pytest.raises(Refused, match="`pro` has been removed"):
        serve(rig)
    forwards = rig.records("free", "events")
    init(rig)
    rig.pump()
    assert rig.records("free", "events") == forwards
    rig.enqueue("acme", id="new", tier="pro")
    assert rig.run_all() == {"new": 1} and rig.place().startswith("pro-")


def test_a_rebuilt_database_learns_again_what_has_been_retired(rig):
    serve(rig, {"free": FREE, "pro": PRO, "old": ("free", 1)})
    retire(rig, "old", to="pro")
    init(rig)
    rig.pump()
    rig.lose("free")
    rig.backend = open_with(rig)
    rig.replay("free")
    serve(rig)
    rig.send("free", {"account": "acme", "function": "f", "id": "job", "tier": "old"})
    assert rig.run_all() == {"job": 1}
    assert rig.place().startswith("pro-")


def test_a_replay_says_when_its_accounts_are_on_shards_that_the_file_lacks(rig):
    items = fill(rig)
    for name in rig.engines:
        rig.lose(name)
    rig.backend = open_with(rig, EDITS["fewer shards"])
    with pytest.raises(Refused, match="would strand"):
        rig.replay("free")
    serve(rig)
    for name in rig.engines:
        rig.replay(name)
    assert rig.run_all() == items


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({}, "either a tier or a database"),
        ({"tier": "por", "to": "free"}, "unknown tier `por`"),
        ({"tier": "pro"}, "give `to`"),
        ({"tier": "pro", "to": "pro"}, "being retired itself"),
        ({"tier": "pro", "keep": 2}, "under the 2 shards"),
        ({"tier": "pro", "keep": -1}, "under the 2 shards"),
        ({"database": "pro", "keep": 1}, "shrinks one tier"),
        ({"database": "free", "to": "pro"}, r"under \[metadata\]"),
    ],
)
def test_a_retirement_that_cannot_work_changes_nothing(rig, arguments, error):
    before = stored(rig)
    with pytest.raises((InvalidInput, Refused), match=error):
        retire(rig, **arguments)
    assert stored(rig) == before and layout.TOPOLOGY in before["free"]


def test_rejected_events_come_back_whole_and_can_be_sent_twice(rig):
    event = {"account": "acme", "function": "f", "tier": "gold", "data": "é\n" * 5_000}
    good = {"account": "acme", "function": "f", "id": "good"}
    rig.send("free", json.dumps([good, event, event | {"id": "named"}], indent=2).encode())
    rig.send("free", b"not\nJSON")
    assert rig.run_all() == {"good": 1}
    *lines, garbage = rejected_lines(rig.backend, "free")
    assert garbage == b"not JSON" and not any(b"\n" in line for line in lines)
    serve(rig, {"free": FREE, "pro": PRO, "gold": ("pro", 1)})
    rig.publish(*map(json.loads, lines * 2))
    assert [json.loads(bytes(lease.data)) for lease in rig.drain()] == [event["data"]] * 2
    for partition, (_, end) in enumerate(rig.log.bounds(Topic("free", "events"))):
        rig.log.trim(Topic("free", "events"), partition, end)
    assert list(rejected_lines(rig.backend, "free")) == [None] * 3
