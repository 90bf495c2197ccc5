"""What each route does. A handler returns a reply to be encoded as JSON, or a response."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import msgspec
from aiohttp import web
from msgspec import Raw, Struct
from msgspec.structs import asdict
from prometheus_client.exposition import CONTENT_TYPE_LATEST

from fairlane._http import customers
from fairlane._http.peers import Sender
from fairlane._http.tokens import Customer
from fairlane._metrics import Metrics
from fairlane.fdb_layer.guard import outdated
from fairlane.fdb_layer.meta import read_topology, require_ready
from fairlane.fdb_layer.setbacks import require_caught_up
from fairlane.processors.health import require_writable_database, require_writable_log
from fairlane.schemas.assignments import AssignmentsReply, AssignmentsRequest, FullAccountsReply
from fairlane.schemas.config import Role
from fairlane.schemas.decoding import decode_json
from fairlane.schemas.errors import Denied, FairlaneError, InvalidInput, NotFound, Unavailable
from fairlane.schemas.event_json import parse_event
from fairlane.schemas.events import (
    Cancel,
    CancelGroup,
    Configure,
    Enqueue,
    Event,
    Reschedule,
    Schedule,
    Signal,
    Unschedule,
)
from fairlane.schemas.flows import FullMailbox
from fairlane.schemas.leases import (
    LeaseReply,
    LeaseRequest,
    Result,
    ResultReply,
    ResultStatus,
    Waiting,
    every_status,
    valid_results,
)
from fairlane.schemas.limits import WAIT_BOUNDS
from fairlane.schemas.reports import Explanation

if TYPE_CHECKING:
    from fairlane._http.forwarding import Forwarder
    from fairlane._http.waiters import Waiters
    from fairlane._operations import Operations
    from fairlane.dequeue.service import DequeueService
    from fairlane.ingest.publisher import Publisher
    from fairlane.processors.backend import Backend

T = TypeVar("T")

VERSION = version("fairlane")

_STATIC = Path(__file__).with_name("static")
_PROBE_SECONDS = 1.5
_LOOP_EVENTS = 200  # more than these are parsed on a thread
_THREADS = 64
_WAITING_CALLS = 512
_PUBLISHERS_EVENTS = (Enqueue, Cancel, CancelGroup, Reschedule, Signal, Schedule, Unschedule)

encode = msgspec.json.Encoder().encode


class EventsRequest(Struct, forbid_unknown_fields=True):
    events: list[Raw]  # if one is invalid, none is published
    bulk: bool | None = None  # whether they take the `bulk` lane; null leaves it to the service


class EventsReply(Struct):
    """In the order of the events; null for a type that has no id."""

    ids: list[str | None]  # each event's id, as given or as made for it


class Health(Struct):
    version: str  # Fairlane's version
    time: datetime  # the service's clock


class Readiness(Struct):
    """`ready` while any of the service's roles has what it needs."""

    ready: bool  # whether it can serve
    databases: dict[str, bool]  # by database, whether it can be used
    log: bool  # whether the log takes writes
    warnings: list[str]  # what it lacks of the installation's tiers and databases


class WaitHistogram(Struct):
    """`counts` has how many waited at most each of `bounds` seconds, then how many in all."""

    bounds: list[float]  # in seconds, rising
    counts: list[int]  # cumulative, and one more than `bounds`
    sum: float  # of all the waits, in seconds


class Activity(Struct):
    """Totals since this process started; null for the work of a part that it does not run."""

    at: datetime  # when this was read
    published: int  # events taken over HTTP
    applied: int | None  # events applied, from every producer
    leased: int | None  # leases granted
    completed: int | None  # items completed
    waits: WaitHistogram | None  # how long items waited to start


