"""How long work stands still after a fault, measured with probe items.

Each round of probes goes through every partition of each database's `events` topic, through each
executor and its service, and to one new account. So a part that stays stuck shows, even if others
do the rest of the work. A probe function runs one item at a time, so stuck results show too.
"""

import threading
import time
from itertools import count

from fairlane.ingest.log.partitioning import partition_of
from tests.chaos.load import PROBE_FUNCTIONS, SETTINGS

LIMIT_SECONDS = 30
GIVE_UP_SECONDS = 120
_ROUND_SECONDS = 2


def longest_stall(sent_at, started_at, healed_at):
    """Of these probes, the one that waited longest once the cause had ended, and its wait."""
    waits = {probe: started_at[probe] - max(at, healed_at) for probe, at in sent_at.items()}
    return max(waits.items(), key=lambda each: each[1])


class Probes:
    def __init__(self, load, config, folder):
        self._load = load
        self._accounts = [
            (_account_on(partition, config.log.partitions, tier), tier)
            for tier in config.tiers
            for partition in range(config.log.partitions)
        ]
        self._rounds = count()
        self._lock = threading.Lock()
        self._sent_at = {}  # by probe, since the last measurement
        self._started_at = {}
        self._file = folder / "probes"  # the executors write a line for each start
        self._file.touch()
        self._bytes_read = 0

    def settings(self):
        for account, tier in self._accounts:
            yield {"type": "move", "account": account, "to": tier}
            for function in PROBE_FUNCTIONS:
                target = {"type": "configure", "account": account, "function": function}
                yield target | {"max_expiries": 1000} | SETTINGS[function]

    def run(self, stop):
        while not stop.wait(_ROUND_SECONDS):
            self._send_round()

    def measure(self, healed_at):
        """Send a round, wait for it and all before it, and return `longest_stall`."""
        deadline = time.time() + GIVE_UP_SECONDS
        self._send_round()
        with self._lock:
            sent_at, self._sent_at = self._sent_at, {}
        while not self._read_starts() >= sent_at.keys() and time.time() < deadline:
            time.sleep(0.2)
        started_at = {probe: self._started_at.get(probe, time.time()) for probe in sent_at}
        return longest_stall(sent_at, started_at, healed_at)

    def _send_round(self):
        """A publish that fails is repeated, and its probes' time runs on."""
        number = next(self._rounds)
        accounts = [*self._accounts, (f"new-{number}", self._accounts[-(number % 2)][1])]
        events = [
            self._load.note(
                {
                    "account": account,
                    "tier": tier,
                    "function": PROBE_FUNCTIONS[(number + place) % len(PROBE_FUNCTIONS)],
                    "data": {"ending": "complete", "sleep": 0},
                }
            )
            for place, (account, tier) in enumerate(accounts)
        ]
        began = time.time()
        with self._lock:
            self._sent_at |= {f"{e['account']}/{e['function']}/{e['id']}": began for e in events}
        while not self._load.publish(events) and time.time() < began + GIVE_UP_SECONDS:
            time.sleep(0.2)

    def _read_starts(self):
        with self._file.open("rb") as file:
            file.seek(self._bytes_read)
            *lines, _ = file.read().split(b"\n")
        for line in lines:
            self._bytes_read += len(line) + 1
            probe, at = line.decode().split()
            self._started_at.setdefault(probe, float(at))
        return self._started_at.keys()


def _account_on(partition, partitions, tier):
    names = (f"probe-{tier}-{number}" for number in count())
    return next(name for name in names if partition_of(name, partitions) == partition)
