"""Faults to plant in the product, to show that the simulation would catch them."""

from msgspec.structs import replace

from fairlane.dequeue import database_client
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.groups import Standing
from fairlane.fdb_layer.groups.tally import Tally
from fairlane.fdb_layer.inbox import leasing, revisions
from fairlane.fdb_layer.moves import source
from fairlane.fdb_layer.queue import claim, deadlines, exclusion, intake, items, purged, queue_claim
from fairlane.fdb_layer.queue.exclusives import Exclusives
from fairlane.fdb_layer.queue.grants import grants_under
from fairlane.fdb_layer.queue.item_queue import Queue
from fairlane.fdb_layer.queue.scope import Scope
from fairlane.fdb_layer.queue.total_limits import TotalLimit
from fairlane.processors.floods import Floods
from fairlane.schemas import exclusion as decisions
from fairlane.schemas.defaults import DefaultsTable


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


def no_wake_up_on_release(monkeypatch):
    def end(queue, count, spent_ms):
        Scope.end(queue, count, spent_ms)
        queue.released = True

    monkeypatch.setattr(Queue, "end", end)


def counter_added_twice_after_an_unknown_commit(monkeypatch):
    recover = claim._recover

    def counting(unit, request):
        visits = recover(unit, request)
        for visit in visits:
            unit.function(visit.function).start(1)
        return visits

    monkeypatch.setattr(claim, "_recover", counting)


def no_token_check(monkeypatch):
    settle = database_client.settle

    def for_the_holder(unit, settlement):
        grants = grants_under(unit, settlement.reference[: layout.FUNCTION_BYTES])
        holders = (reference for reference, grant in grants if settlement.item in grant.leases)
        return settlement._replace(reference=next(holders, settlement.reference))

    def credulous(unit, settlements):
        return settle(unit, [for_the_holder(unit, settlement) for settlement in settlements])

    monkeypatch.setattr(database_client, "settle", credulous)


def no_limit_on_leases_from_the_inbox(monkeypatch):
    monkeypatch.setattr(leasing, "_room", lambda *_: 100)


def no_new_revision_after_a_change(monkeypatch):
    monkeypatch.setattr(revisions, "revise", lambda *_: None)


def an_account_behind_loses_its_place(monkeypatch):
    read_behind = Floods.read_behind

    def hasty(floods, cursors, small):
        chunk, end = read_behind(floods, cursors, small)
        return chunk, replace(end, behind={})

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
    monkeypatch.setattr(queue_claim, "is_late", lambda *_: False)


def the_lowest_priority_goes_first(monkeypatch):
    highest_due = queue_claim.highest_due

    def lowest_due(tx, functions):
        functions = list(functions)
        found = highest_due(tx, functions)
        for each in functions:
            due = [x for x, key in each.heads().items() if each.due_of(key) <= each.now_ms]
            if due and each.id in found:
                found[each.id] = min(due)
        return found

    monkeypatch.setattr(queue_claim, "highest_due", lowest_due)


def a_purge_of_an_account_misses_its_functions(monkeypatch):
    monkeypatch.setattr(purged, "_whole_function", lambda unit, function: function.purged)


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
    no_wake_up_on_release,
    counter_added_twice_after_an_unknown_commit,
    no_token_check,
    no_limit_on_leases_from_the_inbox,
    no_new_revision_after_a_change,
)


def then_waits_only_for_members_that_have_arrived(monkeypatch):
    monkeypatch.setattr(Standing, "finished", property(lambda standing: not standing.live))


def repeated_member_counted_again(monkeypatch):
    seat = Tally._seat

    def forgetful(tally, prefix, header, seats, old):
        return seat(tally, prefix, header, seats, dict.fromkeys(old))

    monkeypatch.setattr(Tally, "_seat", forgetful)


GROUP_FAULTS = (then_waits_only_for_members_that_have_arrived, repeated_member_counted_again)


def no_count_under_a_total(monkeypatch):
    monkeypatch.setattr(TotalLimit, "flush", lambda _: None)
    monkeypatch.setattr(TotalLimit, "take", lambda *_: b"")


def defaults_of_the_wrong_tier(monkeypatch):
    inherited = DefaultsTable.inherited
    monkeypatch.setattr(
        DefaultsTable, "inherited", lambda table, _, *rest: inherited(table, "pro-0", *rest)
    )


DEFAULT_FAULTS = (no_count_under_a_total, defaults_of_the_wrong_tier)
