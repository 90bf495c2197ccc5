"""Search finds each item once, by any filter, at a cost that does not follow what is stored."""

from collections import Counter
from datetime import timedelta
from random import Random

import pytest

from fairlane import InvalidInput, NotFound
from fairlane.dequeue.views import search
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.simulated import SimulatedEngine
from fairlane.fdb_layer.search import trie
from fairlane.processors.replay.snapshot import take_snapshot
from fairlane.schemas.leases import Result
from fairlane.schemas.times import to_datetime
from tests.dequeue.test_sweeper import sweep
from tests.support.moving import HOUR, LARGE, MovingRig, rig_on
from tests.support.small_index import shrink

DAY = 24 * HOUR


def found(rig, limit=50, **filters):
    items, after = [], None
    while True:
        page = rig.operations.search(**filters, after=after, limit=limit)
        assert len(page.items) <= limit
        items, after = items + page.items, page.next
        if after is None:
            assert [x.since for x in items] == sorted((x.since for x in items), reverse=True)
            return items


def ids(rig, **filters):
    return [each.id for each in found(rig, **filters)]


@pytest.mark.parametrize("seed", range(6))
def test_a_trie_is_a_sorted_set(seed, monkeypatch):
    shrink(monkeypatch)
    rng, engine, strings, model = Random(seed), SimulatedEngine(), trie.Trie(b"t", 6, 4), set()

    def string():
        return bytes(
            rng.choice([0, 1, 17, 255][: 1 + (seed + n) % 4]) for n in range(5)
        ) + rng.randbytes(1)

    def step(tx):
        new = sorted({string() for _ in range(rng.choice([1, 5, 200]))})
        model.update(new)
        for node in strings.add(tx, new):
            strings.split(tx, node)
        low, high = string()[: rng.randrange(4)], string()[: rng.randrange(2, 7)]
        pages = strings.descending(trie.Reads(tx), low, high)
        listed = list(dict.fromkeys(each for page in pages for each in page))
        assert listed == sorted(
            (x for x in model if low <= x and x[: len(high)] <= high), reverse=True
        )
        if rng.random() < 0.1:
            taken = {each for each in model if each < high}
            assert set(strings.take(tx, high, 10**6)) == taken
            model.difference_update(taken)

    for _ in range(60):
        engine.transact(step)


def busy_installation(rig, rng, turns):
    """Returns each item's fields, with the state that it has been left in."""
    items = {}
    for turn in range(turns):
        events = [
            {
                "account": rng.choice(["acme", "acme", "zeta", f"small{rng.randrange(4)}"]),
                "env": rng.choice(["default", "test"]),
                "function": rng.choice(["invoice", "mail", "mail"]),
                "id": f"{turn}-{n}",
                "tags": rng.sample(["red", "blue", f"order:{turn}"], rng.choice([0, 0, 1, 2])),
                "delay": rng.choice([0, 0, 0, 0, 2, 10 * DAY]),
            }
            for n in range(rng.choice([1, 4, 14]))
        ]
        rig.publish(*events)
        items |= {each["id"]: each | {"state": "queued"} for each in events}
        rig.pump()
        rig.advance(rng.choice([0, 0.01, 3, 20]))
        for lease in rig.lease(rng.choice([1, 8]), ttl=DAY, executor=f"e{turn % 2}"):
            items[lease.id]["state"] = state = rng.choice(
                ["completed", "completed", "dead", "queued", "running"]
            )
            if state == "completed":
                rig.settle([lease])
            elif state != "running":
                rig.settle([lease], "fail", fatal=state == "dead", delay=1)
        if (item := items[rng.choice(list(items))])["state"] == "queued":
            names = {name: item[name] for name in ("env", "function", "id")}
            rig.command("cancel", item["account"], **names)
            item["state"] = "cancelled"
        if rng.random() < 0.1:
            rig.restart()
    return items


