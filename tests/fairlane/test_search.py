"""Search and usage as users reach them: commands, HTTP, Admin and the testing kit."""

import csv
import io

import pytest

from fairlane import Admin, Executor, Fatal, InvalidInput
from fairlane.testing import MemoryQueue
from tests.support.running_service import error_of, serving, until


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("search")) as site:
        yield site


def run(site, function, count, **result):
    leases = []
    until(lambda: leases.extend(site.lease(function, max=count)) or len(leases) == count)
    results = [{"token": each["token"], "outcome": "complete"} | result for each in leases]
    assert site.post("/v1/results", {"results": results}).status == 200


def states(site, *filters):
    return sorted((x["account"], x["state"]) for x in site.report("search", *filters)["items"])


def test_commands_act_on_what_a_search_finds_in_any_account(site):
    for account in "abc":
        site.enqueue(account, "invoice", "1", tags=["other" if account == "c" else "order:1"])
    run(site, "invoice", 3, outcome="fail", fatal=True)
    tagged = "--tag", "order:1"
    assert states(site, *tagged, "--since", "1h") == [("a", "dead"), ("b", "dead")]
    assert "order:1" in site.run("search", "--state", "dead,queued").stdout
    assert "order:1" in site.run("explain", "a", "invoice", "1").stdout
    assert site.report("dead", "redrive", "--all", *tagged) == {"published": 2}
    until(lambda: states(site, *tagged) == [("a", "queued"), ("b", "queued")])
    assert site.report("cancel-matching", *tagged) == {"published": 2}
    assert site.report("dead", "discard", "--all", "--function", "invoice") == {"published": 1}
    until(lambda: states(site, "--function", "invoice") == [(x, "cancelled") for x in "abc"])
    assert states(site, "--account", "nobody") == []


def test_a_cancel_reaches_an_item_that_starts_meanwhile(site, monkeypatch):
    for id in "123":
        site.enqueue("racing", "race", id)
        until(lambda id=id: site.item("racing", "race", id).get("state"))
    publish = Admin._publish

    def start_the_oldest_first(*arguments):
        monkeypatch.setattr(Admin, "_publish", publish)
        assert site.lease("race", ttl=600)
        publish(*arguments)

    monkeypatch.setattr("fairlane._admin.matching.MAX_PAGE", 1)
    monkeypatch.setattr(Admin, "_publish", start_the_oldest_first)
    with Admin(site.config) as admin:
        assert admin.cancel_matching(function="race") == 3
        for filters in ({}, {"state": "completed"}):
            with pytest.raises(InvalidInput, match="`state`"):
                admin.cancel_matching(**filters)


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({"since": "yesterday"}, "`since`"),
        ({"since": "2030-01-02T03:04:05"}, "offset"),
        ({"until": "2030-13-01"}, "not a time"),
        ({"since": "1h", "until": "2h"}, "must not be after"),
        ({"state": "failed"}, "`failed`"),
        ({"after": "nonsense"}, "`after`"),
    ],
)
def test_a_bad_filter_is_named(site, query, message):
    reply = site.get("/v1/search", **query)
    assert reply.status == 400 and message in str(error_of(reply))


def test_the_csv_has_no_formula_whatever_an_account_is_called(site):
    guarded = ["=1+1", "+1", "-2", "@SUM(A1)", " =1", "007", "1e5", "MAR-1", "true", "'x", '"=1']
    names = {name: f"'{name}" for name in guarded} | {name: name for name in ("Ünï, Inc", "march")}
    names |= {"\t=1": "'\\t=1", "a\n=1": "a\\n=1", "a;=1": "a;'=1"}
    for name in names:
        site.enqueue(name, "billed", "1")
    run(site, "billed", len(names), held=1.5)
    whole = "2020-01-01", "2100-01-01"
    output = site.run("usage", *whole, "--by", "account,function", "--by", "hour", "--csv")
    header, *rows = csv.reader(io.StringIO(output.stdout_bytes.decode("utf-8-sig"), newline=""))
    assert header == ["account", "function", "hour", "runs", "completed", "dead", "seconds"]
    billed = {row[0]: row[3:] for row in rows if row[1] == "billed"}
    assert billed == {cell: ["1", "1", "0", "1.5"] for cell in names.values()}
    assert {row["account"] for row in site.report("usage", *whole)["rows"]} >= set(names)
    assert "Ünï, Inc" in site.run("usage", *whole).stdout


def test_the_kit_has_both():
    queue, executor = MemoryQueue(), Executor()

    @executor.function("invoice")
    async def invoice(item):
        if item.data:
            raise Fatal("no such order")

    for data in (0, 1):
        queue.producer().enqueue("acme", "invoice", data, id=str(data), tags=["order:1"])
    queue.drain(executor)
    assert [(x.id, x.tags) for x in queue.search(tag="order:1", state="dead")] == [
        ("1", ["order:1"])
    ]
    assert [(x.function, x.runs, x.completed, x.dead) for x in queue.usage(by="function")] == [
        ("invoice", 2, 1, 1)
    ]


def test_a_workflow_is_found_with_its_children_while_it_waits_at_no_charge():
    queue, executor = MemoryQueue(), Executor()

    @executor.workflow("parent")
    async def parent(run):
        await run.map("pages", "child", [1, 2])
        await run.receive("approved")

    @executor.function("child")
    async def child(item):
        pass

    def found():
        return sorted((x.function, x.state) for x in queue.search(tag="doc:7"))

    queue.producer().enqueue("acme", "parent", id="p", tags=["doc:7"])
    queue.drain(executor)
    queue.advance(3600)
    assert found() == [("child", "completed")] * 2 + [("parent", "queued")]
    queue.producer().signal("acme", "parent", "p", "approved")
    queue.drain(executor)
    assert found() == [("child", "completed")] * 2 + [("parent", "completed")]
    assert len(queue.search()) == 3
    [row] = queue.usage()
    assert (row.runs, row.completed) == (5, 3) and row.seconds < 60
