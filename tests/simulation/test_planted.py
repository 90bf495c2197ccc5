"""The evidence that the seeds are worth running: they catch faults that are planted."""

from inspect import getmembers, isfunction

import pytest

from tests.simulation import planted, planted_features
from tests.simulation.history import Broken
from tests.simulation.run import Run

# By the features that it needs, each fault and the seed from which to search. Any change to the
# product may alter what a seed does, so a stale hint costs time but fails nothing.
HINTS = {
    "": {
        "no_dedupe_check": 1,
        "source_removes_before_the_acknowledgement": 23,
        "a_move_leaves_its_leases_behind": 3,
        "an_ordered_key_waits_for_no_other_route": 8,
        "no_wake_up_on_release": 1,
        "counter_added_twice_after_an_unknown_commit": 1,
        "no_token_check": 5,
        "no_limit_on_an_accounts_leases": 1,
        "a_processor_trusts_a_home_that_has_changed": 0,
        "a_commit_with_no_fence": 1,
        "an_answer_before_its_commit": 1,
        "memory_is_kept_after_a_failed_round": 12,
        "the_owner_is_never_unsure_of_a_new_item": 4,
        "a_move_does_not_wait_for_the_owner": 0,
        "a_function_leaves_memory_with_no_way_back": 0,
        "an_account_behind_loses_its_place": 0,
    },
    "options": {
        "debounce_forgets_the_newest_once_it_has_ended": 2,
        "debounce_keeps_the_older_item": 0,
        "a_singleton_is_never_skipped": 2,
        "a_singleton_keeps_its_key_shut_after_its_end": 2,
        "a_replacement_starts_beside_the_item_that_it_replaces": 4,
        "start_within_is_never_checked": 1,
        "the_lowest_priority_goes_first": 10,
    },
    "purges": {
        "a_purge_of_an_account_misses_its_functions": 1,
    },
    "erases": {
        "an_erase_that_lets_earlier_events_in": 0,
    },
    "groups": {
        "then_waits_only_for_members_that_have_arrived": 14,
        "repeated_member_counted_again": 0,
        "a_skipped_member_waits_for_nothing": 8,
        "a_redriven_member_stays_dead": 3,
        "a_cancel_spares_nothing": 3,
    },
    "workflows": {
        "a_received_signal_stays_in_its_mailbox": 2,
        "steps_are_not_logged": 12,
        "a_cancel_spares_children": 7,
    },
    "defaults": {
        "no_count_under_a_total": 0,
        "defaults_of_the_wrong_tier": 2,
    },
    "timed": {
        "setting_a_schedule_again_restarts_it": 0,
        "a_replay_forgets_the_ticks_that_were_waiting": 3,
        "a_replaced_schedule_keeps_its_old_rule": 0,
        "a_snooze_pauses_nothing": 1,
    },
    "values": {
        "an_end_forgets_its_progress": 1,
        "a_result_is_not_kept": 1,
        "tags_are_dropped": 0,
    },
}
PLANTS = {
    name: plant
    for module in (planted, planted_features)
    for name, plant in getmembers(module, isfunction)
    if plant.__module__ == module.__name__
}
_MOST_SEEDS = 1_000


def catches(seed, features):
    try:
        Run(seed, features.split()).play()
    except Exception as error:  # a fault may crash one seed, and must break a promise in another
        return isinstance(error, Broken)
    return False


def test_each_fault_has_a_hint():
    assert {name for hints in HINTS.values() for name in hints} == PLANTS.keys()


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("features", "name"), [(x, name) for x in HINTS for name in HINTS[x]])
def test_a_planted_fault_is_caught(features, name):
    hint = HINTS[features][name]
    for seed in range(hint, hint + _MOST_SEEDS):
        with pytest.MonkeyPatch.context() as patch:
            PLANTS[name](patch)
            caught = catches(seed, features)
        if caught and not catches(seed, features):  # or else the fault is not what it caught
            print(f"the hint for {name} can be {seed}")
            return
    pytest.fail(f"no seed from {hint} to {seed} has caught it")
