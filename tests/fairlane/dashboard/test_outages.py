"""Kafka, FoundationDB and two services, with the database `pro` down for a while."""

import re
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests.conftest import _running
from tests.servers import FdbCluster
from tests.support.dashboard import (
    TwoServices,
    cells,
    click,
    confirm,
    counts,
    kill,
    numbered,
    publish,
    region,
    row,
    visit,
)
from tests.support.deployment import new_namespace
from tests.support.running_service import until

pytestmark = pytest.mark.slow

# A call waits for a database that is down, and FoundationDB takes a while to come back.
SLOWLY = {"timeout": 90_000}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with _running(FdbCluster, tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture(scope="module")
def site(browser, kafka, fdb_clusters, cluster, tmp_path_factory):
    servers = {"kafka": kafka, "clusters": [fdb_clusters[0], cluster]}
    folder = tmp_path_factory.mktemp("outages")
    with TwoServices(folder, namespace=new_namespace(), **servers).started() as site:
        yield site


@contextmanager
def down(cluster, site):
    cluster.kill()
    try:
        yield
    finally:
        cluster.start()
        until(lambda: all(x["ready"] for x in site.get("/v1/status").json()["databases"]), 90)


def test_a_move_to_a_database_that_is_down_says_so_and_ends_when_it_is_back(page, site, cluster):
    publish(site, *({"account": "mover", "function": "f", "id": str(n)} for n in range(20)))
    site.applied()
    visit(page, "account", account="mover")
    click(page, "Move")
    page.get_by_label("To shard").select_option("pro-0")
    with down(cluster, site):
        confirm(page, "Move")
        expect(page.get_by_role("dialog")).to_have_count(0, **SLOWLY)
        for address in ("/#/account?account=mover", f"{site.other.url}/#/moves"):
            page.goto(address)
            expect(region(page, "Move of mover")).to_contain_text("database pro", **SLOWLY)
            expect(page.get_by_role("main")).to_contain_text("Database pro is down", **SLOWLY)
            expect(page.get_by_role("banner")).to_contain_text("Degraded", **SLOWLY)
    expect(row(region(page, "Recent moves"), "mover")).to_contain_text("Completed", **SLOWLY)
    expect(page.get_by_role("banner")).to_contain_text("Live", **SLOWLY)
    assert counts(site, "mover") == (20, 0)


def test_an_action_on_many_takes_only_what_it_could_count(page, site, cluster):
    publish(site, {"type": "configure", "account": "far", "tier": "pro"})
    site.applied()
    kill(site, "far", numbered(4))
    kill(site, "near", numbered(3))
    visit(page, "dead")
    click(page, "Discard all 7")
    with down(cluster, site):
        confirm(page, "Discard")
        dialog = page.get_by_role("dialog")
        expect(dialog).to_contain_text(re.compile("Nothing was done.*pro"), **SLOWLY)
        assert counts(site, "near") == (0, 3)
        click(dialog, "Go back")
        page.get_by_role("button", name="Discard all 3").click(**SLOWLY)
        expect(dialog).to_contain_text("Those in database pro could not be listed")
        confirm(page, "Discard")
        expect(dialog).to_have_count(0, **SLOWLY)
        expect(
            row(region(page, "Every account"), "far").filter(has_text="requested")
        ).to_have_count(0)
        until(lambda: counts(site, "near") == (0, 0))
    page.mouse.move(0, 0)
    expect(page.get_by_role("button", name="Redrive all 4")).to_be_enabled(**SLOWLY)
    expect(cells(region(page, "Every account"))).to_have_count(4, **SLOWLY)
    expect(region(page, "Every account")).not_to_contain_text("requested")
    assert counts(site, "far") == (0, 4)
