"""Handlers in child processes."""

import asyncio
import ctypes
import multiprocessing
import os
import signal
import sys
import time
from contextlib import asynccontextmanager, contextmanager

import psutil
import pytest

from fairlane import Executor, FairlaneError, Fatal, Retry, Snooze
from tests.executor.support import alive, executor_of, program, running
from tests.support.scripted_service import eventually

ISOLATED = {"isolate": True}


def pid_in(result):
    return int(result["error"].split()[-1])


def tell_pid(item):
    raise Retry(str(os.getpid()))


def segfault():
    import faulthandler
    import resource

    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def die_leaving_a_child():
    multiprocessing.get_context("fork").Process(target=time.sleep, args=[600]).start()
    os._exit(4)


def throw(error):
    raise error


@pytest.mark.parametrize(
    ("act", "fields"),
    [
        (lambda: os._exit(3), {"error": "Crash: its process exited with status 3"}),
        (
            lambda: os.kill(os.getpid(), signal.SIGKILL),
            {"error": "Crash: its process was ended by"},
        ),
        (segfault, {"error": "Crash: its process was ended by signal 11"}),
        (die_leaving_a_child, {"error": "Crash: its process exited with status 4"}),
        (lambda: sys.exit(2), {"error": "SystemExit: 2"}),
        (lambda: throw(Fatal("no")), {"error": "Fatal: no", "fatal": "True"}),
        (lambda: throw(Snooze(5)), {"outcome": "snooze", "delay": "5"}),
    ],
)
def test_whatever_a_run_does_costs_no_other_item_anything(service, tmp_path, act, fields):
    def handler(item):
        if item.id == "bad":
            eventually((tmp_path / "started").exists)
            act()
        (tmp_path / "started").touch()
        eventually((tmp_path / "go").exists)

    service.offer("beside", "bad", "after")
    with running(executor_of(service, handler, ISOLATED, concurrency=2)):
        eventually(service.ends)
        (tmp_path / "go").touch()
        eventually(lambda: len(service.ends()) == 3)
    assert [service.outcomes()[id] for id in ("beside", "after")] == ["complete"] * 2
    for name, start in fields.items():
        assert str(service.ends()["bad"][name]).startswith(start)


def test_a_child_is_reused_unless_it_died_or_ran_out_of_memory(service):
    def handler(item):
        if item.id == "hungry":
            raise MemoryError(os.getpid())
        tell_pid(item)

    def pid_of(id):
        service.offer(id)
        eventually(lambda: id in service.ends())
        return pid_in(service.ends()[id])

    with running(executor_of(service, handler, ISOLATED, concurrency=1)):
        first = pid_of("1")
        assert os.getpid() != first == pid_of("2") == pid_of("hungry")
        second = pid_of("3")
        assert second != first
        os.kill(second, signal.SIGKILL)
        eventually(lambda: not alive(second) and len(psutil.Process(second).threads()) == 1)
        third = pid_of("4")
    assert not any(map(alive, [first, second, third]))


def test_the_cancelled_flag_reaches_the_child(service):
    service.status = lambda result: {"status": "ok", "cancelled": result["outcome"] == "extend"}
    service.offer("a")
    handler = lambda item: eventually(lambda: item.cancelled)  # noqa: E731
    with running(executor_of(service, handler, ISOLATED, ttl=3)):
        eventually(service.ends)
    assert service.outcomes() == {"a": "complete"}


def test_after_the_grace_a_child_is_killed_and_its_item_released(service, tmp_path):
    def handler(item):
        (tmp_path / str(os.getpid())).touch()
        time.sleep(600)

    service.offer("a")
    with running(executor_of(service, handler, ISOLATED, grace=0)):
        eventually(lambda: list(tmp_path.iterdir()))
    assert service.outcomes() == {"a": "release"}
    assert not alive(int(next(tmp_path.iterdir()).name))


@pytest.mark.parametrize("is_async", [False, True])
def test_the_lifespan_is_entered_and_left_once_in_each_process(service, tmp_path, is_async):
    @contextmanager
    def plain():
        with (tmp_path / str(os.getpid())).open("a", buffering=1) as file:
            file.write("in\n")
            yield os.getpid()
            file.write("out\n")

    @asynccontextmanager
    async def coroutine():
        async with asyncio.TaskGroup():
            with plain() as pid:
                yield pid

    def check(item):
        assert item.context == os.getpid()

    async def check_async(item):
        check(item)

    executor = Executor(service.config, concurrency=1, lifespan=coroutine if is_async else plain)
    for number in range(4):
        executor.function(str(number), isolate=number > 1)([check, check_async][number % 2])
        service.offer(str(number), function=str(number))
    with running(executor):
        eventually(lambda: len(service.ends()) == 4)
    assert set(service.outcomes().values()) == {"complete"}
    assert [each.read_text() for each in tmp_path.iterdir()] == ["in\nout\n"] * 2


@pytest.mark.parametrize("isolate", [False, True])
def test_a_lifespan_that_fails_stops_the_executor_and_uses_no_attempt(service, isolate):
    def lifespan():
        raise FairlaneError("no database")

    service.offer("a")
    with pytest.raises(FairlaneError, match="no database"):
        executor_of(service, print, {"isolate": isolate}, lifespan=lifespan).run()
    assert service.outcomes() == ({"a": "release"} if isolate else {})


APP = """
    import ctypes, pathlib, subprocess, time
    from fairlane import Executor

    executor = Executor()

    @executor.function("f", isolate=True)
    def handler(item):
        if item.id == "holds the GIL":
            subprocess.Popen(["sleep", "600"])
            pathlib.Path("started").touch()
            ctypes.PyDLL(None).sleep(600)
        if item.id == "waits":
            pathlib.Path("started").touch()
            while not pathlib.Path("go").exists():
                time.sleep(0.01)

    executor.run()
"""


def test_no_child_outlives_an_executor_that_is_killed(service, tmp_path):
    service.offer("holds the GIL", "ends")
    with program(service, tmp_path, APP) as process:
        eventually(lambda: service.ends() and (tmp_path / "started").exists())
        pids = [each.pid for each in psutil.Process(process.pid).children(recursive=True)]
        assert len(pids) >= 3
        process.kill()
        eventually(lambda: not any(map(alive, pids)))


def test_a_sigterm_for_every_process_of_the_service_still_drains(service, tmp_path):
    service.offer("waits")
    with program(service, tmp_path, APP) as process:
        eventually((tmp_path / "started").exists)
        for each in [process, *psutil.Process(process.pid).children(recursive=True)]:
            each.terminate()
        (tmp_path / "go").touch()
        assert process.wait(60) == 0
    assert service.outcomes() == {"waits": "complete"}
