"""One run of a handler, on an item or a batch. It needs no network or thread, and never raises."""

import asyncio
import inspect
import logging
from collections import deque
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence, ValuesView
from contextlib import contextmanager, nullcontext, suppress
from contextvars import copy_context
from types import GeneratorType
from typing import Any

from msgspec import UNSET, Raw
from msgspec.structs import replace

from fairlane.executor.context import TaskFactory, current_lease
from fairlane.executor.handlers import (
    Item,
    Retry,
    completion,
    item_of,
    label,
    logger,
    result_of,
    unwrapped,
)
from fairlane.executor.payloads import UNREADABLE, misfit
from fairlane.executor.registration import Handler, Middleware
from fairlane.executor.workflows.run import Run
from fairlane.executor.workflows.stretch import Stretch
from fairlane.runtime.tracing import handler_span, tracing
from fairlane.schemas.errors import Refused
from fairlane.schemas.leases import Lease, Result

# Runs a coroutine to its end for a thread that has no running loop.
Drive = Callable[[Coroutine[Any, Any, Any]], Any]

# What a batch handler may return with an entry for each of its items.
_ORDERED = (list, tuple, deque, ValuesView)


@contextmanager
def _new_loop() -> Iterator[asyncio.AbstractEventLoop]:
    with asyncio.Runner() as runner:
        TaskFactory.on(runner.get_loop())
        yield runner.get_loop()


def drive_on_new_loop(coroutine: Coroutine[Any, Any, Any]) -> Any:
    with _new_loop() as loop:
        return loop.run_until_complete(coroutine)


