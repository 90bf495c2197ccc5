"""Order, times, widths and focus."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import tab
from tests.support.dashboard import (
    cells,
    click,
    kill,
    numbered,
    publish,
    region,
    row,
    set_hidden,
    settle,
    visit,
)
from tests.support.running_service import serving

NAMES = ["a2", "A3", "a10", "b", "c", "d"]


def test_functions_keys_and_schedules_are_in_order_and_can_be_sorted(page, site):
    own = {"account": "sorted", "function": "b"}
    publish(site, *(own | {"function": name} for name in NAMES))
    publish(site, *(own | {"key": name} for name in NAMES))
    publish(site, *(own | {"type": "schedule", "id": name, "cron": "@yearly"} for name in NAMES))
    site.applied()
    visit(page, "account", account="sorted")
    expect(cells(region(page, "Functions"))).to_have_text(NAMES)
    expect(cells(region(page, "Schedules"))).to_have_text(NAMES)
    page.get_by_role("button", name="Queued").click()
    expect(cells(region(page, "Functions")).first).to_have_text("b")
    click(region(page, "Functions"), "b", "link")
    expect(cells(region(page, "Keys"))).to_have_text(NAMES)
    visit(page, "schedules", account="sorted")
    page.get_by_role("button", name="Schedule").click()
    expect(cells(page)).to_have_text(NAMES[::-1])


def test_a_schedule_has_its_rule_in_words_its_zone_and_its_missed_ticks(page, site):
    event = {"type": "schedule", "account": "timed", "function": "f", "id": "weekly"}
    publish(site, event | {"cron": "30 9 * * MON", "timezone": "Asia/Tokyo"})
    site.applied()
    visit(page, "schedules", account="timed")
    expect(row(page, "weekly")).to_contain_text("At 09:30 on Monday")
    expect(page.locator("[data-label='Next tick']")).to_contain_text(
        re.compile(r"9:30:00\sAM GMT\+9")
    )
    listed = site.get("/v1/schedules", account="timed").json()
    listed["schedules"][0]["missed"] = 1200
    page.route("**/v1/schedules?*", lambda route: route.fulfill(json=listed))
    set_hidden(page, False)
    expect(page.locator("[data-label='Missed ticks']")).to_have_text(
        "1,200catches up only the latest"
    )


def test_a_form_s_error_ends_with_its_remedy(page, site):
    site.enqueue("terse", "f", "1")
    visit(page, "account", account="terse")
    click(page, "Weight and limits")
    page.get_by_role("spinbutton", name="Weight").fill("0")
    click(page, "Save")
    error = page.get_by_role("dialog").get_by_role("alert")
    expect(error).to_have_text("That did not workWeight: give at least 0.001.")


@pytest.mark.parametrize("width", [730, 900, 1100, 1400])
def test_row_actions_are_in_sight_beside_long_names(page, site, width):
    long = f"{width}" + "W" * 200
    own = {"account": long, "env": long, "function": long}
    publish(site, own | {"id": long}, own | {"id": long + "2"})
    publish(site, own | {"type": "schedule", "id": long, "cron": "@yearly"})
    publish(site, {"type": "defaults", "function": long, "weight": 2})
    publish(site, {"type": "configure", "account": long, "env": long, "weight": 2})
    settle(site, *site.lease(long), "fail", error=long, fatal=True)
    site.lease(long, executor=long, ttl=600)
    site.applied()
    page.set_viewport_size({"width": width, "height": 900})
    for name in ("dead", "account", "schedules", "defaults", "executor", "item"):
        page.goto("about:blank")
        visit(page, name, **own, executor=long, id=long)
        expect(page.locator(".page .actions button").first).to_be_visible()
        right = "all => Math.max(...all.map(each => each.getBoundingClientRect().right))"
        assert page.locator("td, .actions button").evaluate_all(right) <= width, name
        assert page.evaluate("document.documentElement.scrollWidth") <= width, name


def test_an_outage_s_notice_stays_in_sight(page, site):
    kill(site, "long", numbered(25))
    page.set_viewport_size({"width": 1200, "height": 400})
    visit(page, "dead", account="long")
    row(page, "i024").scroll_into_view_if_needed()
    page.route("**/v1/**", lambda route: route.abort())
    set_hidden(page, False)
    expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
    assert page.evaluate("scrollY") > 400


def test_the_focus_goes_to_the_page_that_a_link_opens(page, site):
    site.enqueue("followed", "f", "1")
    visit(page, "accounts", search="followed")
    page.get_by_role("link", name="followed").press("Enter")
    expect(region(page, "Functions")).to_be_visible()
    expect(page.get_by_role("main")).to_be_focused()
    page.keyboard.press("Tab")
    expect(page.get_by_label("Breadcrumbs").get_by_role("link")).to_be_focused()


def test_the_focus_is_in_the_box_again_after_a_wrong_token(browser, tmp_path):
    server = {"tokens": {"admin": ["secret-admin"]}}
    with serving(tmp_path, server=server) as site, tab(browser, site.url) as (page, _):
        page.goto("/")
        page.get_by_label("Token").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("does not know that token")
        expect(page.get_by_label("Token")).to_be_focused()
        page.keyboard.type("secret-admin\n")
        expect(region(page, "Longest waits")).to_be_visible()
        expect(page.get_by_role("main")).to_be_focused()
