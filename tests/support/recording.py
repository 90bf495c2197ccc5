"""An executor that appends each start and end to a file. `Deployment.work` runs it.

An item's `data` may be an object that says what to do, in this order: `sleep` (seconds, awaited),
`block` (seconds, holding up the loop), `die` (kill -9 this process), `fail` (that many attempts).
"""

import asyncio
import json
import os
import signal
import time

from fairlane import Executor, Retry

options = json.loads(os.environ["RECORDING"])
name = options["name"]
functions = options.pop("functions")
executor = Executor(**options)
# One unbuffered write a line, so that kill -9 loses none.
file = os.open(f"{name}.runs", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def record(what, item):
    identity = [item.account, item.env, item.function, item.id]
    line = [what, *identity, item.key, item.attempt, item.token, name, time.time()]
    os.write(file, f"{json.dumps(line)}\n".encode())


async def handle(item):
    record("start", item)
    orders = item.data if isinstance(item.data, dict) else {}
    if "sleep" in orders:
        await asyncio.sleep(orders["sleep"])
    if "block" in orders:
        time.sleep(orders["block"])
    if orders.get("die"):
        os.kill(os.getpid(), signal.SIGKILL)
    if item.attempt <= orders.get("fail", 0):
        record("fail", item)
        raise Retry("as ordered")
    record("end", item)


for function in functions:
    executor.function(function)(handle)
