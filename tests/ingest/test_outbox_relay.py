"""The relay under PostgreSQL's less common settings, and when it or the server fails."""

import json
import os
import select
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest
from psycopg.conninfo import make_conninfo

from fairlane import Refused, Unavailable
from fairlane.ingest.outbox_relay import OutboxRelay
from fairlane.outbox import Outbox
from tests.ingest.test_outbox import App
from tests.servers import Postgres
from tests.support.running_service import until

outbox = Outbox()
INSERT = "INSERT INTO fairlane_outbox (event) VALUES (%s)"
TABLES = "SELECT schemaname FROM pg_tables WHERE tablename = 'fairlane_outbox' ORDER BY 1"


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def app(postgres, stack):
    return App(postgres.new_database(), stack)


class SlowToSync(Postgres):
    options = ("-c", "synchronous_commit=off", "-c", "wal_writer_delay=10s")

    def crash(self):
        os.kill(self.pid, signal.SIGQUIT)
        until(lambda: not self.running())


@pytest.mark.usefixtures("postgres")
def test_a_crash_cannot_undo_a_transaction_whose_row_was_published(stack):
    folder = stack.enter_context(TemporaryDirectory(prefix="fairlane-postgres-"))
    server = stack.enter_context(SlowToSync(Path(folder, "server")))
    app = App(server.url, stack)
    app.sql("CREATE TABLE orders (id text)")
    app.sql("CHECKPOINT")
    with app.connect() as connection:
        connection.execute("INSERT INTO orders VALUES ('a')")
        outbox.enqueue(connection, "acme", "f", id="a")
    publish = app.rig.publisher.publish

    def publish_and_crash(*given, **options):
        publish(*given, **options)
        server.crash()

    with patch.object(app.rig.publisher, "publish", publish_and_crash), pytest.raises(Unavailable):
        app.relay.step(wait=0)
    server.start()
    assert app.ids() == ["a"]
    assert app.connect().execute("SELECT id FROM orders").fetchall() == [("a",)]


def forward(listener, port, most_bytes):
    """Carry one connection until the server has sent `most_bytes`. Return its sockets, open."""
    client, server = listener.accept()[0], socket.socket()
    server.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65_536)
    server.connect(("127.0.0.1", port))
    while most_bytes > 0:
        for source in select.select([client, server], [], [])[0]:
            chunk = source.recv(65_536)
            assert chunk, "the connection ended"
            (server if source is client else client).sendall(chunk)
            most_bytes -= len(chunk) * (source is server)
    return client, server


def test_a_relay_that_freezes_while_it_reads_a_large_batch_blocks_no_other(app, postgres):
    ids = [str(number) for number in range(17)]
    app.commit(*ids, data="x" * 500_000)
    app.relay = app.new_relay(url=make_conninfo(app.url, options="-c lock_timeout=10s"))
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        frozen = app.new_relay(url=make_conninfo(app.url, port=listener.getsockname()[1]))
        step = pool.submit(frozen.step, wait=0)
        client, server = forward(listener, postgres.port, most_bytes=100_000)
        with client, server:
            assert sorted(app.ids()) == sorted(ids)
        assert isinstance(step.exception(), Unavailable)


def test_a_relay_that_wakes_late_publishes_no_row_that_has_gone_or_changed(app):
    app.commit("gone", "changed", "same")
    read = OutboxRelay._read

    def read_and_freeze(*given):
        rows = read(*given)
        app.sql("DELETE FROM fairlane_outbox WHERE event LIKE '%gone%'")
        app.sql("UPDATE fairlane_outbox SET event = replace(event, 'ged', 'ges') WHERE number = 2")
        return rows

    with patch.object(OutboxRelay, "_read", read_and_freeze):
        app.relay.step(wait=0)
    assert sorted(app.ids()) == ["changes", "same"]


def test_a_relay_creates_no_table_beside_one_outside_its_search_path(app):
    app.sql("CREATE SCHEMA shop; ALTER TABLE fairlane_outbox SET SCHEMA shop")
    id = outbox.enqueue(app.connect(autocommit=True, options="-c search_path=shop"), "acme", "f")
    with pytest.raises(Refused, match=r"--table shop\.fairlane_outbox"):
        app.new_relay().step(wait=0)
    assert app.sql(TABLES).fetchall() == [("shop",)]
    app.relay = app.new_relay("shop.fairlane_outbox")
    assert app.ids() == [id]


def test_a_relay_does_not_go_on_watching_its_table_once_a_migration_makes_another(app):
    app.connect(autocommit=True).execute("CREATE TEMPORARY TABLE fairlane_outbox ()")
    assert app.relay.step(wait=0) == 0
    app.sql(f"CREATE SCHEMA shop; SET search_path = shop; {outbox.create_sql}")
    for relay in (app.relay, app.new_relay()):
        with pytest.raises(Refused, match=r"public\.fairlane_outbox.*shop\.fairlane_outbox"):
            relay.step(wait=0)


def encoded(postgres, stack, encoding):
    return App(postgres.new_database(f"ENCODING '{encoding}' TEMPLATE template0"), stack)


@pytest.mark.parametrize("encoding", ["LATIN1", "WIN1252", "SQL_ASCII", "UTF8"])
def test_text_arrives_as_written_in_any_encoding(postgres, stack, encoding):
    app = encoded(postgres, stack, encoding)
    # Escaped, the last is over a record's size.
    datas = ["é", "é 😀 日本 \\u00e9 \\é \x00", "é" * 250_000]
    writer = app.connect(autocommit=True, client_encoding="UTF8")
    for data in datas:
        event = {"account": "café", "function": "f", "data": data}
        writer.execute(INSERT, [json.dumps(event, ensure_ascii=data != "é")])
    found = [(lease.account, json.loads(bytes(lease.data))) for lease in app.run()]
    assert sorted(found) == sorted(("café", data) for data in datas)


def test_the_encoding_that_the_relays_role_asks_for_changes_nothing(app):
    app.commit("a", data="😀")
    app.relay = app.new_relay(url=make_conninfo(app.url, client_encoding="LATIN1"))
    assert [json.loads(bytes(lease.data)) for lease in app.run()] == ["😀"]


@pytest.mark.parametrize("encoding", ["WIN1252", "SQL_ASCII"])
def test_a_row_with_a_byte_that_is_no_character_is_set_aside(postgres, stack, encoding):
    app = encoded(postgres, stack, encoding)
    bad = b'{"account": "acme", "function": "f", "data": "\x81"}'
    app.sql(INSERT % f"convert_from(%s, '{encoding}')", [bad])
    app.commit("good")
    assert app.ids() == ["good"]
    assert app.sql("SELECT FROM fairlane_outbox WHERE error LIKE '%0x81%'").rowcount == 1
