"""The counts of ended leases and of executor time, which are written a little behind.

Writing them in each round would double what a small account's item costs. A new owner lacks what
the last one had not written, so they are for reports only.
"""

from itertools import islice

from fairlane.dequeue.scheduler.scopes import Function
from fairlane.dequeue.scheduler.state import State
from fairlane.fdb_layer import layout

_BEHIND_MS = 2_000
_FUNCTIONS = 20  # of one round
_MOST_FUNCTIONS = 10_000  # of the last


def next_usage_ms(state: State) -> int | None:
    return next((since_ms + _BEHIND_MS for since_ms in state.unbilled.values()), None)


def write_old_usage(state: State) -> None:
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
