"""Trying an account that is set aside again, and applying what has been kept for it."""

from collections.abc import Callable
from typing import Any, cast

from msgspec.structs import replace

from fairlane.dequeue.scheduler.arrivals import apply_arrival
from fairlane.dequeue.scheduler.aside_leases import decode_result, forget_leases, free_lapsed_slots
from fairlane.dequeue.scheduler.evicting import evict_account
from fairlane.dequeue.scheduler.groups.cancelling import find_cancels
from fairlane.dequeue.scheduler.items import store_terms
from fairlane.dequeue.scheduler.loading import find_due_keys
from fairlane.dequeue.scheduler.moves import follow_homes
from fairlane.dequeue.scheduler.recovery import restore
from fairlane.dequeue.scheduler.results import settle
from fairlane.dequeue.scheduler.shares.offers import Shares
from fairlane.dequeue.scheduler.state import State
from fairlane.dequeue.scheduler.tokens import Settlement
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.arrivals import decode_arrival
from fairlane.fdb_layer.aside import RESULT, take_kept, write_fault
from fairlane.fdb_layer.engines.seam import Engine, Transaction
from fairlane.fdb_layer.queues import pointer_prefixes
from fairlane.fdb_layer.rosters import Roster, read_rosters
from fairlane.fdb_layer.round_rows import RoundRows
from fairlane.schemas.errors import FairlaneError

# These say nothing about an account.
NO_FAULTS = (FairlaneError, OSError, MemoryError)

RETRY_MS = 10_000
_KEPT_AT_ONCE = 20
_KEPT_BYTES = 200_000
_TRIED_FUNCTIONS = 200


class _Reader:
    """As much of an engine as `RoundRows` needs."""

    def __init__(self, tx: Transaction) -> None:
        self._tx = tx

    def read(self, work: Callable[[Transaction], Any], timeout: float) -> Any:
        return work(self._tx)


def scratch(state: State, tx: Transaction) -> State:
    """An empty memory whose writes go nowhere, in which a step can be tried."""
    trial = State(state.database, state.config, state.rng)
    trial.defaults = state.defaults
    trial.begin(RoundRows(cast(Engine, _Reader(tx)), 0), state.now_ms)
    return trial


def next_retry_ms(state: State) -> int | None:
    return min((fault.retry_ms for fault in state.aside.values()), default=None)


def resume(state: State, shares: Shares) -> None:
    """One account at a time. It starts nothing until all that was kept has been applied."""
    free_lapsed_slots(state)
    if state.resuming is None and len(state.aside) > 0:
        node, fault = min(state.aside.items(), key=lambda each: each[1].retry_ms)
        if fault.retry_ms > state.now_ms:
            return
        if not _passes_trial(state, node):
            state.aside[node] = replace(fault, retry_ms=state.now_ms + RETRY_MS)
            write_fault(state.tx, node, state.aside[node])
            return
        del state.aside[node]
        forget_leases(state, node)
        if stand_in := state.accounts.get(node):
            state.touched_accounts.pop(stand_in, None)
            evict_account(state, shares, stand_in)
        _load(state, node)
        state.resuming = node
        state.unread = dict.fromkeys(pointer_prefixes(state.tx), b"")
    if (resuming := state.resuming) is not None:
        account, more = state.account(resuming), _apply_kept(state, resuming)
        state.touched_accounts[account] = None
        account.resolve()
        if more:
            account.concurrency = 0
        else:
            state.tx.clear(layout.ASIDE + resuming)
            state.resuming = None


def _passes_trial(state: State, node: bytes) -> bool:
    """A fault that this misses fails a round, and the account is set aside again."""
    trial = scratch(state, state.tx)
    try:
        _load(trial, node)
        _apply_kept(trial, node)
        if not trial.account(node).away:
            names = trial.tx.scan(layout.under(layout.NAMES + node, _TRIED_FUNCTIONS))
            trial.load_functions(key[1:] for key, _ in names)
            find_due_keys(trial, [(function, 1) for function in trial.functions.values()])
    except NO_FAULTS:
        raise
    except Exception:
        return False
    return True


def _load(state: State, node: bytes) -> None:
    tx, account = state.tx, state.account(node)
    rosters = [x for y in (layout.LEASES, layout.PENDING) for x in _rosters(tx, y, node)]
    if account.home and account.home.vacated:  # it has been erased, or a replay has taken it
        tx.clear_range(layout.KEPT + node, layout.end_of(layout.KEPT + node))
        for roster in rosters:
            roster.left = 0
            roster.write(tx)
    else:
        restore(state, rosters)
        find_cancels(state, node)
    follow_homes(state, [node])
    for function in account.functions.values():
        for lease in function.leases.values():  # its renewals and its result may be kept
            lease.terms.expires_ms = max(lease.terms.expires_ms, state.now_ms + lease.terms.ttl_ms)
            store_terms(state, lease)


def _rosters(tx: Transaction, space: bytes, node: bytes) -> list[Roster]:
    return [roster for roster in read_rosters(tx, space, node) if roster.present(node)]


def _apply_kept(state: State, node: bytes) -> bool:
    """Say whether more may be left."""
    size, unsure = 0, state.unsure.all
    for _ in range(_KEPT_AT_ONCE):
        if (kept := take_kept(state.tx, node)) is None:
            return False
        kind, name, value = kept
        if kind == RESULT:
            identity, grant = name[: layout.IDENTITY_BYTES], name[layout.IDENTITY_BYTES : -1]
            settle(state, [Settlement(identity, grant, decode_result(value))])
        else:
            state.unsure.all = True  # a later arrival may have come to its records first
            apply_arrival(state, decode_arrival(value))
            state.unsure.all = unsure
        state.groups.flush(state.timers, state.sweep_index)
        if (size := size + len(value)) > _KEPT_BYTES:
            break
    return True
