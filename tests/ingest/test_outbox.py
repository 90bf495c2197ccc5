"""Enqueueing in a transaction of a real PostgreSQL."""

import asyncio
import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from random import Random
from unittest.mock import patch

import django.db.transaction
import psycopg
import pytest
import sqlalchemy
from django.conf import settings
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from fairlane import InvalidInput, PublishError, QueueFull, Refused, Unavailable
from fairlane.ingest.outbox_relay import OutboxRelay
from fairlane.ingest.outbox_table import DEFAULT_TABLE, OutboxTable
from fairlane.outbox import Outbox
from tests.support.deployment import FULL, Deployment
from tests.support.rig import Rig
from tests.support.running_service import until

DATA = {"text": "100% :name %s '; -- \x00 é 😀", "big": 10**30}
outbox = Outbox()


class App:
    """An application's database, and relays from it to a queue in memory."""

    def __init__(self, url, stack):
        self.url, self._stack, self.rig = url, stack, Rig()
        self.sql = self.connect(autocommit=True).execute
        self.relay = self.new_relay()
        self.relay.step(wait=0)

    def connect(self, **options):
        return self._stack.enter_context(closing(psycopg.connect(self.url, **options)))

    def new_relay(self, table=DEFAULT_TABLE, url=None):
        relay = OutboxRelay(url or self.url, OutboxTable(table), self.rig.publisher)
        return self._stack.enter_context(closing(relay))

    def commit(self, *ids, **options):
        with psycopg.connect(self.url) as connection:
            for id in ids:
                outbox.enqueue(connection, "acme", "f", id=id, **options)

    def run(self):
        while self.relay.step(wait=0):
            pass
        return self.rig.drain()

    def ids(self):
        return [lease.id for lease in self.run()]


@pytest.fixture
def app(postgres):
    with ExitStack() as stack:
        yield App(postgres.new_database(), stack)


def with_psycopg(url, commit):
    with closing(psycopg.connect(url)) as connection:
        id = outbox.enqueue(connection, "acme", "f", DATA)
        (connection.commit if commit else connection.rollback)()
    return id


async def with_async_psycopg(url, commit):
    async with await psycopg.AsyncConnection.connect(url) as connection:
        id = await outbox.enqueue(connection, "acme", "f", DATA)
        await (connection.commit if commit else connection.rollback)()
    return id


def alchemy(create, url):
    return create(url.replace("://", "+psycopg://"), poolclass=sqlalchemy.NullPool)


def with_sqlalchemy(url, commit, begin=sqlalchemy.Engine.connect):
    with begin(alchemy(sqlalchemy.create_engine, url)) as connection:
        id = outbox.enqueue(connection, "acme", "f", DATA)
        (connection.commit if commit else connection.rollback)()
    return id


def with_session(url, commit):
    return with_sqlalchemy(url, commit, Session)


async def with_async_session(url, commit):
    async with AsyncSession(alchemy(create_async_engine, url)) as session:
        id = await outbox.enqueue(session, "acme", "f", DATA)
        await (session.commit if commit else session.rollback)()
    return id


def with_django(url, commit):
    if not settings.configured:
        parts = {name.upper(): value for name, value in conninfo_to_dict(url).items()}
        database = parts | {"ENGINE": "django.db.backends.postgresql", "NAME": parts["DBNAME"]}
        settings.configure(DATABASES={"default": database})
        django.setup()
    with closing(django.db.connection), django.db.transaction.atomic():
        id = outbox.enqueue(django.db.connection, "acme", "f", DATA)
        django.db.transaction.set_rollback(not commit)
    return id


@pytest.mark.parametrize(
    "write",
    [
        with_psycopg,
        with_async_psycopg,
        with_sqlalchemy,
        with_session,
        with_async_session,
        with_django,
    ],
)
def test_a_commit_publishes_one_item_and_a_rollback_none(app, write):
    ids = [write(app.url, commit) for commit in (False, True, False)]
    ids = [id if isinstance(id, str) else asyncio.run(id) for id in ids]
    (lease,) = app.run()
    assert (lease.id, json.loads(bytes(lease.data))) == (ids[1], DATA)
    assert app.sql("SELECT count(*) FROM fairlane_outbox").fetchone() == (0,)


def test_transactions_may_commit_out_of_order(app):
    early = app.connect()
    outbox.enqueue(early, "acme", "f", id="early")
    app.commit("late")
    assert app.ids() == ["late"]
    early.commit()
    assert app.ids() == ["early"]


