"""The targets table: what each row asks for, and its Markdown."""

import operator
from typing import NamedTuple

from benchmarks.report import number

_COMPARISONS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}
_BACKENDS = {"fairlane": "Kafka and FoundationDB", "fairlane-embedded": "embedded"}

# The key of figures that are the same on every engine.
ANY_ENGINE = "any engine"


class Target(NamedTuple):
    name: str
    comparison: str
    bound: float
    embedded_bound: float | None = None
    queues: tuple[str, ...] = tuple(_BACKENDS)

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


def _operations(what, bound, case):
    return Target(f"{what} for {case}", "at most", bound, queues=(ANY_ENGINE,))


TARGETS = {
    "batches/bulk": Target("long tail, 100 to a call, to Fairlane's bulk rate", "at least", 0.5),
    "batches/pgqueuer": Target("long tail, 100 to a call, to PgQueuer", "at least", 1, 1.5),
    "singles/pgqueuer": Target("long tail, 16 callers of one, to PgQueuer", "at least", 1, 1.5),
    "bulk/peer": Target("bulk to the fastest peer", "at least", 1.2, 2),
    "keys": Target("a key on every item, to none", "at least", 0.6),
    "new-accounts": Target("first items of 20,000 new accounts, to later ones", "at least", 0.5),
    "alone/reads": _operations("reads", 4, "a lone item, alone in its transactions"),
    "alone/writes": _operations("writes", 8, "a lone item, alone in its transactions"),
    "lone_items/reads": _operations("reads", 4, "a lone item, among 100 of other accounts"),
    "lone_items/writes": _operations("writes", 8, "a lone item, among 100 of other accounts"),
    "long_tail/reads": _operations("reads", 4, "an item of a long-tail call of 100"),
    "long_tail/writes": _operations("writes", 8, "an item of a long-tail call of 100"),
    "latency": Target("idle median wait to PgQueuer's", "at most", 3),
    "lease-rate": Target("lease rate with 200,000 accounts due, to 20,000", "at least", 0.8),
    "memory": Target("bytes of memory for each further account", "under", 1000),
    "idle": Target("% of a core for the busiest idle service, with 2 million stored", "under", 1),
}


def judged(key, queue, result):
    target = TARGETS[key]
    met = _COMPARISONS[target.comparison](result, target.bound_for(queue))
    return Row(target.name, queue, target.asks(queue), result, met)


def whole_table(rows):
    """Every target in order, measured or not. Of two results for one, the later counts."""
    blanks = [
        Row(target.name, queue, target.asks(queue))
        for target in TARGETS.values()
        for queue in target.queues
    ]
    return list({row[:2]: row for row in [*blanks, *rows]}.values())


def markdown(rows):
    yield "| | on | target | result | |"
    yield "|---|---|---|---|---|"
    for name, queue, asks, result, met in rows:
        verdict = {True: "met", False: "**missed**", None: "not measured"}[met]
        shown = "" if result is None else number(result)
        yield f"| {name} | {_BACKENDS.get(queue, queue)} | {asks} | {shown} | {verdict} |"
