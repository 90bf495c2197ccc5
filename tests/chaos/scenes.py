"""Short stories that use the features which the steady load leaves out, mostly in its accounts.

Nobody knows when an event is applied, so a scene leaves no race where it wants a verdict: an item
that must be dropped is due in an hour, and cannot rightly start first. scene_audit.py judges them.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import count
from random import Random

from tests.chaos.load import ACCOUNTS, SCENE_SETTINGS, STILL, THROTTLE, TOTAL_CONCURRENCY
from tests.chaos.stalls import GIVE_UP_SECONDS

NEVER = 3600
ERASED = "gone-"  # how the names of the accounts that are erased begin
PAUSE_SECONDS = 2

_ROUND_SECONDS = 2  # in which each kind is played once
_APART_SECONDS = 0.02  # so that the log gives two calls different times
_THREADS = 64


@dataclass
class Cue:
    """One event of a scene. It was in the log at some moment between the two times."""

    event: dict
    sent_at: float
    acknowledged_at: float

    @property
    def item(self):
        return self.event["account"], self.event["function"], self.event["id"]


@dataclass
class Scene:
    """Its name is also its items' tag, and their key if they have one."""

    kind: str
    name: str
    account: str
    cues: dict[str, Cue] = field(default_factory=dict)  # by the part that each plays
    # False if a publish failed. A copy of that may reach the log at any later time.
    certain: bool = True


class Scenes:
    def __init__(self, load):
        self.played = []
        self._load = load

    def settings(self):
        for function, settings in SCENE_SETTINGS.items():
            yield {"type": "defaults", "function": function, "max_expiries": 1000} | settings
        totals = {"total_concurrency": TOTAL_CONCURRENCY, "total_throttle": THROTTLE}
        yield {"type": "defaults", "tier": "free", "function": "metered"} | totals

    def run(self, rng, stop):
        plays = []
        with ThreadPoolExecutor(_THREADS) as pool:
            for number in count():
                if stop.wait(_ROUND_SECONDS / len(_SCRIPTS)):
                    break
                if sum(not play.done() for play in plays[-4 * _THREADS :]) < _THREADS:
                    script = _SCRIPTS[number % len(_SCRIPTS)]
                    scene = Scene(script.__name__, f"scene-{number}", rng.choice(ACCOUNTS))
                    self.played.append(scene)
                    stage = Stage(scene, self._load.publish, Random(rng.random()), stop.wait)
                    plays.append(pool.submit(script, stage))
        for play in plays:
            play.result()
        for scene in self.played:
            if not scene.certain and "end" in scene.cues:
                self._load.publish([scene.cues["end"].event], audited=False)


class Stage:
    """What a script acts with."""

    def __init__(self, scene, publish, rng, wait):
        self.scene, self.rng, self.wait, self._publish = scene, rng, wait, publish
        self.key = scene.name

    def item(self, function, ending="complete", sleep=0, **fields):
        data = {"ending": ending, "sleep": sleep}
        return {"function": function, "data": data, "tags": [self.scene.name], **fields}

    def send(self, **parts):
        """In one call, which is repeated until it is acknowledged."""
        for part, event in parts.items():
            event.setdefault("account", self.scene.account)
            if "type" not in event:
                event["id"] = f"{self.scene.name}/{part}"
        sent_at = time.time()
        while not self._publish(list(parts.values()), audited=False):
            assert time.time() < sent_at + GIVE_UP_SECONDS, f"could not publish {self.scene}"
            self.scene.certain = False
            time.sleep(0.2)
        self.scene.cues |= {part: Cue(event, sent_at, time.time()) for part, event in parts.items()}
        time.sleep(_APART_SECONDS)


def debounce(stage):
    stage.send(dropped=stage.item("exclusive", key=stage.key, debounce=NEVER))
    stage.send(middle=stage.item("exclusive", sleep=0.3, key=stage.key, debounce=0.1))
    stage.wait(stage.rng.uniform(0, 0.5))
    stage.send(last=stage.item("exclusive", "retry", key=stage.key, debounce=0.5))


