"""Gives a child's psycopg 3 connection a new session with the settings of the program's.

A role, a search path or a setting such as `app.tenant` may be all that hides other accounts' rows.
"""

import gc
import re
from contextlib import suppress
from types import CodeType
from typing import Any

Session = tuple[Any, bytes]  # a connection, and the SQL that sets up a session like its own

# PostgreSQL lists no setting with a name of the user's own, so they are found where they are read.
_READS_SETTING = r"(?i)current_setting\s*\(\s*'+(\w+\.[\w.]+)'"

# The two settings that say who the user is are not listed either. They come last, since a new user
# may not be allowed to make the others.
_SETUP = """
    with sources (text) as (
        select concat(qual, with_check) from pg_policies
        union all select pg_get_expr(adbin, adrelid) from pg_attrdef
        union all select definition from pg_views where schemaname !~ '^(pg_|information_schema$)'
        union all select pg_get_functiondef(oid) from pg_proc where prokind <> 'a'
            and pronamespace::regnamespace::text !~ '^(pg_|information_schema$)'
    )
    select string_agg(format('select set_config(%L, %L, false)', name, value), ';'), exists (
        select from pg_class as temporary join pg_class as hidden using (relname)
        where temporary.relnamespace = pg_my_temp_schema() and hidden.relpersistence <> 't'
    )
    from unnest(
        array(select name from pg_settings where source = 'session' and name !~ '^transaction_')
        || array(
            select (regexp_matches(text, $${pattern}$$, 'g'))[1] from sources
            union select unnest('{{{names}}}'::text[]) except select name from pg_settings
        )
        || '{{session_authorization, role}}'
    ) as name, current_setting(name, true) as value
    where value is not null
"""
_REFUSAL = b"""do $$ begin raise
    'a temporary table hides another in this session, so open the connection in the lifespan';
end $$"""


def read(connections: list[Any], objects: list[Any]) -> list[Session]:
    """Leaves out those that the program is in the middle of using."""
    sessions: list[Session] = []
    if connections:
        query = _SETUP.format(pattern=_READS_SETTING, names=",".join(_names_read_by(objects)))
        for each in connections:
            with suppress(Exception):  # It is broken in the program too.
                if setup := _setup(each, query):
                    sessions.append((each, setup))
    return sessions


def _names_read_by(objects: list[Any]) -> set[str]:
    """From the SQL in the program's variables and functions."""
    held = gc.get_referents(*objects)
    held += [each for code in held if type(code) is CodeType for each in code.co_consts]
    texts = (each for each in held if type(each) is str and "(" in each)
    return {name for text in texts for name in re.findall(_READS_SETTING, text, re.ASCII)}


def _setup(connection: Any, query: str) -> bytes | None:
    lock = connection.lock
    is_async = hasattr(lock, "__aenter__")  # and so cannot be taken while this call has its loop
    if lock.locked() if is_async else not lock.acquire(blocking=False):
        return None
    try:
        libpq, status = connection.pgconn, connection.info.transaction_status.name
        if status not in ("IDLE", "INTRANS"):
            return None
        # Reading a view locks its tables. The program's transaction must keep no lock or error.
        libpq.exec_(b"begin" if status == "IDLE" else b"savepoint fairlane")
        found = libpq.exec_(query.encode())
        libpq.exec_(b"rollback" if status == "IDLE" else b"rollback to fairlane; release fairlane")
        setup: bytes | None = _REFUSAL if found.get_value(0, 1) == b"t" else found.get_value(0, 0)
        return setup
    finally:
        if not is_async:
            lock.release()


def restore_when_used(session: Session) -> None:
    """In place, since the program's cursors hold on to it. All of its I/O goes through `wait`."""
    connection, setup = session

    def wait(*arguments: Any, **options: Any) -> Any:
        del connection.wait
        libpq = connection.pgconn
        libpq.reset()
        if error := libpq.error_message or libpq.exec_(setup).error_message:
            libpq.finish()
            raise connection.OperationalError(error.decode(errors="replace"))
        libpq.nonblocking = 1
        connection._prepared.clear()
        connection._prepared._to_flush.clear()  # or it would deallocate the next statement too
        return connection.wait(*arguments, **options)

    connection.wait = wait


def will_restore(connection: Any) -> bool:
    return "wait" in getattr(connection, "__dict__", ())
