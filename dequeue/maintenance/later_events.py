"""Finds the events that were published after an erase, but that its database had already applied.

They came by another lane or route, and belong to the name's next account. An erase removes rows
by range, whatever wrote them, so those events are read from the log again and held.
"""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import Database, UnitOfWork
from fairlane.fdb_layer.moves.erasures import hold_again
from fairlane.ingest.log.seam import first_since, pages
from fairlane.processors.backend import Backend
from fairlane.processors.outlines import accounts_in
from fairlane.processors.reading import Reader
from fairlane.schemas.events import LAST_MS
from fairlane.schemas.stamps import CLOCK_STEP_MS, Cursor, Stamped, stamp_ms


def keep_later_events(backend: Backend, database: Database, erased: Mapping[str, bytes]) -> None:
    """`erased` has stamps by account. They share one pass, since the log grows during each."""

    def hold(account: str, events: list[Stamped], unit: UnitOfWork) -> None:
        hold_again(unit, layout.account_id(account), erased[account], events, last=not events)

    left = database.view(lambda unit: {name: _left_ms(unit, name) for name in erased})
    since_ms = stamp_ms(min(erased.values()))
    partitions = backend.partitions(database.name, ("events", "bulk"))
    # Up to the log's end: beside a flood, events may have been applied beyond the stored cursors.
    for place, (topic, number, first, end) in partitions.items():
        start = first_since(backend.log, topic, number, range(first, end), since_ms)
        reader, cursor = Reader(topic, number, place), Cursor(start)
        for records in pages(backend.log, topic, number, start, end):
            times = {record.offset: record.time_ms for record in records}
            # Most are of other accounts, and are not worth parsing.
            wanted = [
                x._replace(value=b"[]") if accounts_in(x).isdisjoint(erased) else x for x in records
            ]
            for chunk in reader.chunks(wanted, cursor):
                cursor = chunk.end
                later = defaultdict(list)
                for each, (offset, _) in zip(chunk.events, chunk.places, strict=True):
                    name = each.event.account
                    if each.stamp > erased.get(name, each.stamp) and times[offset] <= left[name]:
                        later[name].append(each)
                for account, own in later.items():
                    database.change(partial(hold, account, own))
    for account in erased:
        database.change(partial(hold, account, []))


def _left_ms(unit: UnitOfWork, account: str) -> int:
    """Later records were forwarded. The database that took them knows which items have run."""
    home = unit.account(layout.account_id(account)).home
    if home is None or home.at.database == unit.database.name or home.source:
        return LAST_MS
    return home.moved_ms + CLOCK_STEP_MS
