"""The seeds that have schedules and timed pauses, and a planted fault for each mechanism."""

from collections import Counter

import pytest
from msgspec.structs import replace

from fairlane.dequeue.scheduler import results
from fairlane.schemas.schedules import ScheduleState
from tests.simulation.history import Broken
from tests.simulation.run import Run

SEEDS = range(100, 112)  # see `World.is_timed`


def setting_a_schedule_again_restarts_it(monkeypatch):
    merge = ScheduleState.merge

    def restarting(ours, theirs):
        state = merge(ours, theirs)
        return replace(state, since=state.stamp)

    monkeypatch.setattr(ScheduleState, "merge", restarting)


def a_replay_forgets_the_ticks_that_were_waiting(monkeypatch):
    replayed = ScheduleState.as_replayed
    monkeypatch.setattr(ScheduleState, "as_replayed", lambda x, name, _: replayed(x, name, []))


def a_replaced_schedule_keeps_its_old_rule(monkeypatch):
    merge = ScheduleState.merge

    def keeping(ours, theirs):
        state = merge(ours, theirs)
        return replace(state, rule=state.rule and (ours.rule or state.rule))

    monkeypatch.setattr(ScheduleState, "merge", keeping)


def a_snooze_pauses_nothing(monkeypatch):
    monkeypatch.setattr(results, "pause_for_handler", lambda *_: None)


def test_each_tick_is_one_item_and_each_pause_holds():
    reached = Counter()
    for seed in SEEDS:
        run = Run(seed)
        try:
            run.play()
        except Exception as error:
            error.add_note(f"seed {seed}; again: python -m tests.simulation --seed {seed}")
            raise
        reached += run.world.reached
    assert {"tick", "home incoming", "home replaying", "crash of service"} <= reached.keys()


@pytest.mark.parametrize(
    "plant",
    [
        setting_a_schedule_again_restarts_it,
        a_replay_forgets_the_ticks_that_were_waiting,
        a_replaced_schedule_keeps_its_old_rule,
        a_snooze_pauses_nothing,
    ],
)
def test_a_planted_fault_is_caught(plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(Broken):
        for seed in SEEDS:
            Run(seed).play()
