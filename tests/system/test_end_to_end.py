"""The main job, from a file to its handlers, with every part in a process of its own."""

import json
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from tests.support.deployment import FULL, Deployment

ITEMS, ACCOUNTS = (100_000, 1_000) if FULL else (2_000, 100)
SLOTS, TTL = (500, 10) if FULL else (50, 4)

pytestmark = pytest.mark.timeout(900 if FULL else 300)


@pytest.fixture(params=["embedded", "servers"])
def site(request, tmp_path, namespace):
    """Without FoundationDB, Kafka, Redis and faust are still tested, on embedded databases."""
    servers = {}
    if request.param == "servers":
        servers["kafka"] = request.getfixturevalue("kafka")
        servers["redis"] = request.getfixturevalue("redis_server")
        with suppress(pytest.skip.Exception):
            servers["clusters"] = request.getfixturevalue("fdb_clusters")
    with Deployment(tmp_path, namespace=namespace, **servers) as site:
        site.init()
        site.process(wait=False)
        site.serve(wait=False)
        for _ in range(2):
            site.work(concurrency=SLOTS, ttl=TTL, wait=False)
        site.wait_until_ready()
        yield site


def write_file(site, name, data):
    """Return the identities in it."""
    events = [
        {"account": f"account-{n % ACCOUNTS}", "function": "f", "id": f"{name}-{n}", "data": data}
        | {"tier": "free" if n % ACCOUNTS % 4 else "pro"}
        for n in range(ITEMS)
    ]
    (site.folder / name).write_text("".join(f"{json.dumps(event)}\n" for event in events))
    return {(event["account"], event["id"]) for event in events}


def publish_twice(site, name):
    for _ in range(2):
        assert site.report("publish", name)["published"] == ITEMS


def counted(site, what):
    return Counter((run.account, run.id) for run in site.runs(what))


def test_a_file_published_twice_runs_once_and_kill_9_loses_nothing(site):
    processor, service, doomed, survivor = site.services

    calm, began = write_file(site, "calm", None), time.time()
    publish_twice(site, "calm")
    site.drain(600)
    assert counted(site, "start") == counted(site, "end") == Counter(calm)
    assert {run.executor for run in site.runs("end")} == {doomed.name, survivor.name}
    site.until(lambda: all(each.leases_ended for each in site.admin.status().databases))
    print(f"{ITEMS:,} items took {max(run.at for run in site.runs('end')) - began:.1f} s")

    rough, began = write_file(site, "rough", {"sleep": 0.05}), time.time()

    def by_doomed():
        return sum(run.executor == doomed.name for run in site.runs("start")[ITEMS:])

    with ThreadPoolExecutor() as pool:
        publishing = pool.submit(publish_twice, site, "rough")
        site.until(lambda: len(site.runs("start")) > ITEMS, "the first start", pause=0.01)
        processor.kill()
        processor.start(wait=False)
        site.until(lambda: by_doomed() >= ITEMS // 20, "a twentieth of the work", pause=0.01)
        doomed.kill()
        killed_at = time.time()
        site.work(concurrency=SLOTS, ttl=TTL, wait=False)
        service.kill()
        assert len(site.runs("end")) < 2 * ITEMS
        service.start()
        publishing.result()
    site.drain(600)

    assert set(counted(site, "end")) == calm | rough
    starts = defaultdict(list)
    for run in sorted(site.runs("start"), key=lambda run: run.at):
        starts[run.account, run.id].append(run)
    repeated = [runs for runs in starts.values() if len(runs) > 1]
    for first, *later in repeated:
        assert (first.executor, len(later)) == (doomed.name, 1)
        assert first.at > killed_at - TTL
        assert later[0].at > killed_at
    # What it ran, what it was reporting, and what waited for the next report.
    assert len(repeated) <= 5 * SLOTS
    assert not site.admin.dead().dead
    assert (site.check()["accounts"], site.admin.rejected().rejected) == (ACCOUNTS, [])
    took = max(run.at for run in site.runs("end")) - began
    print(f"with three kills they took {took:.1f} s, and {len(repeated)} ran again")
