"""Each page leads on to what it counts: executors, groups, defaults, search and usage."""

import re

from playwright.sync_api import expect

from fairlane.dequeue.scheduler import arrivals
from tests.support.browser import tab
from tests.support.dashboard import (
    cells,
    click,
    confirm,
    kill,
    publish,
    region,
    row,
    settle,
    visit,
)
from tests.support.running_service import serving, until

MARKUP = "<img src=x onerror=alert(1)>&a=b#c"


def search(page, **boxes):
    visit(page, "search")
    for label, text in boxes.items():
        page.get_by_label(label, exact=True).fill(text)
    page.keyboard.press("Enter")


def test_an_executor_lists_what_it_holds_and_a_cancel_that_it_ignores_is_forced(page, site):
    publish(site, {"type": "configure", "account": "hung", "concurrency": 2})
    for id in ("older", "newer"):
        site.enqueue("hung", "hang", id)
        site.other.lease("hang", executor=MARKUP, ttl=600)
    site.enqueue("hung", "hang", "next")
    visit(page, "executors")
    click(page, MARKUP, "link")
    expect(cells(page)).to_have_text(["older", "newer"])
    expect(row(page, "older")).to_contain_text(re.compile("(ago|now)hunghang"))
    click(row(page, "older"), "Cancel item")
    confirm(page, "Cancel item")
    click(page, "older", "link")
    expect(region(page, "Explanation")).to_contain_text("Being cancelled")
    expect(page.get_by_role("button", name="Force cancel")).to_be_visible()
    click(region(page, "Details"), MARKUP, "link")
    click(row(page, "older"), "Force cancel")
    confirm(page, "Force cancel")
    expect(cells(page)).to_have_text(["newer"])
    assert [lease["id"] for lease in site.lease("hang")] == ["next"]


def members(account, size, count):
    places = ({"id": "batch", "size": size, "index": index} for index in range(count))
    return [{"account": account, "function": account, "group": place} for place in places]


def test_a_group_lists_its_members_its_then_and_only_its_own_dead(page, site):
    kill(site, "batcher", {"stranger": "boom"})
    then = {"account": "batcher", "function": "report", "id": MARKUP}
    publish(
        site, *members("batcher", 2, 2), then | {"group": {"id": "batch", "size": 2, "then": True}}
    )
    site.applied()
    (first,) = site.lease("batcher")
    settle(site, first, "fail", error="boom", fatal=True)
    visit(page, "group", account="batcher", id="batch")
    expect(cells(region(page, "Items"))).to_have_text([first["id"], re.compile("batch/")])
    expect(region(page, "Members")).to_contain_text(f"Thenreport / {MARKUP}")
    region(page, "Members").locator("a.alarming").click()
    expect(cells(region(page, "Items"))).to_have_text([first["id"]])

    settle(site, *site.lease("batcher"), "complete")
    settle(site, *site.lease("report"), "complete")
    page.reload()
    click(region(page, "Members"), MARKUP, "link")
    expect(region(page, "Explanation")).to_contain_text("Completed")


def test_a_half_published_group_says_so(page, site):
    publish(site, *members("halfway", 5, 2))
    site.applied()
    visit(page, "group", account="halfway", id="batch")
    expect(page.get_by_role("main")).to_contain_text("3 of its 5 members have not arrived")


def test_a_total_is_reached_from_an_item_that_it_holds_back_and_removed(page, site):
    default = {"type": "defaults", "tier": "free", "function": "shared"}
    publish(site, default | {"total_concurrency": 0, "max_attempts": 2, "keep_data": True})
    publish(site, {"type": "defaults", "function": "unrelated", "weight": 2})
    site.applied()
    site.enqueue("totalled", "shared", "1")
    visit(page, "item", account="totalled", function="shared", id="1")
    click(page, "See the total", "link")
    expect(cells(page)).to_have_text(["Function shared on tier free"])
    click(page, "Remove")
    confirm(page, "Remove")
    expect(page.get_by_text("No defaults")).to_be_visible()
    assert len(site.lease("shared")) == 1


def test_the_forms_of_defaults_say_what_a_total_needs(page, site):
    visit(page, "defaults")
    click(page, "Add a default")
    hint = page.get_by_text("needs both a tier and a function")
    expect(hint).to_be_visible()
    page.get_by_label("Function", exact=True).fill("f")
    click(page, "Continue")
    expect(page.get_by_role("button", name="Save")).to_be_visible()
    expect(hint).to_be_visible()


