"""An executor whose export hangs halfway through its first run, and which imports a group."""

import time

from fairlane import Executor, Retry

executor = Executor(concurrency=20, ttl=5)


@executor.function("export", keep_result=True)
def export(item):
    if item.progress is None:
        item.save_progress(4)
        time.sleep(600)
    return {"resumed_at": item.progress}


@executor.function("row")
def row(item):
    time.sleep(0.02)
    if item.data % 100 == 0:
        raise Retry("a bad row", after=0)


@executor.function("done", keep_result=True)
def done(item):
    return item.group
