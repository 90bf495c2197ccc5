"""A producer of groups, whose publishes fail halfway, are repeated, and take either lane."""

from contextlib import suppress

from fairlane.schemas.errors import Unavailable
from tests.simulation.clients import publish
from tests.simulation.process import Crash, Process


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


def _new_group(world, workload):
    """Its members are duplicates of other items, or else it may be cancelled."""
    rng = world.rng
    account, size = rng.choice(world.accounts), rng.choice((0, 1, 2, 3, 5))
    name, shares_ids = f"g{next(world.group_numbers)}", rng.random() < 0.5
    place = {"id": name, "size": size}
    events = []
    for index in range(size):
        member = workload.enqueue(account)
        if not (shares_ids and "id" in member):
            member["id"] = f"{name}/{index}"
        if not shares_ids:
            member["function"] = "member"
        events.append(member | {"group": place | {"index": index}})
    then = {"account": account, "function": "then", "id": name, "data": None}
    events.append(then | {"group": place | {"then": True}})
    if not shares_ids and rng.random() < 0.5:
        cancel = {"type": "cancel_group", "account": account, "id": name}
        events.insert(rng.randrange(len(events) + 1), cancel)
    return events


def _send(world, workload, events):
    process = Process(world, "producer")
    with suppress(Crash, Unavailable):
        events = [workload.again(event) for event in events]
        publish(world, process.backend.publisher(), events, world.rng.random() < 0.5)
    world.scheduler.sleep(world.rng.randrange(500))
