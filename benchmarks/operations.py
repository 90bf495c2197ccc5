"""The database operations of an item, counted at the engine seam under the production code."""

from collections import Counter
from functools import partial
from random import Random

from benchmarks.programs.workloads import long_tail, opening
from benchmarks.session import Failed
from benchmarks.targets import ANY_ENGINE
from fairlane.fdb_layer.engines.simulated import SimulatedEngine
from fairlane.schemas.leases import LeaseRequest
from tests.support.rig import Rig

_CALLS = 20  # of each case
_MOST_LEASE_CALLS = 100
_FIGURES = ("reads", "writes", "rows", "transactions")


class CountingEngine:
    """Wraps an `Engine`, and counts in `counts` what its transactions ask for."""

    def __init__(self, engine):
        self._engine = engine
        self.counts = Counter()

    def transact(self, work, **options):
        return self._engine.transact(partial(self._count, work), **options)

    def read(self, work, **options):
        return self._engine.read(partial(self._count, work), **options)

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def _count(self, work, tx):
        self.counts["transactions"] += 1
        return work(_CountingTransaction(tx, self.counts))


class _CountingTransaction:
    def __init__(self, tx, counts):
        self._tx = tx
        self._counts = counts

    def __getattr__(self, name):
        found = getattr(self._tx, name)
        return partial(self._call, name, found) if callable(found) else found

    def _call(self, name, operation, *given, **options):
        result = operation(*given, **options)
        match name:
            case "get":
                self._counts.update(reads=1)
            case "get_many":
                self._counts.update(reads=len(result))
            case "scan":
                self._counts.update(reads=1, rows=len(result))
            case "scan_many":
                self._counts.update(reads=len(result), rows=sum(map(len, result)))
            case "set" | "clear" | "clear_range" | "add":
                self._counts.update(writes=1)
            case "conflict" | "abort_readers":
                pass
            case _:
                raise Failed(f"the seam has a new operation, `{name}`; say here how it counts")
        return result


class _System:
    """The whole system in memory, with the long tail's accounts on the counted database."""

    def __init__(self, accounts):
        self._engine = CountingEngine(SimulatedEngine())
        self._rig = Rig({"free": self._engine})
        self._issued = 0
        self._draws = Random(0)
        self._rig.publish(*self.events(opening(accounts), accounts))
        self._rig.drain()

    def events(self, workload, count):
        self._issued += count
        return workload.events(range(self._issued - count, self._issued), self._draws)

    def run(self, events):
        """Take one call's items from publish to relay. Return the operations of each step."""
        rig, leases, steps = self._rig, [], {}
        rig.advance(1)
        rig.publish(*events)
        steps["store"] = self._beyond_polling(partial(rig.apply, "free"))
        steps["find"] = self._during(rig.service.scan)

        def lease():
            for _ in range(_MOST_LEASE_CALLS):
                leases.extend(rig.service.lease(LeaseRequest("bench", 1000)).leases)
                if len(leases) == len(events):
                    return
                rig.service.scan()
            raise Failed(f"{len(leases)} of {len(events)} items were leased")

        def complete():
            if set(statuses := rig.settle(leases)) != {"ok"}:
                raise Failed(f"completions were answered with {set(statuses)}")

        steps["lease"] = self._during(lease)
        steps["complete"] = self._during(complete)
        steps["relay"] = self._beyond_polling(rig.step)
        rig.pump()
        return steps

    def _during(self, step):
        before = self._engine.counts.copy()
        step()
        return self._engine.counts - before

    def _beyond_polling(self, step):
        """What a step costs, less what it costs again at once, when it finds nothing to do."""
        return self._during(step) - self._during(step)


def run(bench):
    accounts = max(bench.accounts, 100)
    system, tail = _System(accounts), long_tail(accounts)
    lone = tail._replace(zipf=False, keys="none")
    cases = {"alone": (lone, 1), "lone_items": (lone, 100), "long_tail": (tail, 100)}
    totals, by_step = {}, {}
    for case, (workload, count) in cases.items():
        title = case.replace("_", " ")
        calls = [system.run(system.events(workload, count)) for _ in range(_CALLS)]
        steps = {
            f"{title}: {step}": {
                figure: sum(call[step][figure] for call in calls) / (count * _CALLS)
                for figure in _FIGURES
            }
            for step in calls[0]
        }
        by_step |= steps
        totals[title] = {each: sum(step[each] for step in steps.values()) for each in _FIGURES}
        for figure in ("reads", "writes"):
            bench.result(f"{case}/{figure}", ANY_ENGINE, round(totals[title][figure], 6))
    return {"operations an item": totals, "by step": by_step}