def expect(rig, items, rng, tries=25):
    assert Counter((x.id, x.state, *x.tags) for x in found(rig)) == Counter(
        (x["id"], x["state"], *x["tags"]) for x in items.values()
    )
    times = {each.id: each.since for each in found(rig)}
    for _ in range(tries):
        like = items[rng.choice(list(items))]
        names = rng.sample(["account", "env", "function", "state", "id"], rng.randrange(3))
        filters = {name: like[name] for name in names}
        wanted = [x for x in items.values() if all(x[name] == like[name] for name in names)]
        if like["tags"] and rng.random() < 0.7:
            filters["tag"] = tag = like["tags"][0]
            wanted = [each for each in wanted if tag in each["tags"]]
        if rng.random() < 0.3:
            filters["since"], filters["until"] = since, until = sorted(
                rng.sample(list(times.values()), 2)
            )
            wanted = [each for each in wanted if since <= times[each["id"]] < until]
        listed = ids(rig, limit=rng.choice([3, 50]), **filters)
        assert sorted(listed) == sorted(each["id"] for each in wanted), filters


@pytest.mark.parametrize("seed", range(3))
def test_any_filter_finds_exactly_what_matches(seed, monkeypatch):
    shrink(monkeypatch)
    monkeypatch.setattr(search, "MOST_COST", search.MOST_COST if seed else 300_000)
    rig, rng = MovingRig(), Random(seed)
    expect(rig, busy_installation(rig, rng, 25), rng)


@pytest.mark.parametrize("engine", ["simulated", "lmdb", "fdb"])
def test_search_is_whole_after_a_move_and_a_replay(request, engine, monkeypatch):
    shrink(monkeypatch)
    with rig_on(engine, request) as rig:
        rng = Random(1)
        items = busy_installation(rig, rng, 10)
        rig.advance(DAY + 5)  # the leases run out
        rig.pump()
        for each in items.values():
            each["state"] = each["state"].replace("running", "queued")
        rig.ask_move("pro")
        rig.finish()
        assert rig.home("pro").state == "owner"
        expect(rig, items, rng, 5)
        take_snapshot(rig.backend, "pro")
        for name in ("pro", "free"):
            rig.lose(name)
            rig.replay(name)
        expect(rig, items, rng, 5)


def test_an_executor_holds_its_items_since_they_started_and_a_group_has_its_members():
    rig = MovingRig()
    rig.publish(
        *(
            {"account": "acme", "function": "f", "group": {"id": "g", "size": 3, "index": n}}
            for n in range(3)
        )
    )
    rig.enqueue("acme", "other", id="outside", delay=HOUR)
    starts = []
    for executor in ("one", "two"):
        rig.advance(2)
        starts.append((rig.lease(executor=executor, ttl=60)[0].id, to_datetime(rig.clock.now_ms())))
    for executor, (id, since) in zip(("one", "two"), starts, strict=True):
        [held] = found(rig, executor=executor)
        assert (held.id, held.state, held.executor, held.since) == (id, "running", executor, since)
        assert held.expires_at == since + timedelta(seconds=60)
    members = [(each.id, each.state) for each in found(rig, group="g")]
    assert members == [("g/1", "running"), ("g/0", "running"), ("g/2", "queued")]


def test_what_failed_in_the_last_hour_goes_by_when_it_died():
    rig = MovingRig()
    rig.enqueue("acme", "invoice", count=2, id="i")
    early, late = rig.lease(2, ttl=DAY)
    rig.settle([early], "fail", fatal=True)
    rig.advance(2 * HOUR)
    rig.settle([late], "fail", fatal=True, error="broken")
    [item] = found(rig, function="invoice", state="dead", since=timedelta(hours=1))
    assert (item.id, item.error) == (late.id, "broken")
    assert ids(rig, until="1h") == [early.id]


def test_old_entries_go_and_those_of_items_that_still_wait_stay(monkeypatch):
    shrink(monkeypatch)
    rig = MovingRig()
    rig.enqueue("acme", id="far", count=20, delay=30 * DAY, tags=["t"])
    rig.enqueue("acme", id="dead")
    rig.settle(rig.lease(), "fail", fatal=True)
    rig.enqueue("acme", id="done", count=200, tags=["t"])
    rig.drain()

    def size():
        return sum(len(y) for x, y in rig.rows("free").items() if x.startswith(layout.SHELVES))

    full = size()
    for _ in range(3):
        rig.advance(DAY + HOUR)
        sweep(rig)
    assert sorted(ids(rig, tag="t")) == sorted(f"far{n}" for n in range(20))
    assert ids(rig, state="dead") == ["dead"]
    assert size() < full / 10


