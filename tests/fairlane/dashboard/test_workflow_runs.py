"""A workflow's run: its timeline, its family, and what an operator can do to it."""

import threading

import pytest
from playwright.sync_api import expect

from fairlane import Executor, Fatal
from tests.support.dashboard import cells, click, confirm, region, visit

MARKUP = "<img src=x onerror=alert(1)>"
BIG = 2**63 + 1


@pytest.fixture(scope="module")
def broken(site):
    """Runs the workflows. A step fails while its run's id is in this set."""
    executor, broken = Executor(site.config), set()

    def fetch(id):
        if id in broken:
            raise Fatal(MARKUP)
        return {"title": MARKUP + "\N{RIGHT-TO-LEFT OVERRIDE}"}

    @executor.function("page")
    def read_page(item):
        if item.data == "torn":
            raise Fatal("a torn page")
        return item.data * 100

    @executor.workflow("document", keep_result=True)
    async def document(run):
        await run.step(MARKUP, fetch, run.id)
        await run.map("read", "page", ["whole", "torn"], return_exceptions=True)
        await run.call("cover", "page", "ab")
        return await run.receive("approval", signal="approved", timeout=3600)

    thread = threading.Thread(target=executor.run)
    thread.start()
    yield broken
    executor.stop()
    thread.join()


def open_run(page, site, id):
    site.enqueue("writer", "document", id)
    visit(page, "item", account="writer", function="document", id=id)


def step(page, name):
    return region(page, "Timeline").get_by_role("listitem", name=name, exact=True)


def test_a_run_shows_its_steps_and_leads_to_its_children_and_back(page, site, broken):
    open_run(page, site, "shown")
    expect(region(page, "Explanation")).to_contain_text("Waiting for a signal")
    expect(region(page, "Timeline").locator("b")).to_have_text(
        [MARKUP, "read", "cover", "approval"]
    )
    expect(step(page, MARKUP).locator("pre")).to_have_text(f'{{"title":"{MARKUP}\\u202e"}}')
    expect(step(page, "approval")).to_contain_text("Waits for the signal approved. Times out in")
    expect(step(page, "read")).to_contain_text("a torn page")
    step(page, "cover").get_by_text("Its value").click()
    expect(step(page, "cover").get_by_text("ab" * 100)).to_be_visible()

    for name, link, state in [("cover", "Its child", "Completed"), ("read", "#1", "Dead letter")]:
        click(step(page, name), link, "link")
        expect(region(page, "Explanation")).to_contain_text(state)
        expect(region(page, "Details")).to_contain_text(f"Parentshown, step {name}")
        click(region(page, "Details"), "shown", "link")
    click(step(page, "read"), "2 children", "link")
    expect(cells(region(page, "Items"))).to_have_count(2)


def test_a_signal_is_sent_with_its_data_as_typed(page, site, broken):
    open_run(page, site, "signalled")
    expect(step(page, "approval")).to_contain_text("Waiting")
    click(page, "Send a signal")
    expect(page.get_by_label("Name", exact=True)).to_have_value("approved")
    page.get_by_label("Data (JSON)").fill("yes")
    confirm(page, "Send")
    expect(page.get_by_role("alert")).to_contain_text("Data (JSON): this is not JSON")
    page.get_by_label("Data (JSON)").fill(f'{{"by": {BIG}}}')
    confirm(page, "Send")
    expect(step(page, "approval")).to_contain_text(f'{{"by":{BIG}}}')
    expect(region(page, "Explanation")).to_contain_text("Completed")
    assert site.item("writer", "document", "signalled")["result"] == {"by": BIG}


def test_a_dead_run_is_redriven_and_then_cancelled(page, site, broken):
    broken.add("mended")
    open_run(page, site, "mended")
    expect(step(page, MARKUP).locator(".error")).to_contain_text(MARKUP)
    expect(region(page, "Explanation")).to_contain_text("Dead letter")
    broken.clear()
    click(page, "Redrive")
    expect(step(page, "approval")).to_contain_text("Waiting")
    click(page, "Cancel item")
    expect(page.get_by_role("dialog")).to_contain_text("Its children are cancelled too")
    confirm(page, "Cancel item")
    expect(region(page, "Explanation")).to_contain_text("Cancelled")
    expect(page.get_by_role("main")).not_to_contain_text("Waits for the signal")
    expect(page.get_by_role("button", name="Send a signal")).to_have_count(0)
