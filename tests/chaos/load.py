"""A steady load from accounts of all sizes, with limits, keys, retries, delays, repeats and moves.

A part comes from a few large accounts, under every kind of limit. The rest comes from a long tail,
in batches and one item to a call. Half of those accounts have no settings, and so come into being
with their first item; the others have only a limit on the account's concurrency.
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
CALLERS = 2  # who send the tail's single items
STILL = [f"still-{n}" for n in range(6)]  # for scenes whose promise has an exception for moves
TOTAL_CONCURRENCY = 3

# Low enough that a backlog meets them. The audit reads these too.
ACCOUNT_CONCURRENCY = dict.fromkeys(ACCOUNTS, 6) | dict.fromkeys(TAIL[1::4], 2)
ACCOUNT_CONCURRENCY |= dict.fromkeys(TAIL[3::4], 1)
SETTINGS = {
    "limited": {"concurrency": 2},
    "keyed": {"key_concurrency": 2},
    "ordered": {"ordered": True},
    "throttled": {"throttle": THROTTLE},
} | {function: {"concurrency": 1} for function in PROBE_FUNCTIONS}
# The scenes' functions, with the defaults that they have in every account.
SCENE_SETTINGS = {
    "metered": {"concurrency": 1},
    "ranked": {"concurrency": 1},
    "paused": {"key_concurrency": 1},
    "stuck": {"ordered": True},
    "sequence": {"ordered": True},
}
for _name in ("exclusive", "hurried", "member", "then", "tick", "report", "purged", "erased"):
    SCENE_SETTINGS[_name] = {}

# The head is flattened, so that an account with a limit of one keeps up at 1,000 items a second.
_ZIPF = list(accumulate(1 / (rank + 60) for rank in range(len(TAIL))))
_TIERS = {account: "pro" if rank % 3 == 0 else "free" for rank, account in enumerate(TAIL)}
_LARGE_SHARE, _SINGLES_SHARE = 0.3, 0.02
_TICK_SECONDS = 0.1
_CATCH_UP = 2  # times the rate, after the log has been down
_MOVE_SECONDS = 3
_ENDINGS = {"complete": 950, "retry": 30, "snooze": 15, "fatal": 5}
# The longest outlasts a lease, so it needs renewals and goes along with a move.
_SLEEPS = {0: 800, 0.05: 170, 0.3: 29, 6: 1}
_DATAS = [{"ending": ending, "sleep": sleep} for ending in _ENDINGS for sleep in _SLEEPS]
_DATA_WEIGHTS = list(accumulate(a * b for a in _ENDINGS.values() for b in _SLEEPS.values()))

Sent = namedtuple("Sent", "event at")  # `at` is before its first publish


def settings():
    for number, account in enumerate(ACCOUNTS):
        target = {"type": "configure", "account": account}
        yield target | {"weight": 1 + number % 3, "concurrency": ACCOUNT_CONCURRENCY[account]}
        for function in FUNCTIONS:
            common = {"function": function, "max_expiries": 1000, "backoff": {"base": 0.2}}
            yield target | common | SETTINGS.get(function, {})
    for account in TAIL:
        if limit := ACCOUNT_CONCURRENCY.get(account):
            own = {"account": account, "tier": _TIERS[account]}
            yield own | {"type": "configure", "concurrency": limit}


def has_function_settings(account):
    return account.startswith(("account-", "probe-"))


def settings_of(account, function):
    own = SETTINGS if has_function_settings(account) else {}
    return own.get(function) or SCENE_SETTINGS.get(function, {})


class Load:
    """Each `run_` method is for a thread of its own."""

    def __init__(self, producer, shards, rate):
        self.sent = {}  # by (account, function, id)
        self.acknowledged = {}  # when each first was
        self.counts = Counter()
        self.moved = set()
        self._producer, self._shards, self._rate = producer, shards, rate
        self._ids = count()
        self._lock = threading.Lock()

    def run_large_accounts(self, rng, stop):
        earlier, next_move = [], time.monotonic()
        for size in _batch_sizes(self._rate * _LARGE_SHARE, stop):
            events = [self._new_event(rng, account) for account in rng.choices(ACCOUNTS, k=size)]
            earlier += events
            repeats = rng.choices(earlier, k=size // 10 + 1)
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
        for size in _batch_sizes(self._rate * (1 - _LARGE_SHARE), stop):
            self._publish_tail(rng, size)

    def run_singles(self, rng, stop):
        while not stop.wait(rng.expovariate(self._rate * _SINGLES_SHARE / CALLERS)):
            self._publish_tail(rng, 1)

    def _publish_tail(self, rng, size):
        accounts = rng.choices(TAIL, cum_weights=_ZIPF, k=size)
        events = [self._new_event(rng, account, tier=_TIERS[account]) for account in accounts]
        if not self.publish(events) or rng.random() < 0.05:
            self.publish(events)

    def note(self, event):
        """Give an enqueue its id, and keep it for the audit."""
        event["id"] = str(next(self._ids))
        self.sent[_identity(event)] = Sent(event, time.time())
        return event

    def publish(self, events, bulk=False, audited=True):
        try:
            self._producer.enqueue_many(events, bulk=bulk)
        except PublishError:
            with self._lock:
                self.counts["publishes that failed"] += 1
            return False
        now = time.time()
        for event in events if audited else ():
            if "id" in event:
                self.acknowledged.setdefault(_identity(event), now)
        return True

    def _new_event(self, rng, account, **fields):
        function = rng.choice(FUNCTIONS)
        (data,) = rng.choices(_DATAS, cum_weights=_DATA_WEIGHTS)
        event = {"account": account, "function": function, "data": data, **fields}
        if function in ("keyed", "ordered"):
            event["key"] = f"key-{rng.randrange(3)}"
        if function != "ordered" and rng.random() < 0.1:
            event["delay"] = rng.randint(1, 8)
        if rng.random() < 0.1:
            event["priority"] = rng.randint(-2, 2)
        return self.note(event)


def _batch_sizes(rate, stop):
    """What a slow publish has left owing is made up later, so that the rate holds over the run."""
    began = last = time.monotonic()
    made = 0
    while not stop.wait(_TICK_SECONDS):
        now = time.monotonic()
        most = rate * _CATCH_UP * min(now - last, 1)
        if (size := int(min(rate * (now - began) - made, most + 1))) > 0:
            made, last = made + size, now
            yield size


def _identity(event):
    return event["account"], event["function"], event["id"]
