"""What an isolated child makes of the connections, files and terminal of its program."""

import http.client
import multiprocessing
import os
import pty
import socket
import sqlite3
import subprocess
import sys
import textwrap
from contextlib import closing, suppress

import psutil
import psycopg
import pytest
import redis
import urllib3

from tests.executor.support import executor_of, program, running
from tests.support.scripted_service import ScriptedService, eventually

ACCOUNTS = [f"account-{number}" for number in range(40)]
ISOLATED = {"isolate": True}


def offer_to_all(service, function="f"):
    for account in ACCOUNTS:
        service.offer(f"{function} {account}", function=function, account=account)


def errors(service):
    return {id: end for id, end in service.ends().items() if end["outcome"] != "complete"}


def run_for_all(service, handler):
    offer_to_all(service)
    with running(executor_of(service, handler, ISOLATED | {"timeout": 10}, concurrency=4)):
        eventually(lambda: len(service.ends()) == len(ACCOUNTS), 60)


# Each way to ask is used once at import, and leaves a connection open. The table is found only
# through a setting of the session, so a new connection must have been set up as the old one was.
DATABASE_APP = """
    import gc
    import django, psycopg, sqlalchemy as sa
    from django.conf import settings
    from django.db import connection
    from sqlalchemy.orm import Session
    from fairlane import Executor

    QUERY = "select name from accounts, pg_sleep(0.002) where name = %s"
    TEXT = sa.text(QUERY % ":name")
    PATH = "set search_path = shop"

    engine = sa.create_engine(URL.replace("postgresql", "postgresql+psycopg"))
    sa.event.listen(engine, "connect", lambda raw, _: (raw.execute(PATH), raw.commit()))
    session, held = Session(engine), engine.connect()

    options = psycopg.conninfo.conninfo_to_dict(URL)
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname")}
    database["OPTIONS"] = options | {"options": "-c search_path=shop"}
    settings.configure(DATABASES={"default": database})
    django.setup()

    raw = psycopg.connect(URL, prepare_threshold=0)
    raw.execute(PATH)
    raw.execute("set role pg_read_all_data")
    cursor = raw.cursor()

    def by_pool(name):
        with engine.connect() as pooled:
            return pooled.scalar(TEXT, {"name": name})

    def by_django(name):
        with connection.cursor() as cursor:
            cursor.execute(QUERY, [name])
            return cursor.fetchone()[0]

    def by_psycopg(name):
        assert cursor.execute("select current_user").fetchone() == ("pg_read_all_data",)
        return raw.execute(QUERY, [name]).fetchone()[0]

    ways = {
        "pool": by_pool,
        "session": lambda name: session.scalar(TEXT, {"name": name}),
        "connection": lambda name: held.scalar(TEXT, {"name": name}),
        "django": by_django,
        "psycopg": by_psycopg,
    }
    executor = Executor(concurrency=4, timeout=10, grace=0)

    @executor.function(*ways, isolate=True)
    def handler(item):
        assert ways[item.function](item.account) == item.account

    def ask_every_way():
        assert {ask("account-7") for ask in ways.values()} == {"account-7"}
        return raw.info.backend_pid, connection.connection.info.backend_pid

    before = ask_every_way()
    gc.freeze()  # as programs that fork do, to share more memory
    executor.run()
    assert ask_every_way() == before
"""


@pytest.mark.parametrize("hide_psycopg", [False, True])
def test_a_database_opened_at_import_gives_each_account_its_own_rows(
    service, tmp_path, postgres, hide_psycopg
):
    """With psycopg hidden, the frameworks fare as they do on any other driver."""
    url = postgres.new_database()
    with psycopg.connect(url) as connection:
        connection.execute("create schema shop")
        connection.execute("create table shop.accounts (name text)")
        connection.execute("insert into shop.accounts select unnest(%s::text[])", [ACCOUNTS])
    ways = ["pool", "session", "connection", "django", "psycopg"]
    app = f"URL = {url!r}\n{textwrap.dedent(DATABASE_APP)}"
    if hide_psycopg:
        ways.pop()
        app = app.replace(
            "executor.run()", "import sys; del sys.modules['psycopg']; executor.run()"
        )
    for way in ways:
        offer_to_all(service, way)
    with program(service, tmp_path, app) as process:
        eventually(lambda: len(service.ends()) == 40 * len(ways) or errors(service), 90)
        assert errors(service) == {}
        process.terminate()
        assert process.wait(60) == 0