class Job:
    __slots__ = ("completion", "failure", "forced", "handler", "item", "lease", "verdict")

    def __init__(self, handler: Handler, lease: Lease, item: Item | None = None) -> None:
        self.handler = handler
        self.lease = lease
        self.item = item or item_of(lease, None, handler.context, Run if handler.workflow else Item)
        self.verdict: Result | None = None  # set when it is cut short; it outranks the run's result
        self.forced = False  # whether a forced cancel has ended its lease
        self.failure: Result | None = None  # what `run_async` returned, if the handler raised
        self.completion: Result | None = None  # with what the handler returned, if that is kept

    @property
    def members(self) -> Sequence["Job"]:
        """A job for each lease that this run covers."""
        return (self,)

    def results(self, result: Result) -> list[Result]:
        """Each member's result, given the run's."""
        return [result]

    def with_progress(self, result: Result) -> Result:
        """A member's result, with the last progress that its run saved."""
        return replace(result, progress=Raw(self.item._saved)) if self.item._saved else result

    def detach(self) -> None:
        """Copy the lease's values, which are views that keep their whole reply in memory."""
        lease = self.lease
        lease.data = lease.data.copy()
        if lease.progress is not UNSET:
            lease.progress = lease.progress.copy()

    def cancelled(self) -> bool:
        return all(member.item.cancelled for member in self.members)

    def must_stop(self) -> bool:
        """Whether a cancel is to cut the run short. A batch goes on while any item is wanted."""
        return self.cancelled() and (
            self.handler.interruptible or any(member.forced for member in self.members)
        )

    def released(self) -> Result:
        return Result(self.lease.token, "release")

    def run(
        self, drive: Drive = drive_on_new_loop, own_loop: asyncio.AbstractEventLoop | None = None
    ) -> Result:
        """Call the handler on this thread. If it returns an awaitable, `drive` awaits that.

        Async middleware belongs in the handler's thread too, so `own_loop` or a new one runs that.
        """
        result: Result
        if self.handler.is_async:
            result = drive(self.run_async())
        elif self.handler.middleware and any(each.is_async for each in self.handler.middleware):
            with nullcontext(own_loop) if own_loop else _new_loop() as loop:
                result = self._run_in_async_middleware(loop)
        else:
            # In a copy, so that the next item on this thread sees no variable set for this one.
            result = copy_context().run(self._run, drive)
        return result

    async def run_async(self, call: Callable[[Any], Any] | None = None) -> Result:
        """Await the handler, or `call` in its place, in the running task."""
        handler = self.handler
        current_lease.set(self.lease)
        try:
            argument = self._argument()
            if not argument:
                pass  # a batch with no item left
            elif handler.middleware or handler.workflow or tracing():
                call = self._conduct if handler.workflow else call
                with handler_span(self.lease):
                    await self._call_async(call or handler.call, argument, handler.middleware)
            else:
                self._note(await handler.call(argument))
        except BaseException as error:
            self.failure = self.verdict or self.failed(error)
            return self.failure
        return self.completion or Result(self.lease.token, "complete")

    def failed(self, error: BaseException, traceback: bool = True) -> Result:
        """The result for an error, which it also logs."""
        lease = self.lease
        result = result_of(lease.token, error)
        if isinstance(self.item, Run) and self.item._stretch:
            result = self.item._stretch.result(error, result)
        if result.outcome != "fail":
            return result
        if self.item.cancelled:
            level, fate = logging.INFO, "was cancelled or handed on"
        elif result.fatal or lease.last_attempt:
            level, fate = logging.ERROR, "is a dead letter"
        else:
            foreseen = isinstance(unwrapped(error), Retry)
            level, fate = logging.INFO if foreseen else logging.ERROR, "will be retried"
        previous = current_lease.set(lease)
        with suppress(Exception):  # A broken log filter must not cost the result.
            logger.log(
                level,
                f"%s failed on attempt %d and {fate}: %s",
                label(lease),
                lease.attempt,
                result.error,
                exc_info=error if traceback and level == logging.ERROR else None,
            )
        current_lease.reset(previous)
        return result

    async def _conduct(self, run: Run) -> Any:
        if self.lease.steps is None:
            raise Refused("the dequeue service has sent no `steps` for a workflow; upgrade it")
        run._stretch = stretch = Stretch(run, self.handler, self.lease.steps)
        try:
            return await stretch.conduct()
        finally:
            # Even if middleware swallows the CancelledError, a run that parks has not completed.
            self.completion = stretch.conductor.verdict

    def _argument(self) -> Any:
        try:
            self.item.data = self.handler.decode(self.lease.data)
        except UNREADABLE as error:
            raise misfit(error) from None
        return self.item

    def _note(self, returned: Any) -> None:
        """Take what the handler returned."""
        if self.handler.keep_result or self.lease.keep_result:
            self.completion = completion(self.lease.token, returned)
            if error := self.completion.result_error:
                logger.error("%s completed, but its result is lost: %s", label(self.lease), error)

    def _run(self, drive: Drive) -> Result:
        current_lease.set(self.lease)
        try:
            if argument := self._argument():
                with handler_span(self.lease):
                    self._call(argument, drive, self.handler.middleware)
        except BaseException as error:
            return self.verdict or self.failed(error)
        return self.completion or Result(self.lease.token, "complete")

    def _call(self, argument: Any, drive: Drive, middleware: Sequence[Middleware]) -> None:
        if middleware:
            with middleware[0].around(self.item):
                self._call(argument, drive, middleware[1:])
            return
        returned = self.handler.call(argument)
        if returned is not None and inspect.isawaitable(returned):
            returned, error = drive(_outcome(returned))
            if error is not None:
                raise error
        self._note(returned)

    async def _call_async(
        self, call: Callable[[Any], Any], argument: Any, middleware: Sequence[Middleware]
    ) -> None:
        if not middleware:
            self._note(await call(argument))
        elif middleware[0].is_async:
            async with middleware[0].around(self.item):
                await self._call_async(call, argument, middleware[1:])
        else:
            with middleware[0].around(self.item):
                await self._call_async(call, argument, middleware[1:])

    def _run_in_async_middleware(self, loop: asyncio.AbstractEventLoop) -> Result:
        """The loop stands still while the `def` handler runs, since that may run one of its own."""
        reached, ended = loop.create_future(), loop.create_future()

        async def wait_for_the_handler(argument: Any) -> Any:
            reached.set_result(argument)
            returned, error = await ended
            if error is not None:
                raise error
            return await returned if inspect.isawaitable(returned) else returned

        context = copy_context()
        task = loop.create_task(self.run_async(wait_for_the_handler), context=context)
        loop.run_until_complete(asyncio.wait([task, reached], return_when=asyncio.FIRST_COMPLETED))
        if reached.done() and not ended.cancelled():
            try:
                ended.set_result((context.run(self.handler.call, reached.result()), None))
            except BaseException as error:
                ended.set_result((None, error))
        return loop.run_until_complete(task)


