"""The benchmark harness, at sizes where its figures mean nothing."""

import json
import subprocess
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

from benchmarks import throughput
from benchmarks.bench import Bench, medians, percentiles_ms
from benchmarks.chart import draw
from benchmarks.report import lines
from benchmarks.session import ROOT, Failed
from tests.servers import Missing


def test_throughput_runs_every_item_through_real_processes():
    command = "-m benchmarks throughput --json --only fairlane-embedded --items 200 --runs 1"
    done = subprocess.run([sys.executable, *command.split()], cwd=ROOT, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert list(report["items_per_second"]) == ["fairlane-embedded"]
    assert report["operations_per_item"]["fairlane-embedded"]["leases"] == 1
    processes = {"publisher", "processor", "dequeue", "executor", "total"}
    assert report["cpu_us_per_item"]["fairlane-embedded"].keys() == processes


def test_runs_alternate_and_only_whole_results_are_judged(monkeypatch):
    order = []
    rates = {
        "fairlane": [Missing("no server")],
        "fairlane-direct": [500, Failed("stalled")],
        "fairlane-embedded": [900, 100, 300],
        "pgqueuer": [200, 200, 1],
        "bullmq": [5000, 5000, 5000],
        "celery": [50, 50, 50],
    }

    def rate(bench, queue, items, layout):
        order.append(queue)
        if isinstance(found := rates[queue].pop(0), Exception):
            raise found
        empty = {"cpu_us_per_item": {}, "operations_per_item": {}}
        return {"items": items, "items_per_second": found} | empty

    monkeypatch.setattr(throughput, "rate", rate)
    queues = list(rates)
    bench = Bench(None, SimpleNamespace(only=queues, items=100, runs=3))
    report = throughput.run(bench)
    assert order == queues + queues[1:] + queues[2:]
    assert list(report["items_per_second"]) == queues[2:]
    assert bench.failed
    text = "\n".join(lines(report | {"targets": bench.targets, "notes": bench.notes}))
    assert "NOT MET fairlane-embedded: throughput / pgqueuer's = 1.5 (at least 2)" in text
    assert "fairlane is left out: no server" in text
    assert "fairlane-direct FAILED: stalled" in text


def test_percentiles_are_nearest_rank_and_medians_go_figure_by_figure():
    assert percentiles_ms(range(200, 0, -1)) == {"p50": 100_000, "p99": 198_000, "max": 200_000}
    runs = [{"a": 1, "b": {"c": 9}}, {"a": 2, "b": {"c": 1}}, {"a": 9, "b": {"c": 5}}]
    assert medians({"queue": runs}) == {"queue": {"a": 2, "b": {"c": 5}}}


def test_the_chart_has_axes_that_cover_every_wait():
    chart = ElementTree.fromstring(draw("Waits", {"ours": [(0, 0.004)], "peer": [(31, 12)]}))
    assert {"ours", "peer", "1 ms", "100 s", "35"} <= {each.text for each in chart}
