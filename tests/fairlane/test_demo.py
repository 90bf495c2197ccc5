"""`fairlane demo`, on a shorter flood."""

import json
import tempfile

import pytest

from fairlane import _demo
from tests.support.running_service import serving, until


@pytest.fixture(autouse=True)
def short(monkeypatch):
    monkeypatch.setattr(_demo, "_FLOOD_ITEMS", 60)
    monkeypatch.setattr(_demo, "_QUIET_ITEMS", 1)
    monkeypatch.setattr(_demo, "_GAP_SECONDS", 0.01)
    monkeypatch.delenv("FAIRLANE_CONFIG", raising=False)


def test_with_no_configuration_it_leaves_nothing_behind(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    _demo.run_demo(None, as_json=True)
    flood, *quiet = json.loads(capsys.readouterr().out)["accounts"]
    assert [each["items"] for each in (flood, *quiet)] == [60, 1, 1, 1, 1]
    assert flood["longest_wait"] >= flood["fifo_longest_wait"] >= 2 * _demo._JOB_SECONDS
    assert list(tmp_path.iterdir()) == []


def test_on_a_running_system_it_takes_nobodys_work(tmp_path):
    with serving(tmp_path) as site:
        site.enqueue("acme", "f", "1")
        assert "fairlane-demo-quiet-4" in site.run("demo").stdout
        assert [(each["id"], each["attempt"]) for each in site.lease("f")] == [("1", 1)]


def test_it_cancels_what_it_could_not_run(tmp_path, monkeypatch):
    monkeypatch.setattr(_demo, "_PATIENCE_SECONDS", 0.3)
    pause = {"type": "configure", "account": _demo._FLOOD, "paused": True}
    with serving(tmp_path) as site:
        site.post("/v1/events", {"events": [pause]})
        until(lambda: site.get(f"/v1/accounts/{_demo._FLOOD}").status == 200)
        result = site.run("demo")
        assert result.exit_code == 1 and "did not run" in result.stderr
        until(lambda: site.get(f"/v1/accounts/{_demo._FLOOD}").json()["queued"] == 0)


def test_first_in_first_out_is_computed_from_arrivals_and_run_times():
    jobs = [_demo._Job("a", at, lasted=length) for at, length in ((0, 5), (0, 2), (1, 9), (3, 1))]
    assert _demo._fifo_waits(jobs, slots=2) == [0, 0, 1, 2]
