"""The FastAPI example, under uvicorn as its README runs it, and in the testing kit."""

import runpy
import shutil
import sys
from pathlib import Path

import urllib3

from tests.servers import free_port
from tests.support.deployment import Deployment

EXAMPLE = Path(__file__).parents[2] / "examples" / "reports"


def test_it_builds_reports_times_out_and_drains_at_sigterm(tmp_path):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    shutil.copy(EXAMPLE / "app.py", tmp_path)

    def order(id, **report):
        return urllib3.request("PUT", f"{url}/accounts/acme/reports/{id}", json=report).status

    with Deployment(tmp_path) as site:
        site.spawn("dev", url=site.url)
        server = site.spawn(
            "uvicorn", "app:app", "--port", port, url=url, program=[sys.executable, "-m"]
        )
        assert server.get("/accounts/acme/reports/may") is None
        assert order("may", title="May", pages=2) == order("long", title="", pages=600) == 202
        assert order("empty", title="", pages=0) == order("x" * 2000, title="", pages=1) == 422
        misfit = {"title": "June", "pages": "many"}
        site.publish([{"account": "acme", "function": "build-report", "id": "odd", "data": misfit}])
        built = site.until(lambda: server.get("/accounts/acme/reports/may"), "the report")
        assert built in (EXAMPLE / "README.md").read_text()
        site.drain()
        errors = {each.id: each.error for each in site.admin.dead().dead}
        assert errors.keys() == {"long", "odd"}
        assert errors["long"].startswith("Timeout") and "`$.pages`" in errors["odd"]

        assert order("last", title="", pages=25) == 202
        site.until(lambda: site.admin.account("acme").running, "the last report to start")
        server.stop()
        assert "Application shutdown complete" in server.output()
        assert site.admin.explain("acme", "build-report", "last").state == "completed"


def test_its_executor_runs_in_the_testing_kit(fairlane_queue, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    app = runpy.run_path(EXAMPLE / "app.py")
    report = app["Report"](title="May", pages=1)
    fairlane_queue.producer().enqueue("acme", "build-report", report, id="may")
    assert [item.data for item in fairlane_queue.drain(app["executor"])] == [report]
    with app["open_database"]() as database:
        assert list(database.execute("select * from reports")) == [("acme", "may", "May\npage 1")]
