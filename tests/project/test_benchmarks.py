"""The benchmark harness, at sizes where its figures mean nothing."""

import json
import subprocess
import sys
from collections import Counter
from contextlib import nullcontext
from random import Random
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from benchmarks import interfaces, neighbours, rates, soak
from benchmarks.bench import Bench, medians, percentiles_ms
from benchmarks.chart import draw
from benchmarks.programs.workloads import long_tail, opening
from benchmarks.session import ROOT, Failed
from benchmarks.targets import TARGETS, markdown, whole_table
from fairlane.fdb_layer.engines.simulated import SimulatedEngine
from tests.servers import Missing
from tests.support.deployment import FULL


def new_bench(**options):
    usual = {"size": 1, "items": None, "runs": None, "only": [], "cases": []}
    return Bench(None, SimpleNamespace(**usual | {"backend": ["embedded", "servers"]} | options))


def run_small(parts, saved, size=0.005):
    command = f"-m benchmarks {parts} --only fairlane-embedded --size {size} --runs 1 --json"
    done = subprocess.run(
        [sys.executable, *command.split(), saved], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout, json.loads(saved.read_text())


def unmeasured(text):
    """The targets for which the last table has no embedded result."""
    rows = text.partition("## targets")[2].splitlines()
    blank = {row.split(" | ")[0][2:] for row in rows if "embedded" in row and "not measured" in row}
    return [key for key, target in TARGETS.items() if target.name in blank]


def test_the_long_tail_runs_every_item_through_real_processes(tmp_path):
    text, (report,) = run_small("long-tail", tmp_path / "figures.json")
    processes = {"publisher", "processor", "dequeue", "executor", "total"}
    for case in (f"fairlane-embedded {each}" for each in rates.CASES[:-2]):
        assert report["figures"]["operations an item"][case]["leases"] == 1
        assert report["figures"]["CPU µs an item"][case].keys() == processes
    assert report["figures"]["rate"]["fairlane-embedded waited"]["items"] == 100
    assert report["figures"]["outage"]["fairlane-embedded"]["seconds_to_clear"] > 0
    assert unmeasured(text) == ["batches", "singles", "bulk", *list(TARGETS)[9:]]
    assert "long-tail ran with --size 0.005 --runs 1" in text


def test_executors_are_timed_in_children(tmp_path):
    _, (isolated,) = run_small("isolated --items 2000", tmp_path / "figures.json")
    assert isolated["figures"]["isolated no-op"]["fairlane-embedded"]["items_per_second"] > 0


@pytest.mark.parametrize("case", neighbours.CASES if FULL else ["small-calls", "long-jobs"])
def test_a_quiet_account_is_timed_beside_a_neighbour(case, tmp_path):
    parts = f"neighbours --cases {case} --concurrency 20"
    _, (report,) = run_small(parts, tmp_path / "figures.json")
    row = report["figures"]["fairlane-embedded: a quiet account beside"][case]
    assert row["beside_ms"]["p99"] >= row["beside_ms"]["p50"] > 0 < row["idle_ms"]["p50"]
    # The quiet account's items have all started, although long jobs hold every shared slot.
    assert case != "long-jobs" or row["of_them_started"] == 18
    assert (row["of_them_started"] == 0) == (case == "far-off")


def test_each_interface_is_timed_beside_the_async_path(tmp_path):
    _, (report,) = run_small("interfaces", tmp_path / "figures.json")
    rows = report["figures"]["interfaces"]
    assert list(rows) == [f"fairlane-embedded {each}" for each in interfaces.CASES]
    assert all(row["items_per_second"] > 0 < row["transactions an item"] for row in rows.values())


def test_a_move_is_timed_by_its_functions_longest_pauses(tmp_path):
    _, (report,) = run_small("move --items 2000", tmp_path / "figures.json")
    pauses = report["figures"]["a move of 2,000"]["fairlane-embedded"]["pause_seconds"]
    assert pauses.keys() == {"plain", "ordered"} and min(pauses.values()) > 0


def test_a_purge_is_timed_until_its_backlog_has_gone(tmp_path):
    _, (report,) = run_small("purge --items 1000", tmp_path / "figures.json")
    assert report["figures"]["a purge of 1,000"]["fairlane-embedded"]["quiet_items"] > 0


def test_waiters_are_timed_until_each_has_its_value(tmp_path):
    _, (report,) = run_small("waiters --items 100", tmp_path / "figures.json")
    assert report["figures"]["100 waiters"]["fairlane-embedded"]["answer_ms"]["p50"] > 0


@pytest.mark.skipif(not FULL, reason="takes a minute; set FAIRLANE_FULL=1")
def test_each_kind_of_default_is_timed(tmp_path):
    _, (delay,) = run_small("default-delay", tmp_path / "figures.json")
    assert [row["asks"] for row in delay["targets"]] == ["at most 2"] * 4


def test_the_migration_is_timed_on_the_items_that_were_stored(tmp_path):
    _, (report,) = run_small("migration", tmp_path / "figures.json")
    assert report["figures"]["from format 2"]["fairlane-embedded"]["items"] == 6_000


@pytest.mark.skipif(not FULL, reason="takes a minute; set FAIRLANE_FULL=1")
def test_two_commands_fill_one_table_that_says_what_was_scaled(tmp_path):
    _, (memory,) = run_small("memory", tmp_path / "figures.json", size=0.001)
    text, (_, cold) = run_small("cold-start", tmp_path / "figures.json", size=0.002)
    assert list(memory["figures"]["resident MB"]) == [
        "fairlane-embedded, 1,000 items",
        "fairlane-embedded, 10,000 items",
    ]
    seconds = cold["figures"]["seconds from a cold start"]["fairlane-embedded, 2,000 functions"]
    assert seconds["to lease"] > seconds["to answer"] > 0
    assert unmeasured(text) == list(TARGETS)[:-2]
    table = text.partition("## targets")[2]
    assert table.count("but scaled by 0.001 |") == table.count("but scaled by 0.002 |") == 1


def test_a_soak_counts_rows():
    engine = SimulatedEngine()
    engine.transact(lambda tx: [tx.set(key, b"") for key in (b"a", b"b", b"c")])
    assert soak.count_rows(engine) == 3


def test_a_soak_tells_steady_growth_from_a_level():
    assert soak.growth([each + 0.5 for each in range(20)]) == pytest.approx(1.4)
    assert soak.growth([min(each, 8) for each in range(20)]) == 1


def test_the_long_tail_has_the_shape_that_the_manual_gives():
    events = long_tail(20_000).events(range(30_000), Random(0))
    accounts = Counter(event["account"] for event in events)
    first_share = 1 / sum(1 / rank for rank in range(1, 20_001))
    assert accounts["tail-0"] / len(events) == pytest.approx(first_share, rel=0.1)
    assert accounts["tail-1"] / len(events) == pytest.approx(first_share / 2, rel=0.1)
    keys = [event["key"] for event in events if "key" in event]
    assert len(keys) / len(events) == pytest.approx(0.3, rel=0.05)
    assert len(set(keys)) == 200
    assert len({event["function"] for event in events}) == 5
    assert {len(event["data"]) for event in events} == {200}
    ranked = long_tail(9)._replace(priorities=True).events(range(100), Random(0))
    assert {event["priority"] for event in ranked} == {1, 2, 3}
    opened = opening(20_000).events(range(7, 20_007), Random(0))
    limited = {event["account"] for event in opened if event.get("concurrency", 0) > 1000}
    assert len(limited) == 20_000 and limited >= accounts.keys()


def test_runs_alternate_and_only_whole_results_are_judged():
    order = []
    found = {
        "fairlane": [Missing("no server")],
        "fairlane-direct": [500, Failed("stalled")],
        "fairlane-embedded": [900, 100, 280],
        "pgqueuer": [100, 100, 1],
        "river": [200, 200, 200],
    }

    def shared(queue, defaults):
        def timed(count, workload):
            order.append(queue)
            if isinstance(rate := found[queue].pop(0), Exception):
                raise rate
            empty = {"cpu_us_per_item": {}, "operations_per_item": {}}
            return {"items": count, "seconds": 1, "items_per_second": rate} | empty

        return nullcontext(SimpleNamespace(share=1, timed=timed, warm=lambda *_: None))

    queues = list(found)
    bench = new_bench(only=queues, cases=["bulk"], items=100, runs=3)
    bench.shared = shared
    figures = rates.run_long_tail(bench)
    assert order == queues + queues[1:] + queues[2:]
    assert list(figures["rate"]) == [f"{queue} bulk" for queue in queues[2:]]
    assert bench.failed
    assert bench.notes == [
        "fairlane bulk is left out: no server",
        "fairlane-direct bulk FAILED: stalled",
    ]
    assert [row for row in markdown(whole_table(bench.targets)) if "bulk" in row] == [
        "| bulk, to River | Kafka and FoundationDB | at least 0.7 |  | not measured |",
        "| bulk, to River | embedded | at least 1.5 | 1.4 | **missed** |",
    ]


def test_percentiles_are_nearest_rank_and_medians_go_figure_by_figure():
    assert percentiles_ms(range(200, 0, -1)) == {"p50": 100_000, "p99": 198_000, "max": 200_000}
    runs = [{"a": 1, "b": {"c": 9}}, {"a": 2, "b": {"c": 1}}, {"a": 9, "b": {"c": 5}}]
    assert medians({"queue": runs}) == {"queue": {"a": 2, "b": {"c": 5}}}


def test_the_chart_has_axes_that_cover_every_wait():
    chart = ElementTree.fromstring(draw("Waits", {"ours": [(0, 0.004)], "peer": [(31, 12)]}))
    assert {"ours", "peer", "1 ms", "100 s", "35"} <= {each.text for each in chart}
