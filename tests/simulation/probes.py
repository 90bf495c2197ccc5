"""Scenes that storms seldom bring about. Some are played at the end of a run, in calm weather."""

import json
from collections import Counter
from contextlib import ExitStack

from fairlane.fdb_layer import layout
from fairlane.ingest.log.seam import Entry
from fairlane.schemas.routes import Topic
from tests.simulation.clients import configure, publish
from tests.simulation.history import Broken
from tests.simulation.world import LEAVER
from tests.support.traces import traces


def play_some(run):
    world = run.world
    for scene, is_played in (
        (_erasure, world.erases),
        (_isolation, run.seed % 5 == 0),
        (_moved_lease, run.seed % 10 == 3),
        (_early_cancel, run.seed % 10 == 4),
        (_order, run.seed % 10 == 8),
        (_shares, world.probes_shares),
        (_options, world.uses_options and run.seed % 4 == 2),
        (_groups, world.uses_groups and run.seed % 4 == 3),
    ):
        if is_played:
            scene(run)


def _erasure(run):
    """Nothing is left of it, even after a replay, and its name can be used again."""
    world = run.world
    run.publish([run.job(LEAVER, "f"), {"type": "erase", "account": LEAVER}])
    if world.rng.random() < 0.5:
        run.mishaps.wipe(world.rng.choice(list(world.engines)))
        run.await_quiet()
    if left := [row for row in traces(world.engines, LEAVER) if row[1][:1] != layout.OUTBOX]:
        raise Broken(8, f"an erase has left {left}")
    run.publish([run.job(LEAVER, "f")])
    run.drain(patient=True)
    run.audit()
    world.reached["erasure"] += 1


def _isolation(run):
    """With either database down, the other's account still flows."""
    world = run.world
    run.publish([run.job(name, "f") | {"tier": name} for name in world.engines])
    run.drain(patient=True)
    down, up = world.rng.sample(list(world.engines), 2)
    world.cut_off(down)
    job = run.job(up, "f")
    publisher = run.backend.publisher()
    publish(world, publisher, [job])
    world.scheduler.sleep(2_000)
    leases = run.executor.lease(5, host=run.executor.host_of(up))
    if run.executor.send(leases, outcome="complete") != ["ok"]:
        raise Broken(7, f"`{up}` did not flow while `{down}` was down")
    world.engines[down].down = False
    world.scheduler.sleep(2_000)
    world.reached["isolation"] += 1


def _shares(run):
    """An account of weight 3 with one function, against one of weight 1 with four."""
    world, tiers = run.world, list(run.world.engines)
    while len(run.services) > 1:  # shares hold for each service
        run.services.pop().stop()
    run.await_owners()
    jobs = [run.job("heavy", "f") | {"tier": world.rng.choice(tiers)} for _ in range(40)]
    jobs += [run.job("wide", f"f{n % 4}") for n in range(60)]
    run.publish([*jobs, configure(["heavy"], weight=3)])
    world.scheduler.sleep(1_500)
    served = Counter()
    for _ in range(40):
        leases = run.executor.lease(1)
        served.update(lease.enqueue.identity[0] for _, lease in leases)
        world.scheduler.time_ms += 200
        run.executor.complete(leases)
    # 30, give or take the sequential scan's tenth and a turn.
    if not 25 <= served["heavy"] <= 35 or served.total() < 40:
        raise Broken(6, f"weights of 3 and 1 were served {dict(served)}")
    world.reached["shares"] += 1


def _options(run):
    """What storms seldom bring about, such as an edit that comes after a newer one has run."""
    world = run.world
    down, up = world.rng.sample(list(world.engines), 2)

    def job(id, **options):
        return run.job("probe", "options") | {"id": id, "tier": up} | options

    skip, edit = {"key": "s", "singleton": "skip"}, {"key": "d", "debounce": 0.5}
    run.publish([job("a", **skip), job("b", **skip), job("c"), job("d", priority=1)])
    run.drain(patient=True)
    world.cut_off(down)
    late = json.dumps(job("old", **edit)).encode()
    run.backend.log.append([Entry(Topic(down, "events"), "probe", late)])
    publish(world, run.backend.publisher(), [job("new", **edit), job("e", **skip)])
    world.scheduler.sleep(3_000)
    run.executor.complete(run.executor.lease(5, host=run.executor.host_of(up)))
    world.engines[down].down = False
    run.await_quiet()
    run.drain(patient=True)


def _groups(run):
    """A cancel of one of two groups that share a member, and a redrive ahead of a group's end."""

    def group(name, *members):
        place = {"id": name, "size": len(members)}
        jobs = [each | {"group": place | {"index": n}} for n, each in enumerate(members)]
        jobs.append({"function": "then", "id": name, "group": place | {"then": True}})
        return [run.job("probe", "member") | each for each in jobs]

    shared, failing = {"id": "shared", "delay": 20}, {"id": "failing"}
    run.publish([*group("dropped", shared), *group("kept", shared, failing)])
    run.executor.send(_lease_one(run), outcome="fail", fatal=True)
    cancel = {"type": "cancel_group", "account": "probe", "id": "dropped"}
    run.publish([cancel, {"type": "redrive", "account": "probe", "function": "member"} | failing])
    run.drain(patient=True)
    run.world.scheduler.time_ms += 20_000
    run.drain(patient=True)


def _moved_lease(run):
    """A lease that outlasts its account's move."""
    source, destination = run.world.rng.sample(list(run.world.engines), 2)
    run.publish([run.job("mover", "f") | {"tier": source}])
    leases = _lease_one(run)
    move = {"type": "move", "account": "mover", "to": destination}
    publish(run.world, run.backend.publisher(), [move])
    run.world.scheduler.sleep(5_000)
    run.executor.complete(leases)
    run.await_quiet()
    run.drain(patient=True)


def _early_cancel(run):
    """A processor creates an item's record while its cancel still waits for the owner."""
    world, name = run.world, {"account": "hasty", "function": "f", "id": "x"}
    run.publish([run.job("hasty", "f")])
    with ExitStack() as stalled:
        for host in run.services:
            for owner in host.service.owners.values():
                stalled.enter_context(owner.turn)
        for event in (name | {"type": "cancel"}, run.job("hasty", "f") | name):
            publish(world, run.backend.publisher(), [event])
            world.scheduler.sleep(300)
    run.await_quiet()
    run.drain(patient=True)


def _order(run):
    """An ordered key's first item is on the topics of a database that is down."""
    world, key = run.world, {"key": "k"}
    down, up = world.rng.sample(list(world.engines), 2)
    ordered = configure(("orderly", "default", "f"), ordered=True)
    run.publish([run.job("orderly", "other") | {"tier": up}, ordered])
    run.drain(patient=True)
    world.cut_off(down)
    first = json.dumps(run.job("orderly", "f") | key).encode()
    run.backend.log.append([Entry(Topic(down, "events"), "orderly", first)])
    publish(world, run.backend.publisher(), [run.job("orderly", "f") | key])
    world.scheduler.sleep(2_000)
    run.executor.complete(run.executor.lease(5, host=run.executor.host_of(up)))
    world.engines[down].down = False
    run.await_quiet()
    run.drain(patient=True)


def _lease_one(run):
    for _ in range(50):
        if leases := run.executor.lease(1, ttl=30):
            return leases
        run.world.scheduler.sleep(300)
    raise Broken(5, "an item that nothing blocks was not leased")
