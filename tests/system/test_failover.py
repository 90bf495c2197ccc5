"""Two services in processes of their own, of which the owner is frozen, killed and stopped."""

from collections import Counter

import pytest

from fairlane import LeaseClient
from tests.support.deployment import Deployment

pytestmark = pytest.mark.timeout(300)

TIERS = ("free", "pro")


@pytest.fixture(params=["embedded", "servers"])
def site(request, tmp_path, namespace):
    servers = {}
    if request.param == "servers":
        servers["kafka"] = request.getfixturevalue("kafka")
        servers["clusters"] = request.getfixturevalue("fdb_clusters")
    with Deployment(tmp_path, namespace=namespace, **servers) as site:
        site.admin.init()
        yield site


def test_leases_and_limits_survive_each_end_of_an_owner(site):
    site.process("--runner", "direct", wait=False)
    owner = site.serve()
    limits = [{"type": "configure", "account": x, "tier": x, "concurrency": 1} for x in TIERS]
    items = [{"account": x, "tier": x, "function": "f", "id": n} for x in TIERS for n in "1234"]
    site.publish(limits + items)
    site.until(lambda: sum(each.queued for each in site.admin.status().databases) == 8)
    standby, leased = site.serve(), Counter()

    def lease_one_of_each(service):
        held = []
        with LeaseClient(url=service.url) as client:
            while len(held) < len(TIERS):
                held += client.lease("e", max=8, wait=5, ttl=600)
        leased.update((item.account, item.id, item.attempt) for item in held)
        assert sorted(item.account for item in held) == list(TIERS)
        return held

    held = lease_one_of_each(standby)
    # A process that is frozen while it writes to LMDB keeps the others from writing.
    for end in ("kill", "stop", "kill" if site.config.log.path else "pause"):
        getattr(owner, end)()
        with LeaseClient(url=standby.url) as client:
            assert client.lease("e", max=8, wait=0.2) == []
            results = [{"token": item.token, "outcome": "complete"} for item in held]
            site.until(lambda: {x.status for x in client.report(results)} == {"ok"})  # noqa: B023
        held = lease_one_of_each(standby)
        owner.resume() if end == "pause" else owner.start()
        owner, standby = standby, owner
    with LeaseClient(url=standby.url) as client:
        assert client.lease("e", max=8, wait=0.2) == []
        site.until(
            lambda: all(
                x.status == "ok"
                for x in client.report(
                    {"token": item.token, "outcome": "complete"} for item in held
                )
            )
        )
    assert leased == Counter((x, n, 1) for x in TIERS for n in "1234")
    site.check()
