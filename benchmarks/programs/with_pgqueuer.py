"""PgQueuer on asyncpg and uvloop, with a connection for each caller and no cap on running jobs."""

import sys

import asyncpg
import uvloop
from pgqueuer import AsyncpgDriver, PgQueuer, Queries

from benchmarks.programs.common import payload, recorder, setting
from benchmarks.programs.orders import obey
from benchmarks.programs.workloads import CALLERS, FUNCTIONS

BATCH = 250


async def connect():
    return AsyncpgDriver(await asyncpg.connect(setting("URL")))


async def publish():
    # A pool would reset its connection after each call, which costs a further round trip.
    idle = [Queries(await connect()) for _ in range(CALLERS)]

    async def send(workload, numbers, _):
        functions = [workload.function(number) for number in numbers]
        payloads = [payload(number).encode() for number in numbers]
        queries = idle.pop()
        await queries.enqueue(functions, payloads, [0] * len(numbers))
        idle.append(queries)

    await obey(send)


async def work():
    queue, record = PgQueuer(await connect()), recorder()

    async def noop(job):
        record(job.payload)

    for function in FUNCTIONS:
        queue.entrypoint(function)(noop)
    await queue.qm.run(batch_size=BATCH)


if __name__ == "__main__":
    uvloop.run({"publish": publish, "work": work}[sys.argv[1]]())
