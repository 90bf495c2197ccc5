"""A producer of groups, whose publishes fail halfway, are repeated, and take either lane."""

from contextlib import suppress

from fairlane.schemas.errors import Unavailable
from tests.simulation.clients import FAR_SECONDS, publish
from tests.simulation.group_promises import place_of
from tests.simulation.process import Crash, Process

_SHARING = (
    {},
    {},
    {"id": "m0"},
    {"id": "m1"},
    {"key": "s", "singleton": "skip"},
    {"key": "r", "singleton": "replace"},
    {"key": "d", "debounce": 1},
)


def produce_groups(world, workload):
    rng = world.rng
    while world.stormy:
        events = _new_group(world, workload)
        if rng.random() < 0.4:
            _send(world, workload, rng.sample(events, rng.randint(1, len(events))))
            world.reached["repeated group"] += 1
        cut = rng.randrange(len(events))
        parts = [events[:cut], events[cut:]]
        if rng.random() < 0.2:
            parts.pop()
            world.reached["half a group"] += 1
        rng.shuffle(parts)
        for part in filter(None, parts):
            _send(world, workload, part)
        if rng.random() < 0.5 and (others := _beside_groups(world, events[0]["account"])):
            _send(world, workload, others)


def _new_group(world, workload):
    """Its members meet any other items, or else those of other groups, and may be cancelled."""
    rng = world.rng
    account = rng.choice((rng.choice(world.accounts), world.accounts[0]))
    name, size = f"g{next(world.group_numbers)}", rng.choice((0, 1, 2, 3, 5))
    place, meets_any = {"id": name, "size": size}, rng.random() < 0.3
    events = []
    for index in range(size):
        member = workload.enqueue(account) if meets_any else _member(rng, account)
        events.append({"id": f"{name}/{index}"} | member | {"group": place | {"index": index}})
    then = {"account": account, "function": "then", "id": name, "data": None}
    events.append(then | {"group": place | {"then": True}})
    if not meets_any and rng.random() < 0.4:
        cancel = {"type": "cancel_group", "account": account, "id": name}
        events.insert(rng.choice((len(events), rng.randrange(len(events)))), cancel)
    return events


def _member(rng, account):
    member = {"account": account, "function": "member", "data": None} | rng.choice(_SHARING)
    if "debounce" not in member and rng.random() < 0.4:
        member["delay"] = rng.choice((0.25, 3, FAR_SECONDS))  # so a group outlasts a storm
    return member | ({"max_attempts": 1} if rng.random() < 0.7 else {})


def _beside_groups(world, account):
    """Redrives of members, an item of no group that may stand in for some, and a later cancel."""
    rng, history = world.rng, world.history
    failed = [x.enqueue for x in history.leases if x.may_have("fail") and place_of(x.enqueue)]
    events = [
        {"type": rng.choice(("redrive", "redrive", "discard"))}
        | dict(zip(("account", "env", "function", "id"), each.identity, strict=False))
        for each in failed[-2:]
    ]
    if "key" in (plain := _member(rng, account)):
        events.append(plain | {"id": f"p{next(world.group_numbers)}"})
    members = [x for x in history.enqueues.values() if place_of(x) and x.identity[2] == "member"]
    if members and rng.random() < 0.4:
        member = rng.choice(members[-8:])
        cancel = {"type": "cancel_group", "account": member.identity[0]}
        events.append(cancel | {"id": place_of(member)["id"]})
    return events


def _send(world, workload, events):
    process = Process(world, "producer")
    with suppress(Crash, Unavailable):
        events = [workload.again(event) for event in events]
        publish(world, process.backend.publisher(), events, world.rng.random() < 0.5)
    world.scheduler.sleep(world.rng.randrange(500))
