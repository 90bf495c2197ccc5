"""`fairlane.testing`, and the samples of the pages that use it."""

import asyncio
import re
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest

from fairlane import Executor, Fatal, InvalidInput, NotFound, Refused, Retry, Snooze
from fairlane.schemas.reports import DEFAULT_PAGE
from fairlane.testing import MemoryQueue
from tests.servers import write_config
from tests.support.running_service import serving, until

DOCS = Path(__file__).parents[2] / "docs"


def executor_of(handler, **options):
    executor = Executor(**options)
    executor.function("f")(handler)
    return executor


def python_samples(page):
    return re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def test_it_runs_only_the_executors_own_work_and_what_that_enqueues(fairlane_queue):
    producer = fairlane_queue.producer()

    def count_down(item):
        if item.data:
            producer.enqueue("a", "f", item.data - 1)

    producer.enqueue("a", "f", 2, id="1")
    producer.enqueue("a", "f", 0, id="1", env="other")
    producer.enqueue("a", "g", id="1")
    ran = fairlane_queue.drain(executor_of(count_down, envs=["default"]))
    assert [item.data for item in ran] == [2, 1, 0]
    assert fairlane_queue.explain("a", "f", "1").state == "completed"
    assert fairlane_queue.explain("a", "f", "1", env="other").state == "queued"
    with pytest.raises(NotFound):
        fairlane_queue.explain("a", "f", "2")


def test_within_goes_through_delays_retries_and_snoozes(fairlane_queue):
    began, times = fairlane_queue.now(), []
    endings = [Retry(after=100), Snooze(timedelta(days=30)), Fatal("no")]

    async def handler(item):
        times.append((fairlane_queue.now() - began).total_seconds())
        raise endings.pop(0)

    executor = executor_of(handler)
    fairlane_queue.producer().enqueue("a", "f", delay=10)
    assert fairlane_queue.drain(executor, within=9.999) == []
    assert [item.attempt for item in fairlane_queue.drain(executor, within=110)] == [1, 2]
    assert fairlane_queue.dead() == []
    fairlane_queue.drain(executor, within=timedelta(days=365))
    assert times == [10, 110, 110 + 30 * 86_400]
    assert [letter.error for letter in fairlane_queue.dead()] == ["Fatal: no"]


@pytest.mark.parametrize("where", [{}, {"function": "f"}, {"function": "f", "key": "k"}], ids=str)
def test_within_waits_for_throttles_and_not_for_a_pause(fairlane_queue, where):
    began = fairlane_queue.now()
    fairlane_queue.producer().enqueue_many(
        [
            {"type": "configure", "account": "a", "throttle": {"limit": 1, "period": 600}, **where},
            {"type": "configure", "account": "b", "paused": True, **where},
            *({"account": account, "function": "f", "key": "k"} for account in "aaab"),
        ]
    )
    ran = fairlane_queue.drain(executor_of(lambda item: None), within=1200)
    assert [item.account for item in ran] == list("aaa")
    assert fairlane_queue.now() - began == timedelta(seconds=1200)


def test_work_that_never_ends_is_refused_and_kept(fairlane_queue):
    def again(item):
        raise Snooze(0)

    fairlane_queue.producer().enqueue("a", "f", id="1")
    with pytest.raises(Refused, match="after 5 runs"):
        fairlane_queue.drain(executor_of(again), max_runs=5)
    assert fairlane_queue.explain("a", "f", "1").state == "queued"


def test_dead_letters_are_listed_beyond_a_page(fairlane_queue):
    events = [{"account": "a", "function": "f", "max_attempts": 1}] * (DEFAULT_PAGE + 1)
    fairlane_queue.producer().enqueue_many(events)
    fairlane_queue.drain(executor_of(lambda item: 1 / 0))
    assert len(fairlane_queue.dead()) == len(events)


def test_it_drains_on_the_callers_loop(fairlane_queue):
    loops = []

    async def on_the_loop(item):
        loops.append(asyncio.get_running_loop())

    executor = executor_of(on_the_loop)
    executor.function("plain")(lambda item: asyncio.run(asyncio.sleep(0)))

    async def check():
        async with fairlane_queue.async_producer() as producer:
            await producer.enqueue("a", "f")
            await producer.enqueue("a", "plain", id="1")
        with pytest.raises(InvalidInput, match="drain_async"):
            fairlane_queue.drain(executor)
        assert len(await fairlane_queue.drain_async(executor)) == 2
        assert loops == [asyncio.get_running_loop()]

    asyncio.run(check())
    assert fairlane_queue.explain("a", "plain", "1").state == "completed"


def test_a_configuration_gives_tiers_and_nothing_is_opened(tmp_path):
    config = write_config(tmp_path / "fairlane.toml", tiers={"gold": {"database": "pro"}})
    queue = MemoryQueue(config)
    queue.producer().enqueue_many([{"account": "a", "function": "f", "tier": "gold"}])
    assert len(queue.drain(executor_of(lambda item: None, shards=["gold-0"]))) == 1
    assert list(tmp_path.iterdir()) == [config]


def test_the_samples_pass_under_a_users_pytest_which_loads_fairlane_only_on_demand(tmp_path):
    (tmp_path / "test_a.py").write_text(
        "import sys\nLOADED = 'fairlane' in sys.modules\ndef test_lazy():\n    assert not LOADED\n"
    )
    (tmp_path / "test_b.py").write_text("\n".join(python_samples("testing.md")))
    command = [sys.executable, "-m", "pytest", "-q", "-W", "error"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert "7 passed" in done.stdout, done.stdout


def test_the_fairness_samples_run_as_they_stand(tmp_path, monkeypatch):
    with serving(tmp_path) as site:
        monkeypatch.setenv("FAIRLANE_CONFIG", str(site.config))
        for sample in python_samples("fairness.md"):
            exec(sample, {})
        until(lambda: site.get("/v1/accounts/acme").json().get("queued") == 1)
