"""An upgrade from the release of each older format, really installed, under load all through."""

import subprocess
import sys
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

from fairlane.fdb_layer.engines import open_engine
from fairlane.fdb_layer.engines.seam import Span
from tests.format1.test_migration import unindexed_markers
from tests.support.deployment import FULL, RECORDING, Deployment

RELEASES = {1: "6684217", 2: "9cae748"}
ROOT = Path(__file__).parents[2]

pytestmark = [
    pytest.mark.skipif(not FULL, reason="installs from a package index; set FAIRLANE_FULL=1"),
    pytest.mark.timeout(1_200),
]

# Enqueues one item at a time until told to stop, and lists each that was acknowledged.
PRODUCER = """
import itertools, os, time
import fairlane

with fairlane.Producer("fairlane.toml") as producer, open("sent", "w", buffering=1) as sent:
    for number in itertools.takewhile(lambda _: not os.path.exists("stop"), itertools.count()):
        account, tier = [("old", "free"), ("paid", "pro"), (f"new{number}", "free")][number % 3]
        key = f"k{number % 7}" if number % 2 else None
        producer.enqueue(account, "f", {"sleep": 0.2}, id=f"i{number}", key=key, tier=tier)
        print(f"i{number}", file=sent)
        time.sleep(0.03)
"""


@pytest.fixture(scope="module", params=RELEASES)
def old_format(request):
    return request.param


@pytest.fixture(scope="module")
def old_python(old_format, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    python = folder / "venv" / "bin" / "python"
    for command in (
        ["git", "clone", "--quiet", ROOT, "clone"],
        ["git", "-C", "clone", "checkout", "--quiet", RELEASES[old_format]],
        [sys.executable, "-m", "venv", "venv"],
        [python, "-m", "pip", "install", "--quiet", "-c", "clone/constraints.txt", "./clone"],
    ):
        subprocess.run(command, cwd=folder, check=True)
    return str(python)


@pytest.mark.parametrize("engines", ["embedded", "servers"])
def test_the_old_producer_and_executor_work_all_through(
    old_format, old_python, engines, request, tmp_path
):
    fixture = request.getfixturevalue
    settings = {"namespace": fixture("namespace"), "log": {"partitions": 2}}
    if engines == "servers":
        settings |= {"clusters": fixture("fdb_clusters"), "kafka": fixture("kafka")}
    old = [old_python, "-m", "fairlane"]
    with Deployment(tmp_path, **settings) as site:

        def ends():
            return Counter(run.id for run in site.runs("end"))

        subprocess.run([*old, "init"], cwd=tmp_path, check=True)
        old_services = [site.process(program=old), site.serve(program=old)]
        (tmp_path / "recording.py").write_text(RECORDING.read_text())
        options = '{"name": "old", "functions": ["f"], "concurrency": 100}'
        executor = site.spawn("work", "recording:executor", program=old, env={"RECORDING": options})
        producer = site.spawn("-c", PRODUCER, program=[old_python])
        site.until(lambda: len(ends()) > 100, "the old release to work")
        long = '{"account": "old", "function": "f", "id": "long", "data": {"sleep": 20}}'
        subprocess.run([*old, "publish", "-"], cwd=tmp_path, input=long.encode(), check=True)
        site.until(lambda: any(run.id == "long" for run in site.runs("start")), "a long job")

        if old_format == 2:  # its services are shut out, and need not stop first
            site.init()
        for each in old_services:
            each.stop()
        if engines == "servers":
            site.init()
        site.process()
        site.spawn("serve", url=site.url)
        upgraded, before = time.time(), len(ends())
        site.publish([{"account": "old", "function": "f", "id": "i0"}])
        site.until(lambda: len(ends()) > before + 300 and ends()["long"], "more work")
        site.check()
        assert producer.running()
        (tmp_path / "stop").touch()
        site.until(lambda: not producer.running(), "the producer to stop")
        site.drain()

        assert (producer.returncode, executor.running()) == (0, True)
        assert ends() == Counter(["long", *(tmp_path / "sent").read_text().split()])
        assert Counter(run.id for run in site.runs("start")) == ends()
        assert any(run.at > upgraded for run in site.runs("start"))
        site.check()
        for place in site.config.databases.values():
            with closing(open_engine(place, site.config.namespace)) as engine:
                rows = dict(engine.read(lambda tx: tx.scan(Span(b"", b"\xff", 1 << 20))))
            assert unindexed_markers(rows) == set()
