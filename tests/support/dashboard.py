"""An installation with two services, and the steps that browser tests share."""

from contextlib import ExitStack, contextmanager
from copy import copy
from urllib.parse import urlencode

from playwright.sync_api import expect

from fairlane._services import ROLES, running
from fairlane.runtime.addresses import Address
from fairlane.runtime.config import load_config
from tests.servers import free_port
from tests.support.browser import WAIT_MS
from tests.support.running_service import Site, until

expect.set_options(timeout=WAIT_MS)


class TwoServices(Site):
    """`other` is the same site, reached through its second service."""

    def __init__(self, folder, **settings):
        super().__init__(folder, log={"partitions": 2}, **settings)
        self.other = copy(self)
        self.other.url = f"http://127.0.0.1:{free_port()}"
        self._processors = ExitStack()

    @contextmanager
    def started(self):
        config = load_config(self.config)
        with (
            running(config, roles=ROLES, init=True),
            running(config, roles=ROLES, listen=Address.of_url(self.other.url)),
            self._processors,
        ):
            self._process()
            yield self

    @contextmanager
    def lagging(self):
        """No processor runs meanwhile. It ends once all that was published has been applied."""
        self._processors.close()
        try:
            yield
        finally:
            self._process()
        self.applied()

    def applied(self):
        def lag():
            return [
                x
                for each in self.get("/v1/status").json()["databases"]
                for x in each["lag"].values()
            ]

        until(lambda: not any(lag()) and not any(lag()))

    def _process(self):
        config = load_config(self.config)
        self._processors.enter_context(running(config, databases=config.databases, runner="direct"))


def visit(page, name, **query):
    page.goto(f"/#/{name}?{urlencode(query)}")


def click(scope, name, role="button"):
    scope.get_by_role(role, name=name, exact=True).first.click()


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def publish(site, *events):
    assert site.post("/v1/events", {"events": events}).status == 202


def settle(site, lease, outcome, **fields):
    result = {"token": lease["token"], "outcome": outcome} | fields
    assert site.post("/v1/results", {"results": [result]}).json()["results"][0]["status"] == "ok"


def kill(site, account, errors):
    """Make a dead letter for each id, in that order. The function is named after the account."""
    publish(site, *({"account": account, "function": account, "id": id} for id in errors))
    leases = []
    while len(leases) < len(errors):
        leases += site.lease(account, max=len(errors), ttl=600)
    results = [
        {"token": each["token"], "outcome": "fail", "fatal": True, "error": errors[each["id"]]}
        for each in leases
    ]
    assert site.post("/v1/results", {"results": results}).status == 200


def numbered(total, error="boom"):
    return {f"i{n:03}": error for n in range(total)}


def counts(site, account):
    found = site.get("/v1/account", account=account).json()
    return found["queued"], found["dead"]


def row(scope, text):
    return scope.get_by_role("row").filter(has_text=text)


def confirm(page, verb):
    click(page.get_by_role("dialog"), verb)


def cells(scope):
    """The first of each row."""
    return scope.locator("tbody td:first-child")


def set_hidden(page, hidden):
    """Headless tabs are always visible. Showing one again also refreshes it at once."""
    page.evaluate(
        """value => {
            Object.defineProperty(document, "hidden", {value, configurable: true});
            document.dispatchEvent(new Event("visibilitychange"));
        }""",
        hidden,
    )
