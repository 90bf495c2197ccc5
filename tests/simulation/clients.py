"""Producers, and the events that they make up."""

import json
from contextlib import suppress
from datetime import UTC, datetime
from itertools import count

from fairlane.ingest.log.seam import Entry
from fairlane.schemas.errors import QueueFull, Unavailable
from fairlane.schemas.event_json import parse_event
from fairlane.schemas.routes import Topic
from tests.simulation.process import Crash, Process
from tests.simulation.timed_work import TimedWork
from tests.simulation.world import LEAVER, SMALL_ACCOUNTS

FAR_SECONDS = 600
TAGS = ("red", "green", "blue")
_FUNCTIONS = (("default", "plain"), ("default", "keyed"), ("test", "keyed"), ("default", "ordered"))
_OPTIONS = (
    {"debounce": 0.5},
    {"debounce": 1, "max_delay": 1.5},
    {"singleton": "skip"},
    {"singleton": "replace"},
    {},
)
_THROTTLES = ({"limit": 3, "period": 1, "burst": 1}, {"limit": 2, "period": 0.5, "burst": 2})
_FLOW = {
    "concurrency": (1, 1, 2, 2, 3, 0, None),
    "throttle": (*_THROTTLES, None),
    "paused": (True, False, None),
    "weight": (0.5, 4),
}
_SETTINGS = {
    1: _FLOW,
    2: {name: _FLOW[name] for name in ("paused", "weight")},
    3: _FLOW | {"key_concurrency": _FLOW["concurrency"], "key_throttle": _FLOW["throttle"]},
    4: _FLOW,
}
_MAX_QUEUED = (2, 5, None)
_TOTALS = {"total_concurrency": _FLOW["concurrency"], "total_throttle": _FLOW["throttle"]}


def configure(scope, **settings):
    names = dict(zip(("account", "env", "function", "key"), scope, strict=False))
    return {"type": "configure", **names, **settings}


