"""The dashboard, driven in Chromium against a running embedded system."""

import re
from contextlib import closing

import pytest
from playwright.sync_api import expect

from fairlane.ingest.log import open_log
from fairlane.ingest.log.seam import Entry
from fairlane.runtime.config import load_config
from fairlane.schemas.routes import Topic
from tests.support.browser import chromium, tab
from tests.support.dashboard import click, publish, region, set_hidden, settle, visit
from tests.support.rig import copying_stalled
from tests.support.running_service import serving, until

SCRIPT = "<script>alert(1)</script>"
ODD = "../a b&c=d#e?%2F+é"


# Not for the session: while Playwright is open, this thread cannot run an event loop of its own.
@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture(scope="module")
def site(browser, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("dashboard")) as site:
        yield site


@pytest.fixture(scope="module")
def shared_tab(browser, site):
    with tab(browser, site.url) as opened:
        yield opened


@pytest.fixture
def page(shared_tab):
    page, problems = shared_tab
    problems.clear()
    yield page
    assert problems == []


def test_a_blocked_item_is_found_from_the_overview_and_names_stay_text(page, site):
    limit = {"type": "configure", "account": SCRIPT, "function": ODD, "key_concurrency": 1}
    publish(site, limit)
    site.enqueue(SCRIPT, ODD, "holder", key=SCRIPT)
    site.lease(ODD, executor=SCRIPT, ttl=600)
    site.enqueue(SCRIPT, ODD, ODD + "!", key=SCRIPT)

    page.goto("/")
    waits = region(page, "Longest waits")
    expect(waits).to_contain_text("Key at its limit")
    click(waits, SCRIPT, "link")
    expect(page.get_by_role("heading", level=1)).to_contain_text(SCRIPT)
    click(region(page, "Functions"), ODD, "link")
    click(region(page, "Keys"), SCRIPT, "link")
    expect(page.get_by_role("button", name="Pause key")).to_be_visible()
    click(region(page, "Waiting"), ODD + "!", "link")
    expect(region(page, "Explanation")).to_contain_text(
        f"concurrency limit of 1; holder on executor {SCRIPT} holds a slot"
    )
    expect(region(page, "Holding the slots")).to_contain_text("holder")
    assert page.locator("body script").count() == 0


def test_an_item_is_looked_up_resumed_and_cancelled(page, site):
    publish(site, {"type": "configure", "account": "sleepy", "env": "default", "paused": True})
    site.enqueue("sleepy", "nap", "1")
    visit(page, "search")
    for label, text in {"Account": "sleepy", "Function": "nap", "Id": "1"}.items():
        page.get_by_label(label, exact=True).fill(text)
    page.keyboard.press("Enter")
    explanation = region(page, "Explanation")
    expect(explanation).to_contain_text("Environment paused")
    click(page, "Resume environment")
    expect(explanation).to_contain_text("No executor")
    click(page, "Cancel item")
    click(page.get_by_role("dialog"), "Cancel item")
    expect(explanation).to_contain_text("Cancelled")


def test_dead_letters_are_redriven_and_discarded(page, site):
    for id in ("again", "never"):
        site.enqueue("mortal", "doomed", id, data={"user": 2**63 + 1})
        settle(site, *site.lease("doomed"), "fail", error=SCRIPT, fatal=True)
    visit(page, "dead", account="mortal")
    again, never = (page.get_by_role("row").filter(has_text=id) for id in ("again", "never"))
    dialog = page.get_by_role("dialog")
    click(again, "Inspect")
    expect(dialog.locator("pre")).to_have_text([SCRIPT, '{ "user": 9223372036854775809 }'])
    click(dialog, "Close")
    click(never, "Discard")
    click(dialog, "Go back")
    click(again, "Redrive")
    expect(again).to_contain_text("Redriven")
    assert [lease["id"] for lease in site.lease("doomed")] == ["again"]
    assert site.item("mortal", "doomed", "never")["state"] == "dead"
    click(never, "Discard")
    click(dialog, "Discard")
    expect(page.get_by_text("No dead letters here")).to_be_visible()
    assert site.item("mortal", "doomed", "never")["state"] == "cancelled"


