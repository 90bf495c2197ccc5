"""A publisher and an executor for each way in and out. A workload's `name` chooses the way in."""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from random import Random

import orjson

from benchmarks.programs.common import recorder, setting
from benchmarks.programs.orders import orders
from fairlane import AsyncProducer, Executor, Producer
from fairlane.runtime.config import load_config
from fairlane.runtime.service_client import ServiceClient

executor = Executor(concurrency=int(setting("CONCURRENCY")), grace=1)
record = recorder()


@executor.function("noop0")
async def noop(item):
    record(item.data)


@executor.function("def0")
def on_a_thread(item):
    record(item.data)


@executor.batch("batch0", size=100, wait=0.05)
async def in_batches(items):
    for item in items:
        record(item.data)


def send(producer, events):
    return producer.enqueue(**events[0]) if len(events) == 1 else producer.enqueue_many(events)


def post(service, events):
    service.call("POST", "/v1/events", orjson.dumps({"events": events}), timeout=60)


def publish_file(calls):
    with tempfile.NamedTemporaryFile(
        "w", suffix=".jsonl", dir=os.path.dirname(setting("STARTS"))
    ) as file:
        file.writelines(f"{json.dumps(event)}\n" for events in calls for event in events)
        file.flush()
        subprocess.run([sys.executable, "-m", "fairlane", "publish", file.name], check=True)


async def publish():
    async def caller(calls):
        for events in calls:
            await send(async_producer, events)

    service = ServiceClient(load_config(None).server)  # far cheaper than a general HTTP client
    blocking = {"sync": lambda each: send(producer, each), "http": lambda each: post(service, each)}
    async with AsyncProducer() as async_producer:
        with Producer() as producer:
            for workload, numbers in orders():
                draws = Random(numbers.start)
                calls = (workload.events(each, draws) for each in workload.calls(numbers))
                if workload.name == "file":
                    publish_file(calls)
                elif workload.name == "async":
                    await asyncio.gather(*(caller(calls) for _ in range(workload.callers)))
                else:
                    on_threads(blocking[workload.name], list(calls), workload.callers)


def on_threads(send_one, calls, callers):
    def caller(first):
        for events in calls[first::callers]:
            send_one(events)

    with ThreadPoolExecutor(callers) as pool:
        list(pool.map(caller, range(callers)))


if __name__ == "__main__":
    asyncio.run(publish())
