"""The Node example, as its README runs it."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from fairlane import Admin
from fairlane._services import running_dev
from tests.support.running_service import Site, serving, until

EXAMPLE = Path(__file__).parents[2] / "examples" / "node"

pytestmark = pytest.mark.skipif(not shutil.which("node"), reason="no `node` on PATH")


@contextmanager
def node(site, *arguments, **variables):
    env = os.environ | {"FAIRLANE_URL": site.url} | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(["node", *arguments], cwd=EXAMPLE, env=env, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def reaches(site, id, state):
    return until(lambda: (x := site.item("acme", "greet", id)).get("state") == state and x)


def outcomes(item):
    return [run["outcome"] for run in item["history"]]


def test_it_waits_for_the_service_retries_renews_and_heeds_a_cancel(tmp_path):
    site = Site(tmp_path)
    with (
        node(site, "produce.mjs", "acme", "first", '{"name": "Ada", "failures": 1}') as producer,
        node(site, "work.mjs", TTL="2"),
        running_dev(site.config),
        Admin(site.config) as admin,
    ):
        assert producer.communicate(timeout=30) == ("first\n", "")
        site.enqueue("acme", "greet", "slow", data={"name": "Bo", "seconds": 3})
        site.enqueue("acme", "greet", "endless", data={"name": "Cy", "seconds": 600})
        site.enqueue("acme", "greet", "wrong", data=7)
        first = reaches(site, "first", "completed")
        assert (first["result"], outcomes(first)) == ("Hello, Ada", ["fail", "complete"])
        assert "must be text" in reaches(site, "wrong", "dead")["error"]
        reaches(site, "endless", "running")
        admin.cancel("acme", "greet", "endless")
        assert "expired" not in outcomes(reaches(site, "endless", "cancelled"))
        assert outcomes(reaches(site, "slow", "completed")) == ["complete"]


def test_a_stop_lets_short_jobs_end_and_releases_long_ones(tmp_path):
    with serving(tmp_path) as site:
        site.enqueue("acme", "greet", "short", data={"name": "Ada", "seconds": 1})
        site.enqueue("acme", "greet", "long", data={"name": "Bo", "seconds": 600})
        with node(site, "work.mjs", GRACE="2") as executor:
            for id in ("short", "long"):
                until(lambda id=id: site.item("acme", "greet", id)["state"] != "queued")
            executor.terminate()
            assert (executor.communicate(timeout=30), executor.returncode) == (("", ""), 0)
        assert site.item("acme", "greet", "short")["state"] == "completed"
        long = site.item("acme", "greet", "long")
        assert (long["state"], long["attempts"], outcomes(long)) == ("queued", 0, ["release"])


def test_a_wrong_token_ends_it_with_the_cause(tmp_path):
    with (
        serving(tmp_path, server={"tokens": {"execute": ["right"]}}) as site,
        node(site, "work.mjs", FAIRLANE_TOKEN="wrong") as executor,
    ):
        assert "the token is missing or unknown" in executor.communicate(timeout=30)[1]
        assert executor.returncode == 1
