"""What a key's items come to, whatever the order, batching and repetition of their events."""

import json
from functools import partial
from itertools import cycle, product
from random import Random

import pytest

from fairlane.dequeue.scheduler import deadlines, exclusion
from fairlane.fdb_layer.landing import hand_over, land
from fairlane.ingest.log.seam import pages
from fairlane.schemas import exclusion as decisions
from fairlane.schemas.event_json import parse_event
from fairlane.schemas.messages import Ended, Part, decode_outcomes
from fairlane.schemas.records import Copy
from fairlane.schemas.routes import Topic
from fairlane.schemas.stamps import Stamped
from tests.schemas.test_merge import stamp
from tests.support.moving import MovingRig


def arrivals():
    """Each item's age in ms, oldest first, and batches of their numbers in order of arrival."""
    for rng in map(Random, range(20)):
        ages = sorted(
            (rng.randrange(0, 4_000, 250) for _ in range(rng.randint(2, 6))), reverse=True
        )
        order = [*range(len(ages)), *rng.choices(range(len(ages)), k=rng.randrange(4))]
        rng.shuffle(order)
        size = rng.randint(1, 3)
        yield ages, [order[start : start + size] for start in range(0, len(order), size)]


class Key:
    def __init__(self, ages, **options):
        self.rig = MovingRig()
        self.rig.command("configure", "acme", weight=1)
        self.times = [self.rig.clock.now_ms() - age for age in ages]
        self.options = options

    def apply(self, numbers, replaying=False):
        events = [Stamped(stamp(self.times[n], n), self._event(n)) for n in numbers]
        self.rig.databases["free"].change(partial(land, events=events, replaying=replaying))
        self.rig.pump()

    def explain(self, number):
        return self.rig.operations.explain("acme", "f", str(number))

    def states(self):
        return [self.explain(n).state for n in range(len(self.times))]

    def replayed(self):
        """Another, which has had only this one's outcomes."""
        other, topic, log = Key([], **self.options), Topic("free", "outcomes"), self.rig.log
        other.times = self.times
        parts = [
            Part(each.name, copies=list(map(Copy, each.records)))
            for partition, (first, end) in enumerate(log.bounds(topic))
            for records in pages(log, topic, partition, first, end)
            for record in records
            for each in decode_outcomes(record.value)
            if isinstance(each, Ended)
        ]
        other.rig.databases["free"].change(
            partial(hand_over, rules=[], parts=parts, replaying=True)
        )
        return other

    def _event(self, number):
        fields = {"account": "acme", "function": "f", "id": str(number), "key": "k"}
        return parse_event(json.dumps(fields | self.options).encode())


def test_debounce_leaves_the_newest_with_one_due_time():
    for ages, batches in arrivals():
        key = Key(ages, debounce=5, max_delay=6)
        for batch in batches:
            key.apply(batch)
        assert key.states() == ["skipped"] * (len(ages) - 1) + ["queued"]
        due_ms = round(key.explain(len(ages) - 1).due_at.timestamp() * 1000)
        assert due_ms == min(key.times[-1] + 5_000, key.times[0] + 6_000)


def test_older_data_never_runs_after_newer_and_the_newest_runs():
    rules, outcomes = [{"debounce": 1}, {"singleton": "replace"}], ["complete", "release"]
    for (ages, batches), (options, outcome) in zip(arrivals(), cycle(product(rules, outcomes))):
        key, ran = Key(ages, **options), []
        for batch in batches:
            key.apply(batch)
            key.rig.advance(1)
            leases = key.rig.lease(10)
            key.rig.settle(leases, outcome)
            ran += [int(lease.id) for lease in leases]
        assert ran == sorted(ran) and ran[-1] == len(ages) - 1


def test_skip_leaves_one_and_a_replay_in_any_order_leaves_the_same():
    for ages, batches in arrivals():
        key = Key(ages, singleton="skip")
        key.apply(batches[0])
        replay = key.replayed()
        for batch in batches[1:]:
            key.apply(batch)
        for batch in reversed(batches):
            replay.apply(batch, replaying=True)
        expected = ["queued" if n == min(batches[0]) else "skipped" for n in range(len(ages))]
        assert key.states() == replay.states() == expected


def test_start_within_goes_by_the_events_time_and_not_by_its_arrival():
    for ages, batches in arrivals():
        key = Key(ages, start_within=2)
        for batch in batches:
            key.apply(batch)
        assert key.states() == ["skipped" if age > 2_000 else "queued" for age in ages]


@pytest.mark.parametrize(
    ("test", "module", "name"),
    [
        (test_debounce_leaves_the_newest_with_one_due_time, decisions, "_hastened"),
        (test_older_data_never_runs_after_newer_and_the_newest_runs, exclusion, "_read_newest"),
        (test_skip_leaves_one_and_a_replay_in_any_order_leaves_the_same, exclusion, "_read_others"),
        (test_start_within_goes_by_the_events_time_and_not_by_its_arrival, deadlines, "skip_late"),
    ],
)
def test_a_planted_fault_is_caught(test, module, name, monkeypatch):
    """The fault is a step that does nothing."""
    monkeypatch.setattr(module, name, lambda *_: None)
    with pytest.raises(AssertionError):
        test()
