"""The executor of `with_fairlane`, with workflows beside its plain functions."""

import statistics
import time

from benchmarks.programs.common import payload
from benchmarks.programs.with_fairlane import executor, record
from benchmarks.programs.workloads import FUNCTIONS

_COMPARED_STEPS = 200


async def nothing():
    pass


async def five_steps(run):
    for name in "abcde":
        await run.step(name, nothing)
    record(run.data)


for number in range(len(FUNCTIONS)):
    executor.workflow(f"five{number}")(five_steps)


@executor.workflow("sleeper0")
async def sleeper(run):
    record(run.data)
    await run.sleep("month", 30 * 86_400)


@executor.workflow("long", keep_result=True)
async def long(run):
    """The median milliseconds of the steps from the fifth on, and of the last."""
    times = []
    for number in range(run.data):
        began = time.perf_counter()
        await run.step(f"step {number}", nothing)
        times.append(1000 * (time.perf_counter() - began))
    count = min(_COMPARED_STEPS, len(times) // 3)
    return [statistics.median(part) for part in (times[4:][:count], times[-count:])]


@executor.workflow("map")
async def fan_out(run):
    await run.map("all", FUNCTIONS[0], map(payload, range(*run.data)))
