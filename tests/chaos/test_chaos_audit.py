"""The chaos run's audit sees each breach, and does not blame a handler that has lost its lease."""

from collections import Counter
from datetime import UTC, datetime
from random import Random
from types import SimpleNamespace

import pytest

from tests.chaos import scenes
from tests.chaos.audit import audit, audit_limits, grouped
from tests.chaos.history import Lease
from tests.chaos.load import ACCOUNTS, FORCED, TAIL, Sent
from tests.chaos.reports import audit_search, audit_usage
from tests.chaos.scene_audit import audit_scenes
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


def breaches(leases, also=(), state="completed", sent_at=None):
    """Each item is acknowledged 0.1 s after it is sent, which is at 10 unless `sent_at` says."""
    by_item = grouped(leases, lambda each: each.item)
    sent = {}
    for item in {*by_item, *also}:
        event = {"data": {"ending": "complete"}, "key": item in by_item and by_item[item][0].key}
        sent[item] = Sent(event, (sent_at or {}).get(item[2], 10))
    acknowledged = {item: each.at + 0.1 for item, each in sent.items()}
    return [*audit(sent, acknowledged, by_item, lambda _: state), *audit_limits(leases, Counter())]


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
        (several(2, "metered", account=TAIL[0]), "limit of 1"),
        ([lease(10, 11, "1", "metered", f"a{n}") for n in range(4)], "the total had 4"),
        ([lease(10 + n / 20, 10.02 + n / 20, "1", "metered", f"a{n}") for n in range(11)], "total"),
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


def test_order_is_judged_only_where_one_was_acknowledged_before_the_other_was_sent():
    leases = [lease(12, 13, "2", "ordered", key="a"), lease(14, 15, "1", "ordered", key="a")]
    assert breaches(leases, sent_at={"2": 10.05}) == []
    (breach,) = breaches(leases, sent_at={"2": 11})
    assert "out of order" in breach


def at(seconds):
    return datetime.fromtimestamp(seconds, UTC)


def ran(start, **changes):
    """A part that completed in one lease."""
    return {"leases": [(start, changes)]}


def ended(state, **fields):
    return {"state": state, "leases": [], **fields}


def tick(second):
    return f"1970-01-01T00:00:{second}Z"


SNOOZE, FAIL = {"outcome": "snooze", "delay": 1}, {"outcome": "fail"}
GONE = dict.fromkeys(("done", "running", "dropped"), ended(None))
# A way in which each scene may rightly go. Its calls are sent at 10, 10.1 and so on.
HONEST = {
    "debounce": {"dropped": ended("skipped"), "middle": ran(11), "last": ran(12)},
    "replace": {"dropped": ended("skipped"), "middle": ended("skipped"), "last": ran(12)},
    "skip": {"holder": ran(21), "newcomer": ended("skipped")},
    "deadline": {"brief": ended("skipped"), "short": ended("skipped"), "long": ran(12)},
    "priority": {"high": ran(11), "low": ran(12)},
    "group": {f"n{n}": ran(11) for n in range(6)}
    | {"then": ran(12) | {"progress": {"completed": 6, "dead": 0}}},
    "schedule": {tick(second): ran(second) for second in (11, 12, 13)},
    "pause": {"first": {"leases": [(13, SNOOZE), (16, {})]}, "second": ran(15)},
    "result": {"only": {"leases": [(11, FAIL), (12, {})], "progress": "s/only@11"}},
    "force": {"stuck": ended("cancelled"), "last": ran(12)},
    "purge": {"running": ran(11), "dropped": ended("cancelled"), "last": ran(12)},
    "erase": GONE | {f"n{n}": ran(11 + n) for n in range(4)},
}


def scene_breaches(kind, changes, result=("s/only@11", "s/only@12"), erased=True):
    scene, rng = scenes.Scene(kind, "s", STEADY), Random()
    rng.random = lambda: 0.55  # nothing fails, moves, or is cancelled by chance
    getattr(scenes, kind)(scenes.Stage(scene, lambda *_, **__: True, rng, lambda _: None))
    calls = sorted({cue.sent_at for cue in scene.cues.values()})
    for cue in scene.cues.values():
        cue.sent_at = 10 + calls.index(cue.sent_at) / 10
        cue.acknowledged_at = cue.sent_at + 0.05
    by_item, rows = {}, {}
    for part, fields in (HONEST[kind] | changes).items():
        item = scene.cues[part].item if part in scene.cues else (STEADY, "tick", f"s@{part}")
        own = [lease(t, t + 0.5, item[2], item[1], item[0], **more) for t, more in fields["leases"]]
        row = {"state": "completed", "tags": ["s"], "ended_at": at(11)} | fields
        if row["state"]:
            history = [SimpleNamespace(started_at=at(each.granted_at)) for each in own]
            rows[item] = SimpleNamespace(**row, history=history)
        by_item |= {item: own} if own else {}
    reports = SimpleNamespace(
        search=lambda function: rows,
        explain=lambda _: SimpleNamespace(result=list(result)),
        erased=lambda _: erased,
    )
    return list(audit_scenes([scene], by_item, reports))


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        *((kind, {}) for kind in HONEST),
        # Runs whose leases were lost, or whose results got no reply.
        ("debounce", {"last": {"leases": [(12, {"accepted": False}), (17, {})]}}),
        ("deadline", {"long": {"leases": [(12, {"accepted": False}), (20, {})]}}),
        ("group", {"n0": ran(11, proven_until=30)}),
        ("pause", {"first": {"leases": [(13, SNOOZE | {"accepted": False}), (16, {})]}}),
    ],
)
def test_a_scene_that_went_rightly_passes(kind, changes):
    assert scene_breaches(kind, changes) == []


