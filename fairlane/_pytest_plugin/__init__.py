"""The pytest fixtures. They install outside `fairlane`, so that pytest loads nothing else."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from fairlane.testing import MemoryQueue


@pytest.fixture
def fairlane_queue() -> "MemoryQueue":
    """An empty Fairlane queue in memory, on a manual clock."""
    from fairlane.testing import MemoryQueue

    return MemoryQueue()


@pytest.fixture
def fairlane_capture(fairlane_queue: "MemoryQueue") -> Iterator["MemoryQueue"]:
    """`fairlane_queue`, which every client uses during the test, in place of a real queue."""
    with fairlane_queue.capturing():
        yield fairlane_queue
