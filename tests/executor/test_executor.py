import asyncio
import signal
import subprocess
import sys
import threading

import pytest

from fairlane.executor.executor import Executor
from fairlane.schemas.errors import ConfigError, Denied, InvalidInput
from tests.executor.support import executor_of, running
from tests.support.scripted_service import error_reply, eventually


def test_both_kinds_share_the_slots_and_nothing_more_is_leased(service):
    go, started = threading.Event(), []

    def plain(item):
        started.append(item.id)
        go.wait(20)

    executor = executor_of(service, plain, concurrency=4, ttl=0.1, name="e", envs=["prod"])

    @executor.function("g")
    async def coroutine(item):
        await asyncio.to_thread(plain, item)

    for number in range(100):
        service.offer(str(number), function="fg"[number % 2])
    with running(executor):
        eventually(lambda: service.renewals("3") >= 2)
        assert (sorted(started), len(service.offers)) == (["0", "1", "2", "3"], 96)
        go.set()
        eventually(lambda: len(service.ends()) == 100)
    assert sorted(map(int, started)) == list(range(100))
    assert set(service.outcomes().values()) == {"complete"}
    asked = service.requests[0]
    assert (asked["executor"], asked["functions"], asked["envs"]) == ("e", ["f", "g"], ["prod"])


def test_renewals_and_results_go_on_while_the_loop_is_blocked(service):
    async def handler(item):
        if item.id == "blocker":
            eventually(lambda: service.renewals("blocker") >= 3 and "quick" in service.ends())

    service.offer("quick", "blocker")
    with running(executor_of(service, handler, ttl=0.1)):
        eventually(lambda: len(service.ends()) == 2)
    assert service.outcomes() == {"quick": "complete", "blocker": "complete"}


@pytest.mark.parametrize("reply", [{"status": "lost"}, {"status": "ok", "cancelled": True}])
def test_a_renewal_brings_the_cancelled_flag(service, reply, caplog):
    service.status = lambda result: reply
    service.offer("a")
    with running(executor_of(service, lambda item: eventually(lambda: item.cancelled), ttl=0.1)):
        eventually(service.ends)
    assert service.outcomes() == {"a": "complete"}
    assert ("lost the lease on item 'a'" in caplog.text) == (reply["status"] == "lost")


def test_it_rides_out_a_failing_service(service):
    def faults():
        return ["hang up", error_reply(503, "unavailable", "down"), (502, "<html>")]

    script = {"/v1/leases": faults(), "/v1/results": faults()}
    statuses = ["ok", "retry"]
    service.intercept = lambda path, body: script[path] and script[path].pop()
    service.status = lambda result: {"status": statuses.pop()}
    runs = []
    service.offer("a")
    with running(executor_of(service, runs.append)):
        eventually(lambda: not statuses)
    assert len(runs) == 1
    first, second = service.results
    assert first == second == {"token": "a", "outcome": "complete", "held": first["held"]}


def test_results_for_a_stopped_database_hold_up_no_others(service):
    up = threading.Event()
    service.status = lambda result: {
        "status": "retry" if result["token"].startswith("down") and not up.is_set() else "ok"
    }
    service.offer(*(f"down{number}" for number in range(10)), "other")
    with running(executor_of(service, lambda item: None, concurrency=1)):
        eventually(lambda: "other" in service.ends())
        up.set()
    assert len(service.ends()) == 11


@pytest.mark.parametrize("refused", ["/v1/leases", "/v1/results"])
def test_a_refusal_stops_it(service, refused):
    service.intercept = lambda path, body: path == refused and error_reply(401, "denied", "token")
    service.offer("a")
    with pytest.raises(Denied, match="token"):
        executor_of(service, lambda item: None).run()


def test_a_failed_background_thread_stops_it(service):
    service.intercept = lambda path, body: path == "/v1/results" and (200, '{"results": []}')
    service.offer("a")
    with pytest.raises(ValueError):
        executor_of(service, lambda item: None).run()


