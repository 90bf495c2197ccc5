"""Exits, signals and forks in and around an executor's process."""

import asyncio
import os
import signal
import sys
import threading

import psutil
import pytest

from fairlane import Denied, Executor, InvalidInput
from tests.executor.support import alive, executor_of, program, running
from tests.support.scripted_service import error_reply, eventually


async def in_a_task(error):
    async def fail():
        raise error

    await asyncio.create_task(fail())


async def in_a_group(error):
    async with asyncio.TaskGroup() as group:
        group.create_task(in_a_task(error))
        group.create_task(asyncio.sleep(600))


async def in_a_tasks_thread(error):
    def fail():
        raise error

    await asyncio.gather(asyncio.to_thread(fail))


async def in_a_tasks_cleanup(error):
    async def fail():
        try:
            await asyncio.sleep(600)
        finally:
            raise error

    task = asyncio.create_task(fail())
    await asyncio.sleep(0)
    task.cancel()
    await task


@pytest.mark.parametrize("embedded", [False, True])
def test_what_a_handlers_tasks_raise_fails_that_item_alone(service, embedded):
    cases = {
        f"{way.__name__} {kind.__name__}": (way, kind)
        for way in (in_a_task, in_a_group, in_a_tasks_thread, in_a_tasks_cleanup)
        for kind in (SystemExit, KeyboardInterrupt, GeneratorExit, BaseException)
    }

    async def handler(item):
        if item.id == "beside":
            while len(service.ends()) < len(cases):
                await asyncio.sleep(0.01)
            executor.stop()
        else:
            way, kind = cases[item.id]
            await way(kind())

    executor = executor_of(service, handler)
    service.offer("beside", *cases)
    asyncio.run(executor.run_async()) if embedded else executor.run()
    assert service.outcomes() == dict.fromkeys(cases, "fail") | {"beside": "complete"}
    for id, (_, kind) in cases.items():
        assert kind.__name__ in service.ends()[id]["error"]


def test_an_exit_that_nothing_awaits_ends_nothing(service):
    tasks = []

    async def handler(item):
        loop = asyncio.get_running_loop()
        tasks.append(loop.create_task(in_a_task(SystemExit())))
        loop.call_soon(sys.exit)
        loop.call_soon(loop.stop)
        await asyncio.wait(tasks)

    service.offer("a", "b")
    with running(executor_of(service, handler, concurrency=1)):
        eventually(lambda: len(service.ends()) == 2)
    assert set(service.outcomes().values()) == {"complete"}
    assert [str(task.exception()) for task in tasks] == ["SystemExit"] * 2


def test_the_programs_own_tasks_can_still_exit(service):
    async def main():
        async with executor_of(service, print).running():
            await in_a_task(SystemExit(3))

    with pytest.raises(SystemExit):
        asyncio.run(main())


@pytest.mark.parametrize(
    "start",
    [
        "executor.run()",
        "asyncio.run(executor.run_async())",
        "asyncio.run(with_the_programs_own_handler())",
    ],
)
def test_a_handlers_children_can_be_terminated(service, tmp_path, start):
    text = f"""
        import asyncio, multiprocessing, os, signal, time
        from fairlane import Executor

        executor = Executor()

        def handler(item):
            for _ in range(10):
                child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
                child.start()
                child.terminate()
                child.join()
                assert child.exitcode == -signal.SIGTERM

        async def on_the_loop(item):
            handler(item)

        async def with_the_programs_own_handler():
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, os._exit, 9)
            await executor.run_async()

        executor.function("plain")(handler)
        executor.function("async")(on_the_loop)
        executor.function("isolated", isolate=True)(handler)
        {start}
    """
    with program(service, tmp_path, text) as process:
        for count, name in enumerate(["plain", "async", "isolated"], 1):
            service.offer(name, function=name)
            eventually(lambda: len(service.ends()) == count)  # noqa: B023
        assert process.poll() is None
    assert set(service.outcomes().values()) == {"complete"}


def test_sigterm_drains_embedded_executors_and_then_ends_the_program(service, tmp_path):
    text = """
        import asyncio, pathlib
        from fairlane import Executor

        def executor_for(function):
            executor = Executor()

            @executor.function(function)
            async def handler(item):
                pathlib.Path(item.id).touch()
                while not executor._worker_loop._stopped.is_set():
                    await asyncio.sleep(0.01)
                await asyncio.sleep(item.data)

            return executor

        async def main():
            async with executor_for("f").running():
                await asyncio.gather(executor_for("g").run_async(), asyncio.sleep(600))

        asyncio.run(main())
    """
    service.offer("a", data="0.3")
    service.offer("b", function="g", data="0")
    with program(service, tmp_path, text) as process:
        eventually(lambda: (tmp_path / "a").exists() and (tmp_path / "b").exists())
        process.terminate()
        assert process.wait(60) == -signal.SIGTERM
    assert service.outcomes() == {"a": "complete", "b": "complete"}


def test_running_drains_at_its_end_and_raises_the_executors_errors(service):
    started, leaving = threading.Event(), threading.Event()

    def handler(item):
        started.set()
        assert leaving.wait(20)

    async def main():
        with pytest.raises(InvalidInput, match="no handlers"):
            async with Executor().running():
                raise AssertionError("it was entered")
        executor = executor_of(service, handler)
        async with executor.running():
            await asyncio.to_thread(started.wait, 20)
            asyncio.get_running_loop().call_later(0.1, leaving.set)
        assert service.outcomes() == {"a": "complete"}
        service.intercept = lambda path, body: error_reply(401, "denied", "token")
        with pytest.raises(Denied):
            async with executor.running() as task:
                await asyncio.wait([task])

    service.offer("a")
    asyncio.run(main())
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


APP = """
    import os, pathlib, time
    from fairlane import Executor

    executor = Executor(concurrency=1)

    @executor.function("f")
    def handler(item):
        pathlib.Path(f"{item.id}.{os.getpid()}.started").touch()
        while not executor._stop_asked:
            time.sleep(0.01)
"""


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGKILL, -9)])
def test_several_processes_are_restarted_and_drain_with_their_parent(
    service, tmp_path, number, status
):
    def pids():
        return {each.name[0]: int(each.name.split(".")[1]) for each in tmp_path.glob("*.started")}

    service.offer("a", "b", "c")
    line = ["-m", "fairlane", "work", "app:executor", "--processes", "2", "--env", "prod"]
    with program(service, tmp_path, APP, *line) as parent:
        eventually(lambda: len(pids()) == 2, 90)
        assert set(pids().values()) == {each.pid for each in psutil.Process(parent.pid).children()}
        os.kill(pids()["a"], signal.SIGKILL)
        eventually(lambda: len(set(pids().values())) == 3, 90)
        parent.send_signal(number)
        assert parent.wait(60) == status
        eventually(lambda: not any(map(alive, pids().values())))
    assert service.outcomes() == {"b": "complete", "c": "complete"}
    assert all(each["envs"] == ["prod"] for each in service.requests)