class Workload:
    """Makes up events. Each enqueue has a serial number of its own, even a repeat of an id."""

    def __init__(self, world):
        self._world = world
        self._rng = rng = world.rng
        self._serials = count(1)
        self._functions = rng.sample(_FUNCTIONS, rng.randint(1, len(_FUNCTIONS)))
        self._ids = rng.choice((3, 8, 30))
        weights = {
            self.enqueue: 12,
            self._amend: rng.choice((0, 2, 6)),
            self._judge: rng.choice((0, 2)),
            self.setting: rng.choice((0, 1, 2)),
            self.move: rng.choice((0, 0.5, 2)),
            self.default: world.has_defaults,
        }
        self._cancels = 0
        self._recent = []  # enqueues with options
        if world.uses_options:
            weights |= {self._with_options: 16, self._amend_recent: rng.choice((0, 2))}
            self._options = {
                f"k{n}": rng.sample(_OPTIONS, rng.choice((1, 1, 2, 3))) for n in range(3)
            }
        weights |= {self._purge: 0.7 * world.purges, self._erase: 0.4 * world.erases}
        self.timed = TimedWork(world)
        if world.is_timed:
            weights[self.timed.change] = 8
        self._kinds = list(weights), list(weights.values())

    def opening(self):
        """Some accounts are left to appear in the middle of a storm."""
        events = []
        for account in self._world.accounts[:2]:
            if account == LEAVER:
                continue
            events.append(self.enqueue(account) | {"tier": self._rng.choice(("free", "pro"))})
            if account in SMALL_ACCOUNTS:
                events.append(configure((account,), concurrency=self._rng.choice((1, 2, None))))
                continue
            events.append(configure((account, "default", "ordered"), ordered=True))
            events += [self.setting(account) for _ in range(self._rng.randrange(5))]
        if self._world.erases:  # an erase takes the account's own settings along
            events.append({"type": "defaults", "function": "ordered", "ordered": True})
        events += [self.default() for _ in range(3 * self._world.has_defaults)]
        return events

    def batch(self):
        rng = self._rng
        makers = rng.choices(*self._kinds, k=rng.choice((1, 1, 2, 6)))
        return [make(rng.choice(self._world.accounts)) for make in makers]

    def enqueue(self, account):
        rng = self._rng
        event = self._item(account)
        number = int(event["id"][1:])
        if event["function"] != "plain" and number % 4:
            event["key"] = f"k{number % 2}"
        if rng.random() < 0.4:
            del event["id"]
        event["data"] = {"serial": next(self._serials)}
        if rng.random() < 0.08:
            event["data"]["padding"] = "x" * rng.choice((2_500, 2_500, 9_000, 95_000))
        if rng.random() < 0.3:
            event["max_attempts"] = rng.randint(1, 2)
        if self._world.uses_values and rng.random() < 0.5:
            event["tags"] = sorted(rng.sample(TAGS, rng.randint(1, 2)))
        return event | (self._time() if rng.random() < 0.3 else {})

    def _with_options(self, account):
        """Each has an id of its own, so only `again` repeats one."""
        rng = self._rng
        account = rng.choice((account, self._world.accounts[0]))
        serial, key = next(self._serials), rng.choice([None, *self._options])
        event = {"account": account, "function": "options", "id": f"o{serial}"}
        self._recent = [*self._recent[-5:], dict(event)]
        event["data"] = {"serial": serial}
        if key:
            event |= {"key": key} | rng.choice(self._options[key])
        if "debounce" not in event and rng.random() < 0.2:
            event |= self._time()
        if rng.random() < 0.25:
            event["start_within"] = rng.choice((0.2, 1, 4))
        if rng.random() < (0.2 if key else 0.7):
            event["priority"] = rng.choice((-1, 2, 5))
        return event

    def _amend_recent(self, account):
        if not self._recent:
            return self._with_options(account)
        item = self._rng.choice(self._recent)
        if self._rng.random() < 0.5:
            return self._cancel() | item
        return {"type": "reschedule"} | item | self._time()

    def again(self, event):
        if "data" in event and event.get("type") != "schedule":
            return event | {"data": {"serial": next(self._serials)}}
        return event

    def _purge(self, account):
        rng = self._rng
        scope = (account, *rng.choice(self._functions), f"k{rng.randrange(2)}")
        return configure(scope[: rng.randint(1, 4)]) | {"type": "purge"}

    def _erase(self, _):
        return {"type": "erase", "account": LEAVER}

    def setting(self, account):
        rng = self._rng
        if account == LEAVER:
            name = rng.choice(("weight", "paused"))
            return configure((account,), **{name: rng.choice(_FLOW[name])})
        if account in SMALL_ACCOUNTS and rng.random() < 0.6:
            return configure((account,), concurrency=rng.choice((1, 2, 3)))
        if self._world.has_defaults and rng.random() < 0.3:
            scope = (account, *rng.choice(self._functions))[: rng.choice((1, 3))]
            if len(scope) == 1 and rng.random() < 0.5:
                return configure(scope, max_queued=rng.choice((*_MAX_QUEUED, "none")))
            return configure(scope, **{rng.choice(("concurrency", "throttle")): "none"})
        size = rng.choice((1, 1, 2, 3, 3, 3, 4))
        scope = (account, *rng.choice(self._functions), f"k{rng.randrange(2)}")[:size]
        name = rng.choice([*_SETTINGS[size], *["concurrency"] * 2 * (size != 2)])
        return configure(scope, **{name: rng.choice(_SETTINGS[size][name])})

    def default(self, _account=None):
        rng = self._rng
        tier = {"tier": rng.choice(("free", "free", "pro"))}
        function = {"function": rng.choice(self._functions)[1]}
        scope, settings = rng.choice(
            (
                (tier, _FLOW | {"max_queued": _MAX_QUEUED}),
                (function, _SETTINGS[3]),
                (tier | function, _SETTINGS[3]),
                *[(tier | function, _TOTALS)] * 2,
            )
        )
        name = rng.choice(list(settings))
        return {"type": "defaults", **scope, name: rng.choice(settings[name])}

    def _item(self, account):
        env, function = self._rng.choice(self._functions)
        name = f"i{self._rng.randrange(self._ids)}"
        return {"account": account, "env": env, "function": function, "id": name}

    def _time(self):
        seconds = self._rng.choice((0.25, 1, 3, FAR_SECONDS))
        if self._rng.random() < 0.7:
            return {"delay": seconds}
        at = self._world.scheduler.time_ms // 1000 + int(seconds) - 1
        return {"at": datetime.fromtimestamp(at, UTC).isoformat()}

    def _cancel(self):
        """Every third is forced."""
        self._cancels += 1
        return {"type": "cancel"} | ({} if self._cancels % 3 else {"force": True})

    def _amend(self, account):
        if self._rng.random() < 0.5:
            return self._cancel() | self._item(account)
        return {"type": "reschedule"} | self._item(account) | self._time()

    def _judge(self, account):
        failed = [each for each in self._world.history.leases if each.may_have("fail")]
        item = self._item(account)
        if failed and "id" in (fields := self._rng.choice(failed).enqueue.fields):
            item = {"env": "default"} | {name: fields[name] for name in item if name in fields}
        return {"type": self._rng.choice(("redrive", "redrive", "discard"))} | item

    def move(self, account):
        to = self._rng.choice(("free", "pro", "free-0", "free-1", "pro-0", "pro-1"))
        return {"type": "move", "account": account, "to": to, "force": self._rng.random() < 0.3}


def publish(world, publisher, events, bulk=False):
    began = len(world.history.trace)
    try:
        publisher.publish([parse_event(json.dumps(event).encode()) for event in events], bulk)
    except QueueFull:
        world.reached["queue full"] += 1
    else:
        world.history.acknowledged(events, began)


def produce(world, workload, plain):
    """A `plain` client knows no routes: it sends to any topic and partition."""
    rng = world.rng
    events = []
    while world.stormy:
        process = Process(world, "producer")
        publisher = process.backend.publisher()
        with suppress(Crash):
            while world.stormy:
                events = [workload.again(event) for event in events] or workload.batch()
                bulk = rng.random() < 0.25
                with suppress(Unavailable):
                    if plain:
                        topic = Topic(rng.choice(list(world.engines)), "bulk" if bulk else "events")
                        value = json.dumps(events if len(events) > 1 else events[0]).encode()
                        process.backend.log.append([Entry(topic, rng.choice("abcd"), value)])
                    else:
                        publish(world, publisher, events, bulk)
                    events = []
                process.sleep(rng.randrange(900))
