"""With FAIRLANE_FULL=1, each test also runs on real Kafka and FoundationDB, as `-k servers`."""

import pytest

from tests.support.browser import chromium, tab
from tests.support.dashboard import TwoServices
from tests.support.deployment import FULL, new_namespace


# Not for the session: while Playwright is open, this thread cannot run an event loop of its own.
@pytest.fixture(scope="package")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture(scope="module", params=["embedded", "servers"] if FULL else ["embedded"])
def site(request, browser, tmp_path_factory):
    settings = {"namespace": new_namespace()}
    if request.param == "servers":
        fixture = request.getfixturevalue
        settings |= {"clusters": fixture("fdb_clusters"), "kafka": fixture("kafka")}
    with TwoServices(tmp_path_factory.mktemp("dashboard"), **settings).started() as site:
        yield site


@pytest.fixture
def page(browser, site):
    """A tab on the first service. Only a failed request may leave an error in its console."""
    with tab(browser, site.url) as (page, problems):
        yield page
    assert [each for each in problems if not each.startswith("Failed to load resource")] == []
