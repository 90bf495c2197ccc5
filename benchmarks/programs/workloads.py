"""What is published: which items a call holds, and how many callers there are."""

import functools
import itertools
from random import Random
from typing import NamedTuple

from benchmarks.programs.common import PAYLOAD_BYTES, payload

ACCOUNTS = 20_000
CALLERS = 16
FUNCTIONS = [f"noop{number}" for number in range(5)]

_KEYS = 200
_PRIORITIES = 3
_KEYED_SHARE = 0.3
UNREACHED_LIMIT = 10_000  # ten times what an executor runs at once


class Workload(NamedTuple):
    """A peer has no accounts or keys. It uses only `batch`, `callers` and `functions`."""

    name: str = "bulk"  # what the accounts' names start with
    accounts: int = 100
    zipf: bool = False  # otherwise the accounts take turns, each for `turn` items
    turn: int = 1
    functions: int = 1
    keys: str = "none"  # or `some`, or `each`
    batch: int = 5_000
    callers: int = 1
    limit: bool = False  # whether each item follows an event that gives its account a limit
    delay: int = 0
    priorities: bool = False
    size: int = PAYLOAD_BYTES
    handler: str = "noop"  # what the functions' names start with
    max_attempts: int = 0

    def function(self, number):
        return f"{self.handler}{number % self.functions}"

    def calls(self, numbers):
        return (numbers[first : first + self.batch] for first in range(0, len(numbers), self.batch))

    def events(self, numbers, draws: Random):
        if self.zipf:
            weights = zipf_weights(self.accounts)
            ranks = draws.choices(range(self.accounts), cum_weights=weights, k=len(numbers))
        else:
            ranks = [number // self.turn % self.accounts for number in numbers]
        events = []
        for number, rank in zip(numbers, ranks, strict=True):
            account = f"{self.name}-{rank}"
            event = {
                "account": account,
                "function": self.function(number),
                "id": f"item-{number}",
                "data": payload(number).ljust(self.size, "x"),
            }
            if self.keys == "each":
                event["key"] = f"key-{number}"
            elif self.keys == "some" and draws.random() < _KEYED_SHARE:
                event["key"] = f"key-{draws.randrange(_KEYS)}"
            if self.delay:
                event["delay"] = self.delay
            if self.priorities:
                event["priority"] = 1 + int(draws.random() * _PRIORITIES)
            if self.max_attempts:
                event["max_attempts"] = self.max_attempts
            if self.limit:
                limit = {"type": "configure", "account": account, "concurrency": UNREACHED_LIMIT}
                events.append(limit)
            events.append(event)
        return events


BULK = Workload()
QUIET = Workload("quiet", accounts=10)


def long_tail(accounts):
    return Workload("tail", accounts, zipf=True, functions=len(FUNCTIONS), keys="some", batch=100)


def opening(accounts):
    """As many items as accounts make the long tail's accounts exist, each with its limit."""
    return Workload("tail", accounts, functions=len(FUNCTIONS), limit=True)


@functools.cache
def zipf_weights(accounts):
    return list(itertools.accumulate(1 / rank for rank in range(1, accounts + 1)))
