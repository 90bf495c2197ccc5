"""The chaos run's workflows: their load, and promise 12 as their executors saw it."""

import json
from collections import defaultdict
from itertools import count

FUNCTIONS = ["flow", "flow-child"]

_RUN_SECONDS = 0.5
_SIGNALS = ["first", "second"]


class Workflows:
    def __init__(self, load, accounts):
        self.runs = []  # each as (account, function, id)
        self._load, self._accounts = load, accounts

    def settings(self):
        for account in self._accounts:
            for function in FUNCTIONS:
                own = {"account": account, "function": function}
                yield own | {"type": "configure", "max_expiries": 1000}

    def run(self, rng, stop):
        """Each is published until that is acknowledged, or it would wait for its signals."""
        for number in count():
            if stop.wait(_RUN_SECONDS):
                return
            run = {"account": rng.choice(self._accounts), "function": "flow", "id": f"run-{number}"}
            signal = run | {"type": "signal", "name": "go"}
            events = [run | {"data": rng.choice((0, 0, 9_000))}]
            events += [signal | {"data": each, "signal_id": each} for each in _SIGNALS * 2]
            for event in rng.sample(events, len(events)):
                while not self._load.publish([event], audited=False):
                    pass
            self.runs.append(tuple(run.values()))


def read_steps(folder):
    """What happened to each step: `ran` or `saw`, the time, the lease's token and the value."""
    steps = defaultdict(list)
    for path in sorted(folder.glob("*.steps")):
        for line in path.read_text().split("\n")[:-1]:
            id, name, *rest = json.loads(line)
            steps[id, name].append(rest)
    return steps


def audit_workflows(runs, steps, leases, result_of):
    """`result_of` gives a run's result, or else its state."""
    granted_at = {lease.token: lease.granted_at for lease in leases}
    for step, notes in steps.items():
        seen = [(at, value) for what, at, _, value in notes if what == "saw"]
        if len({json.dumps(value) for _, value in seen}) > 1:
            yield f"the step {step} has had more than one value: {seen}"
        stored_at = min((at for at, _ in seen), default=float("inf"))
        if any(what == "ran" and granted_at[token] > stored_at for what, _, token, _ in notes):
            yield f"the step {step} ran again after it was stored: {notes}"
    for run in runs:
        if (result := result_of(run)) != {"signals": _SIGNALS, "children": [0, 1, 4]}:
            yield f"the run {run} did not get each signal and each child's result once: {result}"
