"""What the share tree charges for a lease that has ended."""

import pytest

from tests.support.rig import Rig


@pytest.mark.parametrize(
    ("fields", "used_ms"), [({"held": 0.04}, 40), ({}, 100), ({"held": 9}, 100)]
)
def test_a_lease_is_charged_the_time_that_it_was_held_and_no_more_than_it_lasted(fields, used_ms):
    rig = Rig()
    rig.enqueue("acme", count=6)
    leases = rig.lease(5)
    rig.clock.advance(0.1)
    for lease in leases:
        assert rig.settle([lease], **fields) == ["ok"]
    rig.advance(0.5)
    (pool,) = rig.service.shares.pools.by_filter.values()
    (account,) = pool.root.children.values()
    assert (account.running, account.used) == (0, 5 * used_ms)
