"""Searching all databases, or those of one account, and joining their pages."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import TypeVar, get_args

from fairlane._operations.fanout import Fanout
from fairlane._operations.listings import account_parts
from fairlane._operations.paging import read_cursor, write_cursor
from fairlane.dequeue.views.history import past_of, records_of
from fairlane.dequeue.views.search import Filter, Hit, Page, is_current, search_page
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.rosters import listed_under
from fairlane.schemas import reports
from fairlane.schemas.errors import NotFound
from fairlane.schemas.merging import merge
from fairlane.schemas.records import Record
from fairlane.schemas.times import to_datetime

T = TypeVar("T")

ALL_STATES = frozenset(get_args(reports.State))
UNENDED = frozenset({"queued", "running"})


def search_items(
    fanout: Fanout, wanted: Filter, after: str | None, limit: int
) -> reports.SearchList:
    try:
        hits, last = find_hits(fanout, wanted, read_cursor(after, b"", bytes), limit)
    except NotFound:  # an account that has no events has no items
        hits, last = [], None
    return reports.SearchList(
        items=[_item(hit) for hit in hits],
        next=write_cursor(last) if last else None,
        unreachable=list(fanout.errors) if wanted.account is None else [],
    )


def find_hits(fanout: Fanout, wanted: Filter, before: bytes, limit: int) -> Page:
    pages = _ask(fanout, wanted, partial(search_page, wanted=wanted, before=before, limit=limit))
    last = max((page.last for page in pages if page.last), default=None)
    covered = [x for page in pages for x in page.hits if last is None or x.order >= last]
    found = {hit.place: hit for hit in _reconciled(fanout, wanted, covered)}
    hits = sorted(found.values(), key=lambda hit: hit.order, reverse=True)
    return Page(hits[:limit], hits[limit - 1].order if len(hits) > limit else last)


def summary_of(hit: Hit) -> reports.ItemSummary:
    end, ended_ms = hit.record.end, layout.time_at(hit.place, 0)
    ended_ms = end.at_ms if end and not hit.record.item else ended_ms
    return reports.ItemSummary(
        env=hit.name.env,
        function=hit.name.function,
        id=hit.record.id,
        state=hit.state,
        ended_at=None if hit.state in UNENDED else to_datetime(ended_ms),
        **past_of(hit.record),
    )


def _item(hit: Hit) -> reports.SearchItem:
    summary, item = summary_of(hit), hit.record.item
    return reports.SearchItem(
        **{name: getattr(summary, name) for name in summary.__struct_fields__},
        account=hit.name.account,
        since=to_datetime(layout.time_at(hit.place, 0)),
        executor=hit.executor,
        expires_at=to_datetime(hit.expires_ms) if hit.expires_ms else None,
        death=item.death if item and item.dead else None,
    )


def _ask(fanout: Fanout, wanted: Filter, read: Callable[[UnitOfWork], T]) -> list[T]:
    if wanted.account is not None:
        return account_parts(fanout, wanted.account, read)
    return list(fanout.each(lambda database: database.view(read)).values())


def _reconciled(fanout: Fanout, wanted: Filter, hits: list[Hit]) -> list[Hit]:
    """A move's source keeps the record of an item that it has handed over, and which goes on."""
    moving = [hit for hit in hits if hit.moving and hit.state != "running"]
    if not moving:
        return hits
    identities = [hit.place[layout.TIME_BYTES :] for hit in moving]
    sides = _ask(fanout, wanted, partial(_side, identities))
    outdated = {
        hit.place
        for hit, identity in zip(moving, identities, strict=True)
        for records in [[own[identity] for own, _ in sides if identity in own]]
        if any(identity in running for _, running in sides)
        or not is_current(hit._replace(record=reduce(merge, records, hit.record)))
    }
    return [hit for hit in hits if hit.state == "running" or hit.place not in outdated]


def _side(identities: Sequence[bytes], unit: UnitOfWork) -> tuple[dict[bytes, Record], set[bytes]]:
    return records_of(unit, list(identities)), set(listed_under(unit.tx, layout.LEASES))
