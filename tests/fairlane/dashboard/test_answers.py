"""The dashboard's answers are true: waits, their reasons, lag, charts and executors."""

import re
import threading
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from fairlane.fdb_layer import history
from tests.support.browser import tab
from tests.support.dashboard import click, publish, region, row, set_hidden, settle, visit
from tests.support.running_service import serving, until

DAY = 86_400


def configure(account, **fields):
    return {"type": "configure", "account": account} | fields


@contextmanager
def executor(site, function):
    """It has slots to spare, and its jobs take no time."""
    stopped = threading.Event()

    def work():
        while not stopped.is_set():
            for lease in site.lease(function, executor=f"runs-{function}", max=10, wait=0.3):
                settle(site, lease, "complete")

    thread = threading.Thread(target=work)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()


def test_the_longest_waits_are_not_hidden_by_work_that_is_not_due(page, site):
    later = {"function": "hidden", "delay": DAY}
    site.enqueue("w-outnumbered", "hidden", "first")
    publish(site, configure("w-keyed", function="hidden", key="stuck", paused=True))
    publish(site, *({"account": "w-keyed", "key": str(n)} | later for n in range(40)))
    site.enqueue("w-keyed", "hidden", "second", key="stuck")
    publish(site, configure("w-paused", function="f7", paused=True))
    publish(site, *(later | {"account": "w-paused", "function": f"f{n}"} for n in range(10)))
    site.enqueue("w-paused", "f7", "third")
    publish(site, *({"account": f"w-{n % 120}"} | later for n in range(900)))
    site.applied()

    page.goto("/")
    longest = ["w-outnumbered", "w-keyed", "w-paused"]
    reasons = ["No executor.*first", "Key paused.*second", "Function paused.*third"]
    expect(row(region(page, "Longest waits"), "w-")).to_have_text(
        [re.compile(f"{name}.*{why}") for name, why in zip(longest, reasons, strict=True)]
    )
    visit(page, "accounts", search="w-")
    page.get_by_role("button", name="Oldest wait").click()
    names = page.locator("tbody td:first-child")
    expect(page.locator("tbody tr:nth-child(-n+3) td:first-child")).to_have_text(longest)
    page.get_by_role("button", name="Oldest wait").click()
    expect(names.first).to_have_text("w-99")

    assert re.search("w-keyed.*second.*Its key is paused", site.run("status").stdout)
    listed = [each["account"] for each in site.report("waits")["accounts"]]
    assert [name for name in listed if name in longest] == longest
    waits = re.findall(
        r"^fairlane_oldest_wait_seconds\S* (.*)", site.get("/metrics").data.decode(), re.M
    )
    assert max(map(float, waits)) > 2


@pytest.mark.parametrize(
    ("name", "limit", "badge"),
    [
        ("quick", {"throttle": {"limit": 50, "period": 1}}, "Account throttled"),
        ("narrow", {"concurrency": 1}, "Account at its limit"),
    ],
)
def test_a_limit_is_named_on_every_refresh_whichever_service_leases(page, site, name, limit, badge):
    publish(site, configure(name, **limit))
    site.applied()
    for _ in range(10):
        publish(site, *[{"account": name, "function": name}] * 1_000)
    site.enqueue(name, name, "last")
    with executor(site.other, name):
        until(lambda: "held its items back" in site.item(name, name, "last")["message"])
        visit(page, "account", account=name)
        heading = page.get_by_role("heading", level=1)
        expect(heading).to_contain_text(badge)
        for _ in range(14):
            with page.expect_response("**/v1/account?*"):
                set_hidden(page, False)
            assert badge in heading.inner_text()
        expect(row(region(page, "Functions"), name)).to_contain_text(re.compile(r"≈ \d"))
        visit(page, "executors")
        expect(row(page, f"runs-{name}")).to_contain_text("Has free slots")
    expect(row(page, f"runs-{name}")).to_have_count(0)
    visit(page, "account", account=name)
    expect(heading).to_contain_text("No executor")


