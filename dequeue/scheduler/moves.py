"""The owner's part in a move, a replay or an erase: following a home, and letting go of an account.

Once an account has left, the owner leases nothing of it, files all its items, and keeps in memory
only the functions that still have one running. The mover may then take any other function's rows.
"""

from collections.abc import Sequence
from itertools import islice

from fairlane.dequeue.scheduler.evicting import forget_function
from fairlane.dequeue.scheduler.expiry import revoke
from fairlane.dequeue.scheduler.filing import book, file_items
from fairlane.dequeue.scheduler.settings import follow_defaults
from fairlane.dequeue.scheduler.state import State
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.settings import fields_in, scope_span
from fairlane.fdb_layer.shard_totals import ShardTotals, add_to_shard

_FILED_ITEMS = 500  # of one round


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
        if account.away:
            state.away[account] = None
            account.unloaded.clear()
            _clear(state, layout.PURGES + node)  # its new database does the clearing
        else:
            state.away.pop(account, None)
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
    """Revoke and file what the accounts that have left still have in memory."""
    room = _FILED_ITEMS
    for account in state.away:
        home = account.home
        if home and (home.state == "fenced" or (home.state == "leaving" and home.force)):
            revoke(state, account)
        functions = (each for each in account.functions.values() if each.unfiled)
        unfiled = (x for each in functions for x in each.waiting.values() if not x.filed)
        entries = list(islice(unfiled, room))
        file_items(state, entries)
        room -= len(entries)


def let_go(state: State) -> None:
    """As a round ends."""
    for account in list(state.away):
        for function in list(account.functions.values()):
            if not (function.running or function.unfiled):
                forget_function(state, function)
        if not account.functions:
            del state.away[account], state.accounts[account.id]
            state.touched_accounts[account] = None


def _clear(state: State, prefix: bytes) -> None:
    state.tx.clear_range(prefix, layout.end_of(prefix))
