"""A forced cancel from each entrance."""

import pytest

from fairlane import Admin, Producer
from tests.support.running_service import serving, until


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("forced")) as site:
        yield site


@pytest.mark.parametrize("way", ["command", "file", "http", "admin", "producer"])
def test_it_ends_the_lease(site, tmp_path, way):
    site.enqueue("acme", way, "a")
    (lease,) = until(lambda: site.lease(way))
    if way == "command":
        site.report("cancel", "acme", way, "a", "--force")
    elif way == "file":
        file = tmp_path / "cancels.csv"
        file.write_text("type,account,function,id,force\ncancel,acme,file,a,TRUE\n")
        site.report("publish", file)
    elif way == "http":
        event = {"type": "cancel", "account": "acme", "function": way, "id": "a", "force": True}
        site.post("/v1/events", {"events": [event]})
    else:
        with {"admin": Admin, "producer": Producer}[way](site.config) as client:
            client.cancel("acme", way, "a", force=True)
    until(lambda: site.item("acme", way, "a")["state"] == "cancelled")
    renewal = {"results": [{"token": lease["token"], "outcome": "extend"}]}
    reply = site.post("/v1/results", renewal).json()
    assert reply["results"] == [{"status": "lost", "cancelled": True}]
