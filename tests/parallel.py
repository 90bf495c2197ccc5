"""How a run is spread over pytest-xdist's workers."""

import os
import re
from pathlib import Path

import pytest

from tests.support.deployment import FULL

# These start first, so that no worker is left with one of them when the others have finished.
LONGEST = [
    "tests/system/test_bad_handlers.py",
    "tests/simulation/test_planted.py",
    "tests/simulation/test_simulation.py",
    "tests/processors/test_runners.py",
    "tests/format1/",
    "tests/dequeue/test_shares.py",
    "tests/system/",
    "tests/fairlane/dashboard/",
    "tests/project/",
    "tests/fdb_layer/test_total_limits.py",
    "tests/ingest/",
    "tests/executor/",
    "tests/processors/",
    "tests/fdb_layer/",
    "tests/format2/",
    "tests/simulation/",
]

# A plain `make test` leaves these out, so as to stay quick. `.ci/run` goes on to them.
SLOW = re.compile(
    r"tests/(fairlane/dashboard/|project/test_benchmarks|system/test_live_.*\[embedded)"
    r"|.*::test_a_planted_fault_is_caught"
)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """More workers than cores, since many tests wait. None where tests measure or print."""
    one_file = len(config.args) == 1 and not Path(config.args[0]).is_dir()
    if FULL or one_file or config.option.capture == "no":
        return 0
    return min(2 * os.cpu_count() + 1, 8)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    def rank(item):
        ranks = (n for n, prefix in enumerate(LONGEST) if item.nodeid.startswith(prefix))
        return next(ranks, len(LONGEST))

    items.sort(key=rank)
    for item in items:
        if SLOW.match(item.nodeid) and not FULL:
            item.add_marker("slow")


@pytest.hookimpl(wrapper=True)
def pytest_report_to_serializable():
    """A lone surrogate in a test's output or error would end the worker that sends it."""
    return _escaped((yield))


def _escaped(value):
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {key: _escaped(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_escaped, value))
    return value
