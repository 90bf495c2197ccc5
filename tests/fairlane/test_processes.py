"""The commands that run until they are stopped: signals, failures, outages and logs."""

import json
import logging
import re
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import urllib3
from aiokafka.errors import GroupCoordinatorNotAvailableError
from confluent_kafka.admin import AdminClient, NewTopic

from fairlane import Refused
from fairlane._services import running_dev
from fairlane.ingest.log.kafka import connect
from fairlane.processors.apply import Processor
from fairlane.runtime.config import load_config
from fairlane.runtime.logs import _RateLimit, _TextFormat
from tests.servers import FdbCluster, free_port
from tests.support.running_service import Site, error_of, serving, until

DOCS = Path(__file__).parents[2] / "docs"
APP = """
from fairlane import Executor

executor = Executor()
executor.function("plain")(lambda item: None)

@executor.function("failing")
async def failing(item):
    raise ValueError("no")
"""


def shell_samples(page):
    return re.findall(r"```sh\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def test_separate_processes_work_report_and_stop(tmp_path):
    site = Site(tmp_path, cache={"redis": f"redis://:hush@127.0.0.1:{free_port()}"})
    (tmp_path / "app.py").write_text(APP)
    applying, working = (f"127.0.0.1:{free_port()}" for _ in range(2))

    def get(address, path):
        return urllib3.request("GET", f"http://{address}{path}", retries=False)

    with (
        site.spawn("serve", "--log-format", "json") as serve,
        site.spawn("process", "--metrics", applying) as process,
        site.spawn("work", "app:executor", "--metrics", working, "--shard", "pro-0") as work,
    ):
        until(lambda: site.get("/readyz").status == 200)
        assert site.report("move", "acme", "--to", "pro-0", "--wait")["shard"] == "pro-0"
        for function, outcome in (("plain", "complete"), ("failing", "fail")):
            site.enqueue("acme", function, "1", max_attempts=1)
            line = f'_count{{function="{function}",outcome="{outcome}"}} 1.0'.encode()
            until(lambda line=line: line in get(working, "/metrics").data)
        assert b'database="pro",result="applied"} 0' not in get(applying, "/metrics").data
        assert [get(applying, path).status for path in ("/healthz", "/v1/status")] == [200, 404]

        with ThreadPoolExecutor() as pool:
            poll = pool.submit(site.lease, "idle", wait=60)
            site.enqueue("acme", "other", "1")
            for each, number in ((work, "SIGTERM"), (process, "SIGINT"), (serve, "SIGTERM")):
                each.send_signal(getattr(signal, number))
            assert poll.result() == []
        logs = [each.communicate(timeout=20)[1] for each in (serve, process, work)]
        assert [each.returncode for each in (serve, process, work)] == [0, 0, 0], logs
    assert any("serving" in json.loads(line)["message"] for line in logs[0].splitlines())
    assert all(json.loads(line)["time"] for line in logs[0].splitlines())
    assert "Traceback" not in logs[1] and "hush" not in "".join(logs)


def test_a_failed_thread_ends_the_process(tmp_path, monkeypatch):
    def refuse(*_):
        raise Refused("the disk is on fire")

    monkeypatch.setattr(Processor, "position", refuse)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    result = Site(tmp_path).run("dev")
    assert result.exit_code == 1 and "the disk is on fire" in result.stderr


def test_it_serves_while_one_database_is_down(tmp_path, fdb_clusters, own_server, namespace):
    pro = own_server(FdbCluster)
    site = Site(tmp_path, clusters=[fdb_clusters[0], pro], namespace=namespace)
    with running_dev(site.config):
        site.enqueue("stuck", "f", "1", tier="pro")
        pro.pause()
        try:
            with ThreadPoolExecutor(8) as pool:
                stuck = [pool.submit(site.get, "/v1/accounts/stuck") for _ in range(7)]
                readiness = pool.submit(site.get, "/readyz")
                site.enqueue("flowing", "g", "1")
                assert [lease["account"] for lease in site.lease("g")] == ["flowing"]
                assert {error_of(each.result())[:2] for each in stuck} == {(503, "unavailable")}
        finally:
            pro.resume()
    assert readiness.result().status == 200
    assert readiness.result().json()["databases"] == {"free": True, "pro": False}


def test_the_curl_executor_runs_as_written(tmp_path):
    with serving(tmp_path) as site:
        script = "\n".join(shell_samples("http.md")).replace("http://127.0.0.1:7480", site.url)
        subprocess.run(["sh", "-ec", script], check=True, capture_output=True, timeout=20)
        assert site.item("acme", "send-email", "welcome-42")["state"] == "completed"


@pytest.mark.skipif(not shutil.which("kcat"), reason="kcat is not installed")
def test_the_kcat_producer_runs_as_written(tmp_path, kafka, namespace):
    site = Site(tmp_path, kafka=kafka, namespace=namespace, log={"partitions": 1})
    (script,) = shell_samples("events.md")
    script = script.replace("127.0.0.1:9092", kafka.address).replace("fairlane.", f"{namespace}.")
    with running_dev(site.config, runner="direct"):
        subprocess.run(["sh", "-ec", script], check=True, timeout=20)
        (lease,) = site.lease("send-email", wait=15)
    assert lease["data"] == {"to": "a@example.com"}


def test_doctor_checks_the_topics(tmp_path, kafka, namespace):
    site = Site(tmp_path, kafka=kafka, namespace=namespace, log={"partitions": 1})
    assert "run `fairlane init`" in site.run("doctor").stdout
    admin, name = connect(AdminClient, load_config(site.config), {}), f"{namespace}.pro.bulk"
    admin.create_topics([NewTopic(name, 1, 1)])[name].result()
    site.report("init")
    checks = json.loads(site.run("doctor", "--json").stdout)["checks"]
    (failure,) = (check["message"] for check in checks if check["status"] == "fail")
    assert failure.endswith(f"set message.timestamp.type=LogAppendTime on {name}")
    assert any("the broker's clock is within" in check["message"] for check in checks)


def test_a_log_line_cannot_be_forged_or_flooded():
    def record(name, message):
        return logging.LogRecord(name, logging.ERROR, "file", 1, message, (), None)

    assert _TextFormat().format(record("fairlane", "a\nb\x1b[2J")).endswith(r"a\nb\x1b[2J")
    limit = _RateLimit()
    assert [limit.filter(record("aiokafka.conn", n)) for n in "123"] == [True, False, False]
    assert all(limit.filter(record("fairlane", n)) for n in "123")


def test_a_missing_group_coordinator_is_logged_only_if_it_lasts(monkeypatch):
    errors = (GroupCoordinatorNotAvailableError(),)
    record = logging.LogRecord("aiokafka.group", logging.ERROR, "file", 1, "%s", errors, None)
    limit, times = _RateLimit(), iter([100, 129, 131])
    monkeypatch.setattr("fairlane.runtime.logs.time", SimpleNamespace(monotonic=times.__next__))
    assert [limit.filter(record) for _ in range(3)] == [False, False, True]
