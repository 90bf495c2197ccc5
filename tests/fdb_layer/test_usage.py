"""Usage counts each run once, whatever happens to its owner, its account or its database."""

from collections import Counter
from datetime import timedelta
from random import Random

import pytest

from fairlane import InvalidInput, Unavailable
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.usage import rows
from fairlane.processors.replay.snapshot import take_snapshot
from fairlane.processors.retirement import Retirement
from fairlane.schemas.times import to_datetime
from tests.support.moving import HOUR, MovingRig, rig_on
from tests.support.small_index import shrink

DAY = 24 * HOUR


def used(rig, *by, **filters):
    end = to_datetime(rig.clock.now_ms() + 1)
    report = rig.operations.usage(to_datetime(0), end, by=by or "account", **filters)
    return {
        tuple(getattr(x, name) for name in by) if by else x.account: (
            x.runs,
            x.completed,
            x.dead,
            x.seconds,
        )
        for x in report.rows
    }


class Work:
    """Runs items of many accounts, and keeps its own count."""

    def __init__(self, rig, seed=0):
        self.rig, self.rng, self.runs = rig, Random(seed), Counter()

    def run(self, turns=8, accounts=("acme", "acme", "zeta", "third")):
        rig, rng = self.rig, self.rng
        for _ in range(turns):
            rig.publish(
                *(
                    {"account": rng.choice(accounts), "function": f"f{rng.randrange(5)}"}
                    for _ in range(6)
                )
            )
            rig.pump()
            leases = rig.lease(10)
            for _ in range(2):
                assert set(rig.settle(leases, held=2)) == {"ok"}
            hour = to_datetime(rig.clock.now_ms()).replace(minute=0, second=0, microsecond=0)
            self.runs.update((each.account, each.function, hour) for each in leases)
            rig.advance(rng.choice([1, 1, HOUR / 2]))
            if rng.random() < 0.3:
                rig.restart()
            self.check()
        rig.pump()

    def check(self):
        expected = {key: (runs, runs, 0, 2 * runs) for key, runs in self.runs.items()}
        assert used(self.rig, "account", "function", "hour") == expected
        own = sum(runs for key, runs in self.runs.items() if key[0] == "acme")
        assert used(self.rig, account="acme") == ({"acme": (own, own, 0, 2 * own)} if own else {})


@pytest.fixture
def small(monkeypatch):
    shrink(monkeypatch)


def test_seconds_are_those_reported_or_the_leases_and_an_expiry_counts_to_its_last_renewal():
    rig = MovingRig()

    def lease(account):
        rig.enqueue(account)
        leases = rig.lease(ttl=10)
        rig.advance(3)
        return leases

    rig.settle(lease("reported"), held=1.5)
    rig.settle(lease("measured"))
    rig.settle(lease("dead"), "fail", fatal=True)
    rig.settle(lease("retried"), "fail", delay=DAY)
    rig.settle(lease("expired"), "extend")
    for _ in range(30):
        rig.wait(1)
    rig.settle(rig.lease(), "release")  # before it began
    assert used(rig) == {
        "reported": (1, 1, 0, 1.5),
        "measured": (1, 1, 0, 3),
        "dead": (1, 0, 1, 3),
        "retried": (1, 0, 0, 3),
        "expired": (1, 0, 0, 3),
    }


@pytest.mark.parametrize("engine", ["simulated", "lmdb", "fdb"])
def test_each_run_counts_once_through_failovers_moves_and_replays(request, engine, small):
    with rig_on(engine, request) as rig:
        work = Work(rig)
        work.run()
        assert rig.operations.account("acme").leases_ended == used(rig)["acme"][0]
        take_snapshot(rig.backend, "free")
        for to in ("pro", "free"):
            rig.move(to)
            rig.finish()
            work.run(4)
        assert {key[:1] for key in rig.rows("free")} >= {layout.RUNS, layout.TALLIES, layout.LEDGER}
        for name in ("free", "pro", "free"):
            rig.lose(name)
            rig.replay(name)
            work.run(2)
            take_snapshot(rig.backend, name)


def test_a_run_that_spans_a_move_counts_once_and_whole():
    rig = MovingRig()
    rig.enqueue("acme")
    leases = rig.lease(ttl=60)
    rig.advance(2)
    rig.move("pro")
    rig.advance(3)
    for _ in range(2):
        assert rig.settle(leases) == ["ok"]
    rig.finish()
    assert used(rig) == {"acme": (1, 1, 0, 5)}


def test_a_takeover_counts_nothing_twice_when_the_source_is_rebuilt(small):
    work = Work(rig := MovingRig(metadata={"database": "pro"}))
    work.run()
    rig.replay("pro", source="free")
    work.run(3)
    rig.lose("free")
    rig.replay("free")
    work.run(3)


def test_an_older_copy_catches_up(small):
    work = Work(rig := MovingRig())
    work.run()
    copy = rig.rows("free")
    work.run()
    rig.lose("free")
    rig.engines["free"].transact(lambda tx: [tx.set(*row) for row in copy.items()])
    rig.advance(5)
    rig.restart()
    take_snapshot(rig.backend, "free")
    work.run(2)


def test_a_retired_database_leaves_its_usage(small):
    work = Work(rig := MovingRig(metadata={"database": "pro"}))
    work.run()
    Retirement(rig.backend, database="free").run("pro", pause=rig.wait)
    work.check()
    del rig.operations._local.fanout().backend.databases["free"]
    work.check()


def test_an_erase_removes_its_accounts_usage_everywhere_and_spares_its_successors(small):
    work = Work(rig := MovingRig())
    work.run()
    take_snapshot(rig.backend, "free")
    rig.move("pro")
    work.run(3)
    rig.command("erase", "acme")
    rig.finish()
    assert rig.operations.erasure("acme").finished
    assert not any(b"acme" in value for name in rig.databases for value in rig.rows(name).values())
    work.runs = Counter({key: runs for key, runs in work.runs.items() if key[0] != "acme"})
    work.check()
    rig.advance(1)
    work.run(3)
    rig.lose("free")
    rig.replay("free")
    work.check()


def test_ranges_that_meet_share_no_hour_and_usage_is_kept_for_400_days(small):
    work = Work(rig := MovingRig())
    start = to_datetime(rig.clock.now_ms()) - timedelta(hours=1)
    work.run(12)
    cuts = [start + timedelta(minutes=50 * n) for n in range(12)]
    parts = [rig.operations.usage(*pair).rows for pair in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
    assert sum(row.runs for part in parts for row in part) == work.runs.total()
    rig.advance(399 * DAY)
    work.check()
    rig.advance(3 * DAY)
    work.runs.clear()
    work.run()
    assert rig.engines["free"].read(rows.stored_days).start > start.timestamp() // DAY + 1


def test_a_report_that_could_be_short_is_refused():
    rig = MovingRig()
    with pytest.raises(InvalidInput, match="`start` must not be after"):
        rig.operations.usage("1h", "2h")
    rig.lose("pro")
    with pytest.raises(Unavailable, match="`pro` is needed"):
        used(rig)
