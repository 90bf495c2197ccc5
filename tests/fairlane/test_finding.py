"""Finding items by their id alone, and reading their data."""

import json

import pytest

from fairlane import NotFound
from fairlane.dequeue.views import search
from tests.support.moving import LARGE, MovingRig, rig_on
from tests.support.running_service import serving


def test_an_id_is_found_in_every_account_across_pages(monkeypatch):
    monkeypatch.setattr(search, "MOST_COST", 0)
    rig = MovingRig()
    for n in range(20):
        rig.enqueue(f"a{n}", id="other" if n % 3 else "it", tier="pro" if n % 2 else "free")
    rig.command("reschedule", "a1", function="f", id="it", delay=1)  # of no item
    rig.command("cancel_group", "a2", id="it")
    rig.move("pro", "a0")
    rig.drain()
    found, after = [], ""
    while after is not None:
        page = rig.operations.find("it", after=after, limit=2)
        found, after = found + [each.account for each in page.items], page.next
    assert sorted(found) == sorted(f"a{n}" for n in range(0, 20, 3))


@pytest.mark.parametrize("engine", ["simulated", "lmdb", "fdb"])
def test_data_is_read_until_the_item_ends(request, engine):
    items = {"small": "x", "large": LARGE}

    def read():
        found = {id: rig.operations.item_data("acme", "f", id).data for id in items}
        return {id: bytes(data).decode().strip('"') for id, data in found.items()}

    with rig_on(engine, request) as rig:
        for id, data in items.items():
            rig.enqueue("acme", id=id, data=data)
        assert read() == items
        leases = rig.lease(2)
        assert (len(leases), read()) == (2, items)
        rig.settle(leases, "fail", fatal=True)
        rig.move("pro")
        assert read() == items
        rig.command("discard", "acme", function="f", id="small")
        with pytest.raises(NotFound, match="kept only while"):
            read()


def test_the_commands_find_an_item_and_print_its_data(tmp_path):
    with serving(tmp_path) as site:
        site.enqueue("acme", "f", "it", data={"n": 1})
        (found,) = site.report("find", "it")["items"]
        assert found == {"account": "acme", "env": "default", "function": "f", "id": "it"}
        assert json.loads(site.run("data", "acme", "f", "it").stdout) == {"n": 1}
        assert "No such item" in site.run("find", "other").stdout
