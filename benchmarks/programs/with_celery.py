"""Celery on Redis. Late acknowledgement makes it at least once, like the others."""

import sys

from celery import Celery

from benchmarks.programs.common import payload, recorder, setting
from benchmarks.programs.orders import orders

app = Celery(broker=setting("URL"))
app.conf.update(task_acks_late=True, task_ignore_result=True, worker_prefetch_multiplier=128)
record = recorder()


@app.task(name="noop")
def noop(text):
    record(text)


def publish():
    with app.producer_or_acquire() as producer:
        for _, numbers in orders():
            for number in numbers:
                noop.apply_async([payload(number)], producer=producer)


def work():
    alone = ["--without-gossip", "--without-mingle", "--without-heartbeat"]
    children = int(setting("CHILDREN"))
    pool = ["--pool=prefork", f"--concurrency={children}"] if children else ["--pool=solo"]
    app.worker_main(["worker", *pool, "--loglevel=warning", *alone])


if __name__ == "__main__":
    {"publish": publish, "work": work}[sys.argv[1]]()