def replace(stage):
    options = {"key": stage.key, "singleton": "replace"}
    stage.send(dropped=stage.item("exclusive", delay=NEVER, **options))
    stage.send(middle=stage.item("exclusive", sleep=0.5, **options))
    stage.wait(stage.rng.uniform(0, 0.5))
    stage.send(last=stage.item("exclusive", **options))


def skip(stage):
    options = {"key": stage.key, "singleton": "skip"}
    holder = stage.item("exclusive", delay=10, **options)
    stage.send(holder=holder, newcomer=stage.item("exclusive", **options))


def deadline(stage):
    limits = {"brief": 0.02, "short": 0.3, "long": 5}
    stage.send(**{k: stage.item("hurried", "retry", start_within=v) for k, v in limits.items()})


def priority(stage):
    """The high one is first in the log, so it is there whenever the low one is, but is due last."""
    stage.scene.account = stage.rng.choice(STILL)
    earlier = datetime.fromtimestamp(time.time() - 5, UTC)
    stage.send(high=stage.item("ranked", priority=3), low=stage.item("ranked", at=earlier))


def total(stage):
    accounts = stage.rng.choices(STILL, k=6)
    parts = {f"n{n}": stage.item("metered", sleep=0.05, account=a) for n, a in enumerate(accounts)}
    stage.send(**parts)


def group(stage):
    endings = stage.rng.choices(["complete", "retry", "snooze", "fatal"], [5, 2, 1, 1], k=6)
    parts = {f"n{n}": stage.item("member", ending) for n, ending in enumerate(endings)}
    if cancelled := stage.rng.random() < 0.3:
        parts["dropped"] = stage.item("member", delay=NEVER)
    own = {"id": stage.key, "size": len(parts)}
    for index, event in enumerate(parts.values()):
        event["group"] = own | {"index": index}
    stage.send(n0=parts["n0"], n1=parts["n1"])
    stage.wait(0.3)
    stage.send(**parts, then=stage.item("then", "count", group=own | {"then": True}))
    if cancelled:
        stage.wait(0.3)
        stage.send(end={"type": "cancel_group", "id": stage.key})


def schedule(stage):
    own = {"function": "tick", "id": stage.key}
    stage.send(start=stage.item(type="schedule", every=1, catch_up="all", **own))
    stage.wait(15)
    stage.send(end=own | {"type": "unschedule"})


def pause(stage):
    """An operator pauses the key, and then a handler does."""
    own = {"function": "paused", "key": stage.key}
    command = own | {"type": "configure", "paused": True, "duration": PAUSE_SECONDS}
    stage.send(command=command, first=stage.item(ending="pause", **own), second=stage.item(**own))


def result(stage):
    stage.send(only=stage.item("report", "report"))


def force(stage):
    stage.send(stuck=stage.item("stuck", "hang", key=stage.key))
    stage.send(last=stage.item("stuck", key=stage.key))
    stage.wait(1)
    cancel = {"type": "cancel", "function": "stuck", "id": f"{stage.key}/stuck", "force": True}
    stage.send(end=cancel)


def purge(stage):
    own = {"function": "purged", "key": stage.key}
    running = stage.item(ending="retry", sleep=0.3, **own)
    stage.send(running=running, dropped=stage.item(delay=NEVER, **own))
    stage.wait(stage.rng.uniform(0, 0.5))
    stage.send(end=own | {"type": "purge"})
    stage.send(last=stage.item(**own))


def erase(stage):
    """The account may be moving, and its name is used again at once."""
    stage.scene.account = ERASED + stage.key
    tier, other = stage.rng.sample(["free", "pro"], 2)
    stage.send(
        done=stage.item("erased", tier=tier),
        running=stage.item("erased", sleep=1),
        dropped=stage.item("erased", delay=NEVER),
    )
    if stage.rng.random() < 0.5:
        stage.send(move={"type": "move", "to": other})
    stage.wait(stage.rng.uniform(0, 1))
    stage.send(end={"type": "erase"})
    for number in range(4):
        stage.send(**{f"n{number}": stage.item("sequence", key=stage.key, tier=other)})


_SCRIPTS = [debounce, replace, skip, deadline, priority, total, group, schedule, pause, result]
_SCRIPTS += [force, purge, erase]
