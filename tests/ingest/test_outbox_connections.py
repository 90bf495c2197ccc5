"""The outbox on less usual connections and databases, on a real PostgreSQL."""

import asyncio
import json
from contextlib import ExitStack, closing

import psycopg
import pytest
import sqlalchemy
from sqlalchemy.ext.asyncio import (
    AsyncSession,
    async_scoped_session,
    async_sessionmaker,
    create_async_engine,
)
from sqlalchemy.orm import DeclarativeBase, Session, scoped_session, sessionmaker

from fairlane import InvalidInput
from fairlane.schemas.limits import MAX_DATA_BYTES
from tests.ingest.test_outbox import DATA, App, alchemy, outbox, with_psycopg, with_session


class Shop(DeclarativeBase):
    pass


class Reports(DeclarativeBase):
    pass


@pytest.fixture(scope="module", params=["UTF8", "LATIN1"])
def app(postgres, request):
    with ExitStack() as stack:
        yield App(postgres.new_database(f"ENCODING {request.param} TEMPLATE template0"), stack)


def with_raw_cursors(url, commit):
    with closing(psycopg.connect(url, cursor_factory=psycopg.RawCursor)) as connection:
        id = outbox.enqueue(connection, "acme", "f", DATA)
        (connection.commit if commit else connection.rollback)()
    return id


def with_one_raw_cursor(url, commit):
    with closing(psycopg.connect(url)) as connection:
        id = outbox.enqueue(psycopg.RawCursor(connection), "acme", "f", DATA)
        (connection.commit if commit else connection.rollback)()
    return id


async def with_async_raw_cursors(url, commit):
    connecting = psycopg.AsyncConnection.connect(url, cursor_factory=psycopg.AsyncRawCursor)
    async with await connecting as connection:
        id = await outbox.enqueue(connection, "acme", "f", DATA)
        await (connection.commit if commit else connection.rollback)()
    return id


def binds(create, url):
    """The second database is the server's own, which has no outbox table."""
    other = f"{url.rpartition('/')[0]}/postgres"
    return {Reports: alchemy(create, other), Shop: alchemy(create, url)}


def in_session(session, commit):
    with closing(session):
        id = outbox.enqueue(session, "acme", "f", DATA)
        (session.commit if commit else session.rollback)()
    return id


def with_one_bind(url, commit):
    engines = {Shop: alchemy(sqlalchemy.create_engine, url)}
    engines[Reports] = sqlalchemy.create_engine("sqlite://")
    return in_session(Session(binds=engines), commit)


def with_two_binds(url, commit):
    sessions = sessionmaker(binds=binds(sqlalchemy.create_engine, url))
    return in_session(scoped_session(sessions), commit)


async def with_async_binds(url, commit, scoped=False):
    sessions = async_sessionmaker(binds=binds(create_async_engine, url), class_=AsyncSession)
    session = async_scoped_session(sessions, asyncio.current_task) if scoped else sessions()
    id = await outbox.enqueue(session, "acme", "f", DATA)
    await (session.commit if commit else session.rollback)()
    await session.close()
    return id


def with_scoped_async_binds(url, commit):
    return with_async_binds(url, commit, scoped=True)


@pytest.mark.parametrize(
    "write",
    [
        with_psycopg,
        with_session,
        with_raw_cursors,
        with_one_raw_cursor,
        with_async_raw_cursors,
        with_one_bind,
        with_two_binds,
        with_async_binds,
        with_scoped_async_binds,
    ],
)
def test_a_commit_publishes_the_item_unchanged_and_a_rollback_nothing(app, write):
    ids = [write(app.url, commit) for commit in (False, True)]
    ids = [id if isinstance(id, str) else asyncio.run(id) for id in ids]
    (lease,) = app.run()
    assert (lease.id, json.loads(bytes(lease.data))) == (ids[1], DATA)


def test_names_and_the_largest_data_may_be_in_any_script(app):
    data = "\\u0416\\" + "Ж" * (MAX_DATA_BYTES // 2 - 6)
    with psycopg.connect(app.url) as connection:
        outbox.enqueue(connection, "東京", "f", data, id="😀")
    (lease,) = app.run()
    assert (lease.account, lease.id, json.loads(bytes(lease.data))) == ("東京", "😀", data)


def test_a_session_with_no_one_place_for_the_row_is_told_what_to_give(app):
    shop, twin = (alchemy(sqlalchemy.create_engine, app.url) for _ in range(2))
    for engines in ({}, {Shop: shop, Reports: twin}):
        with Session(binds=engines) as session, pytest.raises(InvalidInput, match="bind_argu"):
            outbox.enqueue(session, "acme", "f")
    with Session(binds=engines) as session, session.begin():
        id = outbox.enqueue(session.connection(bind_arguments={"bind": shop}), "acme", "f")
    assert app.ids() == [id]
