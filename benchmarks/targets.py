"""The targets table: what each row asks for, and its Markdown."""

import operator
from typing import NamedTuple

from benchmarks.report import number

_COMPARISONS = {"at least": operator.ge, "at most": operator.le}
_BACKENDS = {"fairlane": "Kafka and FoundationDB", "fairlane-embedded": "embedded"}


class Target(NamedTuple):
    name: str
    comparison: str
    bound: float
    embedded_bound: float | None = None

    def bound_for(self, queue):
        return (queue == "fairlane-embedded" and self.embedded_bound) or self.bound

    def asks(self, queue):
        return f"{self.comparison} {self.bound_for(queue):,g}"


class Row(NamedTuple):
    name: str
    queue: str
    asks: str
    result: float | None = None
    met: bool | None = None
    size: float = 1  # what the counts and waits in its name were multiplied by


def _to_plain(case):
    return Target(f"long tail {case}, to the plain one", "at least", 0.75)


TARGETS = {
    "batches": Target("long tail, 100 to a call, to River", "at least", 0.55, 1),
    "singles": Target("long tail, 16 callers of one, to River", "at least", 0.7, 2),
    "bulk": Target("bulk, to River", "at least", 0.7, 1.5),
    "priorities": _to_plain("with a priority on each item"),
    "key-limits": _to_plain("with key limits"),
    "defaults": _to_plain("with defaults and a total"),
    "delays": _to_plain("with a delay"),
    "waited": _to_plain("as 20,000 accounts' items that have waited a minute"),
    "outage": Target("seconds to clear 45 s of backlog at half load", "at most", 60),
    "schedules": Target("seconds to start 100,000 schedules due in one second", "at most", 15),
    "ordered": Target("no-op items a second of one `ordered` key", "at least", 150),
    "move-pause": Target("seconds between a function's starts as 100,000 items move", "at most", 1),
    "move-quiet": Target("quiet accounts' p99 during that move, to the idle one", "at most", 3),
    "group-memory": Target("producer's memory for a group of 50,000, to 5,000", "at most", 1.5),
    "latency": Target("idle median wait, to PgQueuer's", "at most", 3, 2),
    "search": Target("ms for the slowest page of a search of 10 million items", "at most", 200),
    "search-cost": Target("% of the plain long tail's rate for search and usage", "at most", 5),
    "pages": Target("a page of accounts, of items or by id at ten times the data", "at most", 2),
    "memory": Target("owner's memory with 10 million items waiting, to 1 million", "at most", 1.2),
    "five-steps": Target("runs of five no-op steps, to the plain long tail", "at least", 0.25),
    "late-step": Target("the time of step 5,000 of a run, to step 5", "at most", 1.5),
    "map": Target("`map` over 50,000 children, to the plain long tail", "at least", 0.5),
    "sleeping": Target("MB more in the owner for a million sleeping runs", "at most", 100),
    "cold-start": Target(
        "seconds from a cold start to a lease, with a million functions waiting", "at most", 5
    ),
}


def judged(key, queue, result, size):
    target = TARGETS[key]
    met = _COMPARISONS[target.comparison](result, target.bound_for(queue))
    return Row(target.name, queue, target.asks(queue), result, met, size)


def whole_table(rows):
    """Every target in order, measured or not. Of two results for one, the later counts."""
    blanks = [
        Row(target.name, queue, target.asks(queue))
        for target in TARGETS.values()
        for queue in _BACKENDS
    ]
    return list({row[:2]: row for row in [*blanks, *rows]}.values())


def markdown(rows):
    yield "| | on | target | result | |"
    yield "|---|---|---|---|---|"
    for name, queue, asks, result, met, size in rows:
        verdict = {True: "met", False: "**missed**", None: "not measured"}[met]
        verdict += "" if size == 1 else f", but scaled by {size:g}"
        shown = "" if result is None else number(result)
        yield f"| {name} | {_BACKENDS.get(queue, queue)} | {asks} | {shown} | {verdict} |"