def test_a_move_is_started_and_watched(page, site):
    site.enqueue("nomad", "slow", "long-job")
    (lease,) = site.lease("slow", ttl=600)
    visit(page, "account", account="nomad")
    click(page, "Move")
    page.get_by_label("To shard").select_option("pro-1")
    with copying_stalled():
        click(page.get_by_role("dialog"), "Move")
        expect(page.get_by_role("dialog")).to_have_count(0)
        visit(page, "moves")
        move = region(page, "Move of nomad")
        expect(move.locator("[aria-current]")).to_have_text("Copying")
        site.post("/v1/events", {"events": [{"type": "move", "account": "nomad", "to": "pro-0"}]})
        expect(move).to_contain_text("A second move, to pro-0, waits for this one")
    expect(move).to_have_count(0)
    settle(site, lease, "complete")
    expect(region(page, "Recent moves")).to_contain_text("nomad")
    assert site.get("/v1/account", account="nomad").json()["shard"] == "pro-0"


def test_only_the_settings_that_were_edited_are_changed(page, site):
    def settings():
        return site.get("/v1/account", account="tuned").json().get("settings")

    configure = {"type": "configure", "account": "tuned"}
    publish(site, configure | {"concurrency": 5, "throttle": {"limit": 9, "period": 2}})
    until(settings)
    visit(page, "account", account="tuned")
    click(page, "Weight and limits")
    publish(site, configure | {"concurrency": 7})
    page.get_by_role("spinbutton", name="Weight").fill("2.5")
    page.get_by_role("spinbutton", name="Throttle (starts)").fill("")
    click(page, "Save")
    until(lambda: "weight" in settings())
    assert settings() == {"weight": 2.5, "concurrency": 7}


def test_the_accounts_page_goes_on_past_a_reply_that_has_only_a_cursor(page, site):
    found = {"type": "configure", "account": "needle", "weight": 2}
    assert site.post("/v1/events", {"events": [found]}).status == 202
    until(lambda: site.get("/v1/accounts", search="needle").json()["total"] == 1)
    last = site.get("/v1/accounts", search="needle").json() | {"total": None}
    first = last | {"accounts": [], "next": "more"}
    page.route(
        "**/v1/accounts?*", lambda x: x.fulfill(json=last if "=more" in x.request.url else first)
    )
    visit(page, "accounts", search="needle")
    expect(page.get_by_role("link", name="needle")).to_be_visible()
    page.unroute("**/v1/accounts?*")


def test_accounts_are_paged_and_searched_and_typing_survives_a_refresh(page, site):
    publish(site, *({"account": f"crowd-{n:02}", "function": "f"} for n in range(30)))
    until(lambda: site.get("/v1/accounts", search="crowd").json()["total"] == 30)
    visit(page, "accounts", search="crowd", order="name")
    click(page, "Next")
    expect(page.get_by_text(re.compile("26.30 of 30"))).to_be_visible()
    page.get_by_role("searchbox").fill("crowd-1")
    expect(page.locator("tbody tr")).to_have_count(10)
    site.enqueue("crowd-1-late", "f", "1")
    set_hidden(page, False)
    expect(page.locator("tbody tr")).to_have_count(11)
    page.keyboard.type("7")
    expect(page.locator("tbody td:first-child")).to_have_text(["crowd-17"])


def test_shares_are_worked_out_from_two_readings(page):
    visit(page, "moves")
    shares = page.evaluate(
        """async () => {
            const { addShares } = await import("/static/shares.js");
            const accounts = (scale) => [
                { account: "heavy", weight: 3, executor_time: 4 * scale, oldest_wait: 9 },
                { account: "light", weight: 1, executor_time: 4 * scale, oldest_wait: 9 },
                { account: "content", weight: 5, executor_time: 2 * scale, oldest_wait: null },
                { account: "paused", weight: 5, executor_time: 0, oldest_wait: 9, paused: true },
            ];
            const later = accounts(2e6);
            addShares(accounts(1e6), 0);
            addShares(later, 1000);
            return later.map((row) => [row.share, row.fair]);
        }"""
    )
    assert shares == [pytest.approx(x) for x in ([0.4, 0.6], [0.4, 0.2], [0.2, None], [None] * 2)]


