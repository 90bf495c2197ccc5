"""A round that begins while the last one commits."""

import threading

from fairlane.dequeue import handed_in
from fairlane.dequeue.granting import Granting
from fairlane.dequeue.scheduler import rounds
from fairlane.dequeue.scheduler.items import merge_copies
from fairlane.dequeue.threads import _Rounds
from fairlane.schemas.events import Enqueue
from fairlane.schemas.leases import LeaseRequest, Result
from fairlane.schemas.merging import copy_of
from fairlane.schemas.records import FunctionName
from fairlane.schemas.times import to_datetime
from tests.support.moving import MovingRig


def test_an_item_that_a_result_creates_while_a_processor_does_is_one_item(monkeypatch):
    """As a workflow's step creates a child. Results are settled before the arrivals are read."""
    rig = MovingRig()
    rig.enqueue("acme", "parent")
    leases, fields = rig.lease(), {"account": "acme", "function": "f", "id": "child"}
    settle, finish = handed_in.settle, rounds.finish

    def creating(state, settlements):
        stamp = state.now_ms.to_bytes(6) + bytes(16)
        copy = copy_of(Enqueue(**fields), stamp, state.window_ms)
        merge_copies(state, {FunctionName("acme", "default", "f"): [copy]})
        return settle(state, settlements)

    def overtaken(state, shares):
        monkeypatch.undo()
        rig.publish(fields)
        rig.apply("free")
        finish(state, shares)

    monkeypatch.setattr(handed_in, "settle", creating)
    monkeypatch.setattr(rounds, "finish", overtaken)
    rig.service.report([Result(leases[0].token, "complete")])
    rig.service.owners["free"].step()
    rig.pump()
    assert [each.id for each in rig.drain()] == ["child"]
    assert rig.operations.check().problems == []


def test_a_failed_commit_may_give_up_the_picks_that_the_next_round_is_about_to_take():
    rig = MovingRig()
    rig.enqueue("acme")
    service = rig.service
    ask = service.ask(LeaseRequest(executor="e1", max=1))
    handed = service.crew.handed
    other, failed, following = (
        Granting(service.owners[name].database, service.crew) for name in ("pro", "free", "free")
    )
    other.run(service.owners["pro"].state, lambda: True)
    assert len(handed["free"]) == 1

    def meanwhile():
        failed.answer(committed=False)
        return True

    following.run(service.owners["free"].state, meanwhile)
    assert ask.parts == len(following.grants)


def test_leases_that_are_stored_wait_for_no_work_that_arrives_later():
    rig = MovingRig()
    rig.enqueue("acme", id="first")
    rig.enqueue("globex", id="second", tier="pro")
    service = rig.service
    ask = service.ask(LeaseRequest(executor="e1", max=100))
    service.owners["free"].step()
    rig.publish({"account": "acme", "function": "f", "id": "late"})
    rig.apply("free")
    service.owners["free"].step()
    service.owners["pro"].step()
    assert sorted(each.id for each in ask.answer.result(0)) == ["first", "second"]


def test_a_lease_does_not_start_before_a_request_that_came_during_its_round(monkeypatch):
    rig = MovingRig()
    rig.enqueue("acme")
    asks, catch_up = [], rounds.catch_up

    def slowly(*arguments):
        catch_up(*arguments)
        rig.clock.advance(0.5)
        asks.append(rig.service.ask(LeaseRequest(executor="e1", ttl=10)))

    monkeypatch.setattr(rounds, "catch_up", slowly)
    rig.service.owners["free"].step()
    [lease] = asks[0].answer.result(0)
    assert lease.expires_at == to_datetime(rig.clock.now_ms() + 10_000)


def test_a_thread_that_rests_after_a_failure_swallows_no_call_for_a_round():
    rig = MovingRig()
    rig.enqueue("acme")
    owner = rig.service.owners["free"]
    owner.woken.set()
    _Rounds(rig.service, owner, threading.Event())._refuse(0.01)
    assert owner.woken.is_set()
