"""History, results and progress, as a user reaches them."""

import pytest

from fairlane import Admin, Executor, LeaseClient
from fairlane.testing import MemoryQueue
from tests.support.running_service import error_of, serving


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("results")) as site:
        yield site


def test_support_finds_an_items_runs_by_account_and_id(site):
    site.enqueue("support", "export", "e-7")
    site.enqueue("support", "other", "e-8")
    with LeaseClient(site.config) as client:
        client.fail(*client.lease("one", functions=["export"], wait=10), "\x1b[2Jfull", delay=0)
        client.complete(*client.lease("two", functions=["export"], wait=10))
    (item,) = site.get("/v1/account/items", account="support", id="e-7").json()["items"]
    assert (item["function"], item["state"], item["attempts"]) == ("export", "completed", 1)
    assert [run["executor"] for run in item["history"]] == ["one", "two"]
    assert site.item("support", "export", "e-7")["history"] == item["history"]
    for line in (["items", "support", "--id", "e-7"], ["explain", "support", "export", "e-7"]):
        shown = site.run(*line).stdout
        assert "two" in shown and "full" in shown and "\x1b" not in shown
    first = site.report("items", "support", "--limit", 1)
    with Admin(site.config) as admin:
        second = admin.items("support", after=first["next"])
    assert (first["items"][0]["id"], [each.id for each in second.items]) == ("e-8", ["e-7"])
    assert error_of(site.get("/v1/account/items", account="support", state="done"))[0] == 400
    assert error_of(site.get("/v1/account/items", account="nobody"))[0] == 404


def test_the_kit_lists_items_with_their_runs():
    queue, executor = MemoryQueue(), Executor()
    executor.function("f")(lambda item: 1 / (item.attempt - 1))
    queue.producer().enqueue("acme", "f", id="a")
    queue.drain(executor, within=60)
    (item,) = queue.items("acme", state="completed")
    assert [run.outcome for run in item.history] == ["fail", "complete"]
    assert item.error == "ZeroDivisionError: division by zero"
