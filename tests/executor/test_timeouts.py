"""Handlers that hang: timeouts, interruptions and abandoned threads."""

import asyncio
import threading
import time
import traceback

import pytest

from fairlane import Executor, FairlaneError
from tests.executor.support import executor_of, program, running
from tests.support.scripted_service import eventually


@pytest.fixture
def end():
    event = threading.Event()
    yield event
    event.set()


def hanging(kind, end):
    """A handler that hangs on the item `hangs`, and its options."""

    def plain(item):
        while item.id == "hangs" and not end.is_set():
            time.sleep(0.01)

    async def coroutine(item):
        if item.id == "hangs":
            await asyncio.sleep(600)

    async def stubborn(item):
        try:
            await coroutine(item)
        except asyncio.CancelledError:
            await asyncio.to_thread(plain, item)

    async def swallowing(item):
        await asyncio.gather(coroutine(item), return_exceptions=True)

    name = kind.removeprefix("isolated ")
    return locals()[name], {"isolate": name != kind}


STOPPABLE = ["coroutine", "stubborn", "swallowing", "isolated plain", "isolated coroutine"]


@pytest.mark.parametrize("kind", ["plain", *STOPPABLE])
def test_a_timeout_fails_the_attempt_and_frees_the_slot(service, end, kind):
    handler, options = hanging(kind, end)
    executor = executor_of(service, handler, options | {"timeout": 0.2}, concurrency=1, timeout=600)
    executor.function("g")(print)
    service.offer("hangs")
    service.offer("next", function="g")
    with running(executor):
        eventually(lambda: len(service.ends()) == 2)
        end.set()
    assert service.outcomes() == {"hangs": "fail", "next": "complete"}
    assert service.ends()["hangs"]["error"] == "Timeout: it ran for more than 0.2 s"
    assert [each["token"] for each in service.results].count("hangs") == 1


@pytest.mark.parametrize("kind", ["plain", "coroutine"])
def test_a_timeout_is_logged_once_with_where_the_handler_was(service, end, kind, caplog):
    service.offer("hangs")
    with running(executor_of(service, hanging(kind, end)[0], timeout=0.3)):
        eventually(service.ends)
        end.set()
    (record,) = (each for each in caplog.records if each.levelname == "ERROR")
    assert "will be retried: Timeout" in record.getMessage()
    assert kind in [frame.name for frame in traceback.extract_tb(record.exc_info[2])]


@pytest.mark.parametrize("reply", [{"status": "lost"}, {"status": "ok", "cancelled": True}])
@pytest.mark.parametrize("kind", ["coroutine", "stubborn", "isolated plain"])
def test_a_cancel_or_a_lost_lease_interrupts_however_long_the_lease(service, end, kind, reply):
    handler, options = hanging(kind, end)
    service.status = lambda result: reply if result["outcome"] == "extend" else {"status": "ok"}
    service.offer("hangs", "next")
    options |= {"interruptible": True}
    with running(executor_of(service, handler, options, concurrency=1, ttl=3600)):
        eventually(lambda: len(service.ends()) == 2)
        end.set()
    assert service.outcomes()["hangs"] == "release"


def test_only_interruptible_leases_are_renewed_every_second(service, end):
    handler, _ = hanging("coroutine", end)
    executor = executor_of(service, handler, {"interruptible": True}, ttl=3600, grace=0)
    executor.function("g")(lambda item: end.wait(60))
    service.offer("hangs")
    service.offer("other", function="g")
    with running(executor):
        eventually(lambda: service.renewals("hangs"))
        assert service.renewals("other") == 0
        end.set()


def test_too_many_abandoned_threads_end_the_executor(service, end):
    service.offer(*map(str, range(30)))
    executor = executor_of(service, lambda item: end.wait(60), timeout=0.05, concurrency=5)
    with pytest.raises(FairlaneError, match="isolate=True"):
        executor.run()
    end.set()
    assert 10 <= list(service.outcomes().values()).count("fail") < 15
    assert len(service.ends()) + len(service.offers) == 30


def test_abandoned_threads_that_end_are_no_longer_counted(service):
    executor = executor_of(
        service, lambda item: eventually(lambda: item.id in service.ends()), timeout=0.01
    )
    with running(executor):
        for turn in range(3):
            service.offer(*(f"{turn}-{number}" for number in range(5)))
            eventually(lambda: len(service.ends()) == 5 * (turn + 1))  # noqa: B023
            eventually(lambda: not executor._worker_loop.abandoned)
    assert set(service.outcomes().values()) == {"fail"}


def test_a_handler_that_blocks_the_loop_is_the_only_one_to_time_out(service):
    executor = Executor(service.config)

    @executor.function("f", timeout=1)
    async def handler(item):
        if item.id == "blocks":
            eventually(lambda: len(service.ends()) == 2)
        else:
            await asyncio.sleep(0.01)

    service.offer("innocent", "blocks")
    with running(executor):
        eventually(lambda: len(service.ends()) == 2)
    assert service.outcomes() == {"innocent": "release", "blocks": "fail"}


def test_a_loop_that_stays_blocked_ends_the_process_with_nothing_held(service, tmp_path):
    text = """
        import asyncio, time
        from fairlane import Executor
        from fairlane.executor import watchdog

        watchdog._STUCK_LOOP_SECONDS = 0.1
        executor = Executor()

        @executor.function("f", timeout=0.1)
        async def blocks(item):
            time.sleep(600)

        @executor.function("g")
        async def waits(item):
            await asyncio.sleep(600)

        executor.run()
    """
    service.offer("before", function="g")
    service.offer("blocks")
    service.offer("after", function="g")
    with program(service, tmp_path, text) as process:
        assert process.wait(60) == 1
    assert service.outcomes() == {"before": "release", "blocks": "fail", "after": "release"}
    assert "isolate=True" in (tmp_path / "log").read_text()
