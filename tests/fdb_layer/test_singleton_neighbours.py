"""A singleton is decided alike, whatever else comes in the same transaction."""

from tests.support.rig import Rig


def test_a_forced_cancel_of_another_item_lets_no_second_singleton_in():
    rig = Rig()
    rig.enqueue("acme", "other", id="stuck")
    assert len(rig.lease()) == 1
    single = {"account": "acme", "function": "f", "key": "k", "singleton": "skip"}
    rig.publish(
        single | {"id": "first"},
        single | {"id": "second"},
        {"type": "cancel", "account": "acme", "function": "other", "id": "stuck", "force": True},
    )
    assert [lease.id for lease in rig.drain()] == ["first"]
