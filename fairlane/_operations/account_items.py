"""Lists an account's items in any state: first those that have not ended, then the newest ends.

Nothing indexes items by their end, since that would cost every item a write. So a page of ended
items reads all the records of the account, or of the function if one is named.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from heapq import nsmallest
from itertools import islice
from typing import NamedTuple

from fairlane._operations.fanout import Fanout
from fairlane._operations.listings import account_parts, scope_node
from fairlane._operations.paging import read_cursor, write_cursor
from fairlane.dequeue.views import history
from fairlane.dequeue.views.look import look_at
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.schemas import reports
from fairlane.schemas.errors import Refused
from fairlane.schemas.events import LAST_MS
from fairlane.schemas.records import FunctionName, Record, merge, own_function
from fairlane.schemas.times import to_datetime

_PAGE_ROWS = 1_000
_MOST_RECORDS = 1_000_000  # that one call reads, so that it ends before its client gives up

_LIVE = ("queued", "running")


class _Place(NamedTuple):
    rank: int  # 0 until the item ends, and then less the later it ended
    identity: bytes


class _Found(NamedTuple):
    place: _Place
    state: str
    record: Record


def list_account_items(
    fanout: Fanout,
    account: str,
    function: str | None,
    env: str | None,
    state: str | None,
    id: str | None,
    after: str | None,
    limit: int,
) -> reports.AccountItemList:
    start = read_cursor(after, _Place(0, b""), _Place)
    search = _Search(fanout, account, scope_node(account, function, env), id)

    def wanted(found: Iterable[_Found], ended: bool) -> Iterator[_Found]:
        for each in found:
            if (each.state not in _LIVE) == ended and state in (None, each.state):
                yield each

    page: list[_Found] = []
    if start.rank == 0 and state in (None, *_LIVE):
        live = search.running(start.identity) if state == "running" else search.all(start.identity)
        page += islice(wanted(live, False), limit + 1)
    if len(page) <= limit and state not in _LIVE:
        later = (each for each in wanted(search.all(b""), True) if each.place > start)
        page += nsmallest(limit + 1 - len(page), later, key=lambda each: each.place)
    following = write_cursor(page[limit - 1].place) if len(page) > limit else None
    return reports.AccountItemList(items=search.summaries(page[:limit]), next=following)


class _Search:
    def __init__(self, fanout: Fanout, account: str, node: bytes, id: str | None) -> None:
        self._fanout, self._account, self._node, self._id = fanout, account, node, id
        parts = account_parts(fanout, account, partial(history.running_identities, node=node))
        self._hidden = layout.function_id(own_function(account))
        self._running = set[bytes]().union(*parts)

    def all(self, after: bytes) -> Iterator[_Found]:
        """In the order of their identities."""
        read: Callable[..., history.RecordPage] = (
            partial(history.record_page, limit=_PAGE_ROWS)
            if self._id is None
            else partial(history.records_with_id, id=self._id)
        )
        for _ in range(_MOST_RECORDS // _PAGE_ROWS):
            work = partial(read, node=self._node, after=after)
            pages = account_parts(self._fanout, self._account, work)
            last = min((page.last for page in pages if page.last), default=None)
            for found in self._merged([page.records for page in pages]):
                if last is None or found.place.identity <= last:
                    yield found
            if last is None:
                return
            after = last
        raise Refused(
            f"this list would read over {_MOST_RECORDS:,} items; name a `function` or an `id`"
        )

    def running(self, after: bytes) -> Iterator[_Found]:
        identities = sorted(each for each in self._running if each > after)
        for start in range(0, len(identities), _PAGE_ROWS):
            work = partial(history.records_of, identities=identities[start : start + _PAGE_ROWS])
            found = self._merged(account_parts(self._fanout, self._account, work))
            yield from (each for each in found if self._id in (None, each.record.id))

    def summaries(self, page: list[_Found]) -> list[reports.ItemSummary]:
        functions = [each.place.identity[: layout.FUNCTION_BYTES] for each in page]

        def read(unit: UnitOfWork) -> dict[bytes, FunctionName]:
            return look_at(unit).names(functions)

        parts = account_parts(self._fanout, self._account, read)
        names = {function: name for part in parts for function, name in part.items()}
        return [
            reports.ItemSummary(
                env=names[function].env,
                function=names[function].function,
                id=record.id,
                state=state,
                ended_at=to_datetime(LAST_MS - rank) if rank else None,
                **history.past_of(record),
            )
            for function, ((rank, _), state, record) in zip(functions, page, strict=True)
            if function in names  # or the sweeper has just removed it
        ]

    def _merged(self, parts: list[dict[bytes, Record]]) -> Iterator[_Found]:
        """During a move both databases may have a record of one identity."""
        records: dict[bytes, Record] = {}
        for part in parts:
            for identity, record in part.items():
                other = records.get(identity)
                records[identity] = merge(other, record) if other else record
        for identity in sorted(records):
            if identity.startswith(self._hidden):
                continue
            record = records[identity]
            item = record.item
            if item and record.closes(item) and identity not in self._running:
                record, item = merge(record, record), None
            if item and item.dead:
                yield _Found(_Place(LAST_MS - item.died_ms, identity), "dead", record)
            elif item:
                state = "running" if identity in self._running else "queued"
                yield _Found(_Place(0, identity), state, record)
            elif end := record.end:
                yield _Found(_Place(LAST_MS - end.at_ms, identity), record.ending or "", record)
