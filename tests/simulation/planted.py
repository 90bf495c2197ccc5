"""Faults to plant in the product, to show that the simulation would catch them."""

from msgspec.structs import replace

from fairlane.dequeue import handed_in, owner
from fairlane.dequeue.owner import Owner
from fairlane.dequeue.scheduler import (
    arrivals,
    evicting,
    items,
    results,
)
from fairlane.dequeue.scheduler.ordering import Ordering
from fairlane.dequeue.scheduler.scopes import Account
from fairlane.dequeue.scheduler.unsure import Unsure
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.homes import SettledHomes
from fairlane.fdb_layer.moves import source
from fairlane.fdb_layer.moves.homes import KnownHomes
from fairlane.fdb_layer.owners import Deposed, read_owner
from fairlane.processors.floods import Floods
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

    def hasty(floods, *size):
        chunk, end = read_behind(floods, *size)
        floods._line.clear()
        floods._hurried.clear()
        return chunk, replace(end, head=floods.head, behind={})

    monkeypatch.setattr(Floods, "read_behind", hasty)