def test_an_executor_that_only_holds_leases_is_listed_as_text(page, site):
    name = "<b>stuck</b>"
    site.enqueue("hung", "hang", "1")
    site.other.lease("hang", executor=name, ttl=600)
    visit(page, "executors")
    expect(row(page, name)).to_contain_text(re.compile("Not asking1.*hang"))
    assert re.search(f"{name} +not_asking +1 ", site.run("executors").stdout)


@pytest.mark.parametrize("key", ["used", "unused"])
def test_a_keys_form_shows_the_limits_that_its_function_sets_for_each_key(page, site, key):
    limits = {"key_concurrency": 3, "key_throttle": {"limit": 5, "period": 2}}
    publish(site, configure("keyed", function="each", **limits))
    site.enqueue("keyed", "each", "1", key="used", delay=DAY)
    visit(page, "key", account="keyed", function="each", key=key)
    click(page, "Weight and limits")
    for label, holds in {
        "Concurrency": "3",
        "Throttle (starts)": "5",
        "Every (seconds)": "2",
    }.items():
        expect(page.get_by_role("spinbutton", name=label)).to_have_attribute("placeholder", holds)


def test_a_frozen_service_is_not_live(page):
    page.clock.install()
    page.goto("/")
    banner, unanswered = page.get_by_role("banner"), []
    expect(region(page, "Longest waits")).to_be_visible()
    expect(banner).to_contain_text("Live")
    page.route("**/v1/**", lambda route: unanswered.append(route))
    with page.expect_request("**/v1/status"):
        set_hidden(page, False)
    page.clock.run_for(5_000)
    assert "Not updating" in banner.inner_text()
    expect(page.get_by_role("alert")).to_contain_text("has not answered for 5 s")
    page.unroute("**/v1/**")
    set_hidden(page, False)
    expect(banner).to_contain_text("Live")


def test_a_change_that_no_processor_applies_is_shown_as_waiting(page, site):
    site.enqueue("patient", "wait", "1", delay=DAY)
    visit(page, "account", account="patient")
    main = page.get_by_role("main")
    with site.lagging():
        click(page, "Pause account")
        expect(main).to_contain_text(re.compile("Waiting for a processorPause requested .* ago"))
        expect(page.get_by_role("banner")).to_contain_text("Behind")
        expect(main).to_contain_text(re.compile(r"Database free is \d+ s behind"))
        ages = re.findall(
            r"^fairlane_log_lag_seconds\S* (.*)", site.get("/metrics").data.decode(), re.M
        )
        assert max(map(float, ages)) >= 9
    expect(page.get_by_role("button", name="Resume account")).to_be_visible()
    expect(main).not_to_contain_text("Waiting for a processor")
    expect(page.get_by_role("banner")).to_contain_text("Live")


def test_the_charts_outlast_a_restart(browser, tmp_path, monkeypatch):
    monkeypatch.setattr(history, "SAMPLE_MS", 2_000)

    def points():
        return site.get("/v1/history").json()["points"]

    with serving(tmp_path) as site:
        until(points)
        publish(site, *[{"account": "acme", "function": "f"}] * 2_500)
        until(lambda: points()[-1]["queued"] == 2_500 and any(x["applied"] for x in points()))
        leases = site.lease("f", max=2_500)
        results = [{"token": lease["token"], "outcome": "complete"} for lease in leases]
        site.post("/v1/results", {"results": results})
    with serving(tmp_path) as site, tab(browser, site.url) as (page, problems):
        page.goto("/")
        click(page, "24 h")
        expect(page).to_have_url(re.compile("window=24h"))
        expect(region(page, "Backlog").locator(".plot span")).to_have_text("3K")
        expect(region(page, "Publish rate")).to_contain_text(re.compile(r"Events[1-9][\d.K]*/s"))
    assert problems == []