class Batch(Job):
    """Its `item`, which middleware sees, is the first that the handler gets."""

    __slots__ = ("_items", "_members", "own_results")

    def __init__(self, members: Sequence[Job]) -> None:
        super().__init__(members[0].handler, members[0].lease, members[0].item)
        self._members = members
        self._items: list[Item] = []  # the very list that the handler gets, and may sort
        self.own_results: dict[str, Result] = {}  # by token, where one differs from the run's

    @property
    def members(self) -> Sequence[Job]:
        return self._members

    def results(self, result: Result) -> list[Result]:
        tokens = (member.lease.token for member in self._members)
        return [self.own_results.get(token) or replace(result, token=token) for token in tokens]

    def failed(self, error: BaseException, traceback: bool = True) -> Result:
        for place, member in enumerate(self._undecided()):
            member.failed(error, traceback and place == 0)
        return result_of(self.lease.token, error)

    def _undecided(self) -> list[Job]:
        return [each for each in self._members if each.lease.token not in self.own_results]

    def _argument(self) -> Any:
        items = self._items
        for member in self._members:
            try:
                if member.item.cancelled:
                    self.own_results[member.lease.token] = member.released()
                else:
                    items.append(member._argument())
            except Exception as error:
                self.own_results[member.lease.token] = member.failed(error)
        if items:
            self.item = items[0]
        return items

    def _note(self, returned: Any) -> None:
        if self.verdict or returned is None:
            return
        if isinstance(returned, BaseException):
            raise returned
        if not isinstance(returned, Mapping):
            returned = self._errors_by_id(returned)
        members = {member.lease.id: member for member in self._undecided()}
        for id, error in returned.items():
            if id not in members or not isinstance(error, BaseException):
                raise TypeError(
                    "a batch handler returns {id: exception} for the items that failed, "
                    f"not {{{id!r}: {error!r}}}"
                )
        for id, error in returned.items():
            self.own_results[members[id].lease.token] = members[id].failed(error)

    def _errors_by_id(self, returned: Any) -> dict[str, BaseException]:
        """For entries in the order of the items, as `asyncio.gather` gives them."""
        entries = list(returned) if isinstance(returned, GeneratorType) else returned
        if (first := next(_exceptions_in(entries), None)) is None:
            return {}
        if isinstance(entries, _ORDERED) and len(entries) == len(self._items) == len(
            self._undecided()
        ):
            pairs = zip(self._items, entries, strict=True)
            errors = {item.id: each for item, each in pairs if isinstance(each, BaseException)}
            if len(errors) == len(list(_exceptions_in(entries))):
                return errors
        raise TypeError(
            f"the batch handler returned {first!r}, but not which item it is for; return "
            "{id: exception}, or a flat list with an entry for each item"
        ) from first


def _exceptions_in(value: Any) -> Iterator[BaseException]:
    if isinstance(value, BaseException):
        yield value
    elif isinstance(value, (*_ORDERED, set, frozenset)):
        for each in value:
            yield from _exceptions_in(each)


async def _outcome(awaitable: Any) -> tuple[Any, BaseException | None]:
    try:
        return await awaitable, None
    except BaseException as error:
        return None, error
