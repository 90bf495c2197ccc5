"""The counts of ended leases and of executor time, which are written a little behind.

Writing them in each round would double what a small account's item costs. A new owner lacks what
the last one had not written, so they are for reports only.
"""

from itertools import islice

from fairlane.dequeue.scheduler.scopes import Function
from fairlane.dequeue.scheduler.state import State
from fairlane.fdb_layer import layout

_BEHIND_MS = 2_000
_FUNCTIONS, _PACE_MS = 50, 100  # so many are written so often, at most
_MOST_FUNCTIONS = 10_000  # of the last


def next_usage_ms(state: State) -> int | None:
    firsts = (since_ms + _BEHIND_MS for since_ms in state.unbilled.values())
    return next((max(each, state.billed_ms + _PACE_MS) for each in firsts), None)


def write_old_usage(state: State) -> None:
    if 0 <= state.now_ms - state.billed_ms < _PACE_MS:
        return
    state.billed_ms = state.now_ms
    for function, since_ms in list(islice(state.unbilled.items(), _FUNCTIONS)):
        if since_ms + _BEHIND_MS <= state.now_ms:
            write_usage(state, function)


def write_usage(state: State, function: Function) -> None:
    if state.unbilled.pop(function, None) is not None:
        change = layout.counters(function.ended, function.spent_ms)
        function.ended = function.spent_ms = 0
        for node in (function.id, function.account.id):
            state.tx.add(layout.scope_prefix(node) + layout.USAGE, change, 16)


def write_all_usage(state: State) -> None:
    for function in list(islice(state.unbilled, _MOST_FUNCTIONS)):
        write_usage(state, function)