class Threads:
    """Blocking calls of one kind. Those stuck on a database keep no other kind waiting."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_THREADS, "http")
        self._calls = 0

    async def run(self, work: Callable[[], T]) -> T:
        if self._calls >= _WAITING_CALLS:
            raise Unavailable("too many such calls are waiting; try again")
        self._calls += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._pool, work)
        finally:
            self._calls -= 1

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


@dataclass
class Parts:
    """What a process runs. It has only the attributes that its roles need."""

    metrics: Metrics
    roles: frozenset[str] = frozenset()
    backend: "Backend" = field(init=False)
    dequeue: "DequeueService" = field(init=False)
    forwarder: "Forwarder" = field(init=False)
    publisher: "Publisher" = field(init=False)
    operations: "Operations" = field(init=False)
    waiters: "Waiters" = field(init=False)


class Context(NamedTuple):
    parts: Parts
    request: web.Request
    caller: frozenset[Role]
    threads: Threads
    customer: Customer | None = None


def json_response(reply: object, status: int = 200) -> web.Response:
    return web.Response(body=encode(reply), status=status, content_type="application/json")


async def lease(context: Context, body: LeaseRequest) -> web.Response:
    forwarder, sender = context.parts.forwarder, Sender.of(context.request)
    leases = await forwarder.lease(body, sender)
    response = json_response(LeaseReply(leases))
    try:
        await response.prepare(context.request)
        await response.write_eof()
    except (ConnectionError, asyncio.CancelledError) as error:
        forwarder.undelivered(leases, sender)
        if isinstance(error, asyncio.CancelledError):
            raise
    return response


async def waiting(context: Context, body: LeaseRequest) -> Waiting:
    return await context.parts.forwarder.waiting(body, Sender.of(context.request))


async def settle(context: Context, entries: list[Result | ResultStatus]) -> ResultReply:
    sender = Sender.of(context.request)
    statuses = await context.parts.forwarder.settle(valid_results(entries), sender)
    return ResultReply(every_status(entries, statuses))


async def publish(context: Context, body: EventsRequest) -> EventsReply:
    if context.customer and (body.bulk is not None or len(body.events) > customers.MAX_EVENTS):
        raise Denied(f"a customer's token sends up to {customers.MAX_EVENTS} events, and no `bulk`")
    parse = partial(_parse_events, body.events, context)
    small = len(body.events) <= _LOOP_EVENTS
    events = parse() if small else await context.threads.run(parse)
    if "admin" in context.caller and any(type(x) is Configure and x.tier for x in events):
        await context.threads.run(partial(context.parts.backend.directory.check_tiers, events))
    ids = await context.parts.publisher.publish_async(events, body.bulk) if events else []
    context.parts.metrics.published += len(ids)
    return EventsReply(ids)


def _parse_events(texts: list[Raw], context: Context) -> list[Event]:
    events: list[Event] = []
    admin, customer = "admin" in context.caller, context.customer
    try:
        for text in texts:
            event = parse_event(text)
            if customer:
                customers.check_event(customer, event, list(decode_json(text, dict[str, Raw])))
            elif not admin and not isinstance(event, _PUBLISHERS_EVENTS):
                tag = event.__struct_config__.tag
                raise Denied(f"a `{tag}` event needs a token with the `admin` role")
            events.append(event)
    except (InvalidInput, Denied) as error:
        kind = Denied if isinstance(error, Denied) else InvalidInput
        raise kind(f"events[{len(events)}]: {error}") from None
    return events


async def assign(context: Context, body: AssignmentsRequest) -> AssignmentsReply:
    lookup = partial(context.parts.backend.directory.lookup, body.accounts)
    return AssignmentsReply(await context.threads.run(lookup))


async def full_accounts(context: Context, _: None) -> FullAccountsReply:
    full = (await context.parts.backend.full.limits_async()).items()
    return FullAccountsReply(
        {name: limit for name, limit in full if isinstance(name, str)},
        [FullMailbox(*names, limit) for names, limit in full if not isinstance(names, str)],
    )


async def operate(name: str, context: Context, arguments: Struct) -> Any:
    method = getattr(context.parts.operations, name)
    return await context.threads.run(partial(method, **asdict(arguments)))


async def explain(context: Context, item: Any) -> Explanation:
    parts, names = context.parts, (item.account, item.function, item.id)
    if item.wait:
        return await parts.waiters.explain(*names, item.env, item.wait)
    return await context.threads.run(partial(parts.operations.explain, *names, env=item.env))


async def activity(context: Context, _: None) -> Activity:
    parts, metrics = context.parts, context.parts.metrics
    reply = Activity(datetime.now(UTC), metrics.published, None, None, None, None)
    if metrics.processors:
        reply.applied = sum(processor.counts["applied"] for processor in metrics.processors)
    if "dequeue" in parts.roles:
        reply.leased, reply.completed = (
            sum(parts.dequeue.counts[database, what] for database in parts.backend.databases)
            for what in ("leased", "complete")
        )
        counts, sums = zip(*(waits.read() for waits in metrics.waits.values()), strict=True)
        totals = [sum(bucket) for bucket in zip(*counts, strict=True)]
        reply.waits = WaitHistogram(list(WAIT_BOUNDS), totals, sum(sums))
    return reply


async def health(context: Context, _: None) -> Health:
    return Health(VERSION, datetime.now(UTC))


async def readiness(context: Context, _: None) -> web.Response:
    backend = context.parts.backend
    warnings: set[str] = set()

    def probe_database(name: str) -> None:
        engine = backend.databases[name].engine
        engine.read(partial(require_ready, database=name), timeout=_PROBE_SECONDS)
        engine.read(partial(require_caught_up, database=name), timeout=_PROBE_SECONDS)
        if warning := outdated(engine.read(read_topology, timeout=_PROBE_SECONDS), backend.config):
            warnings.add(warning)
        require_writable_database(engine, backend.config.databases[name], _PROBE_SECONDS)

    async def answers(probe: Callable[..., object], *arguments: object) -> bool:
        try:
            async with asyncio.timeout(_PROBE_SECONDS):
                await context.threads.run(partial(probe, *arguments))
        except (FairlaneError, TimeoutError):
            return False
        return True

    log, *usable = await asyncio.gather(
        answers(require_writable_log, backend.log, backend.config),
        *(answers(probe_database, name) for name in backend.databases),
    )
    databases = dict(zip(backend.databases, usable, strict=True))
    able = {
        "dequeue": any(usable),
        "metadata": databases[backend.config.metadata_database],
        "admin": log or any(usable),
    }
    ready = any(able[role] for role in context.parts.roles)
    return json_response(Readiness(ready, databases, log, sorted(warnings)), 200 if ready else 503)


async def scrape(context: Context, _: None) -> web.Response:
    text = await context.threads.run(context.parts.metrics.render)
    return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_LATEST})


async def static(context: Context, _: None) -> web.StreamResponse:
    # Chosen from a listing, so that the name asked for never becomes a path.
    files = {path.relative_to(_STATIC).as_posix(): path for path in _STATIC.rglob("*.*")}
    name = context.request.match_info.get("file", "index.html")
    if name not in files:
        raise NotFound("the dashboard has no such file")
    return web.FileResponse(files[name])
