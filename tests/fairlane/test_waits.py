"""The longest waits are exact, and their cost does not grow with the number of accounts."""

from random import Random

import pytest

from fairlane._operations import Operations
from fairlane.dequeue.maintenance.wait_index import WaitIndexCleaner
from fairlane.fdb_layer import layout, wait_index
from fairlane.schemas.times import to_datetime
from tests.support.moving import MovingRig
from tests.support.rig import Rig

DAY = 86_400


def waits(rig, limit=50):
    return [(x.account, x.oldest_wait) for x in Operations(rig.backend).waits(limit=limit).accounts]


def clean(rig):
    rig.file_pending()
    for database in rig.databases.values():
        cleaner = WaitIndexCleaner(database)
        for _ in range(10):
            while cleaner.step():
                pass


def entries(rig):
    rows = rig.engines["free"].read(lambda tx: tx.scan(layout.under(layout.WAITS, 1 << 20)))
    return [entry for _, value in rows for entry in wait_index.decode_entries(value)]


def cost(rig, work):
    stats = rig.engines["free"].stats
    before = stats.reads + stats.rows
    work()
    return stats.reads + stats.rows - before


def test_keys_that_are_not_due_hide_no_key_that_is_blocked(engine):
    rig = Rig({"free": engine})
    operations = Operations(rig.backend)
    rig.command("configure", "acme", function="f", key="stuck", paused=True)
    rig.publish(
        *({"account": "acme", "function": "f", "key": str(n), "delay": DAY} for n in range(40))
    )
    rig.enqueue("acme", count=30, id="a", key="stuck")
    rig.advance(720)
    (row,) = operations.waits().accounts
    assert (row.oldest_wait, row.why.id, row.why.reason, row.why.level) == (
        720,
        "a0",
        "paused",
        "key",
    )
    assert (
        operations.account("acme").why == operations.functions("acme").functions[0].why == row.why
    )
    keys = operations.keys("acme", "f").keys
    assert {x.key: x.oldest_wait for x in keys if x.oldest_wait} == {"stuck": 720}
    assert [x.oldest_wait for x in operations.status().databases] == [720, None]


@pytest.mark.parametrize("paused", range(0, 10, 3))
def test_a_paused_function_is_found_among_many_accounts_and_functions(paused):
    rig = Rig()
    rig.command("configure", "acme", function=f"f{paused}", paused=True)
    rig.enqueue("acme", f"f{paused}")
    rig.publish(*({"account": "acme", "function": f"f{n}", "delay": DAY} for n in range(10)))
    rig.publish(*({"account": f"a{n % 150}", "function": "f", "delay": DAY} for n in range(900)))
    rig.pump()
    rig.advance(60)
    assert waits(rig) == [("acme", 60)]
    rows = Operations(rig.backend).accounts(limit=200).accounts
    assert [x.account for x in rows if x.oldest_wait] == ["acme"]


def test_the_list_sorts_by_wait_either_way_and_names_in_any_case():
    rig = Rig()
    for name, tier in zip("dBca", ["free", "pro"] * 2, strict=True):
        rig.enqueue(name, tier=tier)
        rig.advance(3)
    rig.enqueue("A-later", delay=DAY)

    def names(**options):
        found, after = [], None
        while True:
            page = Operations(rig.backend).accounts(limit=2, after=after, **options)
            found += [x.account for x in page.accounts]
            if not (after := page.next):
                return found

    assert names(order="oldest_wait") == ["d", "B", "c", "a", "A-later"]
    assert names(order="oldest_wait", reverse=True) == ["A-later", "a", "c", "B", "d"]
    assert names() == names(reverse=True)[::-1] == ["a", "A-later", "B", "c", "d"]
    assert waits(rig, 3) == [("d", 12), ("B", 9), ("c", 6)]


def test_neither_priority_nor_a_due_time_in_the_past_hides_an_older_item():
    rig = Rig()
    rig.enqueue("ranked", priority=-3)
    rig.enqueue("backdated")
    rig.file_pending()
    rig.advance(100)
    rig.enqueue("ranked", priority=2)
    rig.enqueue("backdated", at=to_datetime(rig.clock.now_ms() - 1_000_000).isoformat())
    rig.file_pending()
    clean(rig)
    assert sorted(waits(rig)) == [("backdated", 100), ("ranked", 100)]


