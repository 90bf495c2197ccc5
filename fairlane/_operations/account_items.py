"""Lists an account's items in any state: first those that have not ended, then the newest ends."""

from fairlane._operations.fanout import Fanout
from fairlane._operations.paging import read_cursor, write_cursor
from fairlane._operations.search import ALL_STATES, UNENDED, find_hits, summary_of
from fairlane.dequeue.views.search import Filter, Hit
from fairlane.schemas import reports
from fairlane.schemas.events import DEFAULT_ENV

_PARTS = (UNENDED, ALL_STATES - UNENDED)
_READINGS = 20  # of one call, so that it ends before its client gives up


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
    part, before = read_cursor(after, (False, b""), tuple[bool, bytes])
    env = env or (function and DEFAULT_ENV)
    found: list[tuple[bool, Hit]] = []
    following: tuple[bool, bytes] | None = part, before
    for _ in range(_READINGS):
        if following is None or len(found) > limit:
            break
        part, before = following
        states = _PARTS[part] & {state} if state else _PARTS[part]
        wanted = Filter(states, account, env, function, id, purged=state is None)
        hits, last = find_hits(fanout, wanted, before, limit + 1 - len(found))
        found += ((part, hit) for hit in hits)
        following = (part, last) if last else None if part else (True, b"")
    if len(found) > limit:
        following = found[limit - 1][0], found[limit - 1][1].place
    return reports.AccountItemList(
        items=[summary_of(hit) for _, hit in found[:limit]],
        next=write_cursor(following) if following else None,
    )
