"""Publishes one group from a generator, and prints the most resident bytes that it has had."""

import sys
import threading
import time

import psutil

from benchmarks.programs.common import payload
from fairlane import Producer


def main(config, size):
    process, readings = psutil.Process(), [0]

    def read():
        # Not the files that it maps, such as the embedded log.
        now = process.memory_info()
        readings[0] = max(readings[0], now.rss - getattr(now, "shared", 0))

    def watch():
        while True:
            read()
            time.sleep(0.005)

    threading.Thread(target=watch, daemon=True).start()
    rows = ({"function": "member", "data": payload(number)} for number in range(size))
    with Producer(config) as producer:
        ids = producer.enqueue_group("importer", rows, id=f"g{size}", then={"function": "then"})
        read()
    assert len(ids) == size
    print(readings[0])


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
