"""The manual's progress page, in a browser, on real processes and through a move."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import urllib3
from playwright.sync_api import expect

from tests.project.test_docs import ROOT, samples
from tests.servers import free_port
from tests.support.browser import WAIT_MS, chromium, tab
from tests.support.live import site_on


@contextmanager
def application(port, page, token):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            text = json.dumps({"token": token()}) if self.path == "/queue-token" else page
            self.send_response(200)
            self.end_headers()
            self.wfile.write(text.encode())

    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize("engines", ["embedded", "servers"])
def test_a_page_of_another_origin_follows_its_item(engines, request):
    port = free_port()
    origin = f"http://127.0.0.1:{port}"
    server = {"signing_key": "k" * 32, "origins": [origin]}
    with site_on(engines, request, server=server) as site, chromium() as browser:
        standby, lives = site.serve(), iter([0.001])  # its first token has expired
        (html,) = samples(ROOT / "docs/customers.md", "html")
        html = html.replace("https://queue.example.com", standby.url)

        def token():
            return site.admin.token("acme", ttl=next(lives, 600), publish=["export"])

        def post(path, **body):
            return urllib3.request("POST", standby.url + path, json=body, timeout=30).json()

        def run(**result):
            (lease,) = site.until(lambda: post("/v1/leases", executor="e", wait=5)["leases"])
            reply = post("/v1/results", results=[{"token": lease["token"]} | result])
            assert reply["results"][0]["status"] == "ok"

        with application(port, html, token), tab(browser, origin) as (page, _):
            page.goto("/")
            page.click("button")
            shown = expect(page.locator("output"))
            shown.to_have_text("Waiting", timeout=WAIT_MS)
            run(outcome="release", progress=40)
            shown.to_have_text("40%", timeout=WAIT_MS)
            site.admin.move("acme", "pro", wait=True, timeout=60)
            run(outcome="complete", result="a.csv")
            shown.to_have_text("Done: a.csv", timeout=WAIT_MS)

        headers = {"Authorization": f"Bearer {token()}"}
        site.admin.erase("acme", wait=True, timeout=60)
        assert urllib3.request("GET", f"{site.url}/v1/schedules", headers=headers).status == 401
