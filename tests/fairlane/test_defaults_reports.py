"""Defaults as an operator sets and sees them: errors, reports, the CLI, HTTP and the kit."""

import re
from datetime import timedelta

import pytest

from fairlane import Admin, Executor, InvalidInput, QueueFull
from fairlane.ingest.encoding import to_event
from fairlane.testing import MemoryQueue
from tests.support.defaults import lease_all, set_defaults
from tests.support.moving import HOUR, MovingRig
from tests.support.running_service import error_of, serving, until

HOURLY = {"limit": 1, "period": HOUR}
BOTH = {"tier": "free", "function": "f"}
OF_AN_ACCOUNT = "is set at the level of account, or in the defaults of a tier"
OF_A_FUNCTION = "is set at the level of function, or in the defaults of a function"
OF_BOTH = "is set only in defaults that have both `tier` and `function`"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("defaults")) as site:
        yield site


@pytest.mark.parametrize(
    ("kind", "scope", "name", "value", "where"),
    [
        ("configure", {"account": "a", "function": "f"}, "max_queued", 5, OF_AN_ACCOUNT),
        ("configure", {"account": "a"}, "ordered", True, OF_A_FUNCTION),
        ("configure", {"account": "a", "function": "f"}, "total_concurrency", 5, OF_BOTH),
        ("defaults", {"function": "f"}, "max_queued", 5, OF_AN_ACCOUNT),
        ("defaults", {"tier": "free"}, "max_attempts", 3, OF_A_FUNCTION),
        ("defaults", {"tier": "free"}, "total_throttle", HOURLY, OF_BOTH),
        ("defaults", {"function": "f"}, "total_concurrency", 5, OF_BOTH),
    ],
)
def test_a_misplaced_setting_s_error_says_where_it_applies(kind, scope, name, value, where):
    with pytest.raises(InvalidInput, match=re.escape(f"`{name}` {where}")):
        to_event({"type": kind, **scope, name: value})


@pytest.mark.parametrize(
    ("event", "reason", "level", "source"),
    [
        ({"tier": "free", "concurrency": 1}, "concurrency", "account", "tier"),
        ({"tier": "free", "paused": True}, "paused", "account", "tier"),
        ({"function": "f", "concurrency": 1}, "concurrency", "function", "function"),
        ({"function": "f", "ordered": True}, "ordered", "key", "function"),
        (BOTH | {"throttle": HOURLY}, "throttled", "function", "tier_function"),
        (BOTH | {"key_concurrency": 1}, "concurrency", "key", "tier_function"),
        (BOTH | {"total_concurrency": 1}, "concurrency", "total", "tier_function"),
        (BOTH | {"total_throttle": HOURLY}, "throttled", "total", "tier_function"),
        ({"type": "configure", "account": "a", "concurrency": 1}, "concurrency", "account", "own"),
    ],
    ids=lambda each: "-".join(each) if isinstance(each, dict) else "",
)
def test_explain_names_the_limit_and_where_it_comes_from(event, reason, level, source):
    rig = MovingRig()
    set_defaults(rig, **event)
    rig.enqueue("a", id="first", key="k")
    lease_all(rig)
    rig.enqueue("a", id="second", key="k")
    told = rig.operations.explain("a", "f", "second")
    assert (told.reason, told.level, told.source) == (reason, level, source)
    assert ("That is the default for" in told.message) == (source != "own")


def test_reports_give_each_value_with_its_source():
    rig = MovingRig()
    set_defaults(rig, tier="free", concurrency=5, max_queued=9, weight=2)
    set_defaults(rig, function="f", ordered=True, max_attempts=3)
    set_defaults(rig, **BOTH, max_attempts=4, total_concurrency=7)
    rig.command("configure", "a", concurrency="none")
    rig.enqueue("a", count=2)
    lease_all(rig)
    account = rig.operations.account("a")
    assert (account.concurrency, account.max_queued, account.weight) == (None, 9, 2)
    assert account.inherited == {"concurrency": 5, "max_queued": 9, "weight": 2}
    assert account.sources == {"concurrency": "own", "max_queued": "tier", "weight": "tier"}
    (function,) = rig.operations.functions("a").functions
    assert function.inherited == {"ordered": True, "max_attempts": 4, "total_concurrency": 7}
    assert function.sources["ordered"] == "function"
    assert function.sources["max_attempts"] == "tier_function"

    def listed(**narrowed):
        return [
            (x.tier, x.function, x.running) for x in rig.operations.defaults(**narrowed).defaults
        ]

    assert listed() == [("free", None, None), (None, "f", None), ("free", "f", 2)]
    assert listed(tier="pro") == [(None, "f", None)]
    rig.engines["free"].down = True
    assert listed(function="f") == [(None, "f", None), ("free", "f", None)]
    assert rig.operations.defaults().unreachable == ["free"]


