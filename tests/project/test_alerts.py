"""The rules of docs/alerts.yml, run by promtool on what the services export."""

import json
import shutil
import subprocess
from pathlib import Path
from unittest.mock import patch

import pytest
from prometheus_client.parser import text_string_to_metric_families

from fairlane import Unavailable
from fairlane._metrics import Metrics
from fairlane._operations import Operations
from fairlane.processors.replay.snapshot import take_snapshot
from tests.conftest import IN_CI
from tests.processors.test_rewinds import lose_five
from tests.support.rig import Rig

RULES = Path(__file__).parents[2] / "docs" / "alerts.yml"
STEPS = 80
UNSERVED = {"alertname": "FairlaneNoExecutor", "database": "free", "function": "f"}


@pytest.fixture
def rig():
    rig = Rig()
    rig.pump()
    return rig


def scrape(rig, instance="a", roles=("admin", "dequeue"), job="fairlane"):
    """One process's series and their values, as Prometheus stores them."""
    metrics = Metrics(rig.backend)
    metrics.requests["/metrics", 200] = 1
    if "admin" in roles:
        metrics.status = Operations(rig.backend, with_executors=True).status
    if "dequeue" in roles:
        metrics.watch(rig.service)
    if "process" in roles:
        metrics.processors = list(rig.processors.values())
    return series_of(metrics, job=job, instance=instance)


def series_of(metrics, **target):
    found = {name_of("up", target): 1}
    for family in text_string_to_metric_families(metrics.render().decode()):
        for sample in family.samples:
            found[name_of(sample.name, sample.labels | target)] = sample.value
    return found


def name_of(metric, labels):
    return metric + "{" + ",".join(f"{k}={json.dumps(v)}" for k, v in labels.items()) + "}"


def steady(first, last=None):
    """Each value goes in a straight line from the first scrape to the last."""
    return {
        name: " ".join(f"{start + (end - start) * n / STEPS:f}" for n in range(STEPS + 1))
        for name, start in first.items()
        for end in [(last or first)[name]]
    }


def dies(series):
    """Its scrapes fail from the third on."""
    return {
        name: f"1 1 0x{STEPS}" if name.startswith("up{") else f"{value} {value} stale"
        for name, value in series.items()
    }


