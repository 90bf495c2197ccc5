"""An action by filter never widens because a script's variable was empty."""

import time
from datetime import UTC, datetime

import pytest

from fairlane import Admin, InvalidInput
from tests.support.running_service import serving, until


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("acting")) as site:
        for account in "ab":
            site.enqueue(account, "f", "1", tags=["t"])
        leases = []
        until(lambda: leases.extend(site.lease("f", max=2)) or len(leases) == 2)
        results = [{"token": x["token"], "outcome": "fail", "fatal": True} for x in leases]
        assert site.post("/v1/results", {"results": results}).status == 200
        yield site


@pytest.fixture
def published(monkeypatch):
    events = []
    monkeypatch.setattr(Admin, "_publish", lambda _, kind, fields: events.extend(fields))
    return events


@pytest.mark.parametrize("method", ["redrive", "discard", "cancel_matching"])
@pytest.mark.parametrize("account", [None, ""])
def test_a_missing_account_is_not_every_account(site, published, method, account):
    with Admin(site.config) as admin:
        act = getattr(admin, method)
        for rest in ((), ("f",), ("f", "1")):
            with pytest.raises(InvalidInput, match="account"):
                act(account, *rest, state="dead")
        assert published == []
        assert act(function="f", state="dead") == len(published) == 2


@pytest.mark.parametrize(
    "arguments",
    [
        (),
        ("",),
        ("--env", "default"),
        ("--error", "failed"),
        ("a", ""),
        ("a", "--function", ""),
        ("a", "f", "--function", "other"),
        ("a", "--all-accounts"),
    ],
)
def test_the_command_refuses_what_an_empty_variable_leaves(site, published, arguments):
    assert site.run("dead", "discard", *arguments, "--all").exit_code == 2
    assert published == []


@pytest.mark.parametrize("scope", [("--all-accounts",), ("--function", "f"), ("--tag", "t")])
def test_the_command_acts_on_all_accounts_when_it_is_asked_to(site, published, scope):
    assert site.report("dead", "discard", *scope, "--all") == {"published": 2}


def test_an_empty_list_is_not_all_states(site):
    with Admin(site.config) as admin:
        with pytest.raises(InvalidInput, match="state"):
            admin.search(state=[])
        with pytest.raises(InvalidInput, match="by"):
            admin.usage("1h", "0s", by=[])


@pytest.mark.parametrize("filters", [{"state": "running"}, {"executor": "e"}, {"since": "now"}])
def test_a_cancel_spares_the_items_that_take_the_freed_slots(site, monkeypatch, filters):
    [account] = filters
    for id in "123":
        site.enqueue(account, account, id)
        until(lambda id=id: site.item(account, account, id).get("state"))
    time.sleep(0.002)
    filters = {"since": datetime.now(UTC)} if account == "since" else filters
    [first], cancelled = site.lease(account, executor="e", ttl=600), []

    def start_another(_, kind, events):
        cancelled.extend(each["id"] for each in events)
        site.lease(account, executor="e", ttl=600, wait=0)

    monkeypatch.setattr(Admin, "_publish", start_another)
    with Admin(site.config) as admin:
        assert admin.cancel_matching(account, **filters) == 1
    assert cancelled == [first["id"]]
