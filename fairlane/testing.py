"""The real queue in memory, on a manual clock, for testing handlers with no servers."""

import asyncio
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import UTC, datetime, timedelta
from functools import partial, wraps
from itertools import chain
from pathlib import Path
from random import Random
from typing import Any, Concatenate, ParamSpec, Self, TypeVar
from weakref import WeakSet

from msgspec.structs import replace

from fairlane._admin import Admin
from fairlane._capture import MemoryAdmin, capture
from fairlane._memory import ExactFullAccounts, MemorySystem, RecordingLog
from fairlane.executor.executor import Executor
from fairlane.executor.handlers import Item
from fairlane.executor.jobs import Job
from fairlane.executor.payloads import decode_any
from fairlane.executor.stepping import Stepper
from fairlane.fdb_layer.full_accounts import all_full
from fairlane.ingest.producer import AsyncProducer, Producer
from fairlane.ingest.results import LocalResultReader
from fairlane.runtime.clock import ManualClock, SystemClock
from fairlane.runtime.config import ConfigSource, load_config
from fairlane.schemas.config import parse_config
from fairlane.schemas.errors import InvalidInput, Refused
from fairlane.schemas.event_json import parse_event, split_record
from fairlane.schemas.events import DEFAULT_ENV, Enqueue, due_ms
from fairlane.schemas.flows import Full
from fairlane.schemas.functions import Named, name_of
from fairlane.schemas.leases import ABANDON, Result, ResultStatus
from fairlane.schemas.limits import MAX_LEASES, MAX_TTL_SECONDS
from fairlane.schemas.reports import (
    MAX_PAGE,
    DeadLetter,
    Explanation,
    ItemSummary,
    ScheduleSummary,
    SearchItem,
    State,
    UsageRow,
)
from fairlane.schemas.times import seconds, to_datetime

__all__ = ["MemoryQueue", "make_item"]

P = ParamSpec("P")
R = TypeVar("R")

_MAX_RUNS = 10_000

# A forked child would otherwise make the same item ids as its parent and its siblings.
_id_sources: WeakSet[Random] = WeakSet()


def _reseed() -> None:
    for source in _id_sources:
        source.seed()


os.register_at_fork(after_in_child=_reseed)


def make_item(data: Any = None, **fields: Any) -> Item:
    """An item for calling a handler directly. `fields` are any of Item's attributes."""
    names = {"account": "test", "env": DEFAULT_ENV, "function": "test", "id": "1", "key": None}
    run = {"attempt": 1, "due_at": datetime.now(UTC), "token": ""}
    given: dict[str, Any] = names | run | fields
    given["function"] = name_of(given["function"])
    return Item(data=data, **given)


def _as_admin(method: Callable[Concatenate[Admin, P], R]) -> Callable[Concatenate[Any, P], R]:
    @wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return method(self._admin, *args, **kwargs)

    return call


