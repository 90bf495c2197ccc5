"""Fairlane's publisher, and the executor that `fairlane work` runs."""

import asyncio

from benchmarks.programs.common import recorder, setting
from benchmarks.programs.orders import obey
from benchmarks.programs.workloads import FUNCTIONS
from fairlane import AsyncProducer, Executor

executor = Executor(concurrency=int(setting("CONCURRENCY")), grace=1)
record = recorder()


async def noop(item):
    record(item.data)


for function in FUNCTIONS:
    executor.function(function)(noop)


async def publish():
    async def send(workload, numbers, draws):
        events = workload.events(numbers, draws)
        if len(events) == 1:
            await producer.enqueue(**events[0])
        else:
            await producer.enqueue_many(events)

    async with AsyncProducer() as producer:
        await obey(send)


if __name__ == "__main__":
    asyncio.run(publish())
