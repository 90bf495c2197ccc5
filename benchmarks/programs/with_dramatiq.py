"""Dramatiq on Redis. It has no call that publishes many messages."""

import signal
import sys

import dramatiq
from dramatiq.brokers.redis import RedisBroker

from benchmarks.programs.common import payload, recorder, setting
from benchmarks.programs.orders import orders

broker = RedisBroker(url=setting("URL"))
record = recorder()


@dramatiq.actor(broker=broker)
def noop(text):
    record(text)


def publish():
    for _, numbers in orders():
        for number in numbers:
            noop.send(payload(number))


def work():
    broker.emit_after("process_boot")
    # The timeout bounds the sleep between polls of an empty queue.
    dramatiq.Worker(broker, worker_threads=8, worker_timeout=100).start()
    signal.pause()


if __name__ == "__main__":
    {"publish": publish, "work": work}[sys.argv[1]]()
