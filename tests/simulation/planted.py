"""Faults to plant in the product, to show that the simulation would catch them."""

from msgspec.structs import replace

from fairlane.dequeue import handed_in, owner
from fairlane.dequeue.owner import Owner
from fairlane.dequeue.scheduler import (
    arrivals,
    deadlines,
    evicting,
    exclusion,
    items,
    leasing,
    purged,
    results,
)
from fairlane.dequeue.scheduler.exclusives import Exclusives
from fairlane.dequeue.scheduler.groups import cancelling
from fairlane.dequeue.scheduler.groups.tally import Tally
from fairlane.dequeue.scheduler.limits import Total
from fairlane.dequeue.scheduler.ordering import Ordering
from fairlane.dequeue.scheduler.queues import Queue
from fairlane.dequeue.scheduler.scopes import Account
from fairlane.dequeue.scheduler.unsure import Unsure
from fairlane.dequeue.scheduler.workflows import looking, signals
from fairlane.dequeue.scheduler.workflows.journal import Writer
from fairlane.fdb_layer import intake, layout
from fairlane.fdb_layer.groups import Standing
from fairlane.fdb_layer.homes import SettledHomes
from fairlane.fdb_layer.moves import source
from fairlane.fdb_layer.moves.homes import KnownHomes
from fairlane.fdb_layer.owners import Deposed, read_owner
from fairlane.processors.floods import Floods
from fairlane.schemas import exclusion as decisions
from fairlane.schemas.defaults import DefaultsTable
from fairlane.schemas.groups import Ending, Membership
from fairlane.schemas.messages import pack


def no_dedupe_check(monkeypatch):
    merge = items.merge

    def forgetful(ours, theirs, **options):
        return merge(replace(ours, completed=None) if theirs.item else ours, theirs, **options)

    monkeypatch.setattr(items, "merge", forgetful)


def source_removes_before_the_acknowledgement(monkeypatch):
    send = source._send

    def trusting(unit, transfer, batch):
        transfer.received = bool(transfer.covered)
        return send(unit, transfer, batch)

    monkeypatch.setattr(source, "_send", trusting)


def a_move_leaves_its_leases_behind(monkeypatch):
    monkeypatch.setattr(arrivals, "adopt_leases", lambda *_: None)


def an_ordered_key_waits_for_no_other_route(monkeypatch):
    monkeypatch.setattr(Ordering, "lets_start", lambda *_: True)


def no_wake_up_on_release(monkeypatch):
    free_slots = results.free_slots

    def silent(state, *arguments):
        touched = state.touched_queues, state.touched_functions, state.touched_accounts
        state.touched_queues, state.touched_functions, state.touched_accounts = {}, {}, {}
        free_slots(state, *arguments)
        state.touched_queues, state.touched_functions, state.touched_accounts = touched

    monkeypatch.setattr(results, "free_slots", silent)


def counter_added_twice_after_an_unknown_commit(monkeypatch):
    commit_round = owner.commit_round

    def repeating(tx, database, mine, rows):
        if read_owner(tx) == mine:
            rows.apply(tx)
        commit_round(tx, database, mine, rows)

    monkeypatch.setattr(owner, "commit_round", repeating)


def no_token_check(monkeypatch):
    def for_the_holder(state, settlement):
        function = state.functions.get(settlement.identity[: layout.FUNCTION_BYTES])
        lease = function and function.leases.get(settlement.identity)
        return settlement._replace(grant=lease.grant.id) if lease else settlement

    def credulous(state, settlements):
        return results.settle(state, [for_the_holder(state, each) for each in settlements])

    monkeypatch.setattr(handed_in, "settle", credulous)


def no_limit_on_an_accounts_leases(monkeypatch):
    resolve = Account.resolve

    def unlimited(account):
        resolve(account)
        account.concurrency = None

    monkeypatch.setattr(Account, "resolve", unlimited)


def a_processor_trusts_a_home_that_has_changed(monkeypatch):
    at = SettledHomes.at
    monkeypatch.setattr(SettledHomes, "at", lambda homes, _: at(homes, b""))


def a_commit_with_no_fence(monkeypatch):
    def unfenced(tx, database, mine, rows):
        if (stored := read_owner(tx)) is None:
            raise Deposed(database)
        if stored != mine:
            rows.apply(tx)
        if stored.epoch == mine.epoch:
            tx.set(layout.OWNER, pack(mine))

    monkeypatch.setattr(owner, "commit_round", unfenced)


def an_answer_before_its_commit(monkeypatch):
    give_up = Owner._give_up

    def too_late(self, answers, error):
        if self.state:
            answers.send(leasing=True)
            answers = self._answers()
        give_up(self, answers, error)

    monkeypatch.setattr(Owner, "_give_up", too_late)


