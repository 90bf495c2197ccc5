"""Each database has its own copy of the defaults, and keeps it through outages and replays."""

from contextlib import suppress

import pytest
from msgspec.structs import replace

from fairlane.processors.default_copies import defaults_of
from fairlane.processors.prepare import prepare
from fairlane.processors.replay.snapshot import take_snapshot
from fairlane.processors.replay.survey import read_outcomes
from tests.support.defaults import by_account, lease_all, set_defaults
from tests.support.moving import THREE_DATABASES, Killed, MovingRig, kill_points, rig_on

EVENT = {"type": "defaults", "function": "f", "concurrency": 2}


def copies(rig, *names):
    return [
        {each.scope: each.configured.values() for each in defaults_of(rig.databases[name])}
        for name in names or rig.databases
    ]


def limited(count):
    return [{(None, "f"): {"concurrency": 2}}] * count


@pytest.mark.parametrize("database", ["free", "max"])
@pytest.mark.parametrize("lane", ["events", "bulk"])
def test_a_plain_client_may_send_defaults_to_any_database(database, lane):
    rig = MovingRig(**THREE_DATABASES)
    rig.send(database, [EVENT | {"concurrency": 9}, EVENT], lane=lane)
    rig.pump()
    assert copies(rig) == limited(3)
    assert rig.operations.accounts().accounts == []
    assert sum(rig.records(name, lane) for name in rig.databases) == 3


@pytest.mark.parametrize("kind", ["lmdb", "fdb"])
def test_defaults_pass_through_a_real_log(kind, request):
    with rig_on(kind, request, real_log=True) as rig:
        set_defaults(rig, function="f", concurrency=2)
        assert copies(rig) == limited(2)
        rig.enqueue("a", count=5, tier="pro")
        take_snapshot(rig.backend, "pro")
        rig.lose("pro")
        rig.replay("pro")
        assert by_account(lease_all(rig)) == {"a": 2}


def test_every_database_gets_them_wherever_a_processor_is_killed():
    for switch in kill_points():
        rig = MovingRig(**THREE_DATABASES)
        rig.publish(EVENT)
        with suppress(Killed), rig.wired(switch):
            rig.pump()
        rig.restart()
        rig.pump()
        assert copies(rig) == limited(3)


def test_they_hold_while_the_metadata_is_down_and_reach_a_database_that_was():
    rig = MovingRig(**THREE_DATABASES)
    rig.enqueue("a", count=5, tier="pro")
    rig.engines["max"].down = True
    set_defaults(rig, function="f", concurrency=2)
    rig.engines["max"].down, rig.engines["free"].down = False, True
    rig.restart()
    rig.pump()
    assert by_account(lease_all(rig)) == {"a": 2}
    assert copies(rig, "pro", "max") == limited(2)


@pytest.mark.parametrize("log", ["events", "outcomes", "snapshot"])
def test_a_replay_restores_them_when_every_database_is_lost(log):
    rig = MovingRig()
    for tier in ("free", "pro"):
        rig.enqueue(tier, count=5, tier=tier)
    rig.publish(EVENT)
    for name in rig.databases:
        rig.apply(name)
    if log != "events":
        rig.pump()
    for name in rig.databases if log == "snapshot" else ():
        cut = rig.trim(name)
        take_snapshot(rig.backend, name)
        cut()
    for name in rig.databases:
        rig.lose(name)
    rig.replay("free")
    assert copies(rig, "free") == limited(1)
    rig.replay("pro")
    assert by_account(lease_all(rig)) == {"free": 2, "pro": 2}


def test_a_change_that_a_lost_metadata_database_never_read_reaches_the_others():
    rig = MovingRig(**THREE_DATABASES)
    rig.enqueue("a", count=5)
    rig.publish(EVENT)
    rig.engines["free"].down = True
    rig.reconfigure(metadata=replace(rig.config.metadata, database="pro"))
    rig.replay("pro", source="free", source_lost=True)
    rig.pump()
    assert copies(rig, "pro", "max") == limited(2)
    assert by_account(lease_all(rig)) == {"a": 2}


def test_init_gives_them_to_a_new_database_and_to_its_log():
    rig = MovingRig(**THREE_DATABASES)
    whole = rig.config
    rig.lose("max")
    rig.reconfigure(
        databases={name: whole.databases[name] for name in ("free", "pro")},
        tiers={name: whole.tiers[name] for name in ("free", "pro")},
    )
    set_defaults(rig, function="f", concurrency=2)
    rig.reconfigure(databases=whole.databases, tiers=whole.tiers)
    prepare(rig.backend)
    rig.enqueue("a", count=5, tier="max")
    assert by_account(lease_all(rig)) == {"a": 2}
    assert read_outcomes(rig.backend, "max").defaults == defaults_of(rig.databases["free"])
