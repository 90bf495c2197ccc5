"""The executor for `neighbours`, with handlers that return, always fail, or take an hour."""

import asyncio

from benchmarks.programs.common import recorder, setting
from fairlane import Executor, Retry

executor = Executor(
    concurrency=int(setting("CONCURRENCY")), reserve=int(setting("RESERVE")), grace=1
)
record = recorder()


@executor.function(*(f"noop{number}" for number in range(int(setting("FUNCTIONS")))))
async def noop(item):
    record(item.data)


@executor.function("fail0")
async def fail(item):
    record(item.data)
    raise Retry(after=0)


@executor.function("sleep0")
async def sleep(item):
    record(item.data)
    await asyncio.sleep(3600)