def test_an_id_with_its_account_and_function_is_found_in_any_environment(page, site):
    publish(site, {"account": "tester", "env": "staging", "function": "f", "id": "7"})
    site.applied()
    visit(page, "item", account="tester", function="f", id="7")
    expect(region(page, "Details")).to_contain_text("staging")
    search(page, Id="7", Account="tester", Function="f")
    expect(region(page, "Details")).to_contain_text("staging")


def test_a_search_narrows_pages_and_words_a_bad_time(page, site):
    tagged = {"function": "tagged", "tags": [MARKUP]}
    publish(site, *(tagged | {"account": "east", "id": f"e{n}"} for n in range(26)))
    publish(site, tagged | {"account": "west", "id": "w", "tier": "pro"})
    site.enqueue("east", "tagged", "plain")
    site.applied()
    search(page, Tag=MARKUP, Since="1h")
    expect(cells(page)).to_have_count(25)
    click(page, "Next")
    expect(cells(page)).to_have_count(2)
    search(page, Account="west")
    expect(cells(page)).to_have_text(["w"])
    page.get_by_label("State").select_option("dead")
    expect(page.get_by_text("No such item")).to_be_visible()
    page.go_back()
    page.locator("a.tag").click()
    expect(page.get_by_label("Tag", exact=True)).to_have_value(MARKUP)
    search(page, Since="yesterday")
    expect(page.get_by_role("alert")).to_contain_text("yesterday")
    expect(cells(page)).to_have_count(0)


def test_kept_data_is_shown_after_its_item_has_completed(page, site):
    publish(site, {"type": "configure", "account": "keeper", "function": "kept", "keep_data": True})
    site.enqueue("keeper", "kept", "1", data={"order": 7})
    settle(site, *site.lease("kept"), "complete")
    visit(page, "item", account="keeper", function="kept", id="1")
    expect(region(page, "Data")).to_contain_text('"order": 7')


def test_usage_is_added_up_sorted_and_marked_with_its_time(page, site):
    def run(function, id, outcome, held, **fields):
        site.enqueue(MARKUP, function, id)
        settle(site, *site.lease(function), outcome, held=held, **fields)

    run("cheap", "1", "complete", 0.001)
    run("dear", "1", "complete", 0.002)
    run("dear", "2", "fail", 0.002, error="boom", fatal=True)
    visit(page, "account", account=MARKUP)
    click(page, "Its usage", "link")
    page.get_by_label("First day").fill("2020-01-01")
    click(page, "Show")
    expect(page.locator("tbody tr")).to_have_text(["cheap1100.001", "dear2110.004"])
    expect(page.locator(".tiles")).to_have_text("Runs3Completed2Dead1Time held5 ms")
    expect(page.get_by_role("banner")).to_contain_text("As of")
    page.get_by_role("button", name="Seconds").click()
    expect(cells(page)).to_have_text(["dear", "cheap"])
    run("cheap", "2", "complete", 0.001)
    page.get_by_label("A row for each").select_option("account")
    click(page, "Show")
    expect(page.locator("tbody tr")).to_have_text([f"{MARKUP}4310.006"])
    page.get_by_label("Last day").fill("2019-12-31")
    click(page, "Show")
    expect(page.get_by_role("alert")).to_contain_text("The first day must not be after the last")


def test_an_account_that_is_set_aside_is_announced_on_every_page(browser, tmp_path, monkeypatch):
    def broken(state, created, admit=arrivals._admit):
        if any(each.name.account == MARKUP for each in created):
            raise RuntimeError("planted")
        admit(state, created)

    monkeypatch.setattr(arrivals, "_admit", broken)
    with serving(tmp_path) as site, tab(browser, site.url) as (page, _):
        site.enqueue(MARKUP, "f", "a")
        until(lambda: site.item(MARKUP, "f", "a").get("reason") == "set_aside")
        visit(page, "moves")
        expect(page.get_by_role("alert")).to_contain_text("1 account set aside")
        expect(page.get_by_role("banner")).to_contain_text("Degraded")
        click(page.get_by_role("alert"), MARKUP, "link")
        expect(page.get_by_role("heading", level=1)).to_contain_text(MARKUP)
