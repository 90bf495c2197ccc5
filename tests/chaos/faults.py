"""The kinds of fault. Each is a generator, which yields whenever a cause of trouble has ended.

A server's trouble ends when it listens again. That of one of Fairlane's processes ends when it is
started again, so that the time it takes to come up counts against it.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.chaos.network import HERE, partitioned

# From a blip to longer than a lease, a transaction's timeout, a consumer's session and a failover.
_FAULT_SECONDS = (0.5, 15)
_OVERLAPPING_SECONDS = (0.5, 9)
_OVERLAPPING_CALM_SECONDS = (1, 5)
_OVERLAPPING_IN_A_ROW = 3

OVERLAPPING = "overlapping kills and freezes"
_FDB = "FoundationDB process"


class Faults:
    def __init__(self, targets, rng, stop, say):
        self._targets, self._rng, self._stop, self._say = targets, rng, stop, say
        self._decks = {}

    def kinds(self):
        """By name, those that these targets allow."""
        roles = list(dict.fromkeys(target.role for target in self._targets))
        kinds = {OVERLAPPING: self._overlap, "rolling restart: Fairlane": self._roll_fairlane}
        for role in roles:
            kinds[f"kill: {role}"] = partial(self._harm, self._kill, role)
            kinds[f"freeze: {role}"] = partial(self._harm, self._freeze, role)
        if not any(target.cluster for target in self._targets):
            return kinds
        for role in roles:
            kinds[f"partition: {role} from all"] = partial(self._isolate, role)
        for role, other in (
            ("broker", "broker"),
            ("processor", "broker"),
            ("service", "broker"),
            ("processor", _FDB),
            ("service", _FDB),
        ):
            if other in roles:
                name = "FoundationDB" if other == _FDB else "Kafka"
                kinds[f"partition: {role} from {name}"] = partial(self._separate, role, other)
        kinds["rolling restart: Kafka"] = partial(self._roll_cluster, "broker")
        if _FDB in roles:
            kinds["rolling restart: FoundationDB"] = partial(self._roll_cluster, _FDB)
            kinds[f"lost disk: {_FDB}"] = self._lose
        return kinds

    def _next(self, role):
        """Each target of a role gets its turn before any gets another."""
        if not self._decks.get(role):
            alike = [target for target in self._targets if target.role == role]
            self._decks[role] = self._rng.sample(alike, len(alike))
        return self._decks[role].pop()

    def _last(self, what, seconds):
        self._say(f"{what} for {seconds:.1f} s")
        self._stop.wait(seconds)

    def _harm(self, how, role):
        how(self._next(role), self._rng.uniform(*_FAULT_SECONDS))
        yield

    def _kill(self, target, seconds):
        _require_running(target).kill()
        self._last(f"kill -9 {target.name}", seconds)
        target.process.start(wait=not target.ours)

    def _freeze(self, target, seconds):
        _require_running(target).pause()
        self._last(f"SIGSTOP {target.name}", seconds)
        target.process.resume()

    def _lose(self):
        target = self._next(_FDB)
        _require_running(target).lose()
        self._last(f"kill -9 and wipe {target.name}", self._rng.uniform(*_FAULT_SECONDS))
        target.process.start()
        yield
        self._say(f"renew the coordinators of {target.name.rpartition('-')[0]}")
        target.cluster.renew_coordinators()
        yield

    def _isolate(self, role):
        yield self._partition(self._next(role), [HERE, *(t.machine for t in self._targets)], "all")

    def _separate(self, role, other_role):
        """From one whole cluster, and from nothing else."""
        other = self._next(other_role)
        machines = [member.machine for member in other.cluster.members]
        yield self._partition(self._next(role), machines, other.name.rpartition("-")[0])

    def _partition(self, target, machines, name):
        with partitioned([target.machine], [each for each in machines if each != target.machine]):
            self._last(f"cut {target.name} off from {name}", self._rng.uniform(*_FAULT_SECONDS))

    def _roll_fairlane(self):
        return self._roll([each for each in self._targets if each.ours or each.role == "Redis"])

    def _roll_cluster(self, role):
        cluster = self._next(role).cluster
        return self._roll([each for each in self._targets if each.cluster is cluster])

    def _roll(self, targets):
        for target in targets:
            self._say(f"SIGTERM and restart {target.name}")
            if target.ours:
                target.process.wait_until_ready()
            _require_running(target).stop()
            if target.ours:
                status = target.process.returncode
                assert status == 0, f"{target.name} ended with status {status} after SIGTERM"
            target.process.start(wait=not target.ours)
            yield

    def _overlap(self):
        """Servers and Fairlane's processes fail independently, with no time to recover."""

        def plan(ours):
            group = [target for target in self._targets if target.ours == ours]
            return [
                (
                    self._rng.uniform(*_OVERLAPPING_CALM_SECONDS) if number else 0,
                    self._rng.choice([self._kill, self._freeze]),
                    self._rng.choice(group),
                    self._rng.uniform(*_OVERLAPPING_SECONDS),
                )
                for number in range(_OVERLAPPING_IN_A_ROW)
            ]

        def follow(steps):
            for calm, how, target, seconds in steps:
                if not self._stop.wait(calm):
                    how(target, seconds)

        with ThreadPoolExecutor() as pool:
            list(pool.map(follow, [plan(ours=False), plan(ours=True)]))
        yield


def _require_running(target):
    assert target.process.running(), f"{target.name} ended by itself"
    return target.process
