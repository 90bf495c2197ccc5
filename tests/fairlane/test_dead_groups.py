"""Dead letters in groups by error, and actions on all of a group."""

import pytest

from fairlane import InvalidInput, Refused
from fairlane._operations import dead
from fairlane.schemas.failures import error_group
from tests.support.moving import MovingRig
from tests.support.running_service import serving


@pytest.mark.parametrize(
    ("error", "group"),
    [
        ("KeyError: user 42 at 10.0.0.7\nmore", "KeyError: user # at #"),
        ("no order ord_991 or 7c9e6679-7425-40de-944b-e07fc1f90ae7", "no order ord_# or #"),
        ("S3Error: HTTP 503 after 30s", "S3Error: HTTP 503 after #s"),
        ("HTTPError: 404 Client Error", "HTTPError: 404 Client Error"),
        (
            "lease expired (expiry 3): executor `web-a` froze",
            "lease expired (expiry #): executor # froze",
        ),
        (" \n", "failed"),
    ],
)
def test_errors_that_differ_only_in_ids_are_one_group(error, group):
    assert error_group(error) == group


def kill(rig, account, count, error, **fields):
    rig.advance(1)
    rig.enqueue(account, count=count, **fields)
    rig.settle(rig.lease(count), "fail", error=error, fatal=True)


@pytest.fixture
def rig():
    rig = MovingRig()
    kill(rig, "a", 3, "slow 1")
    kill(rig, "a", 2, "broken")
    kill(rig, "b", 2, "slow 2", tier="pro")
    return rig


def sizes(rig, **narrowed):
    return {each.error: each.by_account for each in rig.operations.dead_groups(**narrowed).groups}


def test_groups_span_databases_and_narrow_the_list(rig):
    assert sizes(rig) == {"slow #": {"a": 3, "b": 2}, "broken": {"a": 2}}
    assert sizes(rig, account="b") == {"slow #": {"b": 2}}
    found, after = [], ""
    while after is not None:
        page = rig.operations.dead(error="slow #", after=after, limit=2)
        found, after = found + [each.error for each in page.dead], page.next
    assert sorted(found) == ["slow 1"] * 3 + ["slow 2"] * 2


def test_an_action_takes_what_was_seen_even_after_a_move_and_only_once(rig):
    seen = rig.operations.dead_groups(error="slow #").matching.seen
    kill(rig, "a", 1, "slow 3")
    rig.move("pro", "a")
    assert rig.operations.discard_dead(seen).published == 5
    rig.pump()
    assert sizes(rig) == {"slow #": {"a": 1}, "broken": {"a": 2}}
    with pytest.raises(Refused, match="were 5, and are now 0"):
        rig.operations.discard_dead(seen)


def test_an_action_is_refused_while_some_of_its_letters_cannot_be_read(rig):
    seen = rig.operations.dead_groups().matching.seen
    rig.engines["pro"].down = True
    assert rig.operations.dead_groups().unreachable == ["pro"]
    with pytest.raises(Refused, match="database `pro` is needed"):
        rig.operations.redrive_dead(seen)
    with pytest.raises(InvalidInput, match="`seen`"):
        rig.operations.redrive_dead("nonsense")


def test_more_than_one_reading_covers_take_several_actions(rig, monkeypatch):
    monkeypatch.setattr(dead, "_MAX_READ", 3)
    assert not rig.operations.dead_groups().complete
    while matching := rig.operations.dead_groups().matching:
        assert rig.operations.redrive_dead(matching.seen).published == matching.count
        rig.pump()
    assert len(rig.drain()) == 7


def test_the_command_counts_by_error_and_acts_on_one_group(tmp_path):
    with serving(tmp_path) as site:
        for id, error in enumerate(["slow 1", "slow 2", "broken"]):
            site.enqueue("acme", "f", str(id))
            result = {"token": site.lease("f")[0]["token"], "outcome": "fail", "fatal": True}
            site.post("/v1/results", {"results": [result | {"error": error}]})
        *_, slow, broken, total = site.run("dead", "groups").stdout.splitlines()
        assert (slow.split()[0], broken.split()[-1]) == ("2", "broken")
        assert total == "3 dead letters in all."
        acted = site.report("dead", "redrive", "acme", "--all", "--error", "slow #")
        assert acted == {"published": 2}
