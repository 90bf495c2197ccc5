"""What went wrong where features met, as the simulation showed."""

from collections import Counter

import pytest

from tests.support.rig import Rig


@pytest.fixture
def rig():
    return Rig()


@pytest.mark.parametrize("slots", [1, 3])
def test_a_limit_that_leaves_no_slot_idle_costs_an_account_none_of_its_weight(rig, slots):
    for account in ("heavy", "light"):
        rig.enqueue(account, count=60 * slots)
    rig.publish({"type": "configure", "account": "heavy", "weight": 9, "concurrency": slots})
    rig.pump()
    served = Counter()
    for _ in range(60):
        leases = rig.lease(slots)
        served.update(lease.account for lease in leases)
        rig.clock.advance(0.2)
        rig.settle(leases)
    assert served["heavy"] / served.total() == pytest.approx(0.9, abs=0.08)
