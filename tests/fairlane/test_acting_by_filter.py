"""An action by filter never widens because a script's variable was empty."""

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
