"""Finding items by their id alone, and reading one's data.

No index leads from an id to its item, since that would cost every item a write. So a search makes
one read for each function of each account.
"""

from functools import partial

from msgspec import Raw

from fairlane._operations.fanout import Fanout
from fairlane._operations.listings import account_parts
from fairlane._operations.paging import read_cursor, write_cursor
from fairlane.dequeue.views.history import records_with_id
from fairlane.dequeue.views.look import look_at
from fairlane.dequeue.views.payloads import payload_of
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.schemas import reports
from fairlane.schemas.errors import NotFound
from fairlane.schemas.records import FunctionName, own_function

_READINGS = 20  # of each database in one call


def find_items(fanout: Fanout, id: str, after: str | None, limit: int) -> reports.FoundList:
    start: bytes | None = read_cursor(after, b"", bytes)
    found: dict[bytes, FunctionName] = {}
    for _ in range(_READINGS):
        if start is None or len(found) > limit:
            break
        read = partial(_functions_with, id=id, after=start)
        pages = fanout.each(lambda database: database.view(read)).values()  # noqa: B023
        start = min((last for _, last in pages if last), default=None)
        for names, _ in pages:
            found |= {node: name for node, name in names.items() if not start or node <= start}
    nodes = sorted(found)
    following = nodes[limit - 1] if len(nodes) > limit else start
    return reports.FoundList(
        items=[reports.FoundItem(**found[node]._asdict(), id=id) for node in nodes[:limit]],
        next=write_cursor(following) if following else None,
        unreachable=list(fanout.errors),
    )


def _functions_with(
    unit: UnitOfWork, id: str, after: bytes
) -> tuple[dict[bytes, FunctionName], bytes | None]:
    records, last = records_with_id(unit, b"", after, id)
    known = [key[: layout.FUNCTION_BYTES] for key, each in records.items() if each.item or each.end]
    names = look_at(unit).names(known).items()
    # An account's own function holds the markers of cancelled groups, which are not items.
    return {node: name for node, name in names if name != own_function(name.account)}, last


def item_data(fanout: Fanout, name: FunctionName, id: str) -> reports.ItemData:
    parts = account_parts(fanout, name.account, partial(payload_of, name=name, id=id))
    if data := next(filter(None, parts), None):
        return reports.ItemData(data=Raw(data))
    raise NotFound(
        f"function `{name.function}` of account `{name.account}` has no data of item `{id}`: "
        "it is kept only while an item is queued, running or a dead letter, "
        "or after its completion if the function has `keep_data`"
    )
