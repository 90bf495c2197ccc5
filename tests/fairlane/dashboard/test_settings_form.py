"""The form for weights and limits saves what it shows."""

import pytest
from playwright.sync_api import expect

from tests.support.dashboard import click, publish, visit

SLOW = {"limit": 10, "period": 60, "burst": 3}
BACKOFF = {"base": 30, "max": 600}


@pytest.fixture
def name(request, site):
    """Of an account, and of its function, which inherits limits."""
    name = request.node.name
    limits = {"throttle": SLOW, "key_throttle": SLOW, "backoff": BACKOFF, "concurrency": 4}
    publish(site, {"type": "defaults", "function": name} | limits)
    site.enqueue(name, name, "1", delay=3600)
    site.applied()
    return name


def box(page, name):
    return page.get_by_role("dialog").locator(f'[name="{name}"]')


def open_form(page, level, **scope):
    visit(page, level, **scope)
    page.reload()
    click(page, "Weight and limits")


def save(page, site, typed=()):
    """Return the event that the form publishes, once it has been applied."""
    for name, value in dict(typed).items():
        box(page, name).fill(value)
    with page.expect_response("**/v1/events") as reply:
        click(page, "Save")
    assert reply.value.ok
    site.applied()
    (event,) = reply.value.request.post_data_json["events"]
    scope = ("type", "account", "env", "function", "key", "tier")
    return {name: value for name, value in event.items() if name not in scope}


def test_the_parts_that_were_left_empty_are_saved_as_shown(page, site, name):
    open_form(page, "function", account=name, function=name)
    typed = {"throttle.limit": "20", "key_throttle.period": "5", "backoff.base": "45"}
    expected = {
        "throttle": SLOW | {"limit": 20},
        "key_throttle": SLOW | {"period": 5},
        "backoff": BACKOFF | {"base": 45},
    }
    assert save(page, site, typed) == expected
    (function,) = site.get("/v1/functions", account=name).json()["functions"]
    assert function["settings"] == expected

    open_form(page, "key", account=name, function=name, key="k")
    assert save(page, site, {"throttle.burst": "7"}) == {
        "throttle": {"limit": 10, "period": 5, "burst": 7}
    }

    open_form(page, "function", account=name, function=name)
    emptied = ("throttle.limit", "key_throttle.limit", "key_throttle.period", "key_throttle.burst")
    assert save(page, site, dict.fromkeys(emptied, "")) == {"throttle": SLOW, "key_throttle": None}


def test_an_account_keeps_the_period_of_its_tiers_throttle(page, site):
    publish(site, {"type": "defaults", "tier": "pro", "throttle": SLOW})
    site.enqueue("planned", "f", "1", tier="pro")
    site.applied()
    open_form(page, "account", account="planned")
    assert save(page, site, {"throttle.limit": "20"}) == {"throttle": SLOW | {"limit": 20}}


def test_a_tiers_default_for_a_function_starts_from_that_of_every_tier(page, site, name):
    visit(page, "defaults")
    expect(page.get_by_role("main")).to_contain_text(name)
    click(page, "Add a default")
    page.get_by_role("combobox").select_option("free")
    page.get_by_label("Function", exact=True).fill(name)
    click(page, "Continue")
    expect(box(page, "concurrency")).to_have_attribute("placeholder", "4")
    box(page, "concurrency.none").check()
    typed = {"throttle.limit": "20", "backoff.max": "90", "total_throttle.limit": "100"}
    assert save(page, site, typed) == {
        "throttle": SLOW | {"limit": 20},
        "backoff": BACKOFF | {"max": 90},
        "total_throttle": {"limit": 100, "period": 1, "burst": 1},
        "concurrency": "none",
    }


def test_a_limit_is_lifted_shown_as_lifted_and_brought_back(page, site, name):
    open_form(page, "function", account=name, function=name)
    box(page, "throttle.limit").fill("5")
    for limit in ("concurrency", "throttle", "key_throttle"):
        box(page, f"{limit}.none").check()
    expect(box(page, "throttle.limit")).to_have_value("")
    assert save(page, site) == dict.fromkeys(("concurrency", "throttle", "key_throttle"), "none")

    open_form(page, "function", account=name, function=name)
    expect(box(page, "throttle.none")).to_be_checked()
    for each, shown in {
        "concurrency": "no limit",
        "throttle.limit": "no limit",
        "throttle.period": "",
    }.items():
        expect(box(page, each)).to_be_disabled()
        expect(box(page, each)).to_have_attribute("placeholder", shown)
    box(page, "concurrency.none").uncheck()
    box(page, "throttle.none").uncheck()
    expect(box(page, "throttle.period")).to_have_attribute("placeholder", "60")
    assert save(page, site, {"throttle.limit": "2"}) == {
        "concurrency": None,
        "throttle": SLOW | {"limit": 2},
    }


def test_a_first_backoff_longer_than_the_longest_is_refused(page, site, name):
    open_form(page, "function", account=name, function=name)
    for typed, longest in (({"backoff.base": "601"}, 600), ({"backoff.max": "20"}, 20)):
        for each in ("backoff.base", "backoff.max"):
            box(page, each).fill(typed.get(each, ""))
        click(page, "Save")
        complaint = f"First backoff (seconds): give at most the longest backoff, {longest} seconds"
        expect(page.get_by_role("alert")).to_contain_text(complaint)
        expect(box(page, "backoff.base")).to_be_focused()
    assert save(page, site, {"backoff.base": "20"}) == {"backoff": {"base": 20, "max": 20}}
