"""What a processor remembers of homes, while other accounts move and are erased."""

import pytest

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.homes import SettledHomes, next_version
from tests.support.moving import MovingRig


def remembered(rig, *accounts):
    settled = rig.databases["free"].view(lambda unit: unit.settled_homes())
    return [account for account in accounts if layout.account_id(account) in settled]


@pytest.mark.parametrize("change", [{"type": "move", "to": "pro"}, {"type": "erase"}])
def test_a_change_of_one_home_leaves_the_others_known(change):
    rig = MovingRig()
    for account in ("acme", "globex") * 2:
        rig.enqueue(account)
    assert remembered(rig, "acme", "globex") == ["acme", "globex"]
    rig.publish({"account": "acme", **change})
    rig.finish()
    assert remembered(rig, "acme", "globex") == ["globex"]


@pytest.mark.parametrize(("changes", "kept"), [(1, 99), (31, 69), (32, 0), (90, 0)])
def test_all_is_forgotten_once_a_change_may_have_been_missed(changes, kept):
    accounts, homes = [layout.account_id(str(n)) for n in range(100)], SettledHomes()
    version = next_version(b"", accounts[-1], bytes(8))
    homes.at(version).update(dict.fromkeys(accounts, ("free-0", b"")))
    for account in accounts[:changes]:
        version = next_version(version, account, bytes(8))
    assert list(homes.at(version)) == accounts[100 - kept :]


def test_nothing_is_kept_from_a_version_that_was_not_committed():
    acme, homes = layout.account_id("acme"), SettledHomes()
    first = next_version(b"", bytes(12), bytes(8))
    homes.at(next_version(first, bytes(12), b"rejected"))[acme] = "free-0", b""
    assert homes.at(next_version(first, bytes(12), b"accepted")) == {}
