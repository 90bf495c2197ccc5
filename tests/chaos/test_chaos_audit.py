"""The chaos run's audit sees each breach, and does not blame a handler that has lost its lease."""

import pytest

from tests.chaos.audit import audit
from tests.chaos.history import Lease
from tests.chaos.load import ACCOUNTS, FORCED, TAIL, Sent
from tests.chaos.stalls import longest_stall
from tests.chaos.workflows import audit_workflows

STEADY = next(account for account in ACCOUNTS if account not in FORCED)


def lease(at, until, id="1", function="plain", account=STEADY, key=None, attempt=1, **changes):
    """Granted at `at` for 4 s, and completed at `until`."""
    fields = {"outcome": "complete", "ending_at": until, "accepted": True, "proven_until": until}
    fields |= {"granted_at": at, "expires_at": at + 4, "received_at": at + 0.01}
    return Lease(f"{id}@{at}", account, function, id, key, attempt, **fields | changes)


def cut(at, until, **changes):
    return lease(at, until, accepted=False, proven_until=0, **changes)


def breaches(leases, also=(), state="completed"):
    items = {*(each.item for each in leases), *also}
    sent = dict.fromkeys(items, Sent({"data": {"ending": "complete"}}, not_before=10))
    return list(audit(sent, items, leases, lambda _: state))


def several(count, function, key=None, account=STEADY):
    return [lease(10, 11, str(n), function, account, key) for n in range(count)]


@pytest.mark.parametrize(
    "leases",
    [
        [cut(10, 30), lease(15, 16)],
        [cut(10, 13, account=min(FORCED)), lease(11, 12, account=min(FORCED))],
        [lease(10, 11, outcome="fail", delay=1), lease(12, 13, attempt=2)],
        several(2, "limited") + several(2, "keyed", "a") + several(1, "ordered", "a"),
        several(20, "throttled", account=TAIL[0]) + several(2, "ordered", "a", TAIL[1]),
    ],
)
def test_what_is_allowed_passes(leases):
    assert breaches(leases) == []


@pytest.mark.parametrize(
    ("leases", "words"),
    [
        ([cut(10, 30), lease(13, 16)], "two live leases"),
        ([cut(10, 30, expires_at=20), lease(15, 16)], "two live leases"),
        ([lease(10, 11), cut(12, 13)], "leased again after it had ended"),
        ([lease(10, 11, outcome="release")], "was lost"),
        ([lease(9, 11)], "before it was due"),
        ([lease(10, 11, outcome="snooze", delay=2), lease(12, 13)], "before its delay"),
        ([cut(10, 11), lease(15, 16, attempt=2)], "an attempt"),
        (several(7, "plain"), "limit of 6"),
        (several(3, "plain", account=TAIL[1]), "limit of 2"),
        (several(2, "plain", account=TAIL[3]), "limit of 1"),
        (several(3, "limited"), "limit of 2"),
        (several(3, "keyed", "a"), "limit of 2"),
        (several(2, "ordered", "a"), "limit of 1"),
        ([lease(10 + n / 20, 10.02 + n / 20, str(n), "throttled") for n in range(11)], "throttle"),
    ],
)
def test_each_breach_is_seen(leases, words):
    (breach,) = breaches(leases)
    assert words in breach


def test_an_item_that_never_ran_or_whose_result_vanished_is_lost():
    (never,) = breaches([], also=[(STEADY, "plain", "1")])
    (vanished,) = breaches([cut(10, 11)], state="unknown")
    assert "was lost" in never
    assert "was lost" in vanished


def test_a_stall_counts_from_the_end_of_its_cause_or_from_a_later_publish():
    sent_at = {"before": 90, "after": 110}
    assert longest_stall(sent_at, {"before": 104, "after": 111}, healed_at=100) == ("before", 4)
    assert longest_stall(sent_at, {"before": 95, "after": 141}, healed_at=100) == ("after", 31)


def test_only_an_account_with_the_default_settings_may_run_out_of_expiries():
    assert breaches([cut(10, 11, account=TAIL[0])], state="expired") == []
    assert "was lost" in breaches([cut(10, 11)], state="expired")[0]


@pytest.mark.parametrize(
    ("later", "signals", "words"),
    [
        (["saw", 21, "1@20", "x"], ["first", "second"], None),
        (["ran", 21, "1@10", None], ["first", "second"], None),  # by a lease that it had lost
        (["saw", 21, "1@20", "y"], ["first", "second"], "more than one value"),
        (["ran", 21, "1@20", None], ["first", "second"], "ran again"),
        (["saw", 21, "1@20", "x"], ["first", "first"], "each signal"),
    ],
)
def test_a_workflows_breach_is_seen(later, signals, words):
    steps = {("1", "a"): [["ran", 10, "1@10", None], ["saw", 11, "1@10", "x"], later]}
    result = {"signals": signals, "children": [0, 1, 4]}
    found = audit_workflows(["run"], steps, [cut(10, 12), lease(20, 22)], lambda _: result)
    assert [words in each for each in found] == [True] * bool(words)
