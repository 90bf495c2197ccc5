"""Letting go of keys, functions and accounts, so that memory follows the work that is near.

The size of memory is counted in units of about a kilobyte: one for a queue, and two for a function
or a filed item. Whatever adds to it takes from `State.headroom`. When that has run out the size is
counted again, and the rounds that follow let go of the `excess`, the least recently used first.
"""

from collections.abc import Collection
from itertools import islice
from operator import attrgetter
from typing import TypeVar

from fairlane.dequeue.scheduler.filing import is_far_off, point_to_function, point_to_key, trim
from fairlane.dequeue.scheduler.finding import stand_in
from fairlane.dequeue.scheduler.keys import delist
from fairlane.dequeue.scheduler.loading import load_oldest
from fairlane.dequeue.scheduler.queues import Queue
from fairlane.dequeue.scheduler.scopes import Account, Function
from fairlane.dequeue.scheduler.shares.offers import Shares
from fairlane.dequeue.scheduler.state import State, key_position
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.queues import key_pointer
from fairlane.schemas.events import LAST_MS

MOST_KEYS = 5_000  # of one function; further ones take turns
_MOST_SIZE = 350_000
_SLACK = 16  # the size may pass that by this part of it before it is counted again
_MOST_ACCOUNTS = 100_000
_KEPT_KEYS = 32  # of a function that is in use, however short memory is
_IDLE_MS = 300_000
_CROWDED_IDLE_MS = 1_000  # when memory is short
_DOZING_MS = 2_000  # when all of a function's work is far off
_LAP_MS = 60_000
_MOST_LOOKS = 400  # of one round
_MOST_NEW_KEYS = 3_000  # as many as a round's arrivals can bring

_QUEUES, _WAITING, _SEEN = attrgetter("queues"), attrgetter("waiting"), attrgetter("seen_ms")


