"""Finding items by their id alone, and reading one's data."""

from functools import partial

from msgspec import Raw

from fairlane._operations.fanout import Fanout
from fairlane._operations.listings import account_parts
from fairlane._operations.paging import read_cursor, write_cursor
from fairlane._operations.search import ALL_STATES, find_hits
from fairlane.dequeue.views.payloads import payload_of
from fairlane.dequeue.views.search import Filter
from fairlane.schemas import reports
from fairlane.schemas.errors import NotFound
from fairlane.schemas.records import FunctionName


def find_items(fanout: Fanout, id: str, after: str | None, limit: int) -> reports.FoundList:
    hits, last = find_hits(fanout, Filter(ALL_STATES, id=id), read_cursor(after, b"", bytes), limit)
    return reports.FoundList(
        items=[reports.FoundItem(**hit.name._asdict(), id=id) for hit in hits],
        next=write_cursor(last) if last else None,
        unreachable=list(fanout.errors),
    )


def item_data(fanout: Fanout, name: FunctionName, id: str) -> reports.ItemData:
    parts = account_parts(fanout, name.account, partial(payload_of, name=name, id=id))
    if data := next(filter(None, parts), None):
        return reports.ItemData(data=Raw(data))
    raise NotFound(
        f"function `{name.function}` of account `{name.account}` has no data of item `{id}`: "
        "it is kept only while an item is queued, running or a dead letter, "
        "or after its completion if the function has `keep_data`"
    )