def test_options_are_those_of_a_producer(app):
    app.commit("a", delay=60, key="k", env="test")
    assert app.ids() == []
    app.rig.advance(61)
    assert [(lease.env, lease.key) for lease in app.run()] == [("test", "k")]


def test_a_row_that_was_published_but_not_deleted_is_still_one_item(app):
    app.commit(None)
    app.sql("""INSERT INTO fairlane_outbox (event) VALUES ('{"account": "a", "function": "f"}')""")
    publish = app.rig.publisher.publish

    def unconfirmed(*given, **options):
        publish(*given, **options)
        raise PublishError("no answer")

    with patch.object(app.rig.publisher, "publish", unconfirmed), pytest.raises(Unavailable):
        app.relay.step(wait=0)
    assert len(app.rig.drain()) == 2
    app.rig.command("move", "acme", to="pro")
    assert app.ids() == []
    assert app.sql("SELECT count(*) FROM fairlane_outbox").fetchone() == (0,)


def test_a_commit_wakes_the_relay(app):
    idle = """SELECT FROM pg_stat_activity WHERE application_name = 'fairlane outbox'
        AND query = 'COMMIT' AND state = 'idle' AND state_change > %s"""
    (now,) = app.sql("SELECT now()").fetchone()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(app.relay.step, wait=60)
        until(lambda: app.sql(idle, [now]).rowcount)
        assert not waiting.done()
        app.commit("a")
        assert waiting.result(timeout=30) == 0
    assert app.ids() == ["a"]


def test_bad_rows_are_set_aside_and_can_be_corrected(app):
    good = {"account": "acme", "function": "f"}
    bad = {
        "{": "JSON",
        json.dumps(good | {"tier": "gold", "id": "mended"}): "unknown tier",
        json.dumps(good | {"\x00😀": 1}): "unknown field",
        json.dumps(good | {"v": 99}): "newer",
        json.dumps(good | {"type": "cancel", "id": "last"}): "only enqueues",
        " " * 9_000_000: "over 900000 bytes",
    }
    for text in bad:
        app.sql("INSERT INTO fairlane_outbox (event) VALUES (%s)", [text])
    app.sql("INSERT INTO fairlane_outbox (event) SELECT '' FROM generate_series(1, 1000)")
    app.commit("last")
    assert app.ids() == ["last"]
    errors = app.sql("SELECT error FROM fairlane_outbox ORDER BY number").fetchall()
    assert len(errors) == len(bad) + 1000
    for (error,), words in zip(errors, bad.values(), strict=False):
        assert words in error
    app.sql("UPDATE fairlane_outbox SET event = replace(event, 'gold', 'pro'), error = NULL")
    assert app.ids() == ["mended"]


def test_an_account_that_is_full_blocks_nothing_and_loses_nothing(app):
    app.rig.command("configure", "acme", max_queued=1)
    app.rig.enqueue("acme", count=2, id="old")
    app.rig.advance(5)
    with pytest.raises(QueueFull):
        app.rig.enqueue("acme")
    app.commit("new")
    assert app.ids() == ["old0", "old1", "new"]


def test_a_batch_is_bounded_in_bytes(app):
    app.commit(*map(str, range(20)), data="x" * 500_000)
    assert [app.relay.step(wait=0) for _ in range(3)] == [17, 3, 0]


def test_two_relays_keep_the_order_of_commits(app):
    app.rig.command("configure", "acme", function="f", ordered=True)
    ids, done = [str(number) for number in range(60)], threading.Event()

    def relay(own):
        while own.step(wait=0.05) or not done.is_set():
            pass

    with ThreadPoolExecutor() as pool:
        relays = [pool.submit(relay, each) for each in (app.relay, app.new_relay())]
        try:
            with psycopg.connect(app.url, autocommit=True) as connection:
                for id in ids:
                    outbox.enqueue(connection, "acme", "f", id=id, key="k")
        finally:
            done.set()
        for each in relays:
            each.result()
    assert app.ids() == ids


def test_a_relay_that_freezes_in_its_turn_loses_it(app, monkeypatch):
    monkeypatch.setattr("fairlane.ingest.outbox_relay._TURN_MS", 500)
    frozen = app.new_relay()
    app.commit("a")

    def freeze(*_, **__):
        monkeypatch.undo()
        assert app.ids() == ["a"]  # the other relay waits here for its turn

    monkeypatch.setattr(app.rig.publisher, "publish", freeze)
    with pytest.raises(Unavailable):
        frozen.step(wait=0)
    app.commit("b")
    assert frozen.step(wait=0) == 1


