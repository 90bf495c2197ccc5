"""How outcomes are spread over the partitions of their topic."""

from collections import defaultdict

import pytest

from fairlane.ingest.log.partitioning import partition_of
from fairlane.processors import outcomes
from fairlane.processors.outcomes import main_partition, outcome_entry, publish_outbox
from fairlane.processors.replay.survey import survey
from fairlane.schemas.errors import Unavailable
from fairlane.schemas.messages import Checkpoint, Ended, Homed, decode_outcomes
from fairlane.schemas.routes import Topic
from tests.dequeue.test_sweeper import sweep
from tests.support.moving import HOUR, MovingRig

TOPIC = Topic("free", "outcomes")
ACCOUNTS = [f"a{number}" for number in range(12)]
MAIN = main_partition("free", 2)


@pytest.fixture
def rig():
    return MovingRig()


def messages(rig, partition):
    records = rig.log.read(TOPIC, partition, 0, 1 << 30)
    return [message for record in records for message in decode_outcomes(record.value)]


def finish_unpublished(rig):
    rig.publish(*({"account": account, "function": "f", "id": "x"} for account in ACCOUNTS))
    rig.apply("free")
    rig.settle(rig.lease(len(ACCOUNTS)))


def test_each_account_keeps_to_one_partition_and_all_are_used(rig):
    finish_unpublished(rig)
    rig.pump()
    partitions = defaultdict(set)
    for partition in range(2):
        for each in messages(rig, partition):
            if isinstance(each, Ended | Homed):
                account = each.name.account if isinstance(each, Ended) else each.home.account
                partitions[account].add(partition)
    assert partitions.keys() == set(ACCOUNTS)
    assert {frozenset(own) for own in partitions.values()} == {frozenset([0]), frozenset([1])}


def test_no_checkpoint_is_written_while_another_partition_fails(rig):
    append = rig.log.append

    def main_only(entries):
        append([each for each in entries if partition_of(each.key, 2) == MAIN])
        if any(partition_of(each.key, 2) != MAIN for each in entries):
            raise Unavailable("a broker is down")

    finish_unpublished(rig)
    rig.log.append = main_only
    with pytest.raises(Unavailable):
        publish_outbox(rig.log, rig.databases["free"])
    assert messages(rig, MAIN)
    assert not any(isinstance(each, Checkpoint) for each in messages(rig, MAIN))


def test_a_survey_that_sees_a_checkpoint_sees_the_homes_before_it(rig):
    bounds = rig.log.bounds

    def one_by_one(topic):
        del rig.log.bounds
        found = bounds(topic)
        publish_outbox(rig.log, rig.databases["free"])
        found[MAIN] = bounds(topic)[MAIN]
        return found

    finish_unpublished(rig)
    rig.log.bounds = one_by_one
    found = survey(rig.backend, "free", lambda *_: None)
    assert found.progress
    assert found.homes.keys() == set(ACCOUNTS)


def test_a_backlog_of_one_account_is_cut_into_records_in_order(rig, monkeypatch):
    monkeypatch.setattr(outcomes, "PART_BYTES", 500)
    rig.enqueue("acme", count=30, id="i")
    leases = rig.lease(30)
    for lease in leases:
        rig.clock.advance(0.01)
        rig.settle([lease])
    rig.pump()
    ended = [each for n in range(2) for each in messages(rig, n) if isinstance(each, Ended)]
    assert [each.records[0].id for each in ended] == [lease.id for lease in leases]
    assert max(len(each.value) for n in range(2) for each in rig.log.read(TOPIC, n, 0)) <= 500


@pytest.mark.parametrize("database", ["free", "max"])  # their main partitions differ
def test_outcomes_of_format_1_are_replayed_before_later_ones(monkeypatch, database):
    rig = MovingRig(
        databases={database: {"path": "x"}}, tiers={"free": {"database": database, "shards": 1}}
    )

    def run_each(outcome, **fields):
        rig.publish(*({"account": account, "function": "f", "id": "x"} for account in ACCOUNTS))
        rig.pump()
        rig.settle(rig.lease(len(ACCOUNTS)), "fail", delay=0)
        rig.clock.advance(1)
        rig.settle(rig.lease(len(ACCOUNTS)), outcome, **fields)
        rig.pump()

    with monkeypatch.context() as patch:
        patch.setattr(
            outcomes, "_entries", lambda name, rows: [outcome_entry(name, row) for _, row in rows]
        )
        run_each("complete")
    rig.advance(48 * HOUR)
    sweep(rig, database)
    run_each("fail", fatal=True)
    rig.lose(database)
    rig.replay(database)
    assert [rig.operations.explain(each, "f", "x").state for each in ACCOUNTS] == ["dead"] * 12
