"""Runs a workflow's handler and its steps for one lease, and says how that lease ends."""

import asyncio
import dataclasses
import inspect
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from msgspec import UNSET, Raw
from msgspec.structs import replace

from fairlane.executor.context import task_watcher
from fairlane.executor.handlers import Item, Retry, error_text, label, logger, result_of, unwrapped
from fairlane.executor.payloads import UNREADABLE, Decoder, decode_any
from fairlane.executor.registration import Handler
from fairlane.executor.workflows.conductor import Conductor
from fairlane.executor.workflows.tasks import Watched
from fairlane.executor.workflows.values import Children, return_decoder
from fairlane.runtime.tracing import step_span, tracing
from fairlane.schemas.errors import InvalidInput, ItemFailed, StepFailed
from fairlane.schemas.functions import Named
from fairlane.schemas.json_values import encode_value
from fairlane.schemas.leases import Result
from fairlane.schemas.steps import (
    MAX_STEPS,
    MAX_UNCAUGHT,
    MAX_VALUE_BYTES,
    TOO_MANY_STEPS,
    ChildEnd,
    Step,
    StepChange,
    StepKind,
    Steps,
    check_step_name,
)

_MOST_THREADS = 32  # of one run


class Stretch:
    def __init__(self, item: Item, handler: Handler, steps: Steps) -> None:
        assert handler.channel and handler.threads
        self.run_id = steps.run
        self.conductor = Conductor(item, steps, handler.channel)
        self._handler = handler
        self._start_thread = handler.threads.start
        self._watch = self.conductor.tasks.watch
        self._main = asyncio.current_task()
        self._names: set[str] = set()
        self._new = 0  # of those, how many the journal did not have
        self._stored = 0  # how many steps it had
        self._callers: set[asyncio.Task[Any]] = set()  # apart from the main task
        self._threads: set[asyncio.Future[Any]] = set()
        self._thread_room: asyncio.Semaphore | None = None
        self._failures: dict[BaseException, str] = {}  # each with its step
        self._unanswered: list[str] = []  # steps that have failed since the last was begun

    async def conduct(self) -> Any:
        """Return what the handler does. If the run has stopped short, raise CancelledError."""
        conductor, cut_off = self.conductor, False
        task_watcher.set(self._watch)
        try:
            await conductor.load()
            self._stored = len(conductor.journal.last)
            return await Watched(self._handler.call(conductor.item), conductor.tasks)
        except asyncio.CancelledError as error:
            cut_off = not conductor.interrupted
            if conductor.interrupted:
                error.__traceback__ = None  # the frames that threw it in refer to it
            raise
        finally:
            self._unanswered += conductor.close()
            task_watcher.set(None)
            await self._wind_up(cut_off)
            # The run refers to this. A reference back would keep its data until a full collection.
            conductor.item = dataclasses.replace(conductor.item, data=None)
            if conductor.verdict:
                raise asyncio.CancelledError

    def result(self, error: BaseException, plain: Result) -> Result:
        """`plain` is what the error would be for any item."""
        if verdict := self.conductor.verdict:
            return verdict
        causes = list(_causes(error))
        names = [name for each, name in self._failures.items() if each in causes]
        if plain.outcome != "fail" or not names:
            return plain
        journal, changes = self.conductor.journal, []
        for name in dict.fromkeys([*names, *self._unanswered]):
            last, ends = journal.last.get(name), journal.ends.get(name, ())
            if last and (last.state == "failed" or any(end.failed for end in ends)):
                changes.append(StepChange(name, last.kind, last))
        uncaught = any(each in self._failures for each in _leaves(error))
        return replace(plain, fatal=plain.fatal or uncaught, steps=tuple(changes[:MAX_UNCAUGHT]))

    async def step(
        self, name: str, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if not callable(fn):
            raise InvalidInput(
                f"step `{name}` takes a function and then its arguments, not {fn!r:.60}"
            )
        conductor, decode = self.conductor, return_decoder(fn)
        self._begin(name, "step")
        while (last := await conductor.turn(name)) is None or not last.ended:
            change = None
            try:
                change = await self._attempt(name, partial(fn, *args, **kwargs), last, decode)
            finally:
                conductor.ran(name, change)
        self._check(last)
        return self.read(name, decode, last.value or Raw(b"null"))

    async def wait(self, change: StepChange) -> Step:
        self._begin(change.name, change.kind)
        last = await self.conductor.turn(change.name, lambda last: replace(change, last=last))
        assert last is not None
        self._check(last)
        return last

    async def children(
        self,
        name: str,
        kind: StepKind,
        function: Named,
        datas: list[Any],
        options: Mapping[str, Any],
        return_exceptions: bool,
    ) -> list[Any]:
        self._begin(name, kind)
        journal = self.conductor.journal
        if not datas and name not in journal.last:
            return []
        children = Children(self.conductor.item, name, kind, function, datas, options)

        def ask(last: Step | None) -> StepChange:
            if last and last.state == "uncaught":  # collect again from the first that had failed
                failed = (n for n, end in enumerate(journal.ends.get(name, ())) if end.failed)
                last = replace(last, collected=next(failed, last.collected))
            return children.ask(last)

        last = await self.conductor.turn(name, ask)
        assert last is not None
        self._check(last)
        results = []
        for index, end in enumerate(journal.ends[name]):
            if not end.failed:
                value = Raw(b"null") if end.value is UNSET else end.value
                results.append(self.read(name, children.decode, value))
            elif return_exceptions:
                results.append(self._failed(name, _failure_of(last, index, end)))
            else:
                raise self._failed(name, _failure_of(last, index, end))
        return results

    def read(self, name: str, decode: Decoder, value: Raw) -> Any:
        try:
            return decode(value)
        except UNREADABLE as error:
            raise InvalidInput(f"step `{name}`: its value does not fit its type: {error}") from None

    def _begin(self, name: str, kind: StepKind) -> None:
        if self.conductor.over:
            raise asyncio.CancelledError
        check_step_name("name", name)
        if task_watcher.get() is not self._watch:
            raise InvalidInput(f"step `{name}` is inside another step; call it from the handler")
        if name in self._names:
            raise InvalidInput(
                f"the step name `{name}` is used twice in one run; in a loop, add the index to it"
            )
        last = self.conductor.journal.last.get(name)
        if last and last.kind != kind:
            raise InvalidInput(
                f"step `{name}` is stored as a {last.kind}, and is now a {kind}; give it a new name"
            )
        self._names.add(name)
        self._unanswered.clear()
        self._new += last is None
        if last is None and self._stored + self._new > MAX_STEPS:
            raise self._failed(name, StepFailed.of(name, TOO_MANY_STEPS))
        if (task := asyncio.current_task()) and task is not self._main:
            self.conductor.tasks.several = True
            self._callers.add(task)

    def _check(self, last: Step) -> None:
        if last.state == "failed":
            raise self._failed(last.name, StepFailed.of(last.name, last.error or "failed"))

    def _failed(self, name: str, error: Exception) -> Exception:
        self._failures[error] = name
        self._unanswered.append(name)
        return error

    async def _attempt(
        self, name: str, call: partial[Any], last: Step | None, decode: Decoder
    ) -> StepChange:
        began, watching = time.monotonic(), task_watcher.set(None)
        change = StepChange(name, "step", last, held=0)
        try:
            if self._handler.step_middleware or tracing():
                value = await self._wrapped(name, call, last.attempts + 1 if last else 1)
            else:
                value = await self._called(call)
        except BaseException as error:
            task = asyncio.current_task()
            if isinstance(error, GeneratorExit) or (task and task.cancelling()):
                raise
            self._note_error(change, error)
        else:
            _note_value(change, value, decode)
        finally:
            task_watcher.reset(watching)
        change.held = round(time.monotonic() - began, 3)
        return change

    async def _wrapped(self, name: str, call: partial[Any], attempt: int) -> Any:
        async with AsyncExitStack() as stack:
            stack.enter_context(step_span(name, attempt))
            for each in self._handler.step_middleware:
                if each.is_async:
                    await stack.enter_async_context(each.around(self.conductor.item, name))
                else:
                    stack.enter_context(each.around(self.conductor.item, name))
            return await self._called(call)

    async def _called(self, call: partial[Any]) -> Any:
        if inspect.iscoroutinefunction(call.func):
            return await call()
        self._thread_room = self._thread_room or asyncio.Semaphore(_MOST_THREADS)
        async with self._thread_room:
            self._threads.add(thread := self._start_thread(call))
            value, error = await asyncio.shield(thread)
            self._threads.discard(thread)
        if error is not None:
            raise error
        return await value if inspect.isawaitable(value) else value

    def _note_error(self, change: StepChange, error: BaseException) -> None:
        result = result_of("", error)
        change.error, change.fatal, change.delay = result.error, result.fatal, result.delay
        change.snooze, change.pause = result.outcome == "snooze", result.pause
        if not change.snooze:
            foreseen = isinstance(unwrapped(error), Retry)
            logger.log(
                logging.INFO if foreseen else logging.ERROR,
                "step %r of %s failed on attempt %d: %s",
                change.name,
                label(self.conductor.item),
                change.last.attempts + 1 if change.last else 1,
                result.error,
                exc_info=None if foreseen else error,
            )

    async def _wind_up(self, cut_off: bool) -> None:
        """Nothing of the run may still be running when its lease ends."""
        if self.conductor.interrupted and self._main:
            self._main.uncancel()
        try:
            if callers := [each for each in self._callers if not each.done()]:
                for each in callers:
                    if not each.cancelling():
                        each.cancel()
                await asyncio.wait(callers)
            if not cut_off:
                await self.conductor.flush()
        finally:
            # A thread cannot be stopped. If it outlasts the timeout, the run is abandoned.
            if self._threads:
                await asyncio.wait(self._threads)


def _note_value(change: StepChange, value: Any, decode: Decoder) -> None:
    """A value that cannot be kept fails the step at once: another attempt would repeat its work."""
    try:
        change.value = Raw(encode_value("result", value, MAX_VALUE_BYTES))
        if decode is not decode_any:
            decode(change.value)
    except Exception as error:  # a model's own serializer may raise anything
        change.value, change.fatal = UNSET, True
        if isinstance(error, InvalidInput):
            change.error = error_text(str(error))
        else:
            change.error = error_text(f"its value does not fit its return type: {error}")


def _failure_of(step: Step, index: int, end: ChildEnd) -> ItemFailed:
    child = f"child {index}" if step.kind == "map" else "the child"
    how = (
        "completed, but its result was not kept" if end.state == "completed" else f"is {end.state}"
    )
    message = f"step `{step.name}`: {child}, of function `{step.function}`, {how}"
    return ItemFailed(f"{message}: {end.error}" if end.error else message, end.state, end.error)


def _leaves(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for each in error.exceptions:
            yield from _leaves(each)
    else:
        yield error


def _causes(error: BaseException, depth: int = 20) -> Iterator[BaseException]:
    for each in _leaves(error):
        yield each
        if depth and (cause := each.__cause__ or each.__context__):
            yield from _causes(cause, depth - 1)
