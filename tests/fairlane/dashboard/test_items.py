"""Finding an item, and reading all that is known of it."""

from playwright.sync_api import expect

from tests.support.dashboard import click, publish, region, settle, visit

MARKUP = "<img src=x onerror=alert(1)>"


def find(page, **boxes):
    visit(page, "search")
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


def test_progress_and_a_result_are_shown_as_text(page, site):
    site.enqueue("maker", "export", "report")
    (lease,) = site.lease("export", ttl=600)
    settle(site, lease, "extend", ttl=600, progress={"row": 4000})
    visit(page, "item", account="maker", function="export", id="report")
    expect(region(page, "Progress")).to_contain_text('"row": 4000')
    settle(site.other, lease, "complete", result=MARKUP)
    expect(region(page, "Result")).to_contain_text(MARKUP)
    expect(region(page, "History")).to_contain_text("Completed")


def test_a_group_is_reached_from_a_member_or_its_id_and_is_cancelled(page, site):
    member = {"account": "importer", "function": "row"}
    places = [{"id": "import-7", "size": 3, "index": index} for index in range(3)]
    publish(site, *(member | {"id": f"r{x['index']}", "group": x} for x in places))
    settle(site, *site.lease("row"), "complete")
    visit(page, "item", **member, id="r2")
    expect(region(page, "Group")).to_contain_text("1 of 3 have ended")
    click(region(page, "Group"), "import-7", "link")
    expect(page.get_by_role("heading", level=1)).to_have_text("import-7Under way")
    find(page, Id="import-7", Account="importer")
    click(page, "Cancel group")
    click(page.get_by_role("dialog"), "Cancel group")
    expect(region(page, "Members")).to_contain_text("Pending0Completed1Dead0Cancelled2")
