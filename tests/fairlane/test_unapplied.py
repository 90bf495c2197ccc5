"""Reports and waits while events wait for a database's owner, or while it has none."""

from contextlib import ExitStack

import pytest

from fairlane import NotFound, Unavailable
from fairlane._capture import MemoryAdmin
from fairlane._cli.inspection import _show_system
from fairlane._operations import Operations
from fairlane._operations.ends import watch_item
from fairlane.dequeue.maintenance.history import take_sample
from fairlane.schemas.records import FunctionName
from tests.support.rig import Rig

ITEM = {"account": "acme", "function": "f", "id": "a"}


@pytest.fixture
def rig():
    rig = Rig()
    rig.pump()
    return rig


@pytest.fixture
def operations(rig):
    return Operations(rig.backend, with_executors=True)


def free(operations):
    return next(each for each in operations.status().databases if each.name == "free")


def test_an_event_is_lag_until_the_owner_has_applied_it(rig, operations):
    rig.publish(ITEM)
    rig.apply("free")
    rig.clock.advance(2)
    found = free(operations)
    assert (found.queued, found.owned, found.lag_seconds["events"]) == (0, True, 2)
    assert found.lag["events"] > 0
    take_sample(rig.backend, rig.databases["free"])
    assert operations.history().points[-1].lag == found.lag["events"]
    with pytest.raises(NotFound, match="not yet been applied"):
        operations.explain("acme", "f", "a")
    rig.pump()
    found = free(operations)
    assert (found.queued, found.lag["events"], found.lag_seconds["events"]) == (1, 0, 0)


@pytest.mark.parametrize("end", ["stopped", "killed"])
def test_status_and_explain_say_that_there_is_no_owner(rig, operations, end, capsys):
    rig.enqueue("acme", id="later", delay=600)
    if end == "stopped":
        rig.service.owners["free"].release()
    else:
        rig.clock.advance(60)
    rig.publish(ITEM | {"function": "new", "key": "k"})
    rig.apply("free")
    words = "No dequeue service owns database `free`"
    _show_system(operations.status())
    assert words in capsys.readouterr().err
    for function, id, reason in [("new", "a", "no_owner"), ("f", "later", "not_due")]:
        told = operations.explain("acme", function, id)
        assert (told.state, told.reason) == ("queued", reason) and words in told.message
    rig.pump()
    assert free(operations).owned
    assert operations.explain("acme", "new", "a").reason == "no_executor"


def test_a_wait_for_an_item_hears_of_its_cancel_with_no_owner(rig):
    rig.enqueue("acme", id="a")
    rig.service.owners["free"].release()
    name, heard = FunctionName("acme", "default", "f"), []
    with ExitStack() as watches:
        assert not watch_item(rig.backend, name, "a", lambda: heard.append(1), watches)
        rig.publish(ITEM | {"type": "cancel"})
        rig.apply("free")
        assert heard
        assert watch_item(rig.backend, name, "a", lambda: None, watches)


def test_a_wait_for_a_move_lasts_until_its_items_show(rig, operations, monkeypatch):
    rig.enqueue("acme", count=3)
    catch_up, admin = rig.service.catch_up, MemoryAdmin(rig, rig.pump)
    monkeypatch.setattr(rig.service, "catch_up", lambda name: name == "free" and catch_up(name))
    with pytest.raises(Unavailable, match="the owner of `pro`"):
        admin.move("acme", "pro", wait=True, timeout=0)
    monkeypatch.undo()
    admin.move("acme", "pro", wait=True, timeout=0)
    assert operations.account("acme").queued == 3


def test_reports_read_few_of_many_pending_items(rig, operations):
    rig.publish(*({"account": f"a{n % 4}", "function": "f", "id": str(n)} for n in range(8_000)))
    rig.pump()
    rig.advance(1)
    stats = rig.engines["free"].stats
    before = stats.reads + stats.rows
    assert (free(operations).queued, free(operations).oldest_wait) == (8_000, 1)
    assert [(x.queued, x.oldest_wait) for x in operations.accounts().accounts] == [(2_000, 1)] * 4
    assert [each.id for each in operations.queue("a0", "f", limit=2).waiting] == ["0", "4"]
    assert stats.reads + stats.rows - before < 1_000
