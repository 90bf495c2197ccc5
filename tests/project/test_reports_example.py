"""The FastAPI example: under uvicorn as its README runs it, in a browser, and in the kit."""

import json
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import urllib3
from playwright.sync_api import expect

from tests.servers import free_port
from tests.support.browser import WAIT_MS, chromium, tab
from tests.support.deployment import Deployment
from tests.support.live import site_on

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


@pytest.mark.slow
@pytest.mark.parametrize("engines", ["embedded", "servers"])
def test_a_customers_page_follows_searches_and_counts_through_a_move(engines, request, tmp_path):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    for name in ("app.py", "page.html"):
        shutil.copy(EXAMPLE / name, tmp_path)
    settings = {"signing_key": "k" * 32, "origins": [url]}

    def order(page, title, pages, project):
        for label, value in {"Title": title, "Pages": pages, "Project": project}.items():
            page.get_by_label(label).fill(str(value))
        page.click("button")

    def shows(page, selector, text):
        expect(page.locator(selector)).to_have_text(text, timeout=2 * WAIT_MS)

    def staff(path):
        return json.loads(app.get(f"/staff/{path}"))

    with site_on(engines, request, server=settings) as site, chromium() as browser:
        command, env = ("uvicorn", "app:app", "--port", port), {"QUEUE_URL": site.url}
        app = site.spawn(*command, url=url, env=env, program=[sys.executable, "-m"])
        built = re.compile(r"[\w-]+: completed")
        with tab(browser, url) as (acme, problems), tab(browser, url) as (zeta, _):
            acme.goto("/accounts/acme")
            zeta.goto("/accounts/zeta")
            order(acme, "<b>May</b>", 1, "tax")
            shows(acme, "pre", "<b>May</b> page 1")
            order(zeta, "Other", 1, "tax")
            shows(zeta, "pre", "Other page 1")
            site.publish([{"account": "acme", "function": "build-report", "id": "odd", "data": 1}])

            order(acme, "June", 35, "tax")
            shows(acme, "pre", re.compile(r"^\d+%$"))
            site.admin.move("acme", "pro", wait=True, timeout=60)
            shows(acme, "pre", re.compile(r"^June\s.*page 35$", re.DOTALL))
            shows(acme, "li", [built, built])
            order(acme, "July", 1, "sales")
            shows(acme, "pre", "July page 1")
            shows(acme, "li", [built])
            shows(acme, "#usage", "Built in the last 30 days: 3")
            shows(zeta, "li", [built])
            shows(zeta, "#usage", "Built in the last 30 days: 1")
            assert [each for each in problems if "Failed to load resource" not in each] == []

        assert site.admin.account("acme").shard.startswith("pro")
        assert [(each["account"], each["id"]) for each in staff("failures")] == [("acme", "odd")]
        usage = {each["account"]: each for each in staff("usage")}
        assert {name: each["reports"] for name, each in usage.items()} == {"acme": 3, "zeta": 1}
        assert usage["acme"]["seconds"] >= 3.5 > usage["zeta"]["seconds"]


def test_its_executor_runs_in_the_testing_kit(fairlane_queue, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    app = runpy.run_path(EXAMPLE / "app.py")
    report = app["Report"](title="May", pages=1)
    fairlane_queue.producer().enqueue("acme", app["build"], report, id="may")
    assert [item.data for item in fairlane_queue.drain(app["executor"])] == [report]
    with app["open_database"]() as database:
        assert list(database.execute("select * from reports")) == [("acme", "may", "May\npage 1")]
