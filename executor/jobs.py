"""One run of a handler, on an item or a batch. It needs no network or thread, and never raises."""

import asyncio
import inspect
import logging
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, suppress
from contextvars import copy_context
from typing import Any

from msgspec.structs import replace

from fairlane.executor.context import TaskFactory, current_lease
from fairlane.executor.handlers import Retry, item_of, label, logger, result_of, unwrapped
from fairlane.executor.payloads import UNREADABLE, misfit
from fairlane.executor.registration import Handler
from fairlane.runtime.tracing import handler_span, tracing
from fairlane.schemas.leases import Lease, Result

# Runs a coroutine to its end for a thread that has no running loop.
Drive = Callable[[Coroutine[Any, Any, Any]], Any]


def drive_on_new_loop(coroutine: Coroutine[Any, Any, Any]) -> Any:
    with asyncio.Runner() as runner:
        TaskFactory.on(runner.get_loop())
        return runner.run(coroutine)


class Job:
    __slots__ = ("failure", "handler", "item", "lease", "verdict")

    def __init__(self, handler: Handler, lease: Lease) -> None:
        self.handler = handler
        self.lease = lease
        self.item = item_of(lease, None, handler.context)
        self.verdict: Result | None = None  # set when it is cut short; it outranks the run's result
        self.failure: Result | None = None  # what `run_async` returned, if the handler raised

    @property
    def members(self) -> Sequence["Job"]:
        """A job for each lease that this run covers."""
        return (self,)

    def results(self, result: Result) -> list[Result]:
        """Each member's result, given the run's."""
        return [result]

    def cancelled(self) -> bool:
        return all(member.item.cancelled for member in self.members)

    def released(self) -> Result:
        return Result(self.lease.token, "release")

    def run(self, drive: Drive = drive_on_new_loop, own_loop: Drive = drive_on_new_loop) -> Result:
        """Call the handler on this thread. If it returns an awaitable, `drive` awaits that.

        Async middleware belongs in the handler's thread too, so `own_loop` runs that.
        """
        result: Result
        if self.handler.is_async:
            result = drive(self.run_async())
        elif any(each.is_async for each in self.handler.middleware):
            result = own_loop(self.run_async())
        else:
            # In a copy, so that the next item on this thread sees no variable set for this one.
            result = copy_context().run(self._run, drive)
        return result

    async def run_async(self) -> Result:
        """Call the handler, of either kind, in the running task."""
        handler = self.handler
        current_lease.set(self.lease)
        try:
            argument = self._argument()
            if not argument:
                pass  # a batch with no item left
            elif handler.is_async and not (handler.middleware or handler.batch_size or tracing()):
                await handler.call(argument)
            else:
                await self._call_async(argument)
        except BaseException as error:
            self.failure = self.verdict or self.failed(error)
            return self.failure
        return Result(self.lease.token, "complete")

    def failed(self, error: BaseException, traceback: bool = True) -> Result:
        """The result for an error, which it also logs."""
        lease = self.lease
        result = result_of(lease.token, error)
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

    def _argument(self) -> Any:
        try:
            self.item.data = self.handler.decode(self.lease.data)
        except UNREADABLE as error:
            raise misfit(error) from None
        return self.item

    def _note(self, returned: Any) -> None:
        """Take what the handler returned."""

    def _run(self, drive: Drive) -> Result:
        current_lease.set(self.lease)
        try:
            if argument := self._argument():
                self._call(argument, drive)
        except BaseException as error:
            return self.verdict or self.failed(error)
        return Result(self.lease.token, "complete")

    def _call(self, argument: Any, drive: Drive) -> None:
        with handler_span(self.lease), ExitStack() as stack:
            for middleware in self.handler.middleware:
                stack.enter_context(middleware.around(self.item))
            returned = self.handler.call(argument)
            if returned is not None and inspect.isawaitable(returned):
                returned, error = drive(_outcome(returned))
                if error is not None:
                    raise error
            self._note(returned)

    async def _call_async(self, argument: Any) -> None:
        handler = self.handler
        async with AsyncExitStack() as stack:
            stack.enter_context(handler_span(self.lease))
            for middleware in handler.middleware:
                if middleware.is_async:
                    await stack.enter_async_context(middleware.around(self.item))
                else:
                    stack.enter_context(middleware.around(self.item))
            returned = handler.call(argument) if handler.is_async else self._call_plain(argument)
            self._note(await returned if inspect.isawaitable(returned) else returned)

    def _call_plain(self, argument: Any) -> Any:
        # The loop is there for the middleware. A `def` handler may want to run one of its own.
        loop = asyncio.get_running_loop()
        asyncio._set_running_loop(None)
        try:
            return self.handler.call(argument)
        finally:
            asyncio._set_running_loop(loop)


class Batch(Job):
    """Its `item`, which middleware sees, is the first that the handler gets."""

    __slots__ = ("_members", "own_results")

    def __init__(self, members: Sequence[Job]) -> None:
        super().__init__(members[0].handler, members[0].lease)
        self.item = members[0].item
        self._members = members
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
        items = []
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
        if self.verdict or not isinstance(returned, Mapping):
            return
        members = {member.lease.id: member for member in self._undecided()}
        for id, error in returned.items():
            if id not in members or not isinstance(error, BaseException):
                raise TypeError(
                    "a batch handler returns {id: exception} for the items that failed, "
                    f"not {{{id!r}: {error!r}}}"
                )
        for id, error in returned.items():
            self.own_results[members[id].lease.token] = members[id].failed(error)


async def _outcome(awaitable: Any) -> tuple[Any, BaseException | None]:
    try:
        return await awaitable, None
    except BaseException as error:
        return None, error
