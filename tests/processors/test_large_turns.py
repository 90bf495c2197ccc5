"""How much of a flood of large payloads one turn takes, while quiet accounts are publishing."""

import pytest

from tests.processors.test_floods import EVENTS, PARTITION, events, flood, read_head
from tests.support.moving import MovingRig


@pytest.mark.parametrize(
    ("size", "items"), [(10_000, 10), (50_000, 5), (100_000, 5), (250_000, 2), (500_000, 1)]
)
def test_a_small_turn_takes_several_large_payloads_but_no_more_than_one_largest(size, items):
    rig = MovingRig()
    flood(rig, "noisy", 2 * items + 10, call=1, data="x" * size)
    rig.send("free", events("quiet", [1]))
    processor = read_head(rig)
    before = processor.counts["applied"]
    processor.catch_up(EVENTS, PARTITION)
    assert processor.counts["applied"] - before == items
