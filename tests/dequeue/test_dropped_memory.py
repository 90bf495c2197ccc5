"""The garbage collector does not see an owner's scopes, so none may be left in a cycle."""

import gc
import sys

from tests.support.rig import Rig


def test_memory_that_an_owner_throws_away_is_freed():
    rig = Rig()
    for key in ("a", "b", None):
        rig.enqueue("acme", count=2, key=key)
    assert len(rig.lease(1)) == 1
    [owner] = [x for x in rig.service.owners.values() if x.state and x.state.functions]
    [account] = owner.state.accounts.values()
    owner.forget()
    gc.collect()
    assert sys.getrefcount(account) == 2  # this name, and the argument
