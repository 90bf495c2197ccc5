"""Middleware and handlers of either kind, in every place that a handler can run."""

import asyncio
import os
import threading
from contextvars import ContextVar

import pytest

from fairlane import Executor, Fatal

tenant = ContextVar("tenant")


def place():
    return os.getpid(), threading.get_ident()


@pytest.mark.parametrize("options", [{}, {"timeout": 600}, {"isolate": True}], ids=str)
@pytest.mark.parametrize("async_handler", [False, True])
@pytest.mark.parametrize("async_middleware", [False, True])
def test_middleware_is_around_the_run_in_its_own_thread_and_context(
    fairlane_queue, options, async_handler, async_middleware
):
    executor, steps = Executor(), []

    @executor.middleware
    def outer(item):
        steps.append("outer")
        try:
            yield
        except KeyError:
            raise Fatal(*steps) from None

    def inner(item):
        token = tenant.set((item.account, place()))
        steps.append("inner")
        try:
            yield
        finally:
            steps.append("left")
            tenant.reset(token)

    async def inner_async(item):
        token = tenant.set((item.account, place()))
        steps.append(await asyncio.sleep(0, "inner"))
        try:
            yield
        finally:
            steps.append(await asyncio.sleep(0, "left"))
            tenant.reset(token)

    async def coroutine(item):
        assert tenant.get() == ("acme", place())
        steps.append("handler")
        raise KeyError

    executor.middleware(inner_async if async_middleware else inner)
    handler = coroutine if async_handler else lambda item: asyncio.run(coroutine(item))
    executor.function("f", **options)(handler)
    fairlane_queue.producer().enqueue("acme", "f", max_attempts=1)
    fairlane_queue.drain(executor)
    (letter,) = fairlane_queue.dead()
    assert letter.error == "Fatal: ('outer', 'inner', 'handler', 'left')"


def test_middleware_that_never_yields_fails_the_item(fairlane_queue):
    executor = Executor()
    executor.function("f")(print)

    @executor.middleware
    def forgetful(item):
        yield from ()

    fairlane_queue.producer().enqueue("acme", "f", max_attempts=1)
    fairlane_queue.drain(executor)
    assert "didn't yield" in fairlane_queue.dead()[0].error
