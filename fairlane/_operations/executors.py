"""The executors that ask for work or hold leases, through whichever service."""

from collections import defaultdict
from collections.abc import Iterable

from fairlane._operations.fanout import Fanout
from fairlane._operations.paging import read_cursor, write_cursor
from fairlane.dequeue.views.executors import Holding, holdings
from fairlane.fdb_layer.activity import RECENT_MS, Poll, read_polls
from fairlane.schemas.reports import ExecutorList, ExecutorSummary
from fairlane.schemas.times import to_datetime


def list_executors(fanout: Fanout, after: str | None, limit: int) -> ExecutorList:
    start, since_ms = read_cursor(after, "", str), fanout.backend.clock.now_ms() - RECENT_MS
    polls: dict[str, list[Poll]] = defaultdict(list)
    held: dict[str, list[Holding]] = defaultdict(list)
    for own, grants in fanout.each(lambda each: (read_polls(each), holdings(each))).values():
        for poll in own.values():
            polls[poll.executor].append(poll)
        for grant in grants:
            held[grant.executor].append(grant)
    asking = {name for name, own in polls.items() if any(x.asked_ms > since_ms for x in own)}
    live = asking | held.keys()
    names = sorted(name for name in live if name > start)
    return ExecutorList(
        executors=[_summary(name, polls[name], held[name], since_ms) for name in names[:limit]],
        total=len(live),
        next=write_cursor(names[limit - 1]) if len(names) > limit else None,
        unreachable=list(fanout.errors),
    )


def _summary(name: str, polls: list[Poll], held: list[Holding], since_ms: int) -> ExecutorSummary:
    asked_ms = max((poll.asked_ms for poll in polls), default=0)
    spare = any(poll.spare_ms > since_ms for poll in polls)
    return ExecutorSummary(
        executor=name,
        state="free" if spare else "busy" if asked_ms > since_ms else "not_asking",
        running=sum(each.leases for each in held),
        running_since=to_datetime(min(each.started_ms for each in held)) if held else None,
        asked_at=to_datetime(asked_ms) if polls else None,
        functions=_union(poll.functions for poll in polls),
        envs=_union(poll.envs for poll in polls),
        shards=_union(poll.shards for poll in polls),
    )


def _union(lists: Iterable[frozenset[str] | None]) -> list[str] | None:
    names: set[str] = set()
    for each in lists:
        if each is None:
            return None
        names |= each
    return sorted(names)
