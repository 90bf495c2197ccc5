"""A purge and an erase between real processes, each in the middle of a move."""

from contextlib import ExitStack, closing

import pytest

from fairlane import LeaseClient
from fairlane.fdb_layer.engines import open_engine
from tests.support.live import site_on
from tests.support.traces import SECRET, traces


def jobs(prefix, count, **fields):
    return [
        {"account": "acme", "function": "f", "id": f"{prefix}{n}", "data": {"x": SECRET}} | fields
        for n in range(count)
    ]


def begin_move(site, client, to):
    """A job that the test holds keeps the move from ending."""
    site.publish(jobs(to, 1, function="gate"))
    (gate,) = site.until(lambda: client.lease("e", functions=["gate"], wait=1, ttl=600), "the gate")
    site.admin.move("acme", to)
    site.until(lambda: site.admin.account("acme").database == to, "the switch")
    return [{"token": gate.token, "outcome": "complete"}]


@pytest.mark.parametrize("engines", ["embedded", "servers"])
def test_an_account_is_purged_erased_and_begun_afresh(engines, request):
    with site_on(engines, request, fragile=["pro"]) as site, ExitStack() as stack:
        admin, client = site.admin, stack.enter_context(LeaseClient(site.config))
        site.publish(jobs("old", 1_200) + jobs("keyed", 300, key=SECRET))
        site.applied()
        gate = begin_move(site, client, "pro")
        site.run("purge", "acme", "--function", "f", "--yes")
        site.publish(jobs("new", 2))
        site.applied()
        site.service.kill()
        site.service.start()
        site.work()
        site.until(lambda: client.report(gate)[0].status == "ok", "the gate's result")
        site.drain()
        assert sorted(run.id for run in site.runs("start")) == ["new0", "new1"]
        assert admin.explain("acme", "f", "old7").state == "cancelled"
        site.check()

        admin.configure("acme", concurrency=9)
        site.publish(jobs("later", 1_200, delay=3_600))
        gate = begin_move(site, client, "free")
        assert site.report("erase", "acme", "--yes", "--wait", "--timeout", 90)["finished"]
        assert client.report(gate)[0].status == "lost"
        site.drain()
        with site.loss("pro"):
            site.run("replay", "--into", "pro")
        site.drain()
        stores = {
            name: stack.enter_context(closing(open_engine(place, site.config.namespace)))
            for name, place in site.config.databases.items()
        }
        assert traces(stores, "acme") == []
        site.check()

        site.publish(jobs("new", 1))
        site.until(lambda: len(site.runs("end")) == 3, "the id to run again")
        assert admin.account("acme").settings == {}
        site.check()
