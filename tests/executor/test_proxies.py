"""Clients of the service behind a proxy that answers in its own words."""

import json

import pytest

from fairlane import Admin, Executor, LeaseClient, Unavailable
from fairlane.ingest.routing import service_lookup
from fairlane.runtime.service_client import ServiceClient
from fairlane.schemas.assignments import AccountQuery
from tests.executor.support import executor_of, running
from tests.support.scripted_service import eventually

TOO_LARGE = 413, "<html>413 Request Entity Too Large</html>"
NO_BACKEND = 404, "404 page not found"


def limit_bodies(service, most, answer=lambda path, body: None):
    service.intercept = lambda path, body: (
        TOO_LARGE if len(json.dumps(body)) > most else answer(path, body)
    )


@pytest.mark.parametrize("refusal", [NO_BACKEND, TOO_LARGE])
def test_an_executor_outlasts_a_proxy_that_refuses_everything(service, refusal):
    refusals = {"/v1/leases": [refusal] * 2, "/v1/results": [refusal] * 3}
    service.intercept = lambda path, body: refusals[path] and refusals[path].pop()
    service.offer("a")
    with running(executor_of(service, lambda item: 7, {"keep_result": True})) as run:
        eventually(lambda: service.ends() or run.done())
    assert service.ends()["a"]["result"] == 7


def test_results_are_split_until_the_proxy_takes_them(service):
    limit_bodies(service, 100_000)
    ids = [str(number) for number in range(40)]
    results = [{"token": id, "outcome": "complete", "result": id * 30_000} for id in ids]
    service.status = lambda result: {"status": result["token"]}
    with LeaseClient(url=service.url) as client:
        assert [reply.status for reply in client.report(results)] == ids
    assert service.results == results


def test_a_result_that_is_too_large_by_itself_still_ends_its_item(service, caplog):
    limit_bodies(service, 2000)
    executor = Executor(service.config)

    @executor.function("f", keep_result=True)
    def handler(item):
        item.save_progress("x" * 3000 if item.id == "progress" else 1)
        if item.id == "error":
            raise ValueError("\N{PILE OF POO}" * 1000)
        return "x" * 3000 if item.id == "result" else item.id

    service.offer("small", "result", "progress", "error")
    with running(executor) as run:
        eventually(lambda: len(service.ends()) == 4 or run.done())
    ends = service.ends()
    assert [ends[id]["result"] for id in ("small", "progress")] == ["small", "progress"]
    assert (ends["result"]["outcome"], ends["result"]["progress"]) == ("complete", 1)
    assert "HTTP 413" in ends["result"]["result_error"]
    assert ends["error"]["error"].startswith("ValueError: \N{PILE OF POO}")
    assert "without its `result`" in caplog.text


def test_lookups_are_split_too(service):
    def assign(path, body):
        epochs = [int(each["account"]) for each in body["accounts"]]
        found = [{"shard": "s", "database": "d", "epoch": epoch} for epoch in epochs]
        return 200, json.dumps({"assignments": found})

    limit_bodies(service, 1000, assign)
    lookup = service_lookup(ServiceClient(service.config.server))
    found = lookup([AccountQuery(str(number), None) for number in range(200)])
    assert [each.epoch for each in found] == list(range(200))


def test_an_admins_events_are_split_in_order_and_a_404_is_an_outage(service, tmp_path):
    config = tmp_path / "fairlane.toml"
    config.write_text(f'[server]\nurl = "{service.url}"\n[log]\nkafka = "127.0.0.1:1"')
    taken = []
    limit_bodies(service, 1000, lambda path, body: taken.extend(body["events"]) or (202, "{}"))
    ids = [str(number) for number in range(100)]
    with Admin(config) as admin:
        admin._publish("redrive", [{"account": "a", "function": "f", "id": id} for id in ids])
        assert [event["id"] for event in taken] == ids
        service.intercept = lambda path, body: NO_BACKEND
        with pytest.raises(Unavailable, match="HTTP 404"):
            admin.pause("acme")