def tidy(state: State, shares: Shares) -> None:
    """Look at some of what is in memory, in turn."""
    _drop_far_off(state)
    _drop_dozing(state)
    _thin_out_keys(state)
    _shed_excess(state)
    count = max(len(state.functions), len(state.accounts))
    looks = min(_MOST_LOOKS, count * (state.now_ms - state.tidied_ms) // _LAP_MS)
    state.tidied_ms = state.now_ms if looks > 0 else min(state.tidied_ms, state.now_ms)
    before_ms = state.now_ms - _IDLE_MS
    keys_left = _MOST_LOOKS  # letting go of a key may move its pointer
    for function in _in_turn(state.functions, looks):
        keys = len(function.queues) - (function.id in function.queues) if function.filed else 0
        idle = function.seen_ms < before_ms and not function.account.away
        if idle and not (function.running or function.unfiled) and (keys_left > 0 or not keys):
            keys_left -= keys
            evict_function(state, function)
    if len(state.accounts) > _MOST_ACCOUNTS:
        looks, before_ms = _MOST_LOOKS, state.now_ms - _CROWDED_IDLE_MS
    for account in _in_turn(state.accounts, looks):
        if account.seen_ms < before_ms:
            evict_account(state, shares, account)


def size_of(functions: Collection[Function]) -> int:
    """With their items that are not filed."""
    items = sum(map(len, map(_WAITING, functions)))
    return 2 * (len(functions) + items) + sum(map(len, map(_QUEUES, functions)))


def is_overfull(state: State) -> bool:
    """Whether rounds have added to memory faster than they could let go."""
    return state.excess > _MOST_SIZE // _SLACK


def _drop_far_off(state: State) -> None:
    """Such as workflows that sleep. Their pointers say when they are wanted."""
    for queue in state.far_off:
        if queue.function.queues.get(queue.id) is not queue or not is_far_off(state, queue):
            continue
        state.dozing.pop(queue.function.id, None)
        state.dozing[queue.function.id] = state.now_ms
        if not (evict_queue(state, queue) or queue.ordered):
            for line in queue.lines.values():
                line.depth = 0
                trim(queue, line, 0)


def _drop_dozing(state: State) -> None:
    """A function costs kilobytes, and sleeping runs may be spread over very many."""
    before_ms, looks = state.now_ms - _DOZING_MS, _MOST_LOOKS
    while looks > 0 and next(iter(state.dozing.values()), LAST_MS) <= before_ms:
        del state.dozing[node := next(iter(state.dozing))]
        function = state.functions.get(node)
        looks -= 1 + (len(function.queues) if function else 0)
        idle = function and function.seen_ms <= before_ms and not function.account.away
        if function and idle and all(is_far_off(state, x) for x in function.queues.values()):
            evict_function(state, function)


def _shed_excess(state: State) -> None:
    state.headroom -= state.new_queues
    if state.headroom < 0:
        size = size_of(state.functions.values()) - 2 * state.unfiled
        state.excess = size - _MOST_SIZE
        state.headroom = max(_MOST_SIZE - size, _MOST_SIZE // _SLACK)
    # The more there is, the more each round does, so that it keeps up with what rounds add.
    keys_left = _MOST_LOOKS + min(state.excess // 4, _MOST_NEW_KEYS)
    while state.excess > 0 and keys_left > 0 and state.functions:
        sample = sorted(_in_turn(state.functions, _MOST_LOOKS // 4), key=_SEEN)
        before_ms = min(sample[len(sample) // 2].seen_ms, state.now_ms - _CROWDED_IDLE_MS)
        for function in sample:
            size, keys = size_of([function]), len(function.queues)
            if keys_left > 0 and not function.account.away:
                idle = function.seen_ms <= before_ms
                count = min(keys_left, keys if idle else max(0, keys - _KEPT_KEYS) // 2)
                _shrink(state, function, count, idle)
                keys_left -= count + 1
            kept = size_of([function]) if function.id in state.functions else 0
            state.excess -= max(1, size - kept)  # so that it ends even if nothing can go
        if len(sample) < _MOST_LOOKS // 4:
            return


def _shrink(state: State, function: Function, queues: int, idle: bool) -> None:
    if idle and queues == len(function.queues):
        evict_function(state, function)
    for queue in _in_turn(function.queues, queues):
        if not evict_queue(state, queue, keep_place=True):
            for line in queue.lines.values():
                line.depth = 0
                trim(queue, line)
            state.touched_queues[queue] = None


def evict_account(state: State, shares: Shares, account: Account) -> None:
    """Unless it has work in memory, or on offer."""
    if account.functions or account.unloaded or account.away or account in state.touched_accounts:
        return
    del state.accounts[account.id]
    if account.blocked:
        with shares.lock:
            shares.block(state.database, account.id, False)


def _thin_out_keys(state: State) -> None:
    """Of functions that have too many. It keeps up with a round, however many that has added."""
    looks = _MOST_LOOKS + min(state.new_queues, _MOST_NEW_KEYS)
    while state.crowded and looks > 0:
        del state.crowded[function := next(iter(state.crowded))]
        queues = _in_turn(function.queues, min(looks, len(function.queues) - MOST_KEYS))
        looks -= len(queues)
        if sum(evict_queue(state, queue) for queue in queues) and len(function.queues) > MOST_KEYS:
            state.crowded[function] = None


def evict_queue(state: State, queue: Queue, keep_place: bool = False) -> bool:
    """Unless it has an item that runs or is not filed. Its pointers then say when it is wanted.

    It goes to the back of the line of keys; with `keep_place`, only if it has had a turn.
    """
    function = queue.function
    entries = [entry for line in queue.lines.values() for entry in line.entries]
    if queue.running or not queue.keyed or not all(entry.filed for entry in entries):
        return False
    if (queue.blocked and function.info.copying) or state.ordering.holds(queue):
        return False
    if queue.ordered and not queue.blocked:
        load_oldest(state, [queue])
        entries = [entry for line in queue.lines.values() for entry in line.entries]
    oldest = queue.oldest() if queue.ordered else None
    start_ms = (
        LAST_MS if queue.blocked else max(queue.next_start_ms(), oldest.due_ms if oldest else 0)
    )
    for priority, line in queue.lines.items():
        due_ms = max(line.first_ms(), state.now_ms)
        if start_ms > due_ms and not function.info.key_rules:
            function.update(state.tx, key_rules=function.key_rules)
        time_ms, old_ms = max(due_ms, start_ms), queue.pointers.get(priority)
        if keep_place and old_ms and not queue.share.seen_ms and time_ms == state.now_ms:
            time_ms = min(time_ms, old_ms)
        if time_ms != old_ms:
            point_to_key(state, queue, priority, time_ms)
        position = key_position(key_pointer(queue.id, priority, time_ms))
        function.unread[priority] = min(position, function.unread.get(priority, position))
    for entry in entries:
        del function.waiting[entry.identity]
    delist(queue)
    del function.queues[queue.id]
    state.touched_queues.pop(queue, None)
    state.touched_functions[function] = None
    return True


def evict_function(state: State, function: Function) -> None:
    """Unless it has work that its rows do not show."""
    if function.running or function.unfiled or function in state.reviews:
        return
    if function.filed:
        keys = [queue for queue in function.queues.values() if queue.keyed]
        if sum(evict_queue(state, x, keep_place=True) for x in keys[:_MOST_LOOKS]) < len(keys):
            return
        own = function.queues.get(function.id)
        times = [line.first_ms() for line in own.lines.values()] if own else []
        time_ms = min(
            [*times, *(layout.time_at(x, 0) for x in function.unread.values())], default=0
        )
        # A pointer that had been put off would not hear that a default has lifted a limit.
        if time_ms <= state.now_ms or function.info.key_rules:
            unloaded = stand_in(state, function.account, function.id, function.info.name, time_ms)
            unloaded.filed, unloaded.key_rules = function.filed, function.info.key_rules
            unloaded.stored, unloaded.bucket = function.stored, function.bucket
        else:
            point_to_function(state, function, time_ms)
            prefix = layout.shard_prefix(function.account.shard)
            position = layout.time(time_ms) + function.id
            state.unread[prefix] = min(position, state.unread.get(prefix, position))
    forget_function(state, function)


def forget_function(state: State, function: Function) -> None:
    """Its rows must say all that memory does, or be about to go."""
    account = function.account
    del state.functions[function.id], account.functions[function.id]
    account.seen_ms = max(account.seen_ms, function.seen_ms)
    for queue in function.queues.values():
        state.touched_queues.pop(queue, None)
    state.touched_functions.pop(function, None)
    state.reviews.pop(function, None)
    state.crowded.pop(function, None)
    state.unoffered.append((account, function.id))
    function.dismantle()


T = TypeVar("T")


def _in_turn(scopes: dict[bytes, T], count: int) -> list[T]:
    """The first so many, which go to the back."""
    nodes = list(islice(scopes, max(0, count)))
    scopes |= {node: scopes.pop(node) for node in nodes}
    return [scopes[node] for node in nodes]