def test_a_relay_goes_on_after_postgresql_restarts(app, postgres):
    app.commit("a")
    postgres.restart()
    with pytest.raises(Unavailable, match="PostgreSQL"):
        app.relay.step(wait=0)
    assert app.ids() == ["a"]


def test_a_migration_may_create_the_table_for_a_relay_with_few_rights(app, namespace):
    own = Outbox("jobs.order")
    app.sql(f"CREATE SCHEMA jobs; CREATE ROLE {namespace} LOGIN")
    app.sql(f"GRANT USAGE ON SCHEMA jobs TO {namespace}")
    app.relay = app.new_relay("jobs.order", app.url.replace("tester", namespace))
    with pytest.raises(Refused, match="permission denied"):
        app.relay.step(wait=0)
    app.sql(own.create_sql)
    app.sql(f'GRANT SELECT, UPDATE, DELETE ON jobs."order" TO {namespace}')
    id = own.enqueue(app.connect(autocommit=True), "acme", "f")
    assert app.ids() == [id]


def test_bad_input_leaves_the_transaction_usable(app):
    with psycopg.connect(app.url) as connection:
        with pytest.raises(InvalidInput, match="`data` is nan"):
            outbox.enqueue(connection, "acme", "f", float("nan"))
        with pytest.raises(InvalidInput, match="dealy"):
            outbox.enqueue(connection, "acme", "f", dealy=5)
        outbox.enqueue(connection, "acme", "f", id="a")
    assert app.ids() == ["a"]
    with pytest.raises(InvalidInput, match="of type Engine"):
        outbox.enqueue(alchemy(sqlalchemy.create_engine, app.url), "acme", "f")
    with pytest.raises(InvalidInput, match="cannot name the outbox table"):
        Outbox('a"; DROP TABLE users')


def test_a_malformed_url_is_refused_without_showing_its_password(tmp_path):
    with Deployment(tmp_path) as site:
        relay = site.spawn("outbox", "postgresql+psycopg://me:hunter2@127.0.0.1/app", wait=False)
        site.until(lambda: not relay.running(), "the relay to end")
        assert relay.returncode == 2
        assert "URL is malformed" in relay.output() and "hunter2" not in relay.output()


@pytest.mark.parametrize("form", ["embedded", "servers"])
def test_each_commit_runs_once_while_two_relays_are_killed(form, postgres, tmp_path, request):
    servers = {}
    if form == "servers":
        servers["clusters"] = request.getfixturevalue("fdb_clusters")
        servers |= {name: request.getfixturevalue(name) for name in ("kafka", "namespace")}
    url, done = postgres.new_database(), threading.Event()

    def write(seed):
        draws, committed = Random(seed), []
        with psycopg.connect(url) as connection:
            while not done.is_set():
                id = outbox.enqueue(connection, f"account-{draws.randrange(9)}", "f")
                done.wait(draws.uniform(0, 0.2))
                if draws.random() < 0.3:
                    connection.rollback()
                else:
                    connection.commit()
                    committed.append(id)
        return committed

    with Deployment(tmp_path, **servers) as site, ThreadPoolExecutor() as pool:
        site.init()
        site.spawn("dev", "--runner", "direct", url=site.url)
        relays = [site.spawn("outbox", url) for _ in range(2)]
        site.work()
        site.until(lambda: all("relaying" in each.output() for each in relays), "the relays")
        writers = [pool.submit(write, seed) for seed in range(4)]
        try:
            for round in range(1, 21 if FULL else 4):
                goal = len(site.runs("end")) + 10
                site.until(lambda goal=goal: len(site.runs("end")) >= goal, "more items")
                relays[round % 2].kill()
                relays[round % 2].start()
        finally:
            done.set()
        committed = [id for each in writers for id in each.result()]
        with psycopg.connect(url, autocommit=True) as connection:
            site.until(lambda: not connection.execute("SELECT FROM fairlane_outbox").rowcount)
        site.drain()
        assert Counter(run.id for run in site.runs("end")) == Counter(committed)
        site.until(lambda: relays[0].output().count("relaying") > 1, "the relay's return")
        relays[0].stop()
        assert relays[0].returncode == 0
