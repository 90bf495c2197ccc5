"""A forced cancel ends its item's lease at once, and the holder is told to give the run up."""

import pytest

from fairlane.schemas.leases import Result
from tests.support.moving import MovingRig


def cancel(rig, id="a", **fields):
    rig.command("cancel", "acme", function="f", id=id, **fields)


def renewal(rig, lease):
    (status,) = rig.service.settle([Result(lease.token, "extend")])
    return status.status, bool(status.cancelled)


def state(rig, id="a"):
    return rig.operations.explain("acme", "f", id).state


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"concurrency": 1}, {}),
        ({"function": "f", "concurrency": 1}, {}),
        ({"function": "f", "key_concurrency": 1}, {"key": "k"}),
        ({"function": "f", "ordered": True}, {"key": "k"}),
        ({"weight": 1}, {"key": "k", "singleton": "replace"}),
    ],
)
def test_it_frees_the_limits_and_the_key_that_a_plain_cancel_leaves_taken(
    engine, settings, options
):
    rig = MovingRig({"free": engine})
    rig.command("configure", "acme", **settings)
    rig.enqueue("acme", id="a", **options)
    (lease,) = rig.lease(ttl=600)
    rig.enqueue("acme", id="b", **options)
    cancel(rig)
    assert (renewal(rig, lease), rig.lease()) == (("ok", True), [])
    cancel(rig, force=True)
    assert [each.id for each in rig.drain()] == ["b"]
    rig.restart()
    assert renewal(rig, lease) == ("lost", True)
    assert rig.settle([lease]) == ["lost"]
    assert state(rig) == ("skipped" if "singleton" in options else "cancelled")
    assert rig.operations.check().problems == []


def test_an_item_that_does_not_run_is_cancelled_as_usual_and_a_completed_one_stays_so():
    rig = MovingRig()
    rig.enqueue("acme", id="done")
    rig.drain()
    rig.enqueue("acme", id="a")
    for id in ("a", "done", "early"):
        cancel(rig, id, force=True)
    rig.enqueue("acme", id="early")
    assert (rig.drain(), state(rig), state(rig, "done")) == ([], "cancelled", "completed")


def test_it_spares_a_later_item_of_the_same_id():
    rig = MovingRig(dedupe_window=10)
    cancel(rig, force=True)
    rig.wait(11)
    rig.enqueue("acme", id="a")
    (lease,) = rig.lease(ttl=600)
    cancel(rig)
    assert renewal(rig, lease) == ("ok", True)


def test_it_holds_through_a_move_and_a_replay():
    rig = MovingRig()
    rig.enqueue("acme", id="a")
    (lease,) = rig.lease(ttl=600)
    cancel(rig, force=True)
    rig.move("pro")
    rig.finish()
    assert renewal(rig, lease) == ("lost", True)
    rig.lose("pro")
    rig.replay("pro")
    assert (rig.drain(), state(rig)) == ([], "cancelled")


@pytest.mark.parametrize("sent_to", ["free", "pro"])
def test_it_reaches_a_lease_from_before_a_move(sent_to):
    rig = MovingRig()
    rig.command("configure", "acme", function="f", concurrency=1)
    rig.enqueue("acme", id="a")
    (lease,) = rig.lease(ttl=600)
    rig.enqueue("acme", id="b")
    rig.move("pro")
    event = {"type": "cancel", "account": "acme", "function": "f", "id": "a", "force": True}
    rig.send(sent_to, event, "acme")
    for _ in range(5):
        rig.wait(1)
    assert renewal(rig, lease) == ("lost", True)
    assert ([each.id for each in rig.drain()], state(rig)) == (["b"], "cancelled")