@pytest.fixture
def fires(tmp_path):
    """Assert that exactly these alerts are firing after STEPS scrapes."""
    if not (promtool := shutil.which("promtool")):
        (pytest.fail if IN_CI else pytest.skip)("`promtool` is missing; it comes with Prometheus")

    def check(series, *alerts, seconds=15):
        wanted = {
            "expr": "count by (alertname, database, function, instance) "
            '(ALERTS{alertstate="firing"})',
            "eval_time": f"{STEPS * seconds}s",
            "exp_samples": [{"labels": name_of("", each), "value": 1} for each in alerts],
        }
        test = {
            "interval": f"{seconds}s",
            "input_series": [{"series": name, "values": text} for name, text in series.items()],
            "promql_expr_test": [wanted],
        }
        plan = {"rule_files": [str(RULES)], "evaluation_interval": f"{seconds}s", "tests": [test]}
        (tmp_path / "test.yml").write_text(json.dumps(plan))
        command = [promtool, "test", "rules", tmp_path / "test.yml"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    return check


def wait(rig):
    """Long enough for an executor to count as gone, and for items to be filed."""
    rig.advance(90)
    rig.service.scan()


def unserved(rig):
    wait(rig)
    return [name for name in scrape(rig) if name.startswith("fairlane_unserved{")]


def test_an_idle_installation_is_quiet_beside_another_jobs_failure(rig, fires):
    fires(steady(scrape(rig) | {'up{job="shop",instance="z"}': 0}))


def test_a_service_runs_but_owns_no_database(rig, fires):
    rig.service.owners["free"].release()
    series = scrape(rig, roles=["admin"]) | {'fairlane_leases_total{database="free"}': 0}
    fires(steady(series), {"alertname": "FairlaneNoOwner", "database": "free"})


def test_every_executor_is_down_with_work_due(rig, fires):
    rig.enqueue("acme", count=2)
    rig.settle(rig.lease())
    rig.report()
    wait(rig)
    fires(steady(scrape(rig) | scrape(rig, "b")), UNSERVED)


@pytest.mark.parametrize("asks", [{"functions": ["g"]}, {"envs": ["test"]}, {"shards": ["pro-0"]}])
def test_executors_ask_for_everything_but_one_function(rig, fires, asks):
    rig.enqueue("acme")
    wait(rig)
    assert not rig.lease(**asks)
    rig.report()
    fires(steady(scrape(rig)), UNSERVED)


def test_a_backlog_is_served_if_an_executor_asks_any_service(rig, fires):
    rig.enqueue("acme", count=5)
    wait(rig)
    assert rig.lease(functions=["f"])
    rig.report()
    rig.restart()
    rig.advance(30)
    fires(steady(scrape(rig)))


def configure(**settings):
    return {"type": "configure", "account": "acme"} | settings


@pytest.mark.parametrize(
    ("options", "event"),
    [
        ({}, configure(paused=True)),
        ({}, configure(env="default", paused=True)),
        ({}, configure(function="f", paused=True)),
        ({"key": "k"}, configure(function="f", key="k", paused=True)),
        ({}, {"type": "defaults", "tier": "free", "paused": True}),
        ({}, {"type": "defaults", "function": "f", "paused": True}),
        ({}, configure(concurrency=0)),
        ({"key": "k"}, configure(function="f", key_concurrency=0)),
        ({}, {"type": "defaults", "tier": "free", "function": "f", "total_concurrency": 0}),
        ({"delay": 3600}, configure(weight=2)),
        ({"delay": 3600, "key": "k"}, configure(function="f", key_concurrency=1)),
        ({"id": "1"}, {"type": "cancel", "account": "acme", "function": "f", "id": "1"}),
    ],
)
def test_work_that_could_not_start_needs_no_executor(rig, options, event):
    rig.enqueue("acme", **options)
    wait(rig)
    rig.publish(event)
    rig.pump()
    assert unserved(rig) == []


def test_paused_and_future_work_raise_no_alarm(rig, fires):
    rig.command("configure", "acme", paused=True)
    rig.enqueue("acme")
    rig.enqueue("globex", delay=86_400)
    wait(rig)
    rig.advance(3600)
    fires(steady(scrape(rig)))


@pytest.mark.parametrize(
    "options", [{}, {"key": "k"}, {"priority": -2}, {"key": "k", "priority": 2}]
)
def test_due_work_is_found_beside_paused_work(engine, options):
    rig = Rig({"free": engine})
    for account in [f"paused-{n}" for n in range(5)]:
        rig.command("configure", account, paused=True)
        rig.enqueue(account)
    rig.command("configure", "acme", function="f", key="held", paused=True)
    rig.enqueue("acme", key="held")
    assert unserved(rig) == []
    rig.enqueue("acme", **options)
    (series,) = unserved(rig)
    assert 'database="free",function="f"' in series


def test_producers_cannot_make_series_without_end(rig):
    rig.publish(*({"account": "acme", "function": f"f{n}"} for n in range(80)))
    rig.pump()
    assert len(unserved(rig)) == 50


def test_fairlane_is_down(rig, fires):
    roles = [{"alertname": "FairlaneNoAdminService"}, {"alertname": "FairlaneNoDequeueService"}]
    fires({'up{job="shop",instance="z"}': f"1x{STEPS}"}, *roles)
    fires(dies(scrape(rig)), *roles, {"alertname": "FairlaneProcessDown", "instance": "a"})


@pytest.mark.parametrize(("left", "lost"), [("admin", "Dequeue"), ("dequeue", "Admin")])
def test_no_service_has_one_of_the_roles(rig, fires, left, lost):
    fires(steady(scrape(rig, roles=[left])), {"alertname": f"FairlaneNo{lost}Service"})


def test_one_process_of_several_is_down(rig, fires):
    series = steady(scrape(rig) | {'up{job="fairlane",instance="never-up"}': 0})
    series |= dies(scrape(rig, "service") | scrape(rig, "processor", ["process"], job="pods"))
    series |= dies(series_of(Metrics(), job="fairlane-work", instance="executor"))
    down = ("never-up", "service", "processor", "executor")
    fires(series, *({"alertname": "FairlaneProcessDown", "instance": each} for each in down))


@pytest.mark.parametrize(("bulk", "alert"), [(False, "FairlaneLogLag"), (True, "FairlaneLogStuck")])
def test_a_processor_that_nobody_scrapes_is_down(rig, fires, bulk, alert):
    rig.publish({"account": "acme", "function": "f"}, bulk=bulk)
    rig.advance(900)
    fires(steady(scrape(rig)), {"alertname": alert, "database": "free"})


def test_an_import_that_is_being_applied_is_not_stuck(rig, fires):
    for _ in range(3):
        rig.publish({"account": "acme", "function": "f", "delay": 86_400}, bulk=True)
    rig.advance(900)
    first = scrape(rig)
    last = {name: value / 3 if "lag_records" in name else value for name, value in first.items()}
    fires(steady(first, last))


def test_a_database_or_the_log_is_down(rig, fires):
    rig.enqueue("acme")
    with patch.object(rig.engines["free"], "read", side_effect=Unavailable("down")):
        fires(steady(scrape(rig)), {"alertname": "FairlaneDatabaseDown", "database": "free"})
    rig.drain()
    with patch.object(rig.log, "bounds", side_effect=Unavailable("down")):
        fires(steady(scrape(rig)), {"alertname": "FairlaneLogDown"})


def test_expiries_dead_letters_rejections_and_long_waits(rig, fires):
    metrics = Metrics(rig.backend)
    metrics.watch(rig.service)
    metrics.processors = list(rig.processors.values())

    def scrape_both():
        return scrape(rig, roles=["admin"]) | series_of(metrics, job="fairlane", instance="b")

    first = scrape_both()
    rig.command("configure", "acme", function="f", max_expiries=1)
    rig.send("free", b"not JSON")
    rig.enqueue("acme")
    wait(rig)
    rig.lease(ttl=5)
    for _ in range(3):
        wait(rig)
    names = ("LeasesExpire", "DeadLetters", "RejectedEvents", "LongWaits")
    fires(steady(first, scrape_both()), *({"alertname": f"Fairlane{name}"} for name in names))


def test_old_dead_letters_are_not_new_when_their_database_comes_back(rig, fires):
    def dead_letter(account, tier):
        rig.enqueue(account, tier=tier, max_attempts=1)
        rig.settle(rig.lease(), "fail", error="no")

    dead_letter("acme", "free")
    dead_letter("globex", "pro")
    series = steady(scrape(rig))
    for name in [name for name in series if 'database="pro"' in name]:
        series[name] = f"_x{STEPS - 20} {series[name]}"
    fires(series)


def test_a_snapshot_is_old_or_was_never_made(rig, fires):
    take_snapshot(rig.backend, "free")
    series = scrape(rig)
    (stamp,) = (name for name in series if "last_snapshot" in name)
    series[stamp] -= rig.clock.now_ms() / 1000  # promtool's clock starts at 0
    overdue = [{"alertname": "FairlaneSnapshotOverdue", "database": x} for x in ("free", "pro")]
    fires(steady(series), seconds=1800)
    fires(steady(series), *overdue, seconds=3600)


def test_the_log_has_lost_its_tail(rig, fires):
    lose_five(rig)
    rig.drain()
    fires(steady(scrape(rig)), {"alertname": "FairlaneLogWarning"})