@pytest.mark.parametrize("how", ["move", "replay", "restart"])
def test_a_wait_outlasts(how, engine):
    rig = MovingRig({"free": engine})
    rig.enqueue("acme", key="k", tier="pro" if how == "move" else "free")
    rig.enqueue("other")
    rig.file_pending()
    began_ms = rig.clock.now_ms()
    rig.advance(50)
    if how == "move":
        rig.move("free")
    elif how == "replay":
        rig.lose("free")
        rig.replay("free")
    else:
        rig.restart()
    rig.pump()
    waited = (rig.clock.now_ms() - began_ms) / 1000
    assert sorted(waits(rig)) == [("acme", waited), ("other", waited)]


@pytest.mark.parametrize("seed", range(6))
def test_the_waits_are_those_of_the_items_whatever_has_happened(seed, monkeypatch):
    monkeypatch.setattr(wait_index, "ROW_ENTRIES", 3)
    monkeypatch.setattr("fairlane.dequeue.views.waits._PAGE_ROWS", 2)
    monkeypatch.setattr("fairlane.dequeue.maintenance.wait_index._PAGE_ENTRIES", 4)
    rig, draw, ready, running = Rig(seed=seed), Random(seed), {}, []
    cleaner = WaitIndexCleaner(rig.databases["free"])
    rig.command("configure", "a0", function="f0", ordered=True)
    rig.command("configure", "a1", concurrency=1)
    rig.command("configure", "a2", function="f1", paused=True)
    for step in range(120):
        now_ms, delay = rig.clock.now_ms(), draw.choice([0, 0, 4, 30])
        match draw.randrange(6):
            case 0 | 1:
                account, key = f"a{draw.randrange(6)}", draw.choice([None, "k", "l"])
                fields = {"key": key, "delay": delay, "priority": draw.choice([0, 0, -1, 2])}
                rig.enqueue(account, f"f{step % 2}", id=str(step), **fields)
                ready[account, str(step)] = now_ms + delay * 1000
            case 2:
                for lease in rig.lease(2, ttl=DAY):
                    running.append((lease, ready.pop((lease.account, lease.id))))
            case 3 if running:
                lease, was_ms = running.pop(draw.randrange(len(running)))
                outcome = draw.choice(["complete", "release", "snooze"])
                rig.settle([lease], outcome, delay=delay)
                if outcome != "complete":
                    due_ms = was_ms if outcome == "release" else now_ms + delay * 1000
                    ready[lease.account, lease.id] = due_ms
            case 4:
                cleaner.step()
        rig.advance(draw.choice([0.001, 3]))
        expected = {}
        for (account, _), since_ms in sorted(ready.items(), key=lambda each: each[1]):
            if since_ms <= rig.clock.now_ms():
                expected.setdefault(account, (rig.clock.now_ms() - since_ms) / 1000)
        assert dict(waits(rig)) == expected
        assert [wait for _, wait in waits(rig, 2)] == list(expected.values())[:2]


def test_status_and_the_longest_waits_cost_no_more_with_more_accounts():
    costs = []
    for accounts in (1_000, 3_000):
        rig = Rig()
        operations = Operations(rig.backend)
        rig.publish({"type": "defaults", "function": "f", "ordered": True})
        rig.enqueue("oldest")
        rig.advance(5)
        events = (
            {"account": f"a{n}", "function": "f", "delay": n % 2 * DAY} for n in range(accounts)
        )
        rig.publish(*events)
        rig.pump()
        rig.advance(5)
        clean(rig)
        assert waits(rig, 8)[0] == ("oldest", 10)
        costs.append(cost(rig, operations.status) + cost(rig, lambda: operations.waits(limit=8)))  # noqa: B023
    assert costs[1] < costs[0] + 100 < 700


def test_leases_and_completions_leave_the_index_to_the_cleaner():
    rig = Rig()
    rig.command("configure", "acme", function="f", key_concurrency=1)
    for number in range(30):
        rig.enqueue("acme", count=2, key=str(number))
    rig.enqueue("acme", key="0", delay=DAY)
    rig.file_pending()
    before = entries(rig)
    assert len(rig.drain()) == 60
    assert entries(rig) == before
    rig.advance(5)
    clean(rig)
    assert {since_ms for since_ms, _ in entries(rig)} == {rig.clock.now_ms() + (DAY - 5) * 1000}
    writes = rig.engines["free"].stats.writes
    clean(rig)
    assert rig.engines["free"].stats.writes == writes
