"""`fairlane demo`: one account floods a small pool while a few others send a trickle."""

import asyncio
import heapq
import os
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from secrets import token_hex
from statistics import median
from tempfile import TemporaryDirectory

from msgspec import Struct
from msgspec.structs import astuple, replace

from fairlane import AsyncProducer, Executor, Item, Unavailable
from fairlane._cli import output
from fairlane._services import running_dev
from fairlane.runtime.config import load_config
from fairlane.runtime.service_client import ServiceClient
from fairlane.schemas.config import Config, ServerConfig, parse_config

_SLOTS = 20
_JOB_SECONDS = 0.1
_FLOOD_ITEMS = 1_200
_QUIET_ITEMS = 10
_GAP_SECONDS = 0.1
_PATIENCE_SECONDS = 60
_PROBE_SECONDS = 5

_FLOOD = "fairlane-demo-flood"
_QUIET = [f"fairlane-demo-quiet-{number}" for number in range(1, 5)]


@dataclass
class _Job:
    account: str
    arrived: float
    started: float = 0
    lasted: float = 0


class _Waits(Struct):
    """In seconds, from the call that published an item to the start of its handler."""

    account: str
    items: int
    median_wait: float
    longest_wait: float
    fifo_median_wait: float
    fifo_longest_wait: float


def run_demo(config_path: Path | None, as_json: bool) -> None:
    with _services(config_path) as config:
        if not as_json:
            output.say(
                f"One account publishes {_FLOOD_ITEMS:,} jobs of {_JOB_SECONDS} s at once. "
                f"{len(_QUIET)} others then send {_QUIET_ITEMS} each. The pool has {_SLOTS} slots."
            )
        accounts = _summarize(asyncio.run(_measure(config)))
    if as_json:
        output.print_json({"slots": _SLOTS, "accounts": accounts})
        return
    output.say("")
    output.table(
        ["account", "jobs", "median wait", "longest", "FIFO median", "FIFO longest"],
        [(each.account, each.items, *map(_seconds, astuple(each)[2:])) for each in accounts],
    )
    output.say("")
    output.say("Waits are measured from publish to start. The FIFO columns are computed: the same")
    output.say("arrivals and run times, served first in, first out by a queue with no overhead.")


@contextmanager
def _services(config_path: Path | None) -> Iterator[Config]:
    """Use the configuration's services if they are running, else run some on a private port."""
    with TemporaryDirectory(prefix="fairlane-demo-") as folder:
        if config_path or os.environ.get("FAIRLANE_CONFIG") or Path("fairlane.toml").exists():
            config = load_config(config_path)
            if _answers(config.server):
                yield config
                return
        else:
            config = parse_config({}, Path(folder))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            url = f"http://127.0.0.1:{probe.getsockname()[1]}"
        config = replace(
            config, server=replace(config.server, url=url, tls_cert=None, tls_key=None)
        )
        with running_dev(config):
            yield config


def _answers(server: ServerConfig) -> bool:
    with closing(ServiceClient(server)) as client:
        try:
            client.call("GET", "/healthz", timeout=_PROBE_SECONDS)
        except Unavailable:
            return False
    return True


async def _measure(config: Config) -> list[_Job]:
    # The executor asks for this function alone, so it takes nobody else's work.
    function = f"fairlane-demo-{token_hex(6)}"
    executor = Executor(config, concurrency=_SLOTS, name=function)
    jobs: list[_Job] = []
    unfinished: set[int] = set()

    @executor.function(function)
    async def work(item: Item) -> None:
        job = jobs[int(item.id)]
        job.started = time.monotonic()
        await asyncio.sleep(_JOB_SECONDS)
        job.lasted = time.monotonic() - job.started
        unfinished.discard(int(item.id))

    def event(number: int) -> dict[str, str]:
        return {"account": jobs[number].account, "function": function, "id": str(number)}

    async def publish(accounts: Sequence[str]) -> None:
        numbers = range(len(jobs), len(jobs) + len(accounts))
        now = time.monotonic()
        jobs.extend(_Job(account, now) for account in accounts)
        unfinished.update(numbers)
        await producer.enqueue_many(map(event, numbers))

    async def finish() -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while unfinished:
            if working.done():
                working.result()
            if time.monotonic() > deadline:
                raise Unavailable(
                    f"the demo's jobs did not run within {_PATIENCE_SECONDS} s; `fairlane doctor` "
                    "checks the servers, and `fairlane status` shows whether processors keep up"
                )
            await asyncio.sleep(_GAP_SECONDS / 10)

    async with AsyncProducer(config) as producer:
        working = asyncio.create_task(executor.run_async())
        try:
            await publish([_FLOOD, *_QUIET])  # so that no wait includes the services' start
            await finish()
            warm = len(jobs)
            await publish([_FLOOD] * _FLOOD_ITEMS)
            for account in _QUIET * _QUIET_ITEMS:
                await asyncio.sleep(_GAP_SECONDS)
                await publish([account])
            await finish()
        finally:
            executor.stop()
            await working
            if unfinished:
                await producer.enqueue_many(event(each) | {"type": "cancel"} for each in unfinished)
    return jobs[warm:]


def _fifo_waits(jobs: Sequence[_Job], slots: int) -> list[float]:
    """`jobs` are in the order of their arrival."""
    free_at = [0.0] * slots
    waits = []
    for job in jobs:
        start = max(job.arrived, free_at[0])
        heapq.heapreplace(free_at, start + job.lasted)
        waits.append(start - job.arrived)
    return waits


def _summarize(jobs: Sequence[_Job]) -> list[_Waits]:
    both = list(zip(jobs, _fifo_waits(jobs, _SLOTS), strict=True))
    rows = []
    for account in (_FLOOD, *_QUIET):
        fair = [job.started - job.arrived for job in jobs if job.account == account]
        fifo = [wait for job, wait in both if job.account == account]
        figures = (median(fair), max(fair), median(fifo), max(fifo))
        rows.append(_Waits(account, len(fair), *(round(each, 3) for each in figures)))
    return rows


def _seconds(wait: float) -> str:
    return f"{wait:.2f} s"
