"""Each sample of docs/recipes.md, used as its text says."""

import os
import sqlite3
import sys
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
import urllib3

from fairlane import Admin, NotFound, Producer
from tests.project.test_docs import RECIPES, samples
from tests.servers import free_port
from tests.servers.hosts import Process
from tests.support.running_service import serving, until

PLANS, RATE_LIMIT, FASTAPI, URLS, JOBS, FOLLOW_UP, IMPORT, DEPLOY, ERASE = samples(
    RECIPES, "python"
)
SETTINGS = """
SECRET_KEY = "test"
ALLOWED_HOSTS = ["127.0.0.1"]
ROOT_URLCONF = "urls"
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": %r}}
"""


def load(sample):
    names = {"__name__": __name__}
    exec(sample, names)
    return SimpleNamespace(**names)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("recipes")) as site:
        yield site


@pytest.fixture
def admin(site, monkeypatch):
    monkeypatch.setenv("FAIRLANE_CONFIG", str(site.config))
    with Admin() as admin:
        yield admin


@pytest.fixture
def producer(site):
    with Producer(site.config) as producer:
        yield producer


@contextmanager
def running(folder, *command):
    env = os.environ | {"PYTHONPATH": str(folder), "DJANGO_SETTINGS_MODULE": "settings"}
    process = Process([sys.executable, "-m", *command], folder / f"{command[0]}.log", env)
    process.start()
    try:
        yield
    finally:
        process.stop()
        print(process.output())


def post_through_gunicorn(folder, account, *arguments):
    address = f"127.0.0.1:{free_port()}"
    url = f"http://{address}/accounts/{account}/exports"
    options = ["--preload", "--workers", "2", "--no-control-socket", "--bind", address]
    with running(folder, "gunicorn", *options, *arguments):
        replies = [until(lambda: urllib3.request("POST", url, retries=False), 60) for _ in range(6)]
    assert {reply.status for reply in replies} == {202}
    return {reply.json()["id"] for reply in replies}


def test_an_upgrade_puts_the_waiting_jobs_under_the_new_limit(site, admin, producer):
    recipe = load(PLANS)
    recipe.set_up_plans(admin)
    ids = [recipe.export(producer, "shop", "free") for _ in range(8)]
    until(lambda: site.item("shop", "export", ids[-1]).get("state"))
    running = []

    def lease():
        running.extend(site.lease("export", max=8, wait=0, ttl=300))
        return len(running)

    until(lambda: lease() == 5)
    assert lease() == 5
    recipe.change_plan(admin, "shop", "pro")
    recipe.change_plan(admin, "unseen", "pro")
    until(lambda: admin.account("shop").move)
    releases = [{"token": each["token"], "outcome": "release"} for each in running]
    assert site.post("/v1/results", {"results": releases}).status == 200
    running.clear()
    until(lambda: admin.account("shop").move is None, 60)
    until(lambda: lease() == 8)
    until(lambda: site.get("/v1/account", account="unseen").json().get("database") == "pro")


def test_a_refusal_pauses_only_that_customer_under_the_shared_limit(fairlane_queue):
    calls = []

    class Api(BaseHTTPRequestHandler):
        def do_POST(self):
            calls.append((self.path, fairlane_queue.now()))
            self.send_response(429 if len(calls) == 1 else 204)
            self.send_header("Retry-After", "30")
            self.end_headers()

    recipe = load(RATE_LIMIT)
    publish = fairlane_queue.producer().enqueue_many
    recipe.share_the_limit(
        SimpleNamespace(set_defaults=lambda **fields: publish([{"type": "defaults", **fields}]))
    )
    with HTTPServer(("127.0.0.1", 0), Api) as api:
        threading.Thread(target=api.serve_forever, daemon=True).start()
        for account in ["a", "b"] * 15:
            url = f"http://127.0.0.1:{api.server_port}/{account}"
            fairlane_queue.producer().enqueue(account, "call-api", url)
        fairlane_queue.drain(recipe.executor, within=300)
        api.shutdown()
    (refused, start), *later = calls
    waits = [(path, (at - start).total_seconds()) for path, at in later]
    assert len(waits) == 30
    assert min(wait for path, wait in waits if path == refused) >= 30
    assert min(wait for path, wait in waits if path != refused) < 30
    assert sum(wait < 60 for _, wait in waits) <= 20


def test_fastapi_enqueues_from_forked_workers(site, admin, tmp_path):
    (tmp_path / "api.py").write_text(FASTAPI)
    ids = post_through_gunicorn(tmp_path, "fast", "--worker-class", "asgi", "api:app")
    until(lambda: all(site.item("fast", "export", id).get("state") for id in ids))
    assert len(ids) == 6


def test_django_enqueues_from_forked_workers_and_handles_with_its_database(admin, tmp_path):
    (tmp_path / "settings.py").write_text(SETTINGS % str(tmp_path / "shop.db"))
    (tmp_path / "urls.py").write_text(URLS)
    (tmp_path / "jobs.py").write_text(JOBS)
    (tmp_path / "wsgi.py").write_text(
        "import django.core.wsgi, urls\napplication = django.core.wsgi.get_wsgi_application()"
    )
    ids = post_through_gunicorn(tmp_path, "django", "wsgi")
    assert len(ids) == 6
    with closing(sqlite3.connect(tmp_path / "shop.db", timeout=30)) as database:
        database.execute("CREATE TABLE exports (id TEXT PRIMARY KEY)")
        with running(tmp_path, "fairlane", "work", "jobs:executor"):
            until(lambda: ids <= {id for (id,) in database.execute("SELECT id FROM exports")}, 60)


def test_a_handler_that_runs_twice_adds_one_follow_up(admin, fairlane_capture):
    recipe = load(FOLLOW_UP)
    recipe.executor.function("send-receipt")(lambda item: None)
    fairlane_capture.producer().enqueue("acme", "charge", {"order": 7}, id="7")
    recipe.charge(fairlane_capture.enqueued("charge")[0])
    ran = fairlane_capture.drain(recipe.executor)
    recipe.producer.close()
    assert sorted(item.id for item in ran) == ["7", "receipt-7"]


def test_an_import_shows_its_progress_and_ends_with_one_summary(fairlane_queue, capsys):
    recipe = load(IMPORT)
    rows = [{"email": "a@example.com"}, {}, {"email": "b@example.com"}]
    recipe.start_import(fairlane_queue.producer(), "acme", "import-7", rows)
    assert recipe.progress(fairlane_queue, "acme", "import-7") == "row 0 of 3"
    fairlane_queue.drain(recipe.executor)
    assert recipe.progress(fairlane_queue, "acme", "import-7") == "row 3 of 3"
    assert capsys.readouterr().out == "2 imported, 1 refused\n"


def test_new_code_runs_what_the_old_code_enqueued(fairlane_queue, capsys):
    producer = fairlane_queue.producer()
    producer.enqueue("acme", "invoice", {"number": 1})
    producer.enqueue("acme", "send-invoice", {"number": 2, "currency": "NOK"})
    fairlane_queue.drain(load(DEPLOY).executor)
    assert sorted(capsys.readouterr().out.splitlines()) == ["1 USD", "2 NOK"]


def test_erasing_returns_once_the_customer_is_gone(site, admin):
    site.enqueue("leaver", "send-email", "1")
    load(ERASE).erase_customer(admin, "leaver")
    with pytest.raises(NotFound):
        admin.explain("leaver", "send-email", "1")
