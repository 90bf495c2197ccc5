"""What a crowd that waits for results costs other items, and how soon each waiter is answered."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.bench import WARM_ITEMS, idle_waits_ms, medians, paced, percentiles_ms
from fairlane import AsyncProducer, LeaseClient, Producer

WAITERS = 1_000

_ITEM = {"account": "waiting", "function": "awaited"}  # the session's executor does not take it
_SAMPLES = 200
_PATIENCE_SECONDS = 600


async def _wait_for_all(config, ids):
    """Return how long after each completion was sent its value came."""
    async with AsyncProducer(config) as producer:

        async def wait(id):
            sent = await producer.result(*_ITEM.values(), id, wait=_PATIENCE_SECONDS)
            return time.time() - sent

        return await asyncio.gather(*map(wait, ids))


def _measure(bench, queue):
    count, samples = bench.items(WAITERS), max(5, bench.sized(_SAMPLES))
    with (
        bench.session(queue, roles="dequeue,metadata,admin") as session,
        Producer(session.config_file) as producer,
        LeaseClient(session.config_file) as client,
        ThreadPoolExecutor() as pool,
    ):
        session.warm(bench.sized(WARM_ITEMS))
        session.settle()
        idle_waits_ms(session, samples)  # a first sample is slow, and would flatter the ratio
        idle = idle_waits_ms(session, samples)
        ids = producer.enqueue_many([_ITEM] * count)
        waiting = pool.submit(asyncio.run, _wait_for_all(session.config_file, ids))
        time.sleep(count / 200)  # for them all to connect
        beside = idle_waits_ms(session, samples)
        for _ in paced(ids):
            (item,) = client.lease("waiters", functions=[_ITEM["function"]], wait=30)
            client.complete(item, time.time())
        answers = percentiles_ms(waiting.result())
    return {"wait_ms": beside, "idle_wait_ms": idle, "answer_ms": answers}


def run(bench):
    found = medians(bench.each(bench.subjects(), _measure, runs=1))
    for queue, each in found.items():
        ratio = each["wait_ms"]["p50"] / each["idle_wait_ms"]["p50"]
        bench.target("quiet median beside waiters / idle median", queue, ratio, at_most=1.25)
    return {f"{bench.items(WAITERS):,} waiters": found}
