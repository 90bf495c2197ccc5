"""How a publisher written in Python takes the harness's orders."""

import asyncio
import json
import sys
from random import Random

from benchmarks.programs.workloads import Workload


def orders():
    """Yield each order's workload and item numbers, until the harness hangs up."""
    for line in sys.stdin:
        order = json.loads(line)
        numbers = range(order.pop("first"), order.pop("end"))
        yield Workload(**order), numbers


async def obey(send):
    """Await `send(workload, numbers, draws)` for each call, from the workload's callers at once."""

    async def caller(workload, calls, draws):
        for numbers in calls:
            await send(workload, numbers, draws)

    for workload, numbers in orders():
        calls, draws = workload.calls(numbers), Random(numbers.start)
        await asyncio.gather(*(caller(workload, calls, draws) for _ in range(workload.callers)))
