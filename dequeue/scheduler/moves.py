"""The owner's part in a move, a replay or an erase: following a home, and letting go of an account.

Once an account has left, the owner leases nothing of it, gives up its leases, files all its items
and forgets it. The mover may then take its rows.
"""

from collections.abc import Sequence
from itertools import islice

from fairlane.dequeue.scheduler.evicting import forget_function
from fairlane.dequeue.scheduler.expiry import revoke
from fairlane.dequeue.scheduler.filing import book, file_items
from fairlane.dequeue.scheduler.moved_leases import follow_tier, give_up_lease
from fairlane.dequeue.scheduler.scopes import Account
from fairlane.dequeue.scheduler.settings import follow_defaults
from fairlane.dequeue.scheduler.state import State
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.arrivals import read_applied, read_sequence
from fairlane.fdb_layer.settings import fields_in, scope_span
from fairlane.fdb_layer.shard_totals import ShardTotals, add_to_shard
from fairlane.fdb_layer.waiters import WAITERS_TIMER

_FILED_ITEMS = 500  # of one round
_PAGE_ITEMS, _REST_MS = 100, 30  # of an account that is still served here, and so can wait


def follow_homes(state: State, nodes: Sequence[bytes]) -> None:
    """At the start of a round, for accounts whose homes have changed."""
    before = {node: each.home for node in nodes if (each := state.accounts.get(node))}
    state.load_accounts(nodes)
    for node, rows in zip(nodes, state.tx.scan_many(list(map(scope_span, nodes))), strict=True):
        account, fields = state.accounts[node], fields_in(node, rows)
        account.read_home(fields)
        home, old = account.home, before.get(node)
        if old is None or home is None or (old.at, old.state) != (home.at, home.state):
            follow_defaults(state, account)
        state.touched_accounts[account] = None
        if account.packing:
            state.away[account] = None
        else:
            state.away.pop(account, None)
        if account.away:
            account.unloaded.clear()
            state.ordering.forget(node)
            _clear(state, layout.ACCOUNTS + node + layout.LEASES_AWAITED)
            _clear(state, layout.PURGES + node)  # its new database does the clearing
        else:
            follow_tier(state, account)
            if (old is None or old.departed) and account.known_home.moved_ms:
                state.timers.set(WAITERS_TIMER, state.now_ms, node)
        if home is None:
            continue
        if not home.copies_markers:
            _clear(state, layout.NEW_MARKERS + node)
        if (booked := account.booked) not in (None, "" if home.vacated else account.shard):
            filed, dead = layout.read_counters(fields.get(layout.BACKLOG), 2)
            add_to_shard(state.tx, booked or "", ShardTotals(-filed, -dead))
            book(state, account)
            add_to_shard(state.tx, account.booked or "", ShardTotals(filed, dead))


def hand_back(state: State) -> None:
    """Revoke, give up and file what the accounts that are leaving still have in memory."""
    room = _FILED_ITEMS
    for account in state.away:
        home = account.home
        if home and (home.state == "fenced" or (home.state == "leaving" and home.force)):
            revoke(state, account)
        elif home and home.state == "leaving" and account.running and _has_settled(state, account):
            leases = ((x, y) for x in account.functions.values() for y in x.leases.values())
            for function, lease in list(islice(leases, room)):
                give_up_lease(state, function, lease)
        functions = (each for each in account.functions.values() if each.unfiled)
        unfiled = (x for each in functions for x in each.waiting.values() if not x.filed)
        if not _packs_slowly(state, account):
            entries = list(islice(unfiled, room))
        elif 0 < state.packing_rests_until_ms - state.now_ms <= _REST_MS:
            continue
        else:
            state.packing_rests_until_ms = state.now_ms + _REST_MS
            entries = list(islice(unfiled, min(room, _PAGE_ITEMS)))
        file_items(state, entries)
        room -= len(entries)


def let_go(state: State) -> None:
    """As a round ends."""
    for account in [each for each in state.away if each.away]:
        for function in list(account.functions.values()):
            if not (function.running or function.unfiled):
                forget_function(state, function)
        if not account.functions:
            del state.away[account], state.accounts[account.id]
            state.touched_accounts[account] = None


def is_handing_back(state: State) -> bool:
    """Whether another round would do more of that."""
    return any(
        each.unfiled or (each.running and each.known_home.state == "leaving")
        for each in state.away
        if not _packs_slowly(state, each)
    )


def next_packing_ms(state: State) -> int | None:
    resting = any(_packs_slowly(state, each) for each in state.away)
    return state.packing_rests_until_ms if resting else None


def _packs_slowly(state: State, account: Account) -> bool:
    """Round after round of filing would hold up the work that is going on."""
    return bool(state.grants) and not account.away and account.unfiled > _FILED_ITEMS


def _has_settled(state: State, account: Account) -> bool:
    """Whether the events from before it left are applied. They must meet its items as running."""
    sequence = state.away[account] = state.away[account] or read_sequence(state.tx)
    return read_applied(state.tx) >= sequence


def _clear(state: State, prefix: bytes) -> None:
    state.tx.clear_range(prefix, layout.end_of(prefix))