def memory_is_kept_after_a_failed_round(monkeypatch):
    give_up = Owner._give_up

    def clinging(self, answers, error):
        with monkeypatch.context() as patch:
            if not isinstance(error, Deposed):
                patch.setattr(self, "_forget", lambda: None)
                self._failed = False
            give_up(self, answers, error)

    monkeypatch.setattr(Owner, "_give_up", clinging)


def the_owner_is_never_unsure_of_a_new_item(monkeypatch):
    monkeypatch.setattr(Unsure, "add", lambda *_: None)
    monkeypatch.setattr(Unsure, "all", property(lambda _: False, lambda *_: None), raising=False)


def a_move_does_not_wait_for_the_owner(monkeypatch):
    monkeypatch.setattr(KnownHomes, "among", lambda _, homes: list(homes))


def a_function_leaves_memory_with_no_way_back(monkeypatch):
    forget_function = evicting.forget_function

    def for_good(state, function):
        function.account.unloaded.pop(function.id, None)
        forget_function(state, function)

    monkeypatch.setattr(evicting, "forget_function", for_good)


def an_account_behind_loses_its_place(monkeypatch):
    read_behind = Floods.read_behind

    def hasty(floods, small):
        chunk, end = read_behind(floods, small)
        floods._line.clear()
        floods._hurried.clear()
        return chunk, replace(end, head=floods.head, behind={})

    monkeypatch.setattr(Floods, "read_behind", hasty)


def debounce_forgets_the_newest_once_it_has_ended(monkeypatch):
    monkeypatch.setattr(exclusion, "_read_newest", lambda *_: None)


def debounce_keeps_the_older_item(monkeypatch):
    decide = exclusion.decide

    def backwards(rivals, newest):
        decision = decide(rivals, newest)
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

    def grudging(rivals, newest):
        last = newest.get("skip")
        ghosts = [
            x._replace(id=last.id, new=False)
            for x in rivals
            if last and x.new and x.item.rule == "skip"
        ]
        return decide([*ghosts[:1], *rivals], newest)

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


# These show only in the seeds that purge and erase.
CLEAN_UP_FAULTS = (
    a_purge_of_an_account_misses_its_functions,
    an_erase_that_lets_earlier_events_in,
)

# These show only in the seeds that use an item's options.
OPTION_FAULTS = (
    debounce_forgets_the_newest_once_it_has_ended,
    debounce_keeps_the_older_item,
    a_singleton_is_never_skipped,
    a_singleton_keeps_its_key_shut_after_its_end,
    a_replacement_starts_beside_the_item_that_it_replaces,
    start_within_is_never_checked,
    the_lowest_priority_goes_first,
)

FAULTS = (
    an_account_behind_loses_its_place,
    no_dedupe_check,
    source_removes_before_the_acknowledgement,
    a_move_leaves_its_leases_behind,
    an_ordered_key_waits_for_no_other_route,
    no_wake_up_on_release,
    counter_added_twice_after_an_unknown_commit,
    no_token_check,
    no_limit_on_an_accounts_leases,
    a_processor_trusts_a_home_that_has_changed,
    a_commit_with_no_fence,
    an_answer_before_its_commit,
    memory_is_kept_after_a_failed_round,
    the_owner_is_never_unsure_of_a_new_item,
    a_move_does_not_wait_for_the_owner,
    a_function_leaves_memory_with_no_way_back,
)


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


GROUP_FAULTS = (
    then_waits_only_for_members_that_have_arrived,
    repeated_member_counted_again,
    a_skipped_member_waits_for_nothing,
    a_redriven_member_stays_dead,
    a_cancel_spares_nothing,
)


def a_received_signal_stays_in_its_mailbox(monkeypatch):
    monkeypatch.setattr(signals, "write_record", lambda *_: None)


def steps_are_not_logged(monkeypatch):
    monkeypatch.setattr(Writer, "log", lambda *_: None)


def a_cancel_spares_children(monkeypatch):
    monkeypatch.setattr(looking, "_cancel_children", lambda *_: 0)


WORKFLOW_FAULTS = (
    a_received_signal_stays_in_its_mailbox,
    steps_are_not_logged,
    a_cancel_spares_children,
)


def no_count_under_a_total(monkeypatch):
    uncounted = property(lambda _: 0, lambda *_: None)
    monkeypatch.setattr(Total, "running", uncounted)
    monkeypatch.setattr(Total, "start", lambda *_: None)


def defaults_of_the_wrong_tier(monkeypatch):
    inherited = DefaultsTable.inherited
    monkeypatch.setattr(
        DefaultsTable, "inherited", lambda table, _, *rest: inherited(table, "pro-0", *rest)
    )


DEFAULT_FAULTS = (no_count_under_a_total, defaults_of_the_wrong_tier)
