"""What a page shows belongs to its question, and a dialog does just what it says."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from tests.support.dashboard import (
    cells,
    click,
    confirm,
    counts,
    kill,
    numbered,
    publish,
    region,
    row,
    set_hidden,
    settle,
    visit,
)
from tests.support.running_service import until


def filter_by(page, account):
    page.get_by_label("Account", exact=True).fill(account)
    page.keyboard.press("Enter")


def test_rows_belong_to_the_query_that_is_shown_through_an_outage(page, site):
    kill(site, "before", {"old-row": "boom"})
    kill(site, "after", {"new-row": "boom"})
    visit(page, "dead", account="before")
    row(page, "old-row").hover()
    page.route("**/v1/**", lambda route: route.abort())
    filter_by(page, "after")
    expect(page.get_by_role("alert")).to_contain_text("The service does not answer")
    expect(row(page, "old-row")).to_have_count(0)
    page.unroute("**/v1/**")
    set_hidden(page, False)
    expect(cells(region(page, "after"))).to_have_text(["new-row"])


def test_rows_keep_their_own_heading_while_the_next_are_read(page, site):
    kill(site, "first", {"own-row": "boom"})
    visit(page, "dead", account="first")
    expect(row(page, "own-row")).to_be_visible()
    page.route("**/v1/dead?*", lambda route: None)
    with page.expect_request("**/v1/dead?account=second*"):
        filter_by(page, "second")
    assert region(page, "second").count() == 0


def test_a_list_that_cannot_be_read_is_not_live(page, site):
    visit(page, "rejected")
    expect(page.get_by_text("Nothing has been rejected")).to_be_visible()
    page.route("**/v1/rejected?*", lambda route: route.abort())
    set_hidden(page, False)
    expect(page.get_by_role("banner")).to_contain_text("Not updating")


def test_an_action_on_many_marks_its_rows_and_holds_back_one_that_overlaps(page, site):
    kill(site, "swept", numbered(30, "Timeout after 12 s"))
    kill(site, "swept", {"spared": "KeyError"})
    visit(page, "dead", account="swept")
    letters, groups = region(page, "swept"), region(page, "By error")
    with site.lagging():
        click(row(groups, "Timeout"), "Discard all")
        confirm(page, "Discard")
        expect(row(letters, "Discard requested")).to_have_count(25)
        expect(page.get_by_role("button", name="Redrive all 31")).to_be_disabled()
        expect(row(groups, "KeyError").get_by_role("button", name="Redrive all")).to_be_enabled()
        click(page, "Next")
        expect(row(letters, "Discard requested")).to_have_count(5)
        expect(page.get_by_role("button", name="Redrive these 1")).to_be_enabled()

        # A new tab, or another operator, does not know of the request.
        expect(page.get_by_text("Waiting for a processor")).to_be_visible()
        page.reload()
        click(page, "Redrive all 31")
        expect(page.get_by_role("dialog")).to_contain_text("It may take fewer")
    assert counts(site, "swept") == (0, 1)


def test_a_double_click_on_go_back_presses_nothing_beneath_it(page, site):
    kill(site, "beneath", numbered(2))
    visit(page, "dead", account="beneath")
    redrive = row(page, "i000").get_by_role("button", name="Redrive")
    click(row(page, "i001"), "Discard")
    back = page.get_by_role("button", name="Go back")
    over, under = back.bounding_box(), redrive.bounding_box()
    shift = f"{under['x'] - over['x']}px {under['y'] - over['y']}px"
    page.get_by_role("dialog").evaluate("(dialog, by) => dialog.style.translate = by", shift)
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.mouse.dblclick(under["x"] + 10, under["y"] + 10)
    expect(page.get_by_role("dialog")).to_have_count(0)
    page.evaluate("fetch('healthz').then(reply => reply.ok)")
    assert [url for url in asked if "/v1/items" in url or "/v1/events" in url] == []
    assert counts(site, "beneath") == (0, 2)


def test_a_dialog_says_that_closing_it_does_not_stop_its_request(page, site):
    kill(site, "hasty", numbered(1))
    held = []
    page.route("**/v1/events", lambda route: held.append(route))
    visit(page, "dead", account="hasty")
    click(row(page, "i000"), "Discard")
    with page.expect_request("**/v1/events"):
        confirm(page, "Discard")
    expect(page.get_by_role("dialog")).to_contain_text("closing this does not stop it")
    expect(page.get_by_role("button", name="Go back")).to_have_count(0)
    page.keyboard.press("Escape")
    expect(page.locator("#toasts")).to_contain_text("Not stopped")
    held[0].continue_()
    expect(page.locator("#toasts")).to_contain_text("Discard requested")


def test_back_closes_a_dialog(page, site):
    site.enqueue("leaving", "f", "1")
    visit(page, "accounts", search="leaving")
    click(page, "leaving", "link")
    click(page, "Weight and limits")
    page.go_back()
    expect(page.get_by_role("dialog")).to_have_count(0)


def test_saving_does_not_bring_back_an_account_that_was_erased_meanwhile(page, site):
    site.enqueue("gone", "f", "1")
    visit(page, "account", account="gone")
    click(page, "Weight and limits")
    page.get_by_role("spinbutton", name="Weight").fill("2")
    publish(site.other, {"type": "erase", "account": "gone"})
    until(lambda: site.get("/v1/erasure", account="gone").json()["finished"])
    click(page, "Save")
    expect(page.get_by_role("dialog")).to_contain_text("the account has been erased")
    site.applied()
    assert site.get("/v1/account", account="gone").status == 404


def test_nor_does_an_action_behind_an_erase_that_is_still_in_the_log(page, site):
    site.enqueue("going", "f", "1")
    visit(page, "account", account="going")
    with site.lagging():
        click(page, "Erase")
        page.get_by_role("dialog").get_by_role("textbox").fill("going")
        confirm(page, "Erase")
        click(page, "going", "link")
        click(page, "Pause account")
        expect(page.locator("#toasts")).to_contain_text("the account has been erased")
    until(lambda: site.get("/v1/account", account="going").status == 404)


@pytest.mark.parametrize("stop", ["paused", "no executor"])
def test_a_backlog_that_has_stopped_has_no_time_to_drain(page, site, stop):
    account = f"stopped-{stop[0]}"
    publish(site, *[{"account": account, "function": account}] * 20)
    site.applied()
    visit(page, "account", account=account)
    tiles = page.locator(".tiles")
    expect(tiles).to_contain_text("Queued20")
    for lease in site.lease(account, max=10):
        settle(site, lease, "complete")
    if stop == "paused":
        publish(site, {"type": "configure", "account": account, "paused": True})
    expect(tiles).to_contain_text(f"Drains in{stop}")
    expect(row(region(page, "Functions"), account)).to_contain_text(stop)

    status = site.get("/v1/status").json() | {"drain_seconds": 30}
    status["shards"] = [each | {"drain_seconds": 30} for each in status["shards"]]
    page.route("**/v1/status", lambda route: route.fulfill(json=status))
    page.goto("/")
    expect(tiles).to_contain_text(re.compile("Drains in(paused|no executor)"))
    shard = site.get("/v1/account", account=account).json()["shard"]
    expect(row(region(page, "Database free"), shard)).to_contain_text(
        re.compile("paused|no executor")
    )


def test_a_list_of_items_keeps_up(page, site):
    site.enqueue("lively", "f", "one")
    visit(page, "item", account="lively")
    expect(cells(region(page, "Items"))).to_have_text(["one"])
    site.other.enqueue("lively", "f", "two")
    expect(cells(region(page, "Items"))).to_have_text(["two", "one"])


def test_an_account_with_no_rival_has_no_fair_mark(page):
    visit(page, "moves")
    shares = page.evaluate(
        """async () => {
            const { addShares } = await import("/static/shares.js");
            const alone = (s) => [{ account: "a", weight: 1, executor_time: s, oldest_wait: 9 }];
            const later = alone(2);
            addShares(alone(1), 0);
            addShares(later, 1000);
            return later.map((row) => [row.share, row.fair]);
        }"""
    )
    assert shares == [[1, None]]


def test_a_confirmation_names_its_environment_and_function(page, site):
    scope = {"account": "named", "env": "staging", "function": "resize"}
    publish(site, scope | {"id": "dies"}, scope | {"type": "schedule", "id": "s", "every": 9e5})
    settle(site, *site.lease("resize"), "fail", error="boom", fatal=True)
    publish(site, scope | {"id": "waits", "key": "k"})
    site.applied()
    for name, query, button in [
        ("function", scope, "Purge"),
        ("key", scope | {"key": "k"}, "Purge"),
        ("key", scope | {"key": "k"}, "Weight and limits"),
        ("item", scope | {"id": "waits"}, "Cancel item"),
        ("schedules", scope, "Remove"),
        ("dead", scope, "Discard all 1"),
        ("dead", {"account": "named"}, "Discard"),
    ]:
        visit(page, name, **query)
        click(page, button)
        for text in scope.values():
            expect(page.get_by_role("dialog")).to_contain_text(text)
        page.keyboard.press("Escape")


def test_a_chart_has_clock_times_values_totals_and_the_work_across_a_stop(page, site):
    end = datetime(2030, 1, 2, 12, 15, tzinfo=UTC)

    def point(ago, seconds, completed):
        at = end - timedelta(seconds=ago)
        times = {"at": at.isoformat(), "since": (at - timedelta(seconds=seconds)).isoformat()}
        return times | {"completed": completed, "applied": 0, "failed": 0, "queued": 0}

    points = [point(850, 10, 35), point(450, 400, 1), point(440, 10, 0)]
    totals = {"applied": 0, "completed": 750, "failed": 0}
    history = {"at": end.isoformat(), "step": 10, "points": points, "unreachable": []} | totals
    page.route("**/v1/history?*", lambda route: route.fulfill(json=history))
    page.goto("/")
    chart = region(page, "Completion rate")
    expect(chart).to_contain_text("750 in all")
    expect(chart.locator(".axis span")).to_have_text(
        [re.compile(rf"\d:{minute}") for minute in ("00", "07", "15")]
    )
    expect(chart.locator(".series-0 .mean")).to_have_attribute("d", re.compile("M5.56,.*H50.00"))
    chart.locator(".plot").hover(position={"x": 20, "y": 40})
    expect(chart).to_contain_text(re.compile(r"At \d+:00:50.*Completed35/s"))
    chart.locator(".plot").press("ArrowRight")
    expect(chart).to_contain_text(re.compile(r"At \d+:07:30.*Completed1/s"))
