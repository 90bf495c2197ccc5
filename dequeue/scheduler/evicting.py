"""Letting go of keys, functions and accounts, so that memory follows the work that is near."""

from itertools import islice
from typing import TypeVar

from fairlane.dequeue.scheduler.filing import point_to_function, point_to_key
from fairlane.dequeue.scheduler.keys import delist
from fairlane.dequeue.scheduler.loading import load_oldest
from fairlane.dequeue.scheduler.queues import Queue
from fairlane.dequeue.scheduler.scopes import Function
from fairlane.dequeue.scheduler.state import State, key_position
from fairlane.dequeue.scheduler.usage import write_usage
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.queues import key_pointer
from fairlane.schemas.events import LAST_MS

MOST_KEYS = 5_000  # of one function; further ones take turns
_MOST_FUNCTIONS = 50_000
_IDLE_MS = 300_000
_CROWDED_IDLE_MS = 1_000  # when there are too many
_LAP_MS = 60_000
_MOST_LOOKS = 400  # of one round
_MOST_NEW_KEYS = 3_000  # as many as a round's arrivals can bring


def tidy(state: State) -> None:
    """Look at some of what is in memory, in turn."""
    _thin_out_keys(state)
    count = max(len(state.functions), len(state.accounts))
    crowded = len(state.functions) > _MOST_FUNCTIONS
    looks = _MOST_LOOKS if crowded else count * (state.now_ms - state.tidied_ms) // _LAP_MS
    if looks <= 0:
        state.tidied_ms = min(state.tidied_ms, state.now_ms)
        return
    state.tidied_ms, looks = state.now_ms, min(looks, _MOST_LOOKS)
    before_ms = state.now_ms - (_CROWDED_IDLE_MS if crowded else _IDLE_MS)
    keys_left = _MOST_LOOKS  # letting go of a key may move its pointer
    for function in _in_turn(state.functions, looks):
        keys = len(function.queues) - (function.id in function.queues) if function.filed else 0
        idle = function.seen_ms < before_ms and not function.account.away
        if idle and not (function.running or function.unfiled) and (keys_left > 0 or not keys):
            keys_left -= keys
            evict_function(state, function)
    for account in _in_turn(state.accounts, looks):
        needed = account.functions or account.unloaded or account.blocked or account.away
        if account.seen_ms < before_ms and not needed and account not in state.touched_accounts:
            del state.accounts[account.id]


def _thin_out_keys(state: State) -> None:
    """Of functions that have too many. It keeps up with a round, however many that has added."""
    looks = _MOST_LOOKS + min(state.new_queues, _MOST_NEW_KEYS)
    while state.crowded and looks > 0:
        del state.crowded[function := next(iter(state.crowded))]
        queues = _in_turn(function.queues, min(looks, len(function.queues) - MOST_KEYS))
        looks -= len(queues)
        if sum(evict_queue(state, queue) for queue in queues) and len(function.queues) > MOST_KEYS:
            state.crowded[function] = None


def evict_queue(state: State, queue: Queue) -> bool:
    """Unless it has an item that runs or is not filed. Its pointers then say when it is wanted."""
    function = queue.function
    entries = [entry for line in queue.lines.values() for entry in line.entries]
    if queue.running or not queue.keyed or not all(entry.filed for entry in entries):
        return False
    if queue.blocked and function.info.copying:
        return False
    if queue.ordered and not queue.blocked:
        load_oldest(state, [queue])
        entries = [entry for line in queue.lines.values() for entry in line.entries]
    oldest = queue.oldest() if queue.ordered else None
    start_ms = (
        LAST_MS if queue.blocked else max(queue.next_start_ms(), oldest.due_ms if oldest else 0)
    )
    for priority, line in queue.lines.items():
        due_ms = max(line.first_ms(), state.now_ms)  # to the back of the line of keys
        if start_ms > due_ms and not function.info.key_rules:
            function.update(state.tx, key_rules=function.key_rules)
        if queue.pointers.get(priority) != (time_ms := max(due_ms, start_ms)):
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
    """Unless it has work that its pointer could not stand for."""
    if function.running or function.unfiled or function in state.reviews:
        return
    if function.filed:
        keys = [queue for queue in function.queues.values() if queue.keyed]
        if sum(evict_queue(state, queue) for queue in keys[:_MOST_LOOKS]) < len(keys):
            return
        own = function.queues.get(function.id)
        times = [line.first_ms() for line in own.lines.values()] if own else []
        time_ms = min(
            [*times, *(layout.time_at(x, 0) for x in function.unread.values())], default=0
        )
        if time_ms <= state.now_ms and function.room(state.now_ms):
            function.account.unloaded[function.id] = function.info.name, time_ms
        elif time_ms <= state.now_ms or function.info.key_rules:
            return  # only memory can tell when its limits let it go on
        else:
            point_to_function(state, function, time_ms)
            prefix = layout.shard_prefix(function.account.shard)
            position = layout.time(time_ms) + function.id
            state.unread[prefix] = min(position, state.unread.get(prefix, position))
    forget_function(state, function)


def forget_function(state: State, function: Function) -> None:
    """Its rows must say all that memory does, or be about to go."""
    write_usage(state, function)
    account = function.account
    del state.functions[function.id], account.functions[function.id]
    account.seen_ms = max(account.seen_ms, function.seen_ms)
    for queue in function.queues.values():
        state.touched_queues.pop(queue, None)
    state.touched_functions.pop(function, None)
    state.reviews.pop(function, None)
    state.crowded.pop(function, None)
    state.unoffered.append((account, function.id))
    function.queues.clear()  # they refer to it, and the collector seldom runs
    function.ready, function.by_share, function.by_age, function.newcomers = {}, [], [], []


T = TypeVar("T")


def _in_turn(scopes: dict[bytes, T], count: int) -> list[T]:
    """The first so many, which go to the back."""
    nodes = list(islice(scopes, max(0, count)))
    scopes |= {node: scopes.pop(node) for node in nodes}
    return [scopes[node] for node in nodes]
