"""A round must fit a transaction, and must not cost the owner its term."""

import pytest

from fairlane.dequeue.service import DequeueService
from fairlane.fdb_layer import round_rows
from fairlane.fdb_layer.engines import checked
from fairlane.schemas.leases import LeaseRequest
from tests.support.rig import Rig


def owner_of(rig):
    return next(each for each in rig.service.owners.values() if each.state.accounts)


def test_leasing_items_with_deadlines_and_the_longest_names_fits_a_transaction():
    rig, long = Rig(), "n" * 250
    fields = {
        "account": long,
        "env": long,
        "key": long,
        "data": "x" * 1_950,
        "start_within": 900,
        "priority": 1,
    }
    rig.publish(*(fields | {"function": f"{long}{n}", "id": long} for n in range(2_000)))
    rig.pump()
    rig.file_pending()
    owner, asks = owner_of(rig), [rig.service.ask(LeaseRequest("e", 2_000)) for _ in range(4)]
    while owner.step():
        pass
    assert sum(len(each.leases) for each in asks) == 2_000


def test_a_round_reads_few_large_payloads_however_many_executors_wait():
    rig = Rig()
    rig.enqueue("a", count=40, data="x" * 500_000)
    owner, asks = owner_of(rig), [rig.service.ask(LeaseRequest("e", 1)) for _ in range(40)]
    owner.step()
    assert 0 < sum(len(each.leases) for each in asks) <= 20
    rig.service.scan()
    assert all(each.leases for each in asks)


def test_renewing_very_many_grants_at_once_fits_transactions(monkeypatch):
    rig = Rig()
    rig.enqueue("a", count=1_000)
    leases = [rig.lease()[0] for _ in range(1_000)]
    monkeypatch.setattr(checked, "MAX_TRANSACTION_BYTES", 100_000)
    monkeypatch.setattr(owner_of(rig), "_round_bytes", 7_000)
    monkeypatch.setattr("fairlane.dequeue.owner._ROUND_BYTES", 7_000)
    assert set(rig.settle(leases, "extend")) == {"ok"}


@pytest.fixture
def slow_takeover(monkeypatch):
    """Leases of 60 accounts, and a new owner whose reads take 0.1 s for each key or range."""
    monkeypatch.setattr(round_rows, "_READS", 10)
    rig = Rig()
    rig.publish(*({"account": f"a{n}", "function": "f"} for n in range(60)))
    rig.pump()
    leases, database = rig.lease(60, ttl=5), owner_of(rig).database
    rig.restart()
    standby, read, meanwhile = DequeueService(rig.backend), database.engine.read, []

    def slowly(work, **options):
        before = database.engine.stats.reads
        value = read(work, **options)
        if not meanwhile:
            meanwhile.append(standby)
            rig.clock.advance(0.1 * (database.engine.stats.reads - before))
            if rig.service.owners[database.name].state:
                standby.catch_up(database.name)
            meanwhile.clear()
        return value

    with monkeypatch.context() as patch:
        patch.setattr(database.engine, "read", slowly)
        rig.service.owners[database.name].step()
    return rig, leases, rig.service.owners[database.name]


def test_a_load_that_outlasts_the_term_loses_neither_the_database_nor_a_lease(slow_takeover):
    rig, leases, owner = slow_takeover
    assert owner.leasing
    assert rig.settle(leases, "extend") == ["ok"] * 60


def test_a_request_is_answered_if_its_picks_go_to_an_owner_that_stops_leasing(monkeypatch):
    rig = Rig()
    rig.enqueue("a", tier="pro")
    service = rig.service
    free, pro, ask = service.owners["free"], service.owners["pro"], service.ask(LeaseRequest("e"))
    free.step()
    assert ask.parts == 1
    monkeypatch.setattr(pro, "_may_lease", lambda: False)
    pro.forget()
    pro.step()
    service.asks.close(ask)
    assert ask.answer.result(timeout=0) == []
