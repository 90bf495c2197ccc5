"""No rule depends on whether an item is in memory, filed, evicted or read by a new owner."""

from random import Random

import pytest

from tests.support.evicting import evict
from tests.support.moving import MovingRig
from tests.support.stories import tell


def change_owner(rig):
    rig.restart()
    rig.pump()


def leave(rig):
    pass


@pytest.mark.parametrize("seed", [1, 4, 5, 11])
def test_a_story_is_the_same_wherever_its_items_wait(seed):
    rng, rig = Random(seed), MovingRig()
    ways = [leave, MovingRig.file_pending, evict, change_owner]
    stirred = list(tell(rig, seed, lambda rig: rng.choice(ways)(rig)))
    assert stirred == list(tell(MovingRig(), seed, leave))
    assert rig.operations.check().problems == []
