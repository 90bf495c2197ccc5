"""A cluster's data is deleted and replayed, with real processes and the command line."""

import json
import time
from collections import Counter

import pytest

from fairlane import LeaseClient
from fairlane.ingest.log.seam import Entry
from fairlane.schemas.routes import INPUT_LANES, Topic
from tests.support.deployment import FULL
from tests.support.live import site_on

BACKLOG = 100_000 if FULL else 300


def ends(site, database):
    topics = [Topic(database, lane) for lane in (*INPUT_LANES, "outcomes")]
    return [(x, n, end) for x in topics for n, (_, end) in enumerate(site.log.bounds(x))]


def work_off(site, count, **outcome):
    """Settle that many items, and return their ids."""
    names = []
    with LeaseClient(site.config) as client:
        while len(names) < count:
            wanted = min(1_000, count - len(names))
            items = site.until(lambda n=wanted: client.lease("e", max=n, wait=1), "items to lease")
            statuses = client.report([{"token": item.token, **outcome} for item in items])
            assert {each.status for each in statuses} == {"ok"}
            names += [item.id for item in items]
    return names


def state(site):
    site.applied()
    account = site.admin.account("acme")
    return (
        (account.shard, account.queued, account.running, account.settings),
        site.admin.dead().dead,
        site.admin.explain("acme", "f", "tomorrow").due_at,
    )


def lose_and_replay(site, database):
    before = state(site)
    with site.loss(database):
        began = time.monotonic()
        report = site.report("replay", "--into", database)
        print(f"\nreplayed {report} in {time.monotonic() - began:.1f} s")
    assert state(site) == before
    return report


@pytest.mark.parametrize("engines", ["embedded", "servers"] if FULL else ["embedded"])
def test_a_deleted_database_is_replayed(engines, request):
    """It holds the metadata too. The cancelled item is scenario 9."""
    with site_on(engines, request, fragile=["free"]) as site:
        events = [{"account": "acme", "function": "f", "id": f"i{n}"} for n in range(BACKLOG)]
        site.admin.configure("acme", concurrency=5_000, weight=2)
        site.publish(
            [
                {"account": "acme", "function": "f", "id": "tomorrow", "delay": 86_400},
                {"account": "acme", "function": "f", "id": "cancelled"},
                {"account": "acme", "function": "f", "id": "cancelled", "type": "cancel"},
                {"account": "far", "function": "f", "delay": 86_400, "tier": "pro"},
                *events,
            ]
        )
        site.applied()
        ended = work_off(site, BACKLOG // 5, outcome="complete")
        ended += work_off(site, 3, outcome="fail", fatal=True, error="broken")
        assert lose_and_replay(site, "free")["snapshot_ms"] is None
        assert site.admin.account("far").database == "pro"

        old = ends(site, "free")
        site.run("snapshot", "--database", "free")
        for place in old:
            site.log.trim(*place)
        ended += work_off(site, BACKLOG // 5, outcome="complete")
        assert lose_and_replay(site, "free")["snapshot_ms"] is not None
        assert site.report("replay", "--into", "free")["records"] == 0

        site.publish(events[::10])
        ended += work_off(site, BACKLOG - len(ended), outcome="complete")
        assert Counter(ended) == Counter(each["id"] for each in events)
        assert state(site)[0][1:3] == (1, 0)
        site.check()

        if FULL:
            for place in ends(site, "free"):
                site.log.trim(*place)
            with site.loss("free"):
                site.run("replay", "--into", "free", status=1)


@pytest.mark.skipif(not FULL, reason="set FAIRLANE_FULL=1")
@pytest.mark.parametrize("engines", ["embedded", "servers"])
def test_snapshots_are_taken_without_being_asked_for(engines, request):
    with site_on(engines, request, snapshot_interval="2s") as site:
        site.until(lambda: all(each.last_snapshot_at for each in site.admin.status().databases))


@pytest.mark.skipif(not FULL, reason="set FAIRLANE_FULL=1")
def test_a_lost_cluster_is_replayed_into_the_other_and_then_returns(request):
    with site_on("servers", request, fragile=["pro"]) as site:
        events = [{"account": "acme", "function": "f", "id": f"i{n}"} for n in range(3_000)]
        site.publish([each | {"tier": "pro"} for each in events[:2_000]])
        ended = work_off(site, 500, outcome="complete")
        site.applied()
        with site.outage("pro"):
            site.run("replay", "--into", "free", "--from", "pro", status=1)
            site.run("replay", "--into", "free", "--from", "pro", "--source-lost")
            ended += work_off(site, 500, outcome="complete")
            stale = [Entry(Topic("pro", "events"), "acme", json.dumps(x).encode()) for x in events]
            site.log.append(stale)
        ended += work_off(site, 2_000, outcome="complete")
        site.drain()
        assert Counter(ended) == Counter(each["id"] for each in events)
        site.check()
