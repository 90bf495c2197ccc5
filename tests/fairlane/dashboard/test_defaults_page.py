"""Defaults in the dashboard: their own page, and their traces on an account's."""

from playwright.sync_api import expect

from tests.support.dashboard import click, publish, region, visit
from tests.support.running_service import until

SCRIPT = "<script>alert(1)</script>"


def test_a_total_is_added_shown_in_use_and_removed(page, site):
    def settings():
        return [x["settings"] for x in site.get("/v1/defaults", function=SCRIPT).json()["defaults"]]

    visit(page, "defaults")
    click(page, "Add a default")
    click(page, "Continue")
    expect(page.get_by_role("alert")).to_contain_text("Give a tier, a function or both")
    page.get_by_role("combobox").select_option("free")
    page.get_by_label("Function", exact=True).fill(SCRIPT)
    click(page, "Continue")
    page.get_by_label("Total for all accounts, at once").fill("1")
    click(page, "Save")
    until(lambda: settings() == [{"total_concurrency": 1}])
    site.enqueue("first", SCRIPT, "1")
    site.lease(SCRIPT, ttl=600)
    site.enqueue("second", SCRIPT, "1")
    expect(page.get_by_role("row").filter(has_text=SCRIPT)).to_contain_text("1 / 1")

    visit(page, "item", account="second", function=SCRIPT, id="1")
    expect(page.get_by_role("main")).to_contain_text("Total at its limit")
    visit(page, "defaults")
    click(page.get_by_role("row").filter(has_text=SCRIPT), "Change")
    page.get_by_label("Total for all accounts, at once").fill("")
    click(page, "Save")
    until(lambda: settings() == [])


def test_an_account_shows_its_sources_and_its_actions_keep_to_them(page, site):
    def own():
        return site.get("/v1/account", account="planned").json()["settings"]

    publish(site, {"type": "defaults", "tier": "pro", "concurrency": 5, "paused": True})
    publish(site, {"type": "configure", "account": "planned", "tier": "pro", "concurrency": "none"})
    site.enqueue("planned", "f", "1", tier="free")
    publish(site, {"type": "defaults", "tier": "pro", "max_queued": 1})
    visit(page, "account", account="planned")
    rows = region(page, "Settings").get_by_role("row")
    expect(rows.filter(has_text="max_queued")).to_contain_text("Default of its tier")
    expect(rows.filter(has_text="concurrency")).to_contain_text("no limitIts own")
    expect(page.get_by_role("main")).to_contain_text("Its queue is full")
    expect(page.get_by_role("main")).to_contain_text("An event named another tier")

    click(page, "Weight and limits")
    expect(page.get_by_label("Most items queued")).to_have_attribute("placeholder", "1")
    page.get_by_label("Most items queued").fill("7")
    click(page, "Save")
    until(lambda: own() == {"concurrency": "none", "max_queued": 7})
    click(page, "Resume account")
    until(lambda: own().get("paused") is False)