def test_a_stop_finishes_what_runs_and_releases_a_late_reply(service):
    polling, stopped, started = threading.Event(), threading.Event(), threading.Event()

    def handler(item):
        started.set()
        stopped.wait(20)

    def hold_second_poll(path, body):
        if path == "/v1/leases" and service.requests:
            polling.set()
            eventually(lambda: "running" in service.ends())
            service.offer("late")

    service.intercept = hold_second_poll
    service.offer("running")
    executor = executor_of(service, handler)
    with running(executor):
        assert polling.wait(20) and started.wait(20)
        executor.stop()
        stopped.set()
    assert service.outcomes() == {"running": "complete", "late": "release"}


def test_after_the_grace_an_async_handler_unwinds_and_is_then_released(service):
    started, ends_while_unwinding = asyncio.Event(), []

    async def handler(item):
        started.set()
        try:
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            await asyncio.sleep(0.05)
            ends_while_unwinding.append(service.ends())

    async def main():
        run = asyncio.create_task(executor_of(service, handler, grace=0.05).run_async())
        await started.wait()
        run.cancel()
        with pytest.raises(asyncio.CancelledError):
            await run

    service.offer("a")
    asyncio.run(main())
    assert (ends_while_unwinding, service.outcomes()) == ([{}], {"a": "release"})


def test_a_thread_that_outlasts_the_grace_keeps_its_lease(service):
    go = threading.Event()
    service.offer("a")
    with running(executor_of(service, lambda item: go.wait(20), ttl=0.1, grace=0)):
        eventually(lambda: service.renewals("a"))
    so_far = service.renewals("a")
    eventually(lambda: service.renewals("a") > so_far + 1)
    assert not service.ends()
    go.set()
    eventually(lambda: service.outcomes() == {"a": "complete"})


PROGRAM = """
import sys, time
from fairlane.executor.executor import Executor
assert not {"faust", "fdb", "aiohttp"} & set(sys.modules)
executor = Executor(ttl=0.1, grace=0.5)

@executor.function("f")
def handler(item):
    while item.id == "stuck" or not executor._stop_asked:
        time.sleep(0.01)

executor.run()
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_the_process_with_nothing_held(service, tmp_path, number):
    (tmp_path / "fairlane.toml").write_text(f'[server]\nurl = "{service.url}"')
    service.offer("brief", "stuck")
    process = subprocess.Popen([sys.executable, "-c", PROGRAM], cwd=tmp_path)
    try:
        eventually(lambda: service.renewals("stuck") >= 2)
        process.send_signal(number)
        assert process.wait(20) == 0
    finally:
        process.kill()
    assert service.outcomes() == {"brief": "complete", "stuck": "release"}


def test_configuration_is_read_at_run_and_may_be_overridden(service, tmp_path):
    executor = Executor(tmp_path / "missing.toml", envs=["prod"], shards=["free-0"])
    executor.function("f")(lambda item: executor.stop())
    with pytest.raises(ConfigError, match=r"missing\.toml"):
        executor.run()
    executor._override(config=service.config, shards=("pro-1",))
    service.offer("a")
    executor.run()
    assert (service.requests[0]["envs"], service.requests[0]["shards"]) == (["prod"], ["pro-1"])


def test_a_stop_that_comes_first_is_kept(service):
    executor = executor_of(service, print)
    executor.stop()
    executor.run()
    assert not service.requests


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda: Executor(concurrency=0), "concurrency"),
        (lambda: Executor(ttl=0), "ttl"),
        (lambda: Executor(envs="prod"), "envs"),
        (lambda: Executor(shards=[]), "shards"),
        (lambda: Executor().function(print), "give the function a name"),
        (lambda: Executor().run(), "no handlers"),
        (lambda: Executor(timeout=0), "timeout"),
        (lambda: Executor(lifespan=3), "lifespan"),
        (lambda: Executor().function("f", timeout="soon"), "timeout"),
        (lambda: Executor().function("f", concurrency=0), "concurrency"),
        (lambda: Executor().function("f", 60), "give the function a name"),
        (lambda: Executor().function("f", interruptible=True)(print), "isolate=True"),
        (lambda: Executor().batch("f", size=0), "size"),
        (lambda: Executor().batch("f", wait=-1), "wait"),
        (lambda: Executor().middleware(print), "yield"),
        (lambda: list(map(Executor().function("f"), [print, print])), "already"),
    ],
)
def test_misuse_is_named(misuse, words):
    with pytest.raises(InvalidInput, match=words):
        misuse()