def test_redis_clients_opened_before_get_their_own_replies(service, redis_server):
    url = f"redis://{redis_server.address}"
    clients = [redis.from_url(url), redis.from_url(url, single_connection_client=True)]
    ids = [client.client_id() for client in clients]

    def handler(item):
        for client in clients:
            assert client.client_id() not in ids
            assert client.echo(item.account).decode() == item.account

    run_for_all(service, handler)
    assert errors(service) == {}
    assert [client.client_id() for client in clients] == ids


def test_http_connections_opened_before_get_their_own_replies(service):
    with ScriptedService() as site, urllib3.PoolManager(retries=False) as pool:
        site.intercept = lambda path, body: (200, path[1:])
        plain = http.client.HTTPConnection(site.url.removeprefix("http://"))

        def ask(name):
            plain.request("POST", f"/{name}", "1")
            return {
                plain.getresponse().read(),
                pool.request("POST", f"{site.url}/{name}", body="1").data,
            }

        def handler(item):
            assert ask(item.account) == {item.account.encode()}

        ask("before")
        run_for_all(service, handler)
        assert errors(service) == {}
        peers = set(site.peers)
        assert len(peers) > 2
        assert (ask("after"), site.peers) == ({b"after"}, peers)
        plain.close()


def test_a_connection_that_nothing_can_reopen_fails_and_says_why(service, tmp_path):
    app = """
        import socket, subprocess
        from fairlane import Executor

        listener = socket.create_server(("127.0.0.1", 0))
        client = socket.create_connection(listener.getsockname())
        server, _ = listener.accept()
        helper = subprocess.Popen("cat", stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        executor = Executor(concurrency=1)
        executor.function("socket", isolate=True)(lambda item: client.send(b"child"))
        executor.function("pipe", isolate=True)(lambda item: helper.stdin.write(b"child"))
        executor.run()
        client.send(b"parent")
        assert server.recv(100) == b"parent" == helper.communicate(b"parent")[0]
    """
    for function in ("socket", "pipe"):
        service.offer(function, function=function)
    with program(service, tmp_path, app) as process:
        eventually(lambda: len(service.ends()) == 2)
        process.terminate()
        assert process.wait(60) == 0
    assert all("BrokenPipeError" in end["error"] for end in service.ends().values())
    assert (tmp_path / "log").read_text().count("open it in the lifespan") == 1


def test_a_port_is_free_once_the_program_has_closed_it(service):
    listener = socket.create_server(("127.0.0.1", 0))
    address = listener.getsockname()
    service.offer("a")
    with running(executor_of(service, lambda item: None, ISOLATED)):
        eventually(service.ends)
        listener.close()
        socket.create_server(address).close()


def test_a_file_is_read_from_each_childs_own_place_and_logs_stay_whole(service, tmp_path):
    (tmp_path / "names").write_text("title" + "".join(name.ljust(20) for name in ACCOUNTS))
    receiver, sender = socket.socketpair(type=socket.SOCK_DGRAM)
    with (
        (tmp_path / "names").open("rb", buffering=0) as names,
        (tmp_path / "w").open("w", buffering=1) as written,
        (tmp_path / "a").open("a", buffering=1) as appended,
        receiver,
        sender,
    ):
        assert names.read(5) == b"title"

        def handler(item):
            assert names.tell() == 5
            names.seek(20 * ACCOUNTS.index(item.account), os.SEEK_CUR)
            assert names.read(20).decode().strip() == item.account
            if item.account == ACCOUNTS[-1]:
                sender.send(b"metric")
            else:
                names.seek(5)
            for log in (written, appended):
                log.write(f"{item.account}\n")

        run_for_all(service, handler)
        assert errors(service) == {}
        assert (names.tell(), receiver.recv(100)) == (5, b"metric")
    for log in "wa":
        assert sorted((tmp_path / log).read_text().split()) == sorted(ACCOUNTS)


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_sqlite_keeps_what_children_write_after_the_program_has_closed_it(
    service, tmp_path, journal
):
    database = sqlite3.connect(tmp_path / "db", timeout=30, check_same_thread=False)
    database.executescript(
        f"pragma journal_mode = {journal}; pragma synchronous = off; create table names (name)"
    )

    def handler(item):
        with database:
            database.execute("insert into names values (?)", [item.account])

    with running(executor_of(service, handler, ISOLATED, concurrency=4)):
        eventually(lambda: service.requests)
        database.close()
        offer_to_all(service)
        eventually(lambda: len(service.ends()) == len(ACCOUNTS), 60)
    assert errors(service) == {}
    with closing(sqlite3.connect(tmp_path / "db")) as database:
        assert sorted(name for (name,) in database.execute("select * from names")) == sorted(
            ACCOUNTS
        )


