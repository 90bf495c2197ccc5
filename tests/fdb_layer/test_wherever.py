"""No rule depends on whether an item is in memory, filed, evicted or read by a new owner."""

from random import Random

import pytest

from tests.dequeue.test_sweeper import BARE, spaces, wait_days
from tests.support.evicting import evict
from tests.support.moving import HOUR, MovingRig
from tests.support.stories import KEYS, tell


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


@pytest.mark.parametrize("stir", [leave, evict])
@pytest.mark.parametrize("seed", [2, 3])
def test_a_story_leaves_no_row_once_it_is_purged_and_swept(seed, stir):
    rig = MovingRig()
    list(tell(rig, seed, stir, steps=30))
    own = {"paused": None, "concurrency": None}
    each = {"key_concurrency": None, "key_throttle": None, "ordered": None}
    for fields in (own | each, *(own | {"key": key} for key in KEYS)):
        rig.command("configure", "acme", function="f", **fields)
    rig.command("purge", "acme")
    for _ in range(2):  # for its last leases to expire
        rig.wait(2 * HOUR)
    wait_days(rig, 4)
    assert spaces(rig) <= BARE
