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
    """`fairlane_queue`, to which every Producer and AsyncProducer publishes during the test."""
    with fairlane_queue.capturing():
        yield fairlane_queue
