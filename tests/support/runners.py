"""An applier that records what a runner gives it."""

import threading
import time
from collections import defaultdict

from fairlane._operations import Operations
from fairlane.dequeue.commands import apply_arrivals
from fairlane.processors.backend import open_backend


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def await_queued(config, count, seconds=30):
    """With processors but no dequeue service, so it applies the arrivals as a command would."""
    with open_backend(config) as backend:

        def reached():
            apply_arrivals(backend, backend.databases["free"])
            return Operations(backend).status().databases[0].queued == count

        until(reached, seconds)


class Recorder:
    def __init__(self, database):
        self.database = database
        self.offsets = defaultdict(int)
        self.values = defaultdict(list)
        self.skipped = []
        self.calls = []
        self.before = lambda topic, records: records
        self.trouble = None
        self.tended = 0
        self.lock = threading.Lock()

    def position(self, topic, partition):
        self.check()
        return self.offsets[topic, partition]

    def apply_many(self, topic, batches):
        self.calls.append(sorted(batches))
        return {number: self.apply(topic, number, records) for number, records in batches.items()}

    def apply(self, topic, partition, records):
        self.check()
        records = self.before(topic, records)
        with self.lock:
            for record in records:
                if record.offset < self.offsets[topic, partition]:
                    self.skipped.append(record.offset)
                else:
                    self.values[topic].append(record.value)
                    self.offsets[topic, partition] = record.offset + 1
            return self.offsets[topic, partition]

    def stored(self, topic, partition):
        return self.offsets[topic, partition]

    def behind(self, topic, partition):
        return False

    def crowded(self, sequence):
        return 0

    def passing_over(self, topic, partition):
        return False

    def maintain(self, holding):
        self.check()
        self.tended += 1
        return self.tended < 100

    def check(self):
        if self.trouble:
            raise self.trouble
