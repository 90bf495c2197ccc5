"""Works out what could start now, and when that next changes, for the share tree to choose from.

Any rule that changes a queue, a function or an account only marks it as touched.
Invariant: after `update`, whatever could start is offered, or has a wake-up for when it can.
"""

from heapq import heappop, heappush

from fairlane.dequeue.scheduler.evicting import MOST_KEYS
from fairlane.dequeue.scheduler.filing import point_to_key
from fairlane.dequeue.scheduler.keys import delist, enlist, oldest_queue
from fairlane.dequeue.scheduler.limits import Scope
from fairlane.dequeue.scheduler.loading import load_oldest
from fairlane.dequeue.scheduler.queues import Queue
from fairlane.dequeue.scheduler.scopes import Account, Function, shared
from fairlane.dequeue.scheduler.shares.offers import Shares
from fairlane.dequeue.scheduler.shares.pool import place_of
from fairlane.dequeue.scheduler.shares.totals import TotalState
from fairlane.dequeue.scheduler.state import State
from fairlane.fdb_layer import layout
from fairlane.schemas.events import LAST_MS
from fairlane.schemas.records import FunctionName

# During a review, some pointers follow the old limits and some the new.
_UNKNOWN_RULES = b"?"
_SPARE_WAKES = 1_000
_MOST_OFFERS = 10_000  # of unloaded functions at once, or a round could outlast the owner's term


def update(state: State, shares: Shares) -> None:
    update_queues(state)
    now_ms, database = state.now_ms, state.database
    functions, state.touched_functions = state.touched_functions, {}
    accounts, state.touched_accounts = state.touched_accounts, {}
    unoffered = state.unoffered[-_MOST_OFFERS:]
    del state.unoffered[-_MOST_OFFERS:]
    state.touched_wholly.clear()
    offers = [
        (function, _ready_items(state, function)) for function in functions if function.exists
    ]
    with shares.lock:
        for (charge, whole), lengths in state.ended.items():
            shares.charges.end(charge, len(lengths), sum(lengths) / len(lengths), now_ms, whole)
        state.ended.clear()
        for account in accounts:
            _block(state, shares, account)
        for function, (ready, oldest_ms) in offers:
            _offer(
                state, shares, function.account, function.id, function.info.name, ready, oldest_ms
            )
        for account, node in unoffered:
            account = state.accounts.get(account.id, account)  # it may have left and come back
            if unloaded := account.unloaded.get(node):
                ready, wake_ms = unloaded.startable(account, state.defaults, now_ms)
                _wake_at(state, unloaded, wake_ms)
                _offer(state, shares, account, node, unloaded.name, ready, unloaded.due_ms)
            elif node not in state.functions:
                shares.withdraw(place_of(database, node))
        if state.totals:
            shares.totals.learn(database, map(TotalState.of, state.totals.values()), now_ms)
        shares.tick(now_ms)


def update_queues(state: State) -> None:
    while queues := state.touched_queues:
        state.touched_queues = {}
        if ordered := [queue for queue in queues if queue.ordered and not queue.blocked]:
            load_oldest(state, ordered)
        for queue in queues:
            state.touched_queues.pop(queue, None)
            update_queue(state, queue)


def update_queue(state: State, queue: Queue) -> None:
    function, now_ms = queue.function, state.now_ms
    priority, due_ms, wake_ms = None, 0, 0
    if queue.lines and not queue.blocked:
        priority, due_ms, wake_ms = queue.upcoming(now_ms)
        if priority is not None and (queue.throttle or queue.resting_until_ms):
            queue.follow_clock(now_ms)
            start_ms = max(queue.next_start_ms(), queue.resting_until_ms)
            if start_ms > now_ms:
                priority, wake_ms = None, start_ms
    if priority is not None and (not queue.ordered or state.ordering.lets_start(queue)):
        enlist(queue, priority, due_ms)
        state.touched_functions[function] = None
    elif queue in function.ready:
        delist(queue)
        state.touched_functions[function] = None
    if wake_ms != queue.wake_ms:
        _wake_at(state, queue, wake_ms)
    if not queue.keyed:
        return
    for each, time_ms in list(queue.pointers.items()) if queue.pointers else ():
        # Only memory will know if what had put the pointer off no longer holds.
        if time_ms > now_ms and (line := queue.lines.get(each)) and line.first_ms() < time_ms:
            point_to_key(state, queue, each, line.first_ms())
    if not (queue.lines or queue.running or function.info.keyed):
        function.queues.pop(queue.id, None)  # it costs no read to make it again
    elif len(function.queues) > MOST_KEYS:
        state.crowded[function] = None