def test_a_purge_and_an_erase_hide_items_at_once():
    rig = MovingRig()
    for account in ("acme", "gone", "stays"):
        rig.enqueue(account, id=account, tags=["t"], delay=HOUR)
    rig.advance(1)
    rig.publish({"type": "purge", "account": "acme"}, {"type": "erase", "account": "gone"})
    rig.apply("free")
    rig.service.catch_up("free")
    assert ids(rig, tag="t") == ["stays"]


def test_a_tick_has_its_schedules_tags():
    rig = MovingRig()
    rig.command("schedule", "acme", function="f", id="s", every=60, tags=["nightly"])
    rig.wait(60)
    assert [each.tags for each in found(rig, tag="nightly")] == [["nightly"]]


@pytest.mark.parametrize("tags", ["one", [""], [1], list("abcdef"), ["é" * 200]])
def test_bad_tags_are_refused(tags):
    with pytest.raises(InvalidInput, match="tags"):
        MovingRig().enqueue("acme", tags=tags)


@pytest.mark.parametrize("engine", ["simulated", "fdb"])
@pytest.mark.parametrize("data", ["small", LARGE], ids=["small", "large"])
def test_kept_data_lasts_for_the_dedupe_window(request, engine, data):
    def kept(function="f"):
        assert bytes(rig.operations.explain("acme", function, "a").result) == b"7"
        return bytes(rig.operations.item_data("acme", function, "a").data).decode().strip('"')

    with rig_on(engine, request) as rig:
        rig.command("configure", "acme", function="f", keep_data=True)
        for function in ("f", "plain"):
            rig.enqueue("acme", function, id="a", data=data)
        rig.settle(rig.lease(2), result=b"7")
        rig.pump()
        assert kept() == data
        with pytest.raises(NotFound, match="keep_data"):
            kept("plain")
        rig.lose("free")
        rig.replay("free")
        assert kept() == data
        rig.move("pro")
        rig.finish()
        assert kept() == data
        take_snapshot(rig.backend, "pro")
        rig.lose("pro")
        rig.replay("pro")
        assert kept() == data
        rig.advance(2 * DAY)
        sweep(rig, "pro")
        assert not any(key.startswith(layout.PAYLOADS) for key in rig.rows("pro"))


def test_a_plain_item_costs_no_write_and_ten_times_the_data_at_most_twice_the_reads(monkeypatch):
    monkeypatch.setattr("fairlane.fdb_layer.search.shelves.BATCH_ENTRIES", 200)
    monkeypatch.setattr(trie, "ROW_BYTES", 5_000)
    rig, costs, stored = MovingRig(), [], 0
    stats = rig.engines["free"].stats

    def cost(read):
        before = stats.reads + stats.rows
        read()
        return stats.reads + stats.rows - before

    for size in (600, 6_000):
        for first in range(stored, size, 100):
            accounts = [(n, f"a{n // 10}" if n % 10 else "acme") for n in range(first, first + 100)]
            rig.publish(
                *({"account": x, "function": f"f{n % 3}", "id": str(n)} for n, x in accounts)
            )
            rig.apply("free")
            rig.advance(0.1)
            rig.service.settle([Result(each.token, "complete") for each in rig.lease(100)])
        operations, stored = rig.operations, size
        assert [each.account for each in operations.find("77").items] == ["a7"]
        assert len(operations.items("acme").items) == 50
        costs.append(
            [
                cost(lambda: rig.operations.find("77")),
                cost(lambda: rig.operations.items("acme")),
                cost(lambda: rig.operations.items("a7")),
                cost(lambda: rig.operations.search(function="f1", state="completed")),
                cost(lambda: rig.operations.search(tag="none")),
                cost(lambda: rig.operations.accounts(limit=5)),
            ]
        )
    assert all(large <= 2 * small for small, large in zip(*costs, strict=True)), costs
    spaces = (layout.LISTED, layout.SHELVES, layout.RUNS, layout.TALLIES, layout.LEDGER)
    assert sum(key.startswith(spaces) for key in rig.rows("free")) < stored / 10
