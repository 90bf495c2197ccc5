"""Faults to plant in the features that only some seeds use."""

from msgspec.structs import replace

from fairlane.dequeue.scheduler import (
    deadlines,
    exclusion,
    leasing,
    purged,
    results,
)
from fairlane.dequeue.scheduler.exclusives import Exclusives
from fairlane.dequeue.scheduler.groups import cancelling
from fairlane.dequeue.scheduler.groups.tally import Tally
from fairlane.dequeue.scheduler.limits import Total
from fairlane.dequeue.scheduler.queues import Queue
from fairlane.dequeue.scheduler.workflows import looking, signals
from fairlane.dequeue.scheduler.workflows.journal import Writer
from fairlane.fdb_layer import intake, landing
from fairlane.fdb_layer.groups import Standing
from fairlane.schemas import exclusion as decisions
from fairlane.schemas.defaults import DefaultsTable
from fairlane.schemas.groups import Ending, Membership
from fairlane.schemas.schedules import ScheduleState


def debounce_forgets_the_newest_once_it_has_ended(monkeypatch):
    monkeypatch.setattr(exclusion, "_read_newest", lambda *_: None)


def debounce_keeps_the_older_item(monkeypatch):
    decide = exclusion.decide

    def backwards(rivals, *others):
        decision = decide(rivals, *others)
        by_id = {each.id: each for each in rivals if not each.running}
        for drop in decision.drops:
            if drop.reason == "debounce" and drop.by in by_id:
                return decisions.Decision(
                    [decisions.Drop(by_id[drop.by], "debounce", drop.rival.id)]
                )
        return decision

    monkeypatch.setattr(exclusion, "decide", backwards)


def a_singleton_is_never_skipped(monkeypatch):
    monkeypatch.setattr(decisions, "_shuts_out", lambda *_: False)


def a_singleton_keeps_its_key_shut_after_its_end(monkeypatch):
    decide = exclusion.decide

    def grudging(rivals, newest, former):
        last = newest.get("skip")
        ghosts = [
            x._replace(id=last.id, new=False)
            for x in rivals
            if last and x.new and x.item.rule == "skip"
        ]
        return decide([*ghosts[:1], *rivals], newest, former)

    monkeypatch.setattr(exclusion, "decide", grudging)


def a_replacement_starts_beside_the_item_that_it_replaces(monkeypatch):
    monkeypatch.setattr(Exclusives, "serial", False)


def start_within_is_never_checked(monkeypatch):
    monkeypatch.setattr(deadlines, "is_late", lambda *_: False)
    monkeypatch.setattr(leasing, "is_late", lambda *_: False)


def the_lowest_priority_goes_first(monkeypatch):
    upcoming = Queue.upcoming

    def lowest_due(queue, now_ms):
        best, due_ms, later_ms = upcoming(queue, now_ms)
        if best is not None and not queue.ordered:
            best = min(x for x, line in queue.lines.items() if line.first_ms() <= now_ms)
        return best, due_ms, later_ms

    monkeypatch.setattr(Queue, "upcoming", lowest_due)


def a_purge_of_an_account_misses_its_functions(monkeypatch):
    monkeypatch.setattr(purged, "_whole_function", lambda function: function.purged)


def an_erase_that_lets_earlier_events_in(monkeypatch):
    monkeypatch.setattr(intake, "_since_erasure", lambda unit, account, events, routing: events)


def then_waits_only_for_members_that_have_arrived(monkeypatch):
    monkeypatch.setattr(Standing, "finished", property(lambda standing: not standing.live))


def repeated_member_counted_again(monkeypatch):
    seat = Tally._seat

    def forgetful(tally, prefix, header, seats, old):
        return seat(tally, prefix, header, seats, dict.fromkeys(old))

    monkeypatch.setattr(Tally, "_seat", forgetful)


def a_skipped_member_waits_for_nothing(monkeypatch):
    counts_as = Membership.counts_as.fget
    skipped = property(lambda place: Ending.SKIPPED if place.awaits else counts_as(place))
    monkeypatch.setattr(Membership, "counts_as", skipped)


def a_redriven_member_stays_dead(monkeypatch):
    counts_as = Membership.counts_as.fget
    dead = property(lambda place: Ending.DEAD if place.turns else counts_as(place))
    monkeypatch.setattr(Membership, "counts_as", dead)


def a_cancel_spares_nothing(monkeypatch):
    monkeypatch.setattr(cancelling, "_needed", lambda *_: set())


def a_received_signal_stays_in_its_mailbox(monkeypatch):
    monkeypatch.setattr(signals, "write_record", lambda *_: None)


def steps_are_not_logged(monkeypatch):
    monkeypatch.setattr(Writer, "log", lambda *_: None)


def a_cancel_spares_children(monkeypatch):
    monkeypatch.setattr(looking, "_cancel_children", lambda *_: 0)


def no_count_under_a_total(monkeypatch):
    uncounted = property(lambda _: 0, lambda *_: None)
    monkeypatch.setattr(Total, "running", uncounted)
    monkeypatch.setattr(Total, "start", lambda *_: None)


def defaults_of_the_wrong_tier(monkeypatch):
    inherited = DefaultsTable.inherited
    monkeypatch.setattr(
        DefaultsTable, "inherited", lambda table, _, *rest: inherited(table, "pro-0", *rest)
    )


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


def an_end_forgets_its_progress(monkeypatch):
    with_values = results._with_values

    def forgetful(history, result):
        return replace(with_values(history, result), progress=history.progress)

    monkeypatch.setattr(results, "_with_values", forgetful)


def a_result_is_not_kept(monkeypatch):
    with_values = results._with_values
    monkeypatch.setattr(results, "_with_values", lambda *x: replace(with_values(*x), result_size=0))


def tags_are_dropped(monkeypatch):
    copy_of = landing.copy_of

    def untagged(*arguments):
        copy = copy_of(*arguments)
        return replace(copy, record=replace(copy.record, tags=()))

    monkeypatch.setattr(landing, "copy_of", untagged)