@pytest.mark.parametrize(
    ("kind", "changes", "words"),
    [
        ("debounce", {"last": ended("skipped")}, "gives last as skipped"),
        ("debounce", {"dropped": ran(4000)}, "gives dropped as completed"),
        ("debounce", {"middle": ran(13)}, "out of order"),
        ("debounce", {"middle": ended("skipped"), "last": ran(10.4)}, "before it was due"),
        ("replace", {"middle": ran(11.8)}, "two live leases"),
        ("replace", {"last": ended("completed")}, "never ran"),
        ("replace", {"last": ran(12) | {"tags": []}}, "tags"),
        ("replace", {"last": {"leases": [(12, {}), (13, {})]}}, "leased again"),
        ("skip", {"newcomer": ran(11)}, "before its key freed"),
        ("deadline", {"short": ran(11)}, "after its deadline"),
        ("deadline", {"long": ended("skipped")}, "before its deadline"),
        ("deadline", {"short": ran(10.1, **FAIL) | {"state": "skipped"}}, "after it had started"),
        ("priority", {"high": ran(13)}, "lower priority"),
        ("group", {"n3": ran(11.8)}, "before n3 had ended"),
        ("group", {"then": ran(12) | {"progress": {"completed": 7}}}, "the counts"),
        ("schedule", {tick(12): ended(None)}, "one for each second"),
        ("schedule", {tick(11): ended(None)}, "one for each second"),
        ("schedule", {tick(12): ran(11.5)}, "before its time"),
        ("pause", {"second": ran(11)}, "before the pause ended"),
        ("pause", {"second": ran(14)}, "handler's pause"),
        ("result", {"only": HONEST["result"]["only"] | {"progress": None}}, "its progress"),
        ("result", {"only": {"leases": [(11, FAIL), (13, {})]}}, "its result"),
        ("force", {"stuck": ended("queued")}, "gives stuck as queued"),
        ("force", {"stuck": ran(11, asked_to_stop=True) | {"state": "cancelled"}}, "outlived"),
        ("purge", {"dropped": ended("queued")}, "gives dropped as queued"),
        ("purge", {"dropped": ran(4000) | {"state": "cancelled"}}, "has run"),
        ("purge", {"last": ended("cancelled")}, "gives last as cancelled"),
        ("erase", {"done": ran(10)}, "gives done as completed"),
        ("erase", {"n2": ended(None)}, "gives n2 as None"),
        ("erase", {"n2": ran(20)}, "out of order"),
    ],
)
def test_each_breach_of_a_scene_is_seen(kind, changes, words):
    (breach,) = scene_breaches(kind, changes)
    assert words in breach


def test_an_erase_must_finish():
    (breach,) = scene_breaches("erase", {}, erased=False)
    assert "not finished" in breach


@pytest.mark.parametrize(
    ("change", "wrong"),
    [({}, 0), ({"runs": 5}, 0), ({"runs": 1}, 1), ({"completed": 3}, 1), ({"dead": 1}, 1)],
)
def test_usage_counts_each_end_once(change, wrong):
    leases = several(2, "plain")
    usage = {(STEADY, "plain"): SimpleNamespace(**{"runs": 2, "completed": 2, "dead": 0} | change)}
    assert len(list(audit_usage(usage.copy, leases, {x.item for x in leases}, []))) == wrong


def test_usage_may_neither_vanish_nor_outlive_an_erase():
    usage = {(f"{scenes.ERASED}1", "erased"): SimpleNamespace(runs=1)}
    vanished, outlived = audit_usage(usage.copy, several(1, "plain"), set(), [])
    assert "is None" in vanished
    assert "outlived" in outlived
    assert not list(audit_usage(dict, several(1, "plain"), set(), [], erased_again={STEADY}))


@pytest.mark.parametrize(
    ("ids", "twice", "wrong"),
    [(["s/1"], [], 0), ([], [], 2), (["s/1", "s/2"], [], 2), (["s/1"], ["s/1"], 1)],
)
def test_search_lists_each_completed_item_once(ids, twice, wrong):
    rows = dict.fromkeys((STEADY, "member", id) for id in ids)
    reports = SimpleNamespace(search=lambda **_: rows, listed_twice=twice)
    assert len(list(audit_search(reports, [STEADY], ["s"], {(STEADY, "member", "s/1")}))) == wrong
