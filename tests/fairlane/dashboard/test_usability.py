"""The address, forms, narrow screens and the `read` token."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import tab
from tests.support.dashboard import click, publish, region, settle, visit
from tests.support.running_service import serving, until

GO = "hash => new Promise(done => { onhashchange = () => done(); location.hash = hash; })"


def test_the_page_filter_and_sort_are_in_the_address_and_come_back(page, site):
    names = [f"{'Club' if n % 2 else 'club'}-{n:02}" for n in range(30)]
    publish(site, *({"account": name, "function": "f"} for name in names))
    until(lambda: site.get("/v1/accounts", search="club").json()["total"] == 30)
    listed = page.locator("tbody td:first-child")
    visit(page, "accounts")
    page.get_by_role("searchbox").fill(" club ")
    page.get_by_role("button", name="Account").click()
    expect(listed).to_have_text(names[:25])
    page.get_by_role("button", name="Account").click()
    expect(listed).to_have_text(names[:4:-1])
    click(page, "Next")
    expect(listed).to_have_text(names[4::-1])
    click(page, names[0], "link")
    expect(page.get_by_role("heading", level=1)).to_contain_text(names[0])
    page.go_back()
    expect(listed).to_have_text(names[4::-1])
    page.reload()
    click(page, "Previous")
    expect(listed).to_have_text(names[:4:-1])


@pytest.mark.parametrize(
    ("box", "value", "blamed", "complaint"),
    [
        ("Weight", "0", "Weight", "give at least 0.001"),
        ("Burst", "5", "Throttle (starts)", "fill this in too"),
    ],
)
def test_a_form_words_its_errors_and_gives_the_focus_back(
    page, site, box, value, blamed, complaint
):
    site.enqueue("fussy", "f", "1")
    visit(page, "account", account="fussy")
    click(page, "Weight and limits")
    page.get_by_role("spinbutton", name=box).fill(value)
    click(page, "Save")
    expect(page.get_by_role("dialog")).to_contain_text(f"{blamed}: {complaint}")
    expect(page.get_by_role("spinbutton", name=blamed)).to_be_focused()
    click(page, "Go back")
    expect(page.get_by_role("button", name="Weight and limits")).to_be_focused()


def test_the_focus_stays_near_a_button_that_its_action_removes(page, site):
    site.enqueue("focused", "f", "1")
    visit(page, "item", account="focused", function="f", id="1")
    click(page, "Cancel item")
    click(page.get_by_role("dialog"), "Cancel item")
    expect(region(page, "Explanation")).to_contain_text("Cancelled")
    expect(region(page, "Explanation").locator(":focus")).to_have_count(1)


def test_rows_fit_a_phone_and_a_long_id_keeps_its_end(page, site):
    id = "x" * 200 + "-ends-in-7"
    site.enqueue("narrow", "thin", id)
    settle(site, *site.lease("thin"), "fail", error="E" * 300, fatal=True)
    page.set_viewport_size({"width": 380, "height": 2000})
    for name in ("accounts", "account", "dead"):
        visit(page, name, account="narrow")
        expect(page.locator("tbody tr").first).to_be_visible()
        right = "cells => Math.max(...cells.map(cell => cell.getBoundingClientRect().right))"
        assert page.locator("td, td *").evaluate_all(right) <= 380, name
        assert page.evaluate("document.documentElement.scrollWidth") <= 380, name
    expect(page.get_by_role("link", name=id).get_by_text("-ends-in-7")).to_be_in_viewport(ratio=1)


def test_a_read_token_sees_every_page_and_is_offered_no_action(browser, tmp_path):
    tokens = {"admin": ["secret-admin"], "read": ["secret-read"]}
    admin = {"Authorization": "Bearer secret-admin"}
    with serving(tmp_path, server={"tokens": tokens}) as site, tab(browser, site.url) as (page, _):
        events = [{"account": "acme", "function": "f", "id": id} for id in "12"]
        site.post("/v1/events", {"events": events}, admin)
        (lease,) = site.post("/v1/leases", {"executor": "e", "wait": 10}, admin).json()["leases"]
        result = {"token": lease["token"], "outcome": "fail", "error": "boom", "fatal": True}
        site.post("/v1/results", {"results": [result]}, admin)
        page.goto("/#/")
        page.get_by_label("Token").fill(" secret-read ")
        page.keyboard.press("Enter")
        expect(page.get_by_text("Read-only")).to_be_visible()
        tabs = page.get_by_role("navigation", name="Pages").get_by_role("link").all()
        addresses = [each.get_attribute("href") for each in tabs]
        addresses += ["#/account?account=acme", "#/function?account=acme&function=f"]
        addresses += [f"#/item?account=acme&function=f&id={id}" for id in "12"]
        harmless = r"Forget token|Inspect|Filter|Find|Search|Previous|Next|Show"
        for address in addresses:
            if page.evaluate("location.hash") != address:
                page.evaluate(GO, address)
            expect(page.locator(".page")).to_be_attached()
            buttons = page.locator("button:not(.sort, [aria-pressed])").all_inner_texts()
            assert [text for text in buttons if not re.match(harmless, text)] == [], address
