"""Users' values in a report are plain Python values, which a web framework can return."""

import asyncio
import json

import msgspec
import pytest
from fastapi import FastAPI

from fairlane import Admin, Executor, Fatal, LeaseClient
from tests.support.running_service import serving, until

VALUE = {"page": [1, 2.5, None, "é"], "big": 10**30}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("site")) as site:
        yield site


def through_fastapi(value):
    """The JSON that a client gets from a route which returns `value`."""
    app, sent = FastAPI(), []
    app.get("/")(lambda: value)

    async def send(message):
        sent.append(message)

    request = {"type": "http", "method": "GET", "path": "/", "query_string": b"", "headers": []}
    asyncio.run(app(request, None, send))
    assert sent[0]["status"] == 200
    return json.loads(sent[1]["body"])


def values_of_admin(admin):
    done = admin.explain("acme", "f", "done")
    return [
        done.result,
        done.progress,
        admin.items("acme", id="done").items[0].progress,
        admin.dead("acme").dead[0].data,
        admin.item_data("acme", "f", "dead").data,
        admin.schedules("acme").schedules[0].data,
    ]


def test_an_admin_gives_plain_values_with_a_service_and_without(tmp_path):
    with serving(tmp_path) as site, Admin(site.config) as admin, LeaseClient(site.config) as client:
        admin.schedule("acme", "g", VALUE, id="s", cron="0 0 1 1 *")
        for id in ("done", "dead"):
            site.enqueue("acme", "f", id, data=VALUE)
            (item,) = client.lease("test", wait=5, functions=["f"])
            item.save_progress(VALUE)
            client.complete(item, VALUE) if id == "done" else client.fail(item, "no", fatal=True)
        assert through_fastapi(values_of_admin(admin)) == [VALUE] * 6
        site.enqueue("acme", "f", "waits")
        assert admin.explain("acme", "f", "waits").result is None
        assert until(lambda: admin.account("acme").why).progress is None
        page = through_fastapi(msgspec.to_builtins(admin.items("acme", id="done")))
        assert page["items"][0]["progress"] == VALUE
    with Admin(site.config) as admin:
        assert through_fastapi(values_of_admin(admin)) == [VALUE] * 6
        assert admin.items("nobody").items == []


def test_the_testing_kit_gives_plain_values(fairlane_capture):
    queue, executor = fairlane_capture, Executor()

    @executor.function("f", keep_result=True)
    def handler(item):
        item.save_progress(VALUE)
        if item.id == "dead":
            raise Fatal("no")
        return VALUE

    queue.producer().schedule("acme", "g", VALUE, id="s", every=60)
    for id in ("done", "dead"):
        queue.producer().enqueue("acme", "f", VALUE, id=id)
    queue.drain(executor)
    done = queue.explain("acme", "f", "done")
    values = [done.result, done.progress, queue.items("acme")[0].progress]
    values += [queue.dead()[0].data, queue.schedules()[0].data]
    assert through_fastapi(values + values_of_admin(Admin())) == [VALUE] * 11
    assert queue.items("nobody") == []


def test_json_that_python_cannot_read_spoils_no_page_and_commands_print_it_exactly(site):
    texts = ["[1e999]", "0.10000000000000000001"]
    for id, text in enumerate(texts):
        event = f'{{"account": "odd", "function": "odd", "id": "{id}", "data": {text}}}'
        assert site.post("/v1/events", f'{{"events": [{event}]}}'.encode()).status == 202
        (lease,) = site.lease("odd")
        result = {"token": lease["token"], "outcome": "fail", "error": "no", "fatal": True}
        site.post("/v1/results", {"results": [result]})
        assert "".join(site.run("data", "odd", "odd", id).stdout.split()) == text
    with Admin(site.config) as admin:
        until(lambda: len(admin.dead("odd").dead) == 2)
        assert [letter.data for letter in admin.dead("odd").dead] == ["[1e999]", 0.1]


def test_an_account_with_no_items_has_an_empty_page(site):
    with Admin(site.config) as admin:
        for narrowed in ({}, {"function": "f"}, {"id": "1"}, {"state": "running"}):
            page = admin.items("nobody", **narrowed)
            assert (page.items, page.next) == ([], None)