class MemoryQueue:
    """Its clock starts at the present, and moves only in `advance` and `drain`.

    A `config` gives it tiers and settings. Nothing that it names is opened.
    """

    def __init__(self, config: ConfigSource = None) -> None:
        settings = parse_config({}, Path()) if config is None else load_config(config)
        self._clock = ManualClock(SystemClock().now_ms())
        self._log = RecordingLog(self._clock)
        self._system = MemorySystem(settings, self._clock, log=self._log)
        self._log.published.clear()
        _id_sources.add(self._system.backend.rng)
        self._admin = MemoryAdmin(self._system, self._pump)
        self._heard = 0  # how many of the published records have been applied
        self._pumping = threading.RLock()  # a handler's thread may be publishing
        self._system.backend.full = ExactFullAccounts([self._full_accounts], self._clock, 0)
        self._results = LocalResultReader(self._explain_exactly)

    def producer(self) -> Producer:
        return Producer._on(self._system.backend.publisher(), self._results)

    def async_producer(self) -> AsyncProducer:
        return AsyncProducer._on(self._system.backend.publisher(), self._results)

    def now(self) -> datetime:
        return to_datetime(self._clock.now_ms())

    def advance(self, duration: float | timedelta) -> None:
        """Move the clock. Nothing runs until the next `drain`."""
        self._clock.advance(duration)

    def drain(
        self, executor: Executor, *, within: float | timedelta = 0, max_runs: int = _MAX_RUNS
    ) -> list[Item]:
        """Run the executor's handlers, one run at a time, and return the items in that order.

        It ends when nothing is due. For up to `within`, it first moves the clock on to whatever
        is due next. It raises Refused if there is still work after `max_runs`.
        """
        with suppress(RuntimeError):  # there is no loop
            asyncio.get_running_loop()
            raise InvalidInput("inside an event loop, use `await queue.drain_async(executor)`")
        ran: list[Item] = []
        stepper = Stepper(executor, self._send_steps)
        with self._hearing(stepper), asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            runner.run(stepper.open())
            try:
                for job in self._jobs(executor, stepper, within, max_runs):
                    handler = job.handler
                    if handler.is_async or handler.timeout or handler.isolate:
                        result = runner.run(stepper.run(job, self._hear_cancels))
                    else:  # on the test's thread, where its database transaction may be
                        result = job.run(runner.run)
                    ran += self._settle(stepper, job, result)
            finally:
                runner.run(stepper.close())
        return ran

    async def drain_async(
        self, executor: Executor, *, within: float | timedelta = 0, max_runs: int = _MAX_RUNS
    ) -> list[Item]:
        """`drain` on the running loop. Plain handlers run on a thread, as in an executor."""
        ran: list[Item] = []
        stepper = Stepper(executor, self._send_steps)
        with self._hearing(stepper):
            await stepper.open()
            try:
                for job in self._jobs(executor, stepper, within, max_runs):
                    result = await stepper.run(job, self._hear_cancels)
                    ran += self._settle(stepper, job, result)
            finally:
                await stepper.close()
        return ran

    def enqueued(self, function: Named | None = None, *, account: str | None = None) -> list[Item]:
        """Every enqueue that has been published, oldest first, whether or not it has run."""
        return [
            make_item(
                decode_any(event.data),
                account=event.account,
                env=event.env,
                function=event.function,
                id=event.id or "",
                key=event.key,
                due_at=to_datetime(due_ms(event, time_ms)),
            )
            for time_ms, record in self._log.published
            for event in map(parse_event, split_record(record))
            if isinstance(event, Enqueue)
            and name_of(function) in (None, event.function)
            and account in (None, event.account)
        ]

    @contextmanager
    def capturing(self) -> Iterator[Self]:
        """Inside the block every client uses this queue, even one that was made before it."""
        with capture(self._admin, self.producer):
            yield self

    explain = _as_admin(Admin.explain)
    group = _as_admin(Admin.group)
    # It takes 2 ms, so that it comes between the calls around it.
    purge = _as_admin(Admin.purge)

    def items(
        self,
        account: str,
        function: Named | None = None,
        *,
        env: str | None = None,
        state: State | None = None,
        id: str | None = None,
    ) -> list[ItemSummary]:
        """Every item of the account that matches, in the order of `Admin.items`."""
        read = partial(self._admin.items, account, function, env=env, state=state, id=id)
        page = read(limit=MAX_PAGE)
        items = list(page.items)
        while page.next is not None:
            page = read(after=page.next, limit=MAX_PAGE)
            items += page.items
        return items

    def search(self, **filters: Any) -> list[SearchItem]:
        """Every item that `Admin.search` finds with these filters, the latest first."""
        page = self._admin.search(**filters, limit=MAX_PAGE)
        items = list(page.items)
        while page.next is not None:
            page = self._admin.search(**filters, after=page.next, limit=MAX_PAGE)
            items += page.items
        return items

    def usage(
        self, *, account: str | None = None, by: str | Sequence[str] = ("account",)
    ) -> list[UsageRow]:
        """The rows of `Admin.usage`, for all the runs so far."""
        end = self.now() + timedelta(hours=1)
        return self._admin.usage(to_datetime(0), end, account=account, by=by).rows

    def dead(self) -> list[DeadLetter]:
        """Every dead letter."""
        page = self._admin.dead()
        letters = list(page.dead)
        while page.next is not None:
            page = self._admin.dead(after=page.next)
            letters += page.dead
        return letters

    def erase(self, account: str) -> None:
        """As `Admin.erase`. It takes 2 ms too. `enqueued` still lists the account's items."""
        self._admin.erase(account)

    def schedules(self, account: str | None = None) -> list[ScheduleSummary]:
        """Every schedule, or an account's, with its last and next tick."""
        page = self._admin.schedules(account)
        found = list(page.schedules)
        while page.next is not None:
            page = self._admin.schedules(account, after=page.next)
            found += page.schedules
        return found

    def _explain_exactly(self, account: str, function: str, id: str, env: str) -> Explanation:
        return self._admin._operations.explain(account, function, id, env=env)

    def _pump(self) -> None:
        with self._pumping, self._log.unrecorded():
            self._heard = len(self._log.published)
            self._system.pump()

    def _full_accounts(self) -> Full:
        """Exact, so that a test can tell which enqueue is the first to be refused."""
        if not self._log.may_refuse or self._log.in_child:
            return {}
        self._pump()
        databases = self._system.databases.values()
        return dict(chain.from_iterable(all_full(each).items() for each in databases))

    def _hear_cancels(self, job: Job) -> None:
        self._pump()
        renewals = [Result(each.lease.token, "extend", ttl=MAX_TTL_SECONDS) for each in job.members]
        for member, reply in zip(job.members, self._system.service.settle(renewals), strict=True):
            member.item.cancelled |= bool(reply.cancelled)
            member.forced |= reply == ABANDON

    def _send_steps(self, results: list[Result]) -> list[ResultStatus]:
        with self._pumping:
            self._log.collect()
            if self._heard < len(self._log.published):  # a step may have sent a signal or a cancel
                self._pump()
            return self._system.service.settle(results)

    def _hearing(self, stepper: Stepper) -> AbstractContextManager[None]:
        isolates = any(handler.isolate for handler in stepper.handlers.values())
        return self._log.hearing_children() if isolates else nullcontext()

    def _settle(self, stepper: Stepper, job: Job, result: Result) -> list[Item]:
        self._log.collect()
        if any(member.lease.key for member in job.members):
            self._pump()  # what the handler has sent must find its key taken
        self._system.service.settle(list(map(Job.with_progress, job.members, job.results(result))))
        stepper.check()
        if job.handler.isolate:  # Only the child has read the data.
            for member in job.members:
                with suppress(Exception):
                    member.item.data = job.handler.decode(member.lease.data)
        return [member.item for member in job.members]

    def _jobs(
        self, executor: Executor, stepper: Stepper, within: float | timedelta, max_runs: int
    ) -> Iterator[Job]:
        service = self._system.service
        request = executor._lease_request(ttl=MAX_TTL_SECONDS)
        until_ms = self._clock.now_ms() + round(seconds(within) * 1000)
        runs = 0
        while True:
            self._pump()
            while leases := service.lease(request).leases:
                function = leases[0].function
                if runs >= max_runs:
                    service.settle([Result(leases[0].token, "release")])
                    raise Refused(
                        f"`{function}` still has work after {runs} runs; if its items "
                        "are meant to go on, shorten `within` or raise `max_runs`"
                    )
                while stepper.handlers[function].batch_size and len(leases) < max_runs - runs:
                    count = min(max_runs - runs - len(leases), MAX_LEASES)
                    more = service.lease(replace(request, max=count, functions=[function])).leases
                    if not more:
                        break
                    leases += more
                runs += len(leases)
                yield from stepper.jobs(leases)
                self._pump()
            wake_ms = self._system.next_wake_ms()
            if wake_ms is None or wake_ms > until_ms:
                return
            self._clock.advance((wake_ms - self._clock.now_ms()) / 1000)
