"""A marker has the tags of the item whose end it shows, in whatever order its events come."""

from functools import reduce
from itertools import permutations

import pytest

from fairlane.schemas.merging import merge
from fairlane.schemas.records import Mark, Record
from tests.schemas.test_merge import WINDOW_MS, event


@pytest.mark.parametrize("own", [(), ("first",)])
@pytest.mark.parametrize("late", [False, True], ids=["within its window", "after it"])
def test_a_cancel_that_closes_a_later_enqueue_of_a_completed_id(own, late):
    views = [
        Record("x", completed=Mark(WINDOW_MS, 0), tags=own),
        event(WINDOW_MS + 10, tags=["second"]).record,
        event(WINDOW_MS + (20 if late else -20), type="cancel").record,
    ]
    (marker,) = {reduce(merge, order) for order in permutations(views)}
    expected = ("cancelled", ("second",)) if late else ("completed", own)
    assert (marker.ending, marker.tags) == expected
