"""Finding an item, and reading all that is known of it."""

from playwright.sync_api import expect

from tests.support.dashboard import click, publish, region, settle, visit

MARKUP = "<img src=x onerror=alert(1)>"


def find(page, **boxes):
    visit(page, "item")
    for label, text in boxes.items():
        page.get_by_label(label, exact=True).fill(text)
    page.keyboard.press("Enter")


def test_a_pasted_id_leads_to_its_data_and_to_the_item_that_blocks_it(page, site):
    publish(site, {"type": "configure", "account": "queue", "function": "line", "ordered": True})
    site.enqueue("queue", "line", "first", key="k")
    site.enqueue("queue", "line", "second", key="k", data={"note": MARKUP})
    settle(site, *site.lease("line"), "fail", error=MARKUP, delay=600)
    find(page, Id="  second ")
    expect(region(page, "Data")).to_contain_text(f'"note": "{MARKUP}"')
    click(region(page, "Explanation"), "first", "link")
    expect(region(page, "History").locator("tbody tr")).to_contain_text(["Failedtest"])
    expect(region(page, "History")).to_contain_text(MARKUP)
    page.go_back()
    expect(region(page, "Explanation")).to_contain_text("Behind an earlier item")


def test_an_id_that_several_have_is_narrowed_by_its_account(page, site):
    site.enqueue("north", "ship", "order-7")
    site.enqueue("south", "bill", "order-7", tier="pro")
    find(page, Id="order-7")
    expect(region(page, "Items").locator("tbody tr")).to_have_count(2)
    page.get_by_label("Account", exact=True).fill("south")
    page.keyboard.press("Enter")
    expect(region(page, "Details")).to_contain_text("bill")
    find(page, Id="order-8")
    expect(page.get_by_text("No such item")).to_be_visible()


def test_an_accounts_items_are_listed_by_state(page, site):
    site.enqueue("lister", "listed", "done")
    settle(site, *site.lease("listed"), "complete")
    site.enqueue("lister", "listed", "waiting")
    visit(page, "account", account="lister")
    click(page, "List its items", "link")
    ids = region(page, "Items").locator("tbody td:first-child")
    expect(ids).to_have_text(["waiting", "done"])
    page.get_by_label("State").select_option("completed")
    expect(ids).to_have_text(["done"])
