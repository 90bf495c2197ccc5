"""Every report of health turns bad when writes fail and reads do not, and then recovers."""

import re
import resource
import subprocess
import sys

import pytest

from tests.support.deployment import Deployment
from tests.support.running_service import Site, until

EVENTS = [{"account": "acme", "function": "f", "data": "x" * 100_000}] * 5
PRIVATE_MOUNTS = ["unshare", "--user", "--map-root-user", "--mount"]


def reports(site):
    """What each says of the log and of the database `free`."""
    ready, status = site.get("/readyz"), site.get("/v1/status").json()
    gauges = dict(
        re.findall(r"^fairlane_(\w+_up\S*) (\d)", site.get("/metrics").data.decode(), re.M)
    )
    assert ready.status == (200 if ready.json()["ready"] else 503)
    return {
        "readyz": (ready.json()["ready"], ready.json()["log"], ready.json()["databases"]["free"]),
        "status": (status["log_error"] is None, status["databases"][0]["ready"]),
        "metrics": (gauges["log_up"] == "1", gauges['database_up{database="free"}'] == "1"),
    }


def all_say(site, healthy):
    return all(each is healthy for report in reports(site).values() for each in report)


def fails_and_recovers(site, fill, empty, cause):
    assert site.post("/v1/events", {"events": EVENTS}).status == 202
    until(lambda: all_say(site, True))
    fill()
    until(lambda: site.post("/v1/events", {"events": EVENTS}).status == 503)
    until(lambda: all_say(site, False))
    status = site.get("/v1/status").json()
    assert cause in status["log_error"]
    assert cause in status["databases"][0]["error"]
    empty()
    until(lambda: all_say(site, True))
    site.enqueue("acme", "later", "1")
    assert len(site.lease("later")) == 1


def test_a_full_disk(tmp_path):
    (disk := tmp_path / ".fairlane").mkdir()
    mount = f"mount -t tmpfs -o size=8m none {disk}"
    if subprocess.call(["sh", "-c", " ".join([*PRIVATE_MOUNTS, mount])]):
        pytest.skip("this user may not mount a small disk of its own")
    program = [*PRIVATE_MOUNTS, "sh", "-c", f'{mount}; exec "$@"', "-", sys.executable]
    with Deployment(tmp_path) as deployment:
        service = deployment.spawn("dev", program=[*program, "-m", "fairlane"], url=deployment.url)

        def beside_it(*command):
            enter = [
                "nsenter",
                f"--target={service.pid}",
                "--user",
                "--mount",
                f"--wd=/proc/{service.pid}/cwd",
            ]
            line = [*enter, "--preserve-credentials", *command]
            return subprocess.run(line, capture_output=True, text=True).stdout

        def fill():
            beside_it("cp", "/dev/zero", disk / "filler")
            said = beside_it(sys.executable, "-m", "fairlane", "doctor")
            failed = re.findall(r"^fail +(log|database \w+) .*No space left", said, re.M)
            assert failed == ["log", "database free", "database pro"], said

        site = Site(tmp_path, url=deployment.url)
        fails_and_recovers(site, fill, lambda: beside_it("rm", disk / "filler"), "No space left")


def test_a_limit_on_the_size_of_files(tmp_path):
    with Deployment(tmp_path) as deployment:
        service = deployment.spawn("dev", url=deployment.url)

        def limit(size):
            resource.prlimit(service.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

        site = Site(tmp_path, url=deployment.url)
        fails_and_recovers(
            site, lambda: limit(200_000), lambda: limit(resource.RLIM_INFINITY), "File too large"
        )
