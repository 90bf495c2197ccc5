"""Purging and erasing from the command line, over HTTP and in the testing kit."""

from unittest.mock import patch

import pytest

from fairlane import Executor, NotFound
from fairlane.testing import MemoryQueue
from tests.support.running_service import error_of, serving, until


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("clean-up")) as site:
        yield site


def test_the_command_purges_one_key(site):
    for key in "jk":
        site.enqueue("purged", "f", key, key=key)
    site.report("purge", "purged", "--function", "f", "--key", "k", "--yes")
    until(lambda: site.report("status", "purged")["queued"] == 1)
    assert site.report("status", "purged")["purged_at"]
    assert [site.item("purged", "f", id)["state"] for id in "jk"] == ["queued", "cancelled"]


def test_the_command_erases_and_waits(site):
    site.enqueue("leaver", "f", "1")
    assert "No database has applied" in site.run("erase", "leaver", "--status").stdout
    for _ in range(2):
        assert "leaver was erased as of" in site.run("erase", "leaver", "--yes", "--wait").stdout
        assert error_of(site.get("/v1/account", account="leaver"))[0] == 404
    assert site.get("/v1/erasure", account="leaver").json()["finished"]


@pytest.mark.parametrize("command", ["purge", "erase"])
def test_the_commands_want_the_name_typed_again(site, command):
    site.enqueue(f"kept-{command}", "f", "1")
    refused = site.run(command, f"kept-{command}")
    assert (refused.exit_code, "--yes" in refused.stderr) == (2, True)
    with patch("fairlane._cli.clean_up._at_terminal", lambda: True):
        assert site.run(command, f"kept-{command}", input="kept\n").exit_code == 2
        site.enqueue(f"kept-{command}", "f", "2")
        assert site.item(f"kept-{command}", "f", "1")["state"] == "queued"
        assert site.run(command, f"kept-{command}", input=f"kept-{command}\n").exit_code == 0
    until(lambda: site.item(f"kept-{command}", "f", "1").get("state") != "queued")


def test_an_erase_cannot_be_narrowed(site):
    event = {"type": "erase", "account": "acme", "function": "f"}
    status, _, message = error_of(site.post("/v1/events", {"events": [event]}))
    assert (status, "`function`" in message) == (400, True)


def test_the_kit_purges_and_erases_in_the_order_of_its_calls():
    queue, executor = MemoryQueue(), Executor()
    executor.function("f")(lambda item: None)
    producer = queue.producer()

    def publish(id, bulk):
        producer.enqueue_many([{"account": "acme", "function": "f", "id": id}], bulk=bulk)

    for act in (queue.purge, queue.erase):
        for bulk in (False, True):
            name = f"{act.__name__}-{bulk}"
            publish(f"before-{name}", bulk)
            act("acme")
            publish(name, bulk)
            assert [item.id for item in queue.drain(executor)] == [name]
    with pytest.raises(NotFound):
        queue.explain("acme", "f", "purge-True")
