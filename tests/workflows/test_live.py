"""Workflows through real processes, whose executor and dequeue service are killed on the way."""

import textwrap

from fairlane import Producer
from tests.support.deployment import Deployment

APP = """
    import asyncio, os
    from fairlane import Executor

    executor = Executor(concurrency=20, ttl=2)

    def note(run, name):
        with open("ran", "a") as file:
            print(run.id, name, file=file)
        return name

    async def die_once(run):
        if run.id == "0" and not os.path.exists("died"):
            open("died", "w").close()
            os.kill(os.getpid(), 9)

    @executor.function("double")
    def double(item):
        return 2 * item.data

    @executor.workflow("flow", keep_result=True)
    async def flow(run):
        await run.step("first", note, run, "first")
        await run.sleep("short", 0.05)
        got = await run.receive("go")
        await run.step("die", die_once, run)
        return [got, await run.map("children", "double", range(3), max_attempts=9)]
"""


def test_runs_outlive_their_executor_and_their_service(tmp_path):
    ids = [str(number) for number in range(5)]
    (tmp_path / "app.py").write_text(textwrap.dedent(APP))
    with Deployment(tmp_path) as site, Producer(site.config) as producer:
        service = site.spawn("dev", url=site.url)
        worker = site.spawn("work", "app:executor")
        for id in ids:
            producer.enqueue("acme", "flow", id=id)
        site.until(lambda: len(site.admin.items("acme").items) == len(ids), "the runs")
        for id in ids:
            site.until(lambda id=id: site.admin.explain("acme", "flow", id).reason == "signal", id)
        service.kill()
        for id in ids * 2:
            producer.signal("acme", "flow", id, "go", id, signal_id="once")
        site.spawn("dev", url=site.url)
        site.until(lambda: not worker.running(), "the executor to die")
        site.spawn("work", "app:executor")
        for id in ids:
            assert producer.result("acme", "flow", id, wait=60) == [id, [0, 2, 4]]
    assert sorted((tmp_path / "ran").read_text().splitlines()) == [f"{id} first" for id in ids]
