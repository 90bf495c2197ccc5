"""What an account holds: functions, keys and items. Also dead letters and rejected events."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from fairlane._operations.fanout import Fanout, unknown_account
from fairlane._operations.holdups import Holdups
from fairlane._operations.paging import read_cursor, write_cursor
from fairlane._operations.waits import with_waits
from fairlane.dequeue.scheduler.scopes import Function
from fairlane.dequeue.views.items import Listed, dead_page, running_items, waiting_items
from fairlane.dequeue.views.look import look_at
from fairlane.dequeue.views.schedules import FoundSchedule, schedule_page
from fairlane.dequeue.views.usage import function_page, key_page, one_key
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.ingest.log import seam
from fairlane.processors.backend import Backend
from fairlane.schemas import reports
from fairlane.schemas.errors import InvalidInput, NotFound
from fairlane.schemas.events import DEFAULT_ENV
from fairlane.schemas.messages import Rejection
from fairlane.schemas.records import FunctionName
from fairlane.schemas.routes import Topic
from fairlane.schemas.times import to_datetime

T = TypeVar("T")
U = TypeVar("U", reports.FunctionSummary, reports.KeySummary)

_SEARCH_READINGS = 25

_decode_rejection = msgspec.json.Decoder(Rejection).decode


def account_parts(fanout: Fanout, account: str, work: Callable[[UnitOfWork], T]) -> list[T]:
    """From each database that holds some of the account."""
    at, sides, missing = fanout.follow(account, work)
    if missing:
        raise fanout.unavailable(missing)
    if at is None:
        raise unknown_account(account)
    return [side.found for side in sides.values() if side.holds]


def _function_parts(
    fanout: Fanout, name: FunctionName, work: Callable[[UnitOfWork, Function], T]
) -> list[T]:
    def read(unit: UnitOfWork) -> list[T]:
        function = look_at(unit).function(layout.function_id(name))
        return [work(unit, function)] if function.exists else []

    found = [each for part in account_parts(fanout, name.account, read) for each in part]
    if not found:
        raise NotFound(
            f"account `{name.account}` has no function `{name.function}` "
            f"in environment `{name.env}`"
        )
    return found


def _joined(
    pages: list[Listed[T]], limit: int, join: Callable[[T, T], T]
) -> tuple[list[T], str | None]:
    """One page from those of several databases. During a move two may list the same thing."""
    end = min((last for _, last in pages if last), default=None)
    found: dict[bytes, T] = {}
    for page, _ in pages:
        for node, summary in page.items():
            if end is None or node <= end:
                found[node] = join(found[node], summary) if node in found else summary
    nodes = sorted(found)
    end = nodes[limit - 1] if len(nodes) > limit else end
    return [found[node] for node in nodes[:limit]], write_cursor(end) if end else None


def _added(one: U, other: U) -> U:
    counts = ("queued", "running", "dead", "leases_ended", "executor_time")
    sums = {x: getattr(one, x) + getattr(other, x) for x in counts if x in one.__struct_fields__}
    return replace(other if other.settings else one, **sums)


def list_functions(
    holdups: Holdups, account: str, after: str | None, limit: int
) -> reports.FunctionList:
    start = read_cursor(after, b"", bytes)
    read = partial(function_page, account=layout.account_id(account), after=start, limit=limit)
    functions, following = _joined(account_parts(holdups.fanout, account, read), limit, _added)
    rows = {layout.function_id(FunctionName(account, x.env, x.function)): x for x in functions}
    return reports.FunctionList(functions=with_waits(holdups, rows), next=following)


def list_keys(
    holdups: Holdups, name: FunctionName, key: str | None, after: str | None, limit: int
) -> reports.KeyList:
    read = partial(key_page, after=read_cursor(after, b"", bytes), limit=limit)
    if key is not None:
        read = partial(one_key, key=key)
    keys, following = _joined(_function_parts(holdups.fanout, name, read), limit, _added)
    rows = {layout.key_queue_id(layout.function_id(name), each.key): each for each in keys}
    return reports.KeyList(keys=with_waits(holdups, rows), next=following)


def list_items(fanout: Fanout, name: FunctionName, key: str | None, limit: int) -> reports.ItemList:
    def read(unit: UnitOfWork, function: Function) -> reports.ItemList:
        return reports.ItemList(
            waiting=waiting_items(unit, function, limit, key),
            running=running_items(unit, function.id, limit, key),
        )

    parts = _function_parts(fanout, name, read)
    waiting = {item.id: item for part in parts for item in part.waiting}
    return reports.ItemList(
        waiting=sorted(waiting.values(), key=lambda item: item.due_at)[:limit],
        running=[item for part in parts for item in part.running][:limit],
    )


def list_dead(
    fanout: Fanout,
    account: str | None,
    function: str | None,
    env: str | None,
    after: str | None,
    limit: int,
    error: str | None,
) -> reports.DeadList:
    """In the order of their keys, which a move between databases keeps."""
    node = scope_node(account, function, env)

    def page(after: str | None, limit: int) -> tuple[list[reports.DeadLetter], str | None]:
        start = read_cursor(after, b"", bytes)
        read = partial(dead_page, node=node, after=start, limit=limit, error=error)
        if account is None:
            pages = list(fanout.each(lambda database: database.view(read)).values())
        else:
            pages = account_parts(fanout, account, read)
        return _joined(pages, limit, lambda one, _: one)

    dead, following = page(after, limit)
    # A search by error passes over the others, and so may need several readings to find any.
    for _ in range(_SEARCH_READINGS):
        if dead or following is None:
            break
        dead, following = page(following, limit)
    return reports.DeadList(
        dead=dead,
        next=following,
        unreachable=list(fanout.errors) if account is None else [],
    )


def scope_node(account: str | None, function: str | None, env: str | None) -> bytes:
    if account is None:
        if function or env:
            raise InvalidInput("`function` and `env` need `account`")
        return b""
    if function is not None:
        return layout.function_id(FunctionName(account, env or DEFAULT_ENV, function))
    return layout.environment_id(account, env) if env else layout.account_id(account)


def list_schedules(
    fanout: Fanout, account: str | None, after: str | None, limit: int
) -> reports.ScheduleList:
    node, now_ms = scope_node(account, None, None), fanout.backend.clock.now_ms()

    def read_pages(start: bytes) -> list[Listed[FoundSchedule]]:
        read = partial(schedule_page, node=node, after=start, limit=limit)
        if account is None:
            return list(fanout.each(lambda database: database.view(read)).values())
        return account_parts(fanout, account, read)

    schedules: list[reports.ScheduleSummary] = []
    while True:  # a page may have only ones that were unscheduled
        pages = read_pages(read_cursor(after, b"", bytes))
        found, after = _joined(pages, limit - len(schedules), FoundSchedule.merge)
        schedules += filter(None, (each.summary(now_ms) for each in found))
        if after is None or len(schedules) == limit:
            break
    return reports.ScheduleList(
        schedules=schedules,
        next=after,
        unreachable=list(fanout.errors) if account is None else [],
    )


def list_rejected(backend: Backend, database: str | None, limit: int) -> reports.RejectedList:
    if database is not None:
        backend.config.check_database(database)
    found = []
    for name in [database] if database else backend.databases:
        topic = Topic(name, "rejected")
        for partition, (first, end) in enumerate(backend.log.bounds(topic)):
            for records in seam.pages(backend.log, topic, partition, max(first, end - limit), end):
                for record in records:
                    with suppress(msgspec.MsgspecError):  # anyone can write to a topic
                        found.append(_rejected(name, _decode_rejection(record.value or b"")))
    # A processor that dies before its offset is stored rejects the same event again.
    newest = sorted(set(found), key=lambda x: (x.at, x.offset, x.index, x.database), reverse=True)
    return reports.RejectedList(rejected=newest[:limit])


def _rejected(database: str, rejection: Rejection) -> reports.RejectedEvent:
    fields = msgspec.structs.asdict(rejection)
    return reports.RejectedEvent(database=database, at=to_datetime(fields.pop("time_ms")), **fields)