def test_the_log_and_explain_say_when_an_event_names_another_tier(caplog):
    rig = MovingRig()
    rig.command("configure", "acme", weight=2)
    for id in "12":
        rig.enqueue("acme", id=id, tier="pro")
    note = rig.operations.explain("acme", "f", "1").note
    assert "named tier `pro`, but account `acme` is on `free`" in note
    assert caplog.messages == [note] == [rig.operations.account("acme").note]
    rig.move("pro")
    rig.finish()
    assert rig.operations.explain("acme", "f", "1").note is None


def test_a_star_is_applied_as_a_name_with_a_warning(caplog):
    rig = MovingRig()
    rig.command("configure", "*", concurrency=1)
    assert "`*` is no wildcard" in caplog.text and "set_defaults" in caplog.text
    assert rig.operations.account("*").concurrency == 1


def test_the_commands_set_and_show_defaults(site):
    for line in (
        "defaults --tier pro --concurrency 5 --max-queued 1",
        "defaults --tier pro --function ask --total-concurrency 1 --total-throttle 120/1m",
        "configure acme --tier pro --concurrency none",
    ):
        assert site.run(*line.split()).exit_code == 0
    until(lambda: site.get("/v1/account", account="acme").json().get("max_queued") == 1)
    events = [{"account": "acme", "function": "ask", "id": id} for id in "12"]
    assert site.post("/v1/events", {"events": events}).status == 202
    (lease,) = site.lease("ask", ttl=600)
    assert site.report("defaults") == site.get("/v1/defaults").json()

    def printed(*line):
        return " ".join(site.run(*line).stdout.split())

    assert "pro ask total_concurrency 1 1" in printed("defaults", "--function", "ask")
    assert "pro - concurrency 5" in printed("status")
    assert "1 account at `max_queued`" in printed("status")
    account = printed("status", "acme")
    assert "max_queued 1 the default of its tier" in account
    assert "concurrency none its own" in account
    waiting = "1" if lease["id"] == "2" else "2"
    assert "`total_concurrency` of 1 (1 running)" in printed("explain", "acme", "ask", waiting)
    metrics = site.get("/metrics").data.decode()
    for sample in (
        'default_limit{function="",setting="max_queued",tier="pro"} 1.0',
        'default_limit{function="ask",setting="total_throttle",tier="pro"} 2.0',
        'total_running{function="ask",tier="pro"} 1.0',
        'full_accounts{database="pro"} 1.0',
    ):
        assert f"fairlane_{sample}" in metrics
    site.run("defaults", "--tier", "pro", "--unset", "concurrency", "--unset", "max-queued")
    until(lambda: len(site.report("defaults", "--tier", "pro")["defaults"]) == 1)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("defaults --concurrency 5", "needs `tier`, `function` or both"),
        ("defaults --tier fre --concurrency 5", "nearest known one is `free`"),
        ("defaults --tier fre", "unknown tier `fre`"),
        ("defaults --function f --total-concurrency 5", OF_BOTH),
        ("configure a --total-concurrency 5", OF_BOTH),
        ("configure a --max-queued lots", "write a whole number"),
    ],
)
def test_a_wrong_command_says_what_is_wrong(site, line, words):
    result = site.run(*line.split())
    assert result.exit_code == 2
    assert words in result.output


def test_admin_takes_a_timedelta_and_http_refuses_a_misplaced_setting(site):
    with Admin(site.config) as admin:
        throttle = {"limit": 3, "period": timedelta(minutes=1)}
        admin.set_defaults(tier="free", function="timed", total_throttle=throttle)
        (found,) = until(lambda: admin.defaults(function="timed").defaults)
    assert found.settings == {"total_throttle": {"limit": 3, "period": 60, "burst": 1}}
    event = {"type": "defaults", "tier": "free", "ordered": True}
    status, _, message = error_of(site.post("/v1/events", {"events": [event]}))
    assert status == 400 and OF_A_FUNCTION in message


def test_the_testing_kit_keeps_to_defaults_totals_and_max_queued():
    queue, executor, starts = MemoryQueue(), Executor(), []
    executor.function("f")(lambda item: starts.append(queue.now()))
    producer, began = queue.producer(), queue.now()
    producer.enqueue_many(
        [
            {"type": "defaults", "tier": "free", "max_queued": 2},
            {"type": "defaults", **BOTH, "total_throttle": HOURLY},
        ]
    )
    for account in "aab":
        producer.enqueue(account, "f")
    with pytest.raises(QueueFull):
        producer.enqueue("a", "f")
    assert len(queue.enqueued()) == 3
    assert len(queue.drain(executor)) == 1
    assert len(queue.drain(executor, within=3 * HOUR)) == 2
    assert [round((each - began).total_seconds()) for each in starts] == [0, HOUR, 2 * HOUR]
    producer.enqueue("a", "f")