def test_a_rejected_event_is_shown_as_text(page, site):
    with closing(open_log(load_config(site.config))) as log:
        log.append([Entry(Topic("free", "events"), "a", SCRIPT.encode())])
    until(lambda: site.get("/v1/rejected").json()["rejected"])
    visit(page, "rejected")
    expect(page.get_by_role("table")).to_contain_text(SCRIPT)


def test_a_database_that_is_down_is_announced_and_a_hidden_tab_asks_nothing(browser, site):
    status, asked = site.get("/v1/status").json(), []
    status["databases"][1] |= {"reachable": False, "ready": False, "error": "it timed out"}
    with tab(browser, site.url) as (page, problems):
        page.clock.install()
        page.route("**/v1/status", lambda route: route.fulfill(json=status))
        page.goto("/#/moves")
        expect(page.get_by_role("alert")).to_contain_text("Database pro is down")
        expect(page.get_by_text("No move is under way")).to_be_visible()
        set_hidden(page, True)
        page.on("request", lambda request: asked.append(request.url))
        page.clock.run_for(25_000)
        page.evaluate("fetch('healthz').then(reply => reply.ok)")
        assert asked == [f"{site.url}/healthz"]
        with page.expect_request("**/v1/moves"):
            set_hidden(page, False)
    assert problems == []


def test_actions_need_the_admin_role(browser, tmp_path):
    tokens = {"admin": ["secret-admin"], "publish": ["secret-publish"]}
    admin = {"Authorization": "Bearer secret-admin"}
    with (
        serving(tmp_path, server={"tokens": tokens}) as site,
        tab(browser, site.url) as (page, problems),
    ):

        def account():
            return site.get("/v1/account", admin, account="acme").json()

        def sign_in(token):
            page.get_by_label("Token").fill(token)
            page.keyboard.press("Enter")

        site.post("/v1/events", {"events": [{"account": "acme", "function": "f"}]}, admin)
        until(lambda: account().get("queued"))
        visit(page, "account", account="acme")
        sign_in("secret-publish")
        expect(page.get_by_role("alert")).to_contain_text("with the read or admin role")
        sign_in("secret-admin")
        click(page, "Weight and limits")
        page.get_by_role("spinbutton", name="Weight").fill("9")

        page.evaluate("sessionStorage.setItem('fairlane.token', 'secret-publish')")
        click(page, "Save")
        expect(page.get_by_role("dialog")).to_contain_text("needs a token with the admin role")
        click(page, "Go back")
        set_hidden(page, False)
        sign_in("secret-admin")
        click(page, "Pause account")
        until(lambda: account()["paused"])
        assert account()["settings"] == {"paused": True}
    assert all(re.search("status of 40[13]", problem) for problem in problems)


def test_an_accounts_schedules_are_listed_with_their_ticks_and_can_be_removed(page, site):
    event = {"type": "schedule", "account": "timely", "function": "digest"}
    publish(site, event | {"id": SCRIPT, "every": 1, "overlap": "skip"})
    publish(site, event | {"id": "yearly", "cron": "0 9 1 1 *", "timezone": "Europe/Oslo"})
    until(lambda: len(site.get("/v1/schedules", account="timely").json().get("schedules", ())) == 2)
    visit(page, "account", account="timely")
    rows = region(page, "Schedules").get_by_role("row")
    expect(rows.filter(has_text="yearly")).to_contain_text(re.compile("Europe/Oslo.*in \\d"))
    rows.filter(has_text=SCRIPT).locator("[data-label='Last tick'] a").click()
    expect(region(page, "Details")).to_contain_text(SCRIPT + "@")
    visit(page, "schedules", account="timely")
    click(rows.filter(has_text=SCRIPT), "Remove")
    click(page.get_by_role("dialog"), "Remove")
    expect(rows.filter(has_text=SCRIPT)).to_have_count(0)
    expect(rows.filter(has_text="yearly")).to_have_count(1)
