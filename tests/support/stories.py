"""Seeded stories that mix the queue's rules, in which what may start never depends on shares."""

from contextlib import suppress
from random import Random

from fairlane.schemas.errors import NotFound
from tests.support.defaults import lease_all

KEYS = ["a", "b", "c"]
_EXCLUSIVE = [{"debounce": 3, "max_delay": 8}, {"singleton": "skip"}, {"singleton": "replace"}]
_ENDS = [
    *[("complete", {})] * 3,
    ("release", {}),
    ("fail", {"delay": 2}),
    ("fail", {"delay": 30}),
    ("fail", {"fatal": True}),
    ("snooze", {"delay": 4, "pause": "key"}),
]


def tell(rig, seed, stir, steps=40):
    """Yield all that a user sees. `stir` is called with the rig between any two actions."""
    rng, ids, running = Random(seed), ["0"], []
    for _ in range(steps):
        events = [_event(rng, ids) for _ in range(rng.choice([1, 1, 2, 8]))]
        for event in events:
            rig.clock.advance(0.001)
            rig.publish({"account": "acme"} | event)
        rig.pump()
        stir(rig)
        rig.wait(rng.choice([0, 0, 1, 3, 12]))
        stir(rig)
        leases = lease_all(rig, ttl=3_600) if rng.random() < 0.4 else []
        yield events, sorted((x.id, x.attempt, bytes(x.data), x.due_at) for x in leases)
        running = sorted(running + leases, key=lambda lease: lease.id)
        for lease in [each for each in running if rng.random() < 0.5]:
            stir(rig)
            outcome, fields = rng.choice(_ENDS)
            running.remove(lease)
            yield lease.id, outcome, fields, rig.settle([lease], outcome, **fields)
            rig.pump()
        with suppress(NotFound):
            found = rig.operations.account("acme")
            yield found.queued, found.running, found.dead
    for id in ids:
        with suppress(NotFound):
            found = rig.operations.explain("acme", "f", id)
            yield id, found.state, found.skipped_by


def _event(rng, ids):
    key = rng.choice(KEYS)
    if rng.random() < 0.65:
        ids.append(str(len(ids)))
        id = ids[-1] if rng.random() < 0.9 else rng.choice(ids)
        event = {"function": "f", "id": id, "data": id * rng.choice([1, 1, 1, 2_100])}
        if rng.random() < 0.85:
            event |= {"key": key} | (rng.choice(_EXCLUSIVE) if rng.random() < 0.15 else {})
        options = [{"priority": rng.choice([-1, 2])}, {"start_within": rng.choice([2, 20])}]
        options += [] if "debounce" in event else [{"delay": rng.choice([2, 25])}]
        for option in options:
            event |= option if rng.random() < 0.2 else {}
        return event
    function, item = {"function": "f"}, {"function": "f", "id": rng.choice(ids[-12:])}
    scope = rng.choice([{}, {"env": "default"}, function, *[function | {"key": key}] * 3])
    throttle = rng.choice([None, {"limit": 1, "period": 7, "burst": 2}])
    return rng.choice(
        [
            {"type": "cancel", **item},
            {"type": "redrive", **item},
            {"type": "reschedule", **item, "delay": rng.choice([0, 5, 40])},
            {"type": "configure", **scope, "paused": True, "duration": rng.choice([2, 15])},
            {"type": "configure", **function, "key": key, "paused": rng.choice([True, None, None])},
            {"type": "configure", **function, "key": key, "concurrency": rng.choice([None, 0, 2])},
            {"type": "configure", **function, "key_concurrency": rng.choice([None, 1, 2])},
            {"type": "configure", **function, "key_throttle": throttle},
            {"type": "configure", **function, "ordered": rng.choice([True, None])},
            {"type": "purge", **scope} if rng.random() < 0.4 else {"type": "discard", **item},
        ]
    )
