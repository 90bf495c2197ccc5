"""Moves, within a database and between two, with nothing failing."""

import pytest

from fairlane.fdb_layer import layout
from tests.support.deployment import FULL
from tests.support.moving import HOUR, THREE_DATABASES, MovingRig, once, rig_on

TRAVELLING = (layout.SETTINGS, layout.BUCKET)


@pytest.fixture
def rig():
    return MovingRig(**THREE_DATABASES)


def neighbour(rig):
    """Another shard of acme's tier."""
    tier, _, number = rig.place().rpartition("-")
    return f"{tier}-{int(number) ^ 1}"


@pytest.fixture(params=["within", "between"])
def target(request):
    return neighbour if request.param == "within" else lambda _: "pro-0"


@pytest.mark.parametrize("kind", ["simulated", "lmdb", "fdb"])
def test_a_move_within_a_database_writes_no_item_and_costs_the_same_for_any_backlog(kind, request):
    def cost(rig, more):
        rig.enqueue("acme", "plain", more // 2)
        keys = (f"{more}-{n}" for n in range(more // 2))
        rig.publish(*({"account": "acme", "function": "keyed", "key": key} for key in keys))
        rig.pump()
        rig.file_pending()
        to, before = neighbour(rig), rig.contents("free")
        stats = rig.engines["free"].stats
        writes, reads, rows = stats.writes, stats.reads, stats.rows
        rig.move(to)
        spent = stats.writes - writes, stats.reads - reads
        # A larger backlog came through `bulk`, whose cursor each look at the cursors then reads.
        assert stats.rows - rows < 300
        assert rig.place() == to
        assert rig.contents("free") == before
        assert rig.records("free", "moves") == 0
        leases = rig.lease(10, shards=[to])
        assert rig.settle(leases) == ["ok"] * 10
        return spent

    with rig_on(kind, request) as rig:
        cost(rig, 10)  # a partition's first record also checks that the database is ready
        assert cost(rig, 100) == cost(rig, 100_000 if FULL else 2_000)


@pytest.mark.parametrize("restarted", [False, True])
def test_a_move_within_a_database_takes_parked_and_future_work_along(rig, restarted):
    rig.furnish()
    rig.command("configure", "acme", function="parked", concurrency=0)
    rig.enqueue("acme", "parked", id="parked")
    old, new = rig.place(), neighbour(rig)
    rig.file_pending()
    rig.move(new)
    if restarted:
        rig.restart()
    rig.command("configure", "acme", function="parked", concurrency=1)
    assert rig.lease(10, shards=[old]) == []
    assert rig.settle(rig.lease(10, shards=[new], functions=["parked"])) == ["ok"]
    rig.expect_furnished()


@pytest.mark.parametrize("kind", ["simulated", "lmdb", "fdb"])
def test_everything_travels_there_and_back(kind, request):
    with rig_on(kind, request) as rig:
        rig.furnish()
        before = rig.contents("free", fields=TRAVELLING)
        for source, destination in (("free", "pro"), ("pro", "free")):
            rig.move(f"{destination}-1")
            rig.finish()
            assert rig.place() == f"{destination}-1"
            assert rig.contents(destination, fields=TRAVELLING) == before
            assert rig.contents(source, fields=()) == {}
        rig.expect_furnished()


def test_what_happened_away_holds_after_the_return(rig):
    rig.command("configure", "acme", concurrency=1, weight=2)
    rig.enqueue("acme", count=4, id="i")
    rig.move("pro")
    rig.command("configure", "acme", concurrency=None, weight=5)
    rig.command("cancel", "acme", function="f", id="i3")
    assert rig.settle(rig.lease()) == ["ok"]
    rig.move("free")
    rig.enqueue("acme", count=4, id="i")
    assert sorted(lease.id for lease in rig.lease(10)) == ["i1", "i2"]
    assert rig.operations.account("acme").weight == 5


@pytest.mark.parametrize("level", [{}, {"function": "f"}, {"function": "f", "key": "k"}])
def test_a_move_gives_a_throttle_no_new_burst(rig, level):
    rig.command("configure", "acme", throttle={"limit": 1, "period": HOUR, "burst": 2}, **level)
    rig.enqueue("acme", count=5, key="k")
    assert len(rig.drain()) == 2
    rig.move("pro")
    assert rig.drain() == []
    rig.advance(HOUR + 1)
    assert len(rig.drain()) == 1


def test_many_functions_keys_and_markers_take_many_batchs(rig):
    events = [
        {"account": "acme", "function": f"f{n % 130}", "env": f"e{n % 2}", "id": f"i{n}"}
        | ({"key": f"k{n % 7}"} if n % 3 else {})
        for n in range(2_600)
    ]
    rig.publish(*events)
    rig.pump()
    first = rig.lease(1_000) + rig.lease(200)
    rig.settle(first)
    rig.move("pro")
    rig.finish()
    rig.publish(*events)
    ran = rig.run_all()
    ran.update(lease.id for lease in first)
    assert ran == once("i", 2_600)


def test_payloads_of_the_largest_size_travel(rig):
    payloads = {f"i{n}": str(n) * (512 * 1024 - 2) for n in range(4)}
    for number, (name, data) in enumerate(payloads.items()):
        rig.enqueue("acme", f"f{number % 2}", id=name, data=data)
    rig.move("pro")
    rig.finish()
    assert {each.id: bytes(each.data)[1:-1].decode() for each in rig.drain()} == payloads


def test_the_source_keeps_a_batch_until_the_destination_has_committed_it(rig):
    rig.enqueue("acme", count=5)
    before = rig.contents("free")
    rig.ask_move("pro")
    rig.step_to("free", "leaving")
    sent = rig.records("pro", "moves")
    for _ in range(5):
        rig.apply("free")
        rig.movers["free"].step()
        rig.advance(10)
    assert rig.records("pro", "moves") > sent
    assert rig.contents("free") == before


def test_copied_items_run_before_the_copy_ends(rig):
    rig.command("configure", "acme", function="serial", ordered=True)
    rig.enqueue("acme", "plain", 1_500, id="p")
    rig.enqueue("acme", "serial", 1_500, id="s", key="k")
    rig.ask_move("pro")
    rig.step_until(lambda: rig.contents("pro", fields=()))
    assert rig.home("free").state == "leaving"
    assert [lease.id for lease in rig.lease(100, functions=["serial"])] == ["s0"]
    assert len(rig.lease(100)) == 100


def test_due_keys_are_copied_ahead_of_a_scheduled_backlog(rig):
    events = [{"account": "acme", "function": "f", "key": str(n)} for n in range(2_000)]
    rig.publish(*events[:20], *(each | {"delay": HOUR} for each in events[20:]))
    rig.pump()
    rig.ask_move("pro")
    rig.step_until(lambda: rig.contents("pro", fields=()))
    assert rig.operations.account("acme").move.left > 500
    assert len(rig.lease(100)) == 20


def test_a_long_job_delays_nothing(rig):
    rig.enqueue("acme", "long", 2, id="long")
    job = rig.lease(ttl=HOUR)
    rig.enqueue("acme", "quick", 3, id="quick")
    rig.move("pro-0")
    assert rig.operations.moves().moves == []
    rig.enqueue("acme", "long", id="long0")
    leases = rig.lease(10, shards=["pro-0"])
    assert sorted(lease.id for lease in leases) == ["long1", *once("quick", 3)]
    assert set(rig.settle(job + leases)) == {"ok"}
    assert rig.run_all() == {}


def test_the_accounts_limit_counts_what_has_come_along(rig):
    rig.command("configure", "acme", concurrency=3)
    rig.enqueue("acme", "long", 2)
    jobs = rig.lease(2, ttl=HOUR)
    rig.enqueue("acme", "quick", 10)
    rig.move("pro")
    assert len(rig.lease(10)) == 1
    for job in jobs:
        assert rig.lease(10) == []
        rig.settle([job])
        rig.pump()
        assert len(rig.lease(10)) == 1


@pytest.mark.parametrize("outcome", ["fail", "release", "expire"])
def test_an_item_that_comes_back_after_the_switch_follows(rig, target, outcome):
    rig.enqueue("acme", id="job")
    job, to = rig.lease(ttl=5), target(rig)
    rig.move(to)
    if outcome != "expire":
        rig.settle(job, outcome, **({"delay": 1} if outcome == "fail" else {}))
    rig.wait(6)
    rig.finish()
    (lease,) = rig.lease(10, shards=[to])
    assert lease.attempt == (2 if outcome == "fail" else 1)


@pytest.mark.parametrize("when", ["at once", "after the switch", "after its arrival"])
def test_force_revokes_the_lease_and_costs_no_attempt(rig, when):
    rig.enqueue("acme", id="job")
    job, to = rig.lease(ttl=HOUR), "pro-0"
    if when == "after the switch":
        with rig.moving_slowly(to):
            rig.move(to, force=True)
    else:
        rig.ask_move(to, force=when == "at once")
        if when == "after its arrival":
            rig.step_until(lambda: rig.contents("pro", fields=()))
            rig.ask_move(to, force=True)
    rig.wait(1)
    assert rig.operations.moves().moves == []
    (again,) = rig.lease(shards=[to], ttl=HOUR)
    assert (again.id, again.attempt) == ("job", 1)
    assert rig.settle(job) == ["lost"]
    rig.move("max")  # force was for that move alone
    rig.wait(60)
    assert rig.settle([again]) == ["ok"]
    rig.finish()


@pytest.mark.parametrize("force", [False, True])
def test_a_move_within_a_database_waits_for_no_job_and_keeps_its_limits(rig, force):
    rig.command("configure", "acme", function="long", concurrency=2)
    rig.enqueue("acme", "long", 3, id="long")
    old, job, to = rig.place(), rig.lease(ttl=HOUR), neighbour(rig)
    rig.move(to, force=force)
    assert rig.operations.moves().moves == []
    assert rig.lease(10, shards=[old]) == []
    second = rig.lease(10, shards=[to], ttl=HOUR)
    assert [lease.id for lease in second] == ["long1"]
    assert rig.settle(job + second) == ["ok", "ok"]
    assert rig.run_all() == {"long2": 1}


@pytest.mark.parametrize("second", ["max-0", "pro-1", "neighbour", "stay"])
def test_a_second_move_before_the_switch_replaces_the_first(rig, second):
    rig.furnish(large="x")
    second = {"neighbour": neighbour(rig), "stay": rig.place()}.get(second, second)
    moves = int(second != rig.place())
    rig.ask_move("pro-0")
    rig.step_to("free", "preparing")
    rig.movers["free"].step()
    rig.ask_move(second)
    rig.finish()
    status = rig.operations.account("acme")
    assert (status.shard, status.epoch) == (second, 1 + moves)
    rig.expect_furnished(large="x")


@pytest.mark.parametrize("second", ["max-0", "pro-1", "back"])
def test_a_second_move_after_the_switch_follows_the_first(rig, target, second):
    rig.enqueue("acme", count=3, id="i")
    second = rig.place() if second == "back" else second
    job, first = rig.lease(ttl=HOUR), target(rig)
    rig.ask_move(first)
    rig.step_until(lambda: rig.home("free").at.shard == first)
    rig.move(second)
    assert rig.settle(job) == ["ok"]
    rig.finish()
    status = rig.operations.account("acme")
    assert (status.shard, status.epoch) == (second, 3)
    assert rig.run_all() == {"i1": 1, "i2": 1}


def test_a_move_older_than_the_last_accepted_is_ignored(rig):
    rig.enqueue("acme")
    rig.send("max", {"type": "move", "account": "acme", "to": "max"})
    rig.advance(1)
    rig.engines["max"].down = True
    rig.move("pro-0")
    rig.engines["max"].down = False
    rig.finish()
    assert (rig.place(), rig.home("pro").at.epoch) == ("pro-0", 2)


def test_a_move_to_where_the_account_is_changes_nothing(rig):
    rig.enqueue("acme")
    at = rig.home("free").at
    for to in (at.shard, "free"):
        rig.move(to, force=True)
        assert rig.home("free").at == at
    assert len(rig.lease()) == 1


def test_stale_routes_deliver_once_at_every_step_of_a_chain_of_moves(rig):
    rig.enqueue("acme", id="first")
    ran, count = rig.run_all(), 0
    for to in ("pro-0", "max-1", "free-0"):
        rig.ask_move(to)
        while rig.place() != to or rig.operations.moves().moves:
            for database in rig.databases:
                for name in (f"i{count}", "first", f"i{count // 2}"):
                    rig.send(database, {"account": "acme", "function": "f", "id": name})
            count += 1
            rig.step()
            leases = rig.lease(2)
            rig.settle(leases)
            ran.update(lease.id for lease in leases)
            assert count < 200
    assert ran + rig.run_all() == once("i", count) | {"first": 1}
    rig.finish()


def test_a_forward_keeps_its_time_however_late_it_is(rig):
    rig.enqueue("acme", id="first")
    rig.move("pro")
    rig.drain()
    rig.send("free", {"account": "acme", "function": "f", "id": "late", "delay": 100})
    rig.clock.advance(99)
    assert rig.run_all() == {}
    rig.advance(1)
    assert rig.run_all() == {"late": 1}


def test_commands_overtake_the_items_that_they_act_on(rig):
    rig.enqueue("acme", id="dead")
    rig.settle(rig.lease(), "fail", fatal=True)
    rig.enqueue("acme", count=3, id="i")
    job = rig.lease(ttl=HOUR)
    with rig.moving_slowly("pro"):
        for name in ("i0", "i1"):
            rig.command("cancel", "acme", function="f", id=name)
        rig.command("reschedule", "acme", function="f", id="i2", delay=100)
        rig.command("redrive", "acme", function="f", id="dead")
    rig.reported([job[0].token], "release")
    assert rig.run_all() == {"dead": 1}
    rig.advance(100)
    assert rig.run_all() == {"i2": 1}
    rig.finish()


def test_old_batchs_and_receipts_take_no_effect_in_a_later_move(rig):
    rig.enqueue("acme", count=3, id="i")
    rig.move("pro")
    rig.move("free")
    old = [
        (topic, record.value)
        for name in ("free", "pro")
        for topic, number, _, _ in rig.backend.partitions(name, ["moves"]).values()
        for record in rig.log.read(topic, number, 0)
    ]
    assert rig.run_all() == once("i", 3)
    rig.enqueue("acme", count=3, id="new")
    rig.ask_move("pro")
    for _ in range(15):
        for topic, value in old:
            rig.send(topic.database, value, "acme", "moves")
        rig.step()
    rig.finish()
    assert rig.run_all() == once("new", 3)