def test_a_child_cannot_end_the_programs_sqlite_transaction(service, tmp_path):
    with closing(sqlite3.connect(tmp_path / "db", check_same_thread=False)) as database:
        database.execute("create table names (name)")
        database.execute("insert into names values ('not yet')")
        service.offer("a")
        with running(executor_of(service, lambda item: database.commit(), ISOLATED)):
            eventually(service.ends)
        assert service.ends()["a"]["error"] == "DatabaseError: not authorized"
        database.rollback()
        assert database.execute("select * from names").fetchall() == []


def test_a_default_socket_timeout_harms_no_child_and_no_socket_of_the_program(service):
    with socket.create_server(("127.0.0.1", 0)) as blocking:
        socket.setdefaulttimeout(5)
        try:

            def handler(item):
                assert socket.getdefaulttimeout() == 5

            run_for_all(service, handler)
        finally:
            socket.setdefaulttimeout(None)
        assert os.get_blocking(blocking.fileno())
    assert errors(service) == {}


@pytest.mark.parametrize("processes", [[], ["--processes=1"]])
def test_a_handler_that_touches_the_terminal_is_not_stopped(service, tmp_path, processes):
    app = f"""
        import subprocess, sys
        from fairlane import Executor

        executor = Executor()

        @executor.function("f", isolate={not processes})
        def handler(item):
            assert sys.stdin.read() == ""
            subprocess.run("stty -echo <&2; read password </dev/tty", shell=True)
    """
    (tmp_path / "app.py").write_text(textwrap.dedent(app))
    (tmp_path / "fairlane.toml").write_text(f'[server]\nurl = "{service.url}"')
    keyboard, terminal = pty.openpty()
    login = "import os, sys; os.login_tty(0); os.execv(sys.executable, sys.orig_argv[3:])"
    work = [sys.executable, "-m", "fairlane", "work", "app:executor", *processes]
    process = subprocess.Popen([sys.executable, "-c", login, *work], cwd=tmp_path, stdin=terminal)
    service.offer("a")
    try:
        eventually(service.ends, 40)
    finally:
        for each in [*psutil.Process(process.pid).children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()
        os.close(keyboard)
        os.close(terminal)
    assert service.outcomes() == {"a": "complete"}


# The program has narrowed each connection to one account by hand. A new one would see them all.
NARROWED_APP = """
    import django, psycopg, sqlalchemy as sa
    from django.conf import settings
    from django.db import connection
    from fairlane import Executor

    options = psycopg.conninfo.conninfo_to_dict(URL)
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname")}
    settings.configure(DATABASES={"default": database | {"OPTIONS": options}})
    django.setup()
    held = sa.create_engine(URL.replace("postgresql", "postgresql+psycopg")).connect()
    raw, hidden = psycopg.connect(URL), psycopg.connect(URL)

    def by_django(sql):
        cursor = connection.cursor()
        cursor.execute(sql)
        return cursor

    ways = {"psycopg": raw.execute, "connection": held.exec_driver_sql, "django": by_django}
    for execute in ways.values():
        execute("set role pg_read_all_data")
        for name in ("policy", "view", "function", "query"):
            execute(f"set app.{name} = 'acme'")
    hidden.execute("create temp view names as select 'acme' as name")
    executor = Executor(concurrency=1)

    @executor.function(*ways, isolate=True)
    def handler(item):
        for source in ("names", "by_view", "by_function()", "current_setting('app.query', true)"):
            assert ways[item.function](f"select * from {source}").fetchall() == [("acme",)], source

    @executor.function("hidden", isolate=True)
    def read_hidden(item):
        hidden.execute("select * from names")

    executor.run()
"""


def test_a_session_that_was_narrowed_by_hand_stays_so_or_fails(service, tmp_path, postgres):
    url = postgres.new_database()
    with psycopg.connect(url) as connection:
        connection.execute("""
            create table names as select unnest('{acme, other}'::text[]) as name;
            alter table names enable row level security;
            create policy own on names
                using (name = coalesce(current_setting('app.policy', true), name));
            create view by_view as select current_setting('app.view', true);
            create function by_function() returns text language sql
                as $$ select CURRENT_SETTING( 'app.function', true) $$;
        """)
    for function in ("psycopg", "connection", "django", "hidden"):
        service.offer(function, function=function)
    with program(service, tmp_path, f"URL = {url!r}\n{textwrap.dedent(NARROWED_APP)}"):
        eventually(lambda: len(service.ends()) == 4, 90)
    assert list(errors(service)) == ["hidden"]
    assert "temporary" in errors(service)["hidden"]["error"]


def test_reading_a_sessions_settings_leaves_no_lock_in_its_transaction(service, postgres):
    with psycopg.connect(postgres.new_database()) as connection:
        connection.execute("create table names (name text); create view seen as table names")
        connection.commit()
        connection.execute("set local app.mark = 'kept'")
        service.offer("a")
        with running(executor_of(service, lambda item: None, ISOLATED)):
            eventually(service.ends)
        held = "select mode from pg_locks where pid = pg_backend_pid() and relation = %s::regclass"
        assert connection.execute(held, ["names"]).fetchall() == []
        assert connection.execute("show app.mark").fetchone() == ("kept",)


def test_a_child_cannot_ask_through_the_programs_socket_pair(service):
    ours, helpers = multiprocessing.Pipe()
    service.offer("a")
    with ours, helpers, running(executor_of(service, lambda item: ours.send("child"), ISOLATED)):
        eventually(service.ends)
        ours.send("program")
        assert helpers.recv() == "program"
    assert "BrokenPipeError" in service.ends()["a"]["error"]


def test_a_process_pool_made_at_import_gives_each_child_its_own_answers(service, tmp_path):
    app = """
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor
        from fairlane import Executor

        fork = multiprocessing.get_context("fork")
        pool, old_style = ProcessPoolExecutor(1, fork), fork.Pool(1)
        executor = Executor(concurrency=4, timeout=10)

        @executor.function("f", isolate=True)
        def handler(item):
            assert pool.submit(str, item.account).result() == item.account

        executor.function("old", isolate=True)(lambda item: old_style.apply(str))
        executor.run()
    """
    offer_to_all(service)
    service.offer("old", function="old")
    with program(service, tmp_path, app):
        eventually(lambda: len(service.ends()) == len(ACCOUNTS) + 1, 60)
    assert {id: end["error"] for id, end in errors(service).items()} == {
        "old": "ValueError: Pool not running"
    }


@pytest.mark.parametrize("use", [("read",), ("readline",), ("seek", 2), ("truncate", 0)])
def test_a_file_whose_position_is_shared_can_only_be_added_to(service, tmp_path, use):
    with (tmp_path / "scratch").open("w+") as scratch:
        print("program", file=scratch, flush=True)

        def handler(item):
            print("child", file=scratch, flush=True)
            getattr(scratch, use[0])(*use[1:])

        service.offer("a")
        with running(executor_of(service, handler, ISOLATED)):
            eventually(service.ends)
        assert "open it in the lifespan" in errors(service)["a"]["error"]
    assert (tmp_path / "scratch").read_text() == "program\nchild\n"
