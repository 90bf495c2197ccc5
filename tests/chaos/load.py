"""A steady load from accounts of all sizes, with limits, keys, retries, delays, repeats and moves.

Half of it comes from a few large accounts, in batches, under every kind of limit. The other half
comes from a long tail, one item to a call. Half of those accounts have no settings, and so come
into being with their first item; the others have only a limit on the account's concurrency.
"""

import threading
import time
from collections import Counter, namedtuple
from itertools import accumulate, count

from fairlane import PublishError

ACCOUNTS = [f"account-{n}" for n in range(24)]
# A forced move revokes leases before their expiry, which the audit must allow for.
FORCED = set(ACCOUNTS[::5])
TAIL = [f"small-{rank}" for rank in range(1, 2001)]
FUNCTIONS = ["plain", "limited", "keyed", "ordered", "throttled"]
PROBE_FUNCTIONS = ["probe-1", "probe-2", "probe-3"]  # each is run by one executor
THROTTLE = {"limit": 8, "period": 1, "burst": 2}
CALLERS = 4  # for the tail

# Low enough that a backlog meets them. The audit reads these too.
ACCOUNT_CONCURRENCY = dict.fromkeys(ACCOUNTS, 6) | dict.fromkeys(TAIL[1::4], 2)
ACCOUNT_CONCURRENCY |= dict.fromkeys(TAIL[3::4], 1)
SETTINGS = {
    "limited": {"concurrency": 2},
    "keyed": {"key_concurrency": 2},
    "ordered": {"ordered": True},
    "throttled": {"throttle": THROTTLE},
} | {function: {"concurrency": 1} for function in PROBE_FUNCTIONS}

_ZIPF = list(accumulate(1 / rank for rank in range(1, len(TAIL) + 1)))
_TIERS = {account: "pro" if rank % 3 == 0 else "free" for rank, account in enumerate(TAIL)}
_TICK_SECONDS = 0.1
_MOST_SECONDS_A_BATCH = 3
_MOVE_SECONDS = 3

# `not_before` is the earliest that it can be due.
Sent = namedtuple("Sent", "event not_before")


def settings():
    for number, account in enumerate(ACCOUNTS):
        target = {"type": "configure", "account": account}
        yield target | {"weight": 1 + number % 3, "concurrency": ACCOUNT_CONCURRENCY[account]}
        for function in FUNCTIONS:
            common = {"function": function, "max_expiries": 1000, "backoff": {"base": 0.2}}
            yield target | common | SETTINGS.get(function, {})
    for account in TAIL:
        if limit := ACCOUNT_CONCURRENCY.get(account):
            yield {"type": "configure", "account": account, "concurrency": limit}


def has_function_settings(account):
    return account.startswith(("account-", "probe-"))


def settings_of(account, function):
    return SETTINGS.get(function, {}) if has_function_settings(account) else {}


class Load:
    """Each `run_` method is for a thread of its own."""

    def __init__(self, producer, shards, rate):
        self.sent = {}  # by (account, function, id)
        self.acknowledged = set()
        self.counts = Counter()
        self.moved = set()
        self._producer, self._shards, self._rate = producer, shards, rate
        self._ids = count()
        self._lock = threading.Lock()

    def run_large_accounts(self, rng, stop):
        earlier, next_move = [], time.monotonic()
        last = time.monotonic()
        while not stop.wait(_TICK_SECONDS):
            # A slow publish makes the next batch larger, so that the rate holds.
            since, last = time.monotonic() - last, time.monotonic()
            size = max(1, round(self._rate / 2 * min(since, _MOST_SECONDS_A_BATCH)))
            events = [self._new_event(rng, rng.choice(ACCOUNTS)) for _ in range(size)]
            earlier += events
            repeats = rng.choices(earlier, k=size // 5 + 1)
            if self.publish(events + repeats, bulk=rng.random() < 0.2):
                self.counts["repeated ids"] += len(repeats)
            if time.monotonic() >= next_move:
                next_move = time.monotonic() + _MOVE_SECONDS
                account = rng.choice(ACCOUNTS if rng.random() < 0.7 else TAIL[:24])
                move = {"type": "move", "account": account, "to": rng.choice(self._shards)}
                self.moved.add(account)
                self.counts["moves asked for"] += self.publish(
                    [move | {"force": account in FORCED}]
                )

    def run_tail(self, rng, stop):
        while not stop.wait(rng.expovariate(self._rate / 2 / CALLERS)):
            (account,) = rng.choices(TAIL, cum_weights=_ZIPF)
            event = self._new_event(rng, account, tier=_TIERS[account])
            if not self.publish([event]) or rng.random() < 0.05:
                self.publish([event])

    def note(self, event):
        """Give an enqueue its id, and keep it for the audit."""
        event["id"] = str(next(self._ids))
        self.sent[_identity(event)] = Sent(event, time.time() + event.get("delay", 0))
        return event

    def publish(self, events, bulk=False, audited=True):
        try:
            self._producer.enqueue_many(events, bulk=bulk)
        except PublishError:
            with self._lock:
                self.counts["publishes that failed"] += 1
            return False
        self.acknowledged.update(
            [_identity(event) for event in events if "id" in event and audited]
        )
        return True

    def _new_event(self, rng, account, **fields):
        function = rng.choice(FUNCTIONS)
        (ending,) = rng.choices(["complete", "retry", "snooze", "fatal"], [90, 6, 3, 1])
        # The longest outlasts a lease, so it needs renewals and holds up a move.
        (sleep,) = rng.choices([0, 0.05, 0.3, 6], [500, 400, 98, 2])
        data = {"ending": ending, "sleep": sleep}
        event = {"account": account, "function": function, "data": data, **fields}
        if function in ("keyed", "ordered"):
            event["key"] = f"key-{rng.randrange(3)}"
        if function != "ordered" and rng.random() < 0.1:
            event["delay"] = rng.randint(1, 8)
        return self.note(event)


def _identity(event):
    return event["account"], event["function"], event["id"]
