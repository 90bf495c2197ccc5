"""An action applies to what the operator saw, or is refused. A second one uses `site.other`."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.dashboard import (
    click,
    confirm,
    counts,
    kill,
    numbered,
    publish,
    region,
    row,
    settle,
    visit,
)
from tests.support.running_service import until


def redrive(account, id):
    return {"type": "redrive", "account": account, "function": account, "id": id}


@pytest.mark.parametrize("which", ["these 25", "all 26"])
def test_a_discard_is_refused_if_one_of_its_letters_has_been_redriven(page, site, which):
    account = f"contested-{which[:3]}"
    kill(site, account, numbered(26))
    visit(page, "dead", account=account)
    click(page, f"Discard {which}")
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text(f"{which[-2:]} of account {account}")
    publish(site.other, redrive(account, "i003"))
    until(lambda: counts(site, account) == (1, 25))
    confirm(page, "Discard")
    expect(dialog).to_contain_text(re.compile("i003 has been redriven|were 26, and are now 25"))
    site.applied()
    assert counts(site, account) == (1, 25)


def test_a_discard_spares_a_letter_whose_redrive_is_still_in_the_log(page, site):
    kill(site, "lagged", numbered(3))
    visit(page, "dead", account="lagged")
    with site.lagging():
        place = row(page, "i001").bounding_box()
        click(row(page, "i001"), "Redrive")
        expect(row(page, "i001")).to_contain_text("Redrive requested")
        expect(page.get_by_text("Waiting for a processor")).to_be_visible()
        assert row(page, "i001").bounding_box() == place
        click(page, "Discard all 3")
        confirm(page, "Discard")
        expect(page.get_by_role("dialog")).to_have_count(0)
    assert counts(site, "lagged") == (1, 0)
    assert [lease["id"] for lease in site.other.lease("lagged")] == ["i001"]


def test_rows_stay_in_place_so_that_a_second_click_redrives_nothing_else(page, site):
    kill(site, "twice", numbered(4))
    visit(page, "dead", account="twice")
    first = row(page, "i000").get_by_role("button", name="Redrive")
    first.click()
    expect(row(page, "i000")).to_contain_text("Redriven")
    expect(first).to_be_focused()
    assert first.evaluate("button => button.matches(':hover')")
    page.mouse.down()
    page.mouse.up()
    click(page, "Update the list")
    expect(row(page, "i000")).to_have_count(0)
    site.applied()
    assert counts(site, "twice") == (1, 3)


def test_a_second_click_on_one_spot_is_ignored_whatever_has_slid_under_it(page, site):
    kill(site, "slid", numbered(3))
    visit(page, "dead", account="slid")
    buttons = page.get_by_role("button", name="Redrive", exact=True)
    expect(buttons).to_have_count(3)
    buttons.evaluate_all(
        """buttons => [9, 10, 60].forEach((clientY, index) =>
            buttons[index].dispatchEvent(new MouseEvent("click", { detail: 1, clientY })))"""
    )
    expect(page.locator("td b")).to_have_text(["Redriven"] * 2)
    assert site.item("slid", "slid", "i001")["state"] == "dead"


def test_redriving_the_last_page_leads_to_the_letters_that_are_left(page, site):
    kill(site, "paged", numbered(27))
    visit(page, "dead", account="paged")
    click(page, "Next")
    click(page, "Redrive these 2")
    confirm(page, "Redrive")
    expect(page.get_by_text("Page 1 · 25 in all")).to_be_visible()
    assert "after" not in page.url


def test_a_redrive_that_gets_no_answer_is_not_called_failed(page, site):
    kill(site, "unanswered", numbered(1))
    page.route("**/v1/events", lambda route: (route.fetch(), route.abort("timedout")))
    visit(page, "dead", account="unanswered")
    click(row(page, "i000"), "Redrive")
    expect(page.locator("#toasts")).to_contain_text("Not confirmedIt may still take effect")
    until(lambda: counts(site, "unanswered") == (1, 0))


def test_one_action_takes_all_with_an_error_and_none_that_died_since(page, site):
    slow = {f"slow{n}": f"Timeout: order {n} took too long" for n in range(60)}
    kill(site, "grouped", slow | {"odd": "<b>KeyError</b>"})
    kill(site, "bystander", {"slow": "Timeout: order 7 took too long"})
    visit(page, "dead")
    group = row(region(page, "By error"), "Timeout: order # took too long")
    expect(group).to_contain_text("61grouped and 1 more")
    page.get_by_label("Account", exact=True).fill(" grouped ")
    page.keyboard.press("Enter")
    expect(region(page, "By error").locator("tbody td:first-child")).to_have_text(
        ["Timeout: order # took too long", "<b>KeyError</b>"]
    )
    click(page, "<b>KeyError</b>", "link")
    expect(page.get_by_text("Page 1 · 1 in all")).to_be_visible()
    expect(region(page, "grouped / <b>KeyError</b>").locator("tbody tr")).to_have_count(1)
    click(group, "Redrive all")
    kill(site.other, "grouped", {"late": "Timeout: order 99 took too long"})
    confirm(page, "Redrive")
    until(lambda: counts(site, "grouped") == (60, 2))
    assert counts(site, "bystander") == (0, 1)


def test_a_cancel_is_refused_if_its_item_has_died_meanwhile(page, site):
    site.enqueue("fading", "fading", "1")
    visit(page, "item", account="fading", function="fading", id="1")
    click(page, "Cancel item")
    settle(site.other, *site.other.lease("fading"), "fail", error="boom", fatal=True)
    confirm(page, "Cancel item")
    expect(page.get_by_role("dialog")).to_contain_text("has gone from queued to dead")
    assert counts(site, "fading") == (0, 1)


def move(account, to):
    return {"type": "move", "account": account, "to": to}


def outcomes(site, account):
    found = site.get("/v1/account", account=account).json()
    return [(each["to"], each["outcome"], each["force"]) for each in found["recent_moves"]][::-1]


def test_moves_that_nobody_watched_are_listed_with_their_outcomes(page, site):
    site.enqueue("fickle", "f", "1")
    home = site.get("/v1/account", account="fickle").json()["shard"]
    with site.lagging():
        publish(site, move("fickle", "pro-0"), move("fickle", home))
        publish(site, move("fickle", "pro-0"), move("fickle", "pro-1"))
    until(lambda: len(outcomes(site, "fickle")) == 3)
    for address in (f"{site.other.url}/#/moves", "/#/account?account=fickle"):
        page.goto(address)
        expect(row(region(page, "Recent moves"), "fickle").locator(".badge")).to_have_text(
            ["Completed", "Replaced", "Called off"]
        )
