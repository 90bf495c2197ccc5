"""What the harness and the programs agree on.

A publisher reads orders from standard input, one JSON object a line. An item's payload starts with
its number, and a handler writes the time into that slot of a shared file of doubles.
"""

import mmap
import os
import time

PAYLOAD_BYTES = 200
DIGITS = 10

_PADDING = "x" * (PAYLOAD_BYTES - DIGITS)


def setting(name):
    return os.environ[f"BENCH_{name}"]


def map_starts(path):
    with open(path, "r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("d")


def recorder():
    """Return all that a handler does."""
    starts = map_starts(setting("STARTS"))

    def record(payload):
        starts[int(payload[:DIGITS])] = time.time()

    return record


def payload(number):
    return f"{number:0{DIGITS}}{_PADDING}"
