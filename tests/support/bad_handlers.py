"""An executor whose items hang, crash, eat memory or hold the GIL. `Deployment.work` runs it.

An item's `data` names what it does. Starts and ends are recorded as in recording.py. The option
`handler` holds the arguments of `executor.function`, and applies to the function `f`.
"""

import asyncio
import ctypes
import json
import os
import resource
import signal
import socket
import time

import psutil

from fairlane import Executor

options = json.loads(os.environ["RECORDING"])
name = options["name"]
del options["functions"]
handler_options = options.pop("handler", {})
executor = Executor(**options)
file = os.open(f"{name}.runs", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

HOARD = []


def record(what, item):
    identity = [item.account, item.env, item.function, item.id]
    line = [what, *identity, item.key, item.attempt, item.token, name, time.time()]
    os.write(file, f"{json.dumps(line)}\n".encode())


def hang():
    pair = socket.socketpair()
    pair[0].recv(1)


def eat_memory():
    cap = psutil.Process().memory_info().vms + 16 * 2**20
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    while True:
        HOARD.append(bytearray(2**20))


ACTS = {
    "sleeps": time.sleep,
    "hangs": hang,
    "crashes": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "eats memory": eat_memory,
    "holds the GIL": ctypes.PyDLL(None).sleep,  # PyDLL keeps the GIL during a call
    "needs memory": lambda: bytearray(4 * 2**20),
}


def handle(item):
    record("start", item)
    act, *arguments = item.data
    ACTS[act](*arguments)
    record("end", item)


executor.function("f", **handler_options)(handle)
executor.function("on-a-thread")(handle)


@executor.function("on-the-loop")
async def handle_async(item):
    await asyncio.to_thread(handle, item)
