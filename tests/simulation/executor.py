"""An executor, which tells the history what it sees."""

import json
from itertools import count

import msgspec
from msgspec import Raw

from fairlane.dequeue.following import Following
from fairlane.dequeue.scheduler.tokens import MOVED
from fairlane.schemas.leases import RETRY, LeaseRequest, Result
from tests.simulation.process import Crash
from tests.simulation.scheduler import FOREVER_MS
from tests.simulation.timed_promises import as_enqueued
from tests.simulation.workflow_promises import FUNCTIONS
from tests.simulation.workflows import Workflows


class Executor:
    def __init__(self, world, hosts):
        self._world = world
        self._hosts = hosts
        self._values = count()
        self.workflows = Workflows(world, self)

    def work(self):
        world, rng = self._world, self._world.rng
        while world.stormy:
            filters = {"shards": ["free-0", "pro-0", "pro-1"]} if rng.random() < 0.1 else {}
            for held in self.lease(rng.choice((1, 2, 5)), rng.choice((0.5, 2)), **filters):
                world.start(self._run, *held)
            world.scheduler.sleep(rng.randrange(400))

    def lease(self, most, ttl=2, host=None, **filters):
        """Return each lease's token, and the history's record of it."""
        world, history = self._world, self._world.history
        host = host or self.host_of(world.rng.choice(list(world.engines)))
        process, service = host.process, host.service
        asked, failures = history.note("asking"), process.failures
        request = LeaseRequest("e", most, ttl=ttl, workflows=["flow"], **filters)
        try:
            if world.stormy and world.rng.random() < 0.5:
                delivery = self._poll(process, service, request)
            else:
                delivery = service.lease(request, rescan=world.rng.random() < 0.5)
            process.check_alive()
            if process.failures != failures:
                history.unseen_claims.append(history.note("unseen"))
            if world.stormy and delivery.leases and world.rng.random() < 0.05:
                history.unseen_claims.append(history.note("unseen"))
                service.undelivered(delivery)
                return []
        except Crash:
            history.unseen_claims.append(history.note("unseen"))
            return []
        ttl_ms = round(ttl * 1000)
        if flows := [_as_json(x) for x in delivery.leases if x.function in FUNCTIONS]:
            delivery.leases = [x for x in delivery.leases if x.function not in FUNCTIONS]
            for lease in flows:
                self.workflows.start(lease, asked)
        world.reached["tick"] += sum("@" in lease.id for lease in delivery.leases)
        return [
            (lease.token, history.leased(fields, asked, ttl_ms, process.skew_ms))
            for lease in delivery.leases
            for fields in [as_enqueued(history, _as_json(lease))]
        ]

    def send(self, leases, **fields):
        """Send one result for each, and return the statuses."""
        world, history = self._world, self._world.history
        ticks = [history.sending(lease, fields) for _, lease in leases]
        values = {x: Raw(json.dumps(fields[x])) for x in ("progress", "result") if x in fields}
        replies, _ = self.report([Result(token, **fields | values) for token, _ in leases])
        for (_, lease), tick, reply in zip(leases, ticks, replies, strict=True):
            history.answered(lease, tick, reply)
            world.reached[f"{fields['outcome']} {reply['status']}"] += 1
        return [reply["status"] for reply in replies]

    def report(self, results):
        """The replies, as HTTP has them, and the database that was asked last."""
        world, asked = self._world, None
        following = Following(results, world.engines)
        while results := following.results:
            statuses = {}
            for name in world.engines:
                if own := [x for x in results if x.token.startswith(f"{name}.")]:
                    asked = name
                    statuses |= zip(map(id, own), self._send(self.host_of(name), own), strict=True)
            world.reached["moved lease"] += any(x.status == MOVED for x in statuses.values())
            following.take([statuses[id(each)] for each in results])
        return _as_json(following.statuses), asked

    def complete(self, leases):
        """Until each has been answered, and return the statuses."""
        statuses = dict.fromkeys(leases, "retry")
        while left := [each for each, status in statuses.items() if status == "retry"]:
            statuses |= zip(left, self.send(left, outcome="complete"), strict=True)
            if "retry" in statuses.values():
                self._world.scheduler.sleep(200)
        return list(statuses.values())

    def host_of(self, name):
        """Mostly one that thinks that it owns the database, rightly or not."""
        world = self._world
        owners = [host for host in self._hosts if host.owns(name)]
        astray = world.stormy and world.rng.random() < 0.1
        return world.rng.choice(self._hosts if astray or not owners else owners)

    def _poll(self, process, service, request):
        """A long poll, which the service's own rounds answer."""
        ask = service.ask(request)
        self._await(process, ask.answer, self._world.rng.choice((20, 300)))
        service.asks.close(ask)
        self._await(process, ask.answer)
        return service.answered(ask)

    def _await(self, process, answer, timeout_ms=FOREVER_MS):
        scheduler = self._world.scheduler
        answer.add_done_callback(lambda _: scheduler.poke())
        scheduler.wait(lambda: answer.done() or process.dead, timeout_ms)
        process.check_alive()

    def _send(self, host, results):
        reports = host.service.report(results)
        try:
            for _, answer in reports.values():
                self._await(host.process, answer)
        except Crash:
            return [RETRY] * len(results)
        return host.service.statuses(results, reports)

    def _run(self, token, lease):
        world, rng = self._world, self._world.rng
        world.scheduler.sleep(rng.choice((0, 20, 100, 300, 300, 1_200, 2_500)))
        while rng.random() < 0.2:
            self.send([(token, lease)], outcome="extend", ttl=2, **self._value("progress", 3_000))
            world.scheduler.sleep(rng.randrange(800))
        if rng.random() < 0.05:
            world.history.abandoned(lease)
            return
        fields = rng.choice(
            (
                *[{"outcome": "complete"}] * 5,
                {"outcome": "fail"},
                {"outcome": "fail", "delay": 0.5},
                {"outcome": "fail", "fatal": True},
                {"outcome": "snooze", "delay": 0.75},
                {"outcome": "release"},
            )
        )
        if world.is_timed and rng.random() < 0.2:
            level = rng.choice(("key", "function", "account"))
            fields = {"outcome": "snooze", "delay": 0.9, "pause": level}
        fields |= self._value("progress", 3_000)
        if fields["outcome"] == "complete":
            fields |= self._value("result", 30_000)
        while self.send([(token, lease)], **fields) == ["retry"] or rng.random() < 0.1:
            world.scheduler.sleep(rng.randrange(100, 700))

    def _value(self, name, most_bytes):
        world = self._world
        if not world.uses_values or world.rng.random() < 0.3:
            return {}
        world.reached[name] += 1
        return {name: f"{next(self._values)}" + "x" * world.rng.choice((0, 0, 0, most_bytes))}


def _as_json(value):
    return json.loads(msgspec.json.encode(value))
