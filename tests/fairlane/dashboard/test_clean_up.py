"""Purging and erasing, each confirmed by the account's name."""

from playwright.sync_api import expect

from tests.support.dashboard import click, visit
from tests.support.running_service import until

NAME = "<b>leaver</b> & co"


def confirm(page, verb, typed):
    dialog = page.get_by_role("dialog")
    dialog.get_by_role("textbox").fill(typed)
    click(dialog, verb)
    return dialog


def test_a_function_is_purged_and_then_its_account_is_erased(page, site):
    for function in "fg":
        site.enqueue(NAME, function, "1")
    visit(page, "function", account=NAME, env="default", function="f")
    click(page, "Purge")
    expect(confirm(page, "Purge", "f")).to_contain_text("not the name that is shown")
    site.applied()
    assert site.item(NAME, "f", "1")["state"] == "queued"
    expect(confirm(page, "Purge", NAME)).to_have_count(0)
    until(lambda: site.item(NAME, "f", "1")["state"] == "cancelled")
    assert site.item(NAME, "g", "1")["state"] == "queued"

    visit(page, "account", account=NAME)
    click(page, "Erase")
    expect(confirm(page, "Erase", "")).to_contain_text("not the name that is shown")
    confirm(page, "Erase", NAME)
    expect(page.get_by_role("heading", level=1)).to_have_text("Accounts")
    until(lambda: site.get("/v1/erasure", account=NAME).json()["finished"])
    assert site.get("/v1/account", account=NAME).status == 404
