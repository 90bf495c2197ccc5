"""The chaos run's executor. It writes down what it says to the dequeue service, and the replies.

It is copied beside the configuration and run by `fairlane work`, so it imports nothing of tests/.
"""

import asyncio
import json
import os
import time
from contextlib import suppress

import msgspec

from fairlane import Executor, Fatal, Retry, Snooze
from fairlane.executor.client import LeaseCalls

options = json.loads(os.environ["RECORDING"])
functions = options.pop("functions")
executor = Executor(**options)
# A file for each life, since kill -9 may cut a long line short.
path = f"{options['name']}-{time.time_ns()}.history"
file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
probes = os.open("probes", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
steps = os.open(f"{path}.steps", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
real_lease, real_report = LeaseCalls.lease, LeaseCalls.report


def note(what, rows):
    if rows:
        os.write(file, msgspec.json.encode([what, time.time(), rows]) + b"\n")


def _seconds(moment):
    return moment and moment.timestamp()


def lease(self, request):
    leases = real_lease(self, request)
    rows = []
    for each in leases:
        item = [each.account, each.function, each.id, each.key, each.attempt]
        expires_at = each.expires_at.timestamp()
        rows.append([each.token, *item, expires_at - request.ttl, expires_at])
    note("leased", rows)
    return leases


def report(self, results, timeout):
    sent_at = time.time()
    note("sent", [[each.token, each.outcome, each.delay] for each in results])
    replies = real_report(self, results, timeout)
    rows = [
        [result.token, result.outcome, sent_at, _seconds(reply.expires_at), reply.cancelled]
        for result, reply in zip(results, replies, strict=True)
        if reply.status == "ok"
    ]
    note("accepted", rows)
    return replies


async def handle(item):
    if item.function.startswith("probe"):
        os.write(probes, f"{item.account}/{item.function}/{item.id} {time.time()}\n".encode())
    if item.data["sleep"]:
        await asyncio.sleep(item.data["sleep"])
    ending = item.data["ending"]
    if ending == "fatal":
        raise Fatal("as ordered")
    if ending == "retry" and item.attempt < 3:
        raise Retry("as ordered", after=0.5 if item.attempt == 1 else None)
    if ending in ("snooze", "pause") and not item.progress:
        item.save_progress("snoozed")
        raise Snooze(0.5, pause="key" if ending == "pause" else None)
    if ending == "count":
        states = ("completed", "dead", "cancelled", "skipped")
        item.save_progress({state: getattr(item.group, state) for state in states})
    if ending == "hang":
        while not item.cancelled:
            await asyncio.sleep(0.1)
        raise Snooze(0.5)
    if ending == "report" and item.attempt == 1:
        item.save_progress(item.token)
        raise Retry("as ordered", after=0.5)
    return [item.progress, item.token]


@executor.workflow("flow", keep_result=True)
async def flow(run):
    def note_step(name, what, value):
        os.write(
            steps, f"{json.dumps([run.id, name, what, time.time(), run.token, value])}\n".encode()
        )

    def work(name):
        note_step(name, "ran", None)
        time.sleep(0.1)
        return [time.time(), "x" * run.data]

    async def step(name):
        note_step(name, "saw", (await run.step(name, work, name))[0])

    await asyncio.gather(step("a"), step("b"))
    first = await run.receive("first", signal="go")
    children = await run.map("children", "flow-child", range(3))
    await run.sleep("rest", 1)
    await step("c")
    second = await run.receive("second", signal="go")
    with suppress(TimeoutError):
        second += await run.receive("none left", signal="go", timeout=1)
    return {"signals": sorted([first, second]), "children": children}


executor.function("flow-child")(lambda item: item.data**2)
LeaseCalls.lease, LeaseCalls.report = lease, report
for function in functions:
    executor.function(function, keep_result=function == "report")(handle)
