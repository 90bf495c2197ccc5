"""The seeds that CI runs, and the evidence that they are worth running."""

import ast
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.simulation.history import Broken
from tests.simulation.planted import (
    CLEAN_UP_FAULTS,
    DEFAULT_FAULTS,
    FAULTS,
    GROUP_FAULTS,
    OPTION_FAULTS,
    WORKFLOW_FAULTS,
)
from tests.simulation.run import Run

SEEDS = range(40)
OPTION_SEEDS = range(50, 62)  # see `World.uses_options`
GROUP_SEEDS = range(62, 70)  # see `World.uses_groups`
DEFAULT_SEEDS = range(30, 40)  # see `World.has_defaults`
CLEAN_UP_SEEDS = range(42, 50)  # see `World.purges`
WORKFLOW_SEEDS = range(708, 712)  # see `World.uses_workflows`

# Where to begin for a fault that few seeds show. A change to the product may move it.
FIRST_SEEDS = {
    "source_removes_before_the_acknowledgement": 40,
    "the_owner_is_never_unsure_of_a_new_item": 187,
}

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
    *("repeated group", "half a group"),
    *(f"skipped by {option}" for option in ("debounce", "singleton", "start_within")),
}


def test_the_promises_hold_on_every_path():
    reached = Counter()
    for seed in (*SEEDS, *CLEAN_UP_SEEDS, *OPTION_SEEDS, *GROUP_SEEDS, *WORKFLOW_SEEDS):
        run = Run(seed)
        try:
            run.play()
        except Exception as error:
            error.add_note(f"seed {seed}; again: python -m tests.simulation --seed {seed}")
            raise
        reached += run.world.reached
    assert PATHS - reached.keys() == set()


@pytest.mark.parametrize(
    "plant",
    [*FAULTS, *OPTION_FAULTS, *CLEAN_UP_FAULTS, *GROUP_FAULTS, *DEFAULT_FAULTS, *WORKFLOW_FAULTS],
)
def test_a_planted_fault_is_caught(plant, monkeypatch):
    plant(monkeypatch)
    first = FIRST_SEEDS.get(plant.__name__, 0)
    seeds = CLEAN_UP_SEEDS if plant in CLEAN_UP_FAULTS else range(first, first + 400)
    seeds = (x for x in range(1_000) if 62 <= x % 100 < 85) if plant in GROUP_FAULTS else seeds
    seeds = DEFAULT_SEEDS if plant in DEFAULT_FAULTS else seeds
    seeds = range(708, 740) if plant in WORKFLOW_FAULTS else seeds
    with pytest.raises(Broken):
        for seed in OPTION_SEEDS if plant in OPTION_FAULTS else seeds:
            try:
                Run(seed).play()
            except Broken:
                raise
            except Exception:  # a fault may crash one seed, and must break another
                continue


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
        "workflow_promises.py",
    ],
)
def test_the_model_shares_no_code_with_the_product(name):
    tree = ast.parse((Path(__file__).parent / name).read_text(encoding="utf-8"))
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    modules = {getattr(node, "module", None) or node.names[0].name for node in imports}
    assert modules - sys.stdlib_module_names <= {"tests.simulation", "tests.simulation.history"}
