"""The migration from format 2: what it keeps and removes, and kills at each of its commits."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import msgspec
import pytest

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.simulated import Faults, SimulatedEngine
from fairlane.fdb_layer.full_accounts import full_accounts
from fairlane.fdb_layer.migrations import migrate, pages
from fairlane.fdb_layer.sweep_index import decode_entries
from fairlane.fdb_layer.wait_index import decode_entries as decode_waits
from fairlane.processors.prepare import prepare
from fairlane.schemas.errors import Refused
from fairlane.schemas.leases import Result
from fairlane.schemas.messages import pack
from fairlane.schemas.records import FunctionName, ItemState, Record
from tests.format2.test_format2 import HOUR, STORED, TOKENS, expect_the_rest, opened, run_to_the_end
from tests.support.configurations import FREE, PRO, init, stored
from tests.support.moving import Killed, MovingRig, Switch
from tests.support.stored import upgrade


def contents(rig):
    """Each row of `free`, apart from what random bytes name."""
    found = {}
    for key, value in rig.rows("free").items():
        if key[:1] in (layout.SWEEP_INDEX, layout.WAITS):
            decode = decode_waits if key[:1] == layout.WAITS else decode_entries
            found |= dict.fromkeys(decode(value))
        elif key[:1] == layout.NOTICES:
            found[key[: 1 + layout.ACCOUNT_BYTES]] = value
        elif key[:1] != layout.ARRIVALS:
            found[key] = value
    return found


def settle_all(rig, outcome):
    return [x.status for x in rig.reported(TOKENS.values(), outcome)]


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(pages, "_PAGE_ROWS", 16)


@pytest.fixture
def uninterrupted(small_pages):
    rig = STORED.load()
    with rig.wired(Switch()) as switch:
        migrate(rig.databases["free"])
    return contents(rig), switch.passed


def test_a_kill_on_either_side_of_any_commit_changes_nothing(uninterrupted):
    expected, points = uninterrupted
    assert points > 40
    for point in range(points):
        rig = STORED.load()
        with pytest.raises(Killed), rig.wired(Switch(point)):
            migrate(rig.databases["free"])
        migrate(rig.databases["free"])
        assert contents(rig) == expected, point


def test_killed_after_every_commit_it_still_ends_and_loses_nothing(engine, uninterrupted):
    rig = STORED.load({"free": engine})
    for kills in count():
        with suppress(Killed), rig.wired(Switch(1)):
            upgrade(rig)
            break
        assert kills < 200
    assert contents(rig) == uninterrupted[0]
    prepare(rig.backend)
    assert settle_all(rig, "complete") == ["ok"] * 7
    expect_the_rest(rig, run_to_the_end(rig))


def test_a_commit_whose_result_is_unknown_counts_once(uninterrupted):
    rig = STORED.load()
    rig.engines["free"].faults = Faults(rig.backend.rng, unknown=0.4)
    migrate(rig.databases["free"])
    rig.engines["free"].settle()
    assert contents(rig) == uninterrupted[0]


def test_several_may_run_at_once(engine, uninterrupted):
    rig = STORED.load({"free": engine})
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(migrate, [rig.databases["free"]] * 3))
    assert contents(rig) == uninterrupted[0]


def test_its_first_commit_stores_a_format_that_the_release_refuses():
    rig = STORED.load()
    with pytest.raises(Killed), rig.wired(Switch(1)):
        upgrade(rig)
    assert int(rig.rows("free")[layout.FORMAT]) > 2


def test_only_rows_of_format_3_are_left():
    rig = STORED.load()
    upgrade(rig)
    named = {value for value in vars(layout).values() if isinstance(value, bytes)}
    for key in (key for name in rig.databases for key in rig.rows(name)):
        assert key[:1] in layout.SPACES
        if key[:1] in (layout.GENERAL, layout.COUNTERS):
            assert key in named
        elif size := layout.SCOPE_BYTES.get(key[:1]):
            assert key[1 + size :] in named or layout.is_item(key)
    assert rig.operations.check().problems == []


def test_usage_waits_and_full_accounts_are_kept():
    rig = STORED.load()
    loads = {
        key: layout.read_counters(value, 3)[1:]
        for key, value in rig.rows("free").items()
        if key[:1] in (layout.ACCOUNTS, layout.FUNCTIONS)
        and key[1 + layout.SCOPE_BYTES[key[:1]] :] == layout.USAGE
    }
    upgrade(rig)
    rows = rig.rows("free")
    assert {key: layout.read_counters(rows[key], 2) for key in loads} == loads
    assert rig.operations.account("states").leases_ended == 4
    assert full_accounts(rig.databases["free"]) == {"full": 2}
    assert {"small-a", "small-b", "total-b"} <= {x.account for x in rig.operations.waits().accounts}


def test_leases_are_renewed_and_count_against_their_limits(engine):
    rig = opened(engine)
    rig.advance(HOUR - 1)
    assert settle_all(rig, "extend") == ["ok"] * 7
    rig.restart()
    rig.advance(HOUR - 1)
    rig.enqueue("states", count=9)
    assert Counter(x.function for x in rig.lease(99, functions=["f", "api"])) == {"f": 4}
    assert settle_all(rig, "complete") == settle_all(rig, "complete") == ["ok"] * 7
    assert [x.id for x in rig.lease(functions=["api"])] == ["behind-total"]


def test_leases_that_run_out_start_again_with_their_data():
    rig, again = opened(SimulatedEngine()), {}
    for _ in range(4):
        rig.advance(HOUR)
        again |= {x.id: x for x in rig.drain() if x.id in TOKENS}
    assert {id: lease.expiries for id, lease in again.items()} == dict.fromkeys(TOKENS, 1)
    assert msgspec.json.decode(again["running"].data) == [1, 2]
    assert settle_all(rig, "complete") == ["lost"] * 7


def test_the_largest_claim_of_format_2_is_kept():
    """It gave 2,000 leases of 100 functions one grant id, and a tier's name may be long."""
    rig, grant, tokens = MovingRig(), bytes(14), []
    rig.enqueue("acme")
    rig.drain()
    now_ms = rig.clock.now_ms()

    def as_format_2(tx):
        for space in (layout.FUNCTIONS, layout.NAMES, layout.RECORDS):
            tx.clear_range(space, layout.end_of(space))
        tx.set(layout.FORMAT, b"2")
        for name in (FunctionName("acme", "default", f"f{number}") for number in range(100)):
            node, leases = layout.function_id(name), {}
            tx.set(layout.NAMES + node, pack(name))
            tx.set(layout.FUNCTIONS + node + layout.INFO, pack([name, "t" * 60 + "-0"]))
            for id in map(str, range(20)):
                record = Record(id, ItemState(layout.time(now_ms) + bytes(16), now_ms, 1))
                tx.set(layout.record_key(node, id), pack(record))
                leases[layout.digest(id)] = [record, b"1", now_ms + 30_000]
                tokens.append(f"free.{(node + grant).hex()}.{layout.digest(id).hex()}")
            tx.set(b"g" + node + grant, pack(["old", now_ms, 30_000, now_ms + 30_000, leases]))

    rig.engines["free"].transact(as_format_2)
    upgrade(rig)
    rig.restart()
    for outcome in ("extend", "complete"):
        statuses = rig.service.settle([Result(token, outcome) for token in tokens])
        assert Counter(each.status for each in statuses) == {"ok": 2_000}
    assert rig.operations.check().problems == []


@pytest.mark.parametrize("cut_off", [False, True])
@pytest.mark.parametrize("tiers", [None, {"free": FREE, "pro": PRO, "gold": ("pro", 1)}])
def test_init_compares_the_configuration_and_then_migrates(tiers, cut_off):
    rig = STORED.load()
    if cut_off:
        with pytest.raises(Killed), rig.wired(Switch(9)):
            upgrade(rig)
    init(rig, tiers)
    assert settle_all(rig, "complete") == ["ok"] * 7
    assert rig.operations.check().problems == []


@pytest.mark.parametrize("wrong", ["stranding", "swapped"])
def test_init_with_a_wrong_configuration_leaves_format_2_as_it_is(wrong):
    rig = STORED.load()
    before, swapped = stored(rig), {"free": rig.engines["pro"], "pro": rig.engines["free"]}
    with pytest.raises(Refused, match=r"would strand accounts|which holds database"):
        init(rig, engines=swapped) if wrong == "swapped" else init(rig, {"free": FREE})
    assert stored(rig) == before
