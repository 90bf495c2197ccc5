"""The seeds that CI runs."""

import ast
import os
import subprocess
import sys
from collections import Counter
from itertools import combinations
from pathlib import Path

import pytest

from tests.simulation.features import CHANCES, features_of
from tests.simulation.run import Run

SEEDS = range(40)
_MOST_SEEDS = 300  # if those miss a path

PATHS = {
    *(f"home {state}" for state in ("preparing", "rehoming", "leaving", "incoming", "fenced")),
    *(f"crash of {kind}" for kind in ("producer", "processor", "service", "replay")),
    *(f"complete {status}" for status in ("ok", "lost", "retry")),
    *("home catching_up", "return", "forwarded", "held", "dead letter", "swept", "outage"),
    *("freeze", "redelivery", "log append", "stale cache", "dead cache", "isolation", "shares"),
    *("wipe", "wipe of the metadata", "wipe of both", "takeover", "takeover of the lost", "trim"),
    *("workflow", "parked", "journal in pages"),
    *("queue full", "full account", "moved lease"),
    *("resumed replay", "replay from a snapshot", "replay of some accounts", "erasure"),
    *("account behind", "filed", "owner replaced", "usurped owner", "rolling restart", "stand-in"),
    *("repeated group", "half a group", "tick", "home replaying", "progress", "result"),
    *(f"skipped by {option}" for option in ("debounce", "singleton", "start_within")),
}


def test_the_promises_hold_on_every_path():
    reached = Counter()
    for seed in range(_MOST_SEEDS):
        if seed not in SEEDS and reached.keys() >= PATHS:
            break
        run = Run(seed)
        try:
            run.play()
        except Exception as error:
            error.add_note(f"seed {seed}; again: python -m tests.simulation --seed {seed}")
            raise
        reached += run.world.reached
    assert PATHS - reached.keys() == set()


def test_any_features_may_meet():
    assert len({frozenset(features_of(seed)) for seed in range(50_000)}) == 2 ** len(CHANCES)
    for pair in combinations(CHANCES, 2):
        assert any(features_of(seed).issuperset(pair) for seed in SEEDS), pair


def test_a_seed_gives_the_same_run_whatever_the_hash_seed():
    first, second = (
        subprocess.run(
            [sys.executable, "-m", "tests.simulation", "--seed", "3"],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
            capture_output=True,
            check=True,
        ).stdout
        for hash_seed in ("1", "2")
    )
    assert first == second
    assert b"leased" in first


@pytest.mark.parametrize(
    "name",
    [
        "history.py",
        "group_promises.py",
        "promises.py",
        "options.py",
        "timed_promises.py",
        "value_promises.py",
        "workflow_promises.py",
    ],
)
def test_the_model_shares_no_code_with_the_product(name):
    tree = ast.parse((Path(__file__).parent / name).read_text(encoding="utf-8"))
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    modules = {getattr(node, "module", None) or node.names[0].name for node in imports}
    assert modules - sys.stdlib_module_names <= {"tests.simulation", "tests.simulation.history"}