def touch_all(state: State, account: Account) -> None:
    """After a change that bears on all of an account's work."""
    state.touched_accounts[account] = None
    if account not in state.touched_wholly:
        state.touched_wholly.add(account)
        state.touched_functions |= dict.fromkeys(account.functions.values())
        state.unoffered += [(account, node) for node in account.unloaded]


def wake_due(state: State) -> None:
    wakes = state.wakes
    while wakes and wakes[0][0] <= state.now_ms:
        for scope in _sleepers(state, *heappop(wakes)):
            scope.wake_ms = 0
            if isinstance(scope, Queue):
                state.touched_queues[scope] = None
            elif isinstance(scope, Function):
                state.touched_functions[scope] = None
            elif isinstance(scope, Account):
                state.touched_accounts[scope] = None
            else:
                state.unoffered.append((state.accounts[scope.id[: layout.ACCOUNT_BYTES]], scope.id))


def next_wake_ms(state: State) -> int | None:
    """When time alone may next let an item start."""
    wakes = state.wakes
    while wakes and not _sleepers(state, *wakes[0]):
        heappop(wakes)
    times = [layout.time_at(position, 0) for position in state.unread.values()]
    return min([*times, *(at_ms for at_ms, _ in wakes[:1])], default=None)


def _ready_items(state: State, function: Function) -> tuple[int, int]:
    """At most how many of its items could start, and since when the oldest has been due."""
    now_ms, rules = state.now_ms, function.info.key_rules
    if rules and function not in state.reviews and rules != function.key_rules:
        function.update(state.tx, key_rules=_UNKNOWN_RULES)
        state.reviews[function] = b""
    oldest_ms = oldest_queue(function).due_ms if function.ready else LAST_MS
    wake_ms = function.unread_ms() if function.unread else 0
    if function.unread and wake_ms <= now_ms:
        oldest_ms, wake_ms = min(oldest_ms, wake_ms), 0
    room = 0
    if oldest_ms <= now_ms:
        room = min(function.room(now_ms), function.filed + function.unfiled or 1)
        if not room and (start_ms := function.next_start_ms()) > now_ms:
            wake_ms = start_ms
    elif function.ready:  # the clock has been set back
        wake_ms = min(oldest_ms, wake_ms or LAST_MS)
    if wake_ms != function.wake_ms:
        _wake_at(state, function, wake_ms if wake_ms < LAST_MS else 0)
    return room, oldest_ms


def _offer(
    state: State,
    shares: Shares,
    account: Account,
    node: bytes,
    name: FunctionName,
    ready: int,
    oldest_ms: int,
) -> None:
    place = place_of(state.database, node)
    environments, home = account.environments, account.home
    environment = environments.get(node[: layout.ENVIRONMENT_BYTES]) if environments else None
    if not ready or home is None or home.departed or (environment and environment.settings.paused):
        shares.withdraw(place)
        return
    function = account.functions.get(node) or account.unloaded.get(node)
    weights = (
        1.0,
        account.settings.weight,
        environment.settings.weight if environment else 1.0,
        function.settings.weight if function else 1.0,
    )
    # If the account is full it is blocked as a whole, and has room for one again when it is not.
    # Picks that it has no room for would leave a reply short. Starts and ends offer anew.
    if account.concurrency is not None:
        ready = min(ready, max(1, account.concurrency - account.running))
    shares.offer(state.database, place, name, home.at.shard, ready, oldest_ms, shared(weights))


def _block(state: State, shares: Shares, account: Account) -> None:
    blocked = not account.away and account.room(state.now_ms) == 0
    if blocked != account.blocked:
        account.blocked = blocked
        shares.block(state.database, account.id, blocked)
    wake_ms = account.next_start_ms() if blocked else 0
    _wake_at(state, account, wake_ms if wake_ms > state.now_ms else 0)


def _wake_at(state: State, scope: Scope, wake_ms: int) -> None:
    if wake_ms and wake_ms != scope.wake_ms:
        heappush(state.wakes, (wake_ms, scope.id))
    scope.wake_ms = wake_ms
    if len(state.wakes) > state.most_wakes:  # most are then for scopes that have changed or gone
        state.wakes = sorted({each for each in state.wakes if _sleepers(state, *each)})
        state.most_wakes = 2 * len(state.wakes) + _SPARE_WAKES


def _sleepers(state: State, at_ms: int, node: bytes) -> list[Scope]:
    """A function and its own queue have one id."""
    function = state.functions.get(node[: layout.FUNCTION_BYTES])
    account = state.accounts.get(node[: layout.ACCOUNT_BYTES])
    inner = function.queues.get(node) if function else account and account.unloaded.get(node)
    found = inner, state.functions.get(node), state.accounts.get(node)
    return [x for x in found if x and x.wake_ms == at_ms]
