"""Where a waiting item is kept: in a roster at first, and filed in its queue if it goes on waiting.

Filing costs several writes, which most items are spared. It changes nothing about when one starts.
Invariant: a function or key with filed items has a pointer that is no later than their turn.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import islice, takewhile

from fairlane.dequeue.scheduler.queues import Entry, Line, Queue
from fairlane.dequeue.scheduler.scopes import Account, Function
from fairlane.dequeue.scheduler.state import FAR_MS, State
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.queues import key_pointer, line_prefix, pointer_key, pointer_ms
from fairlane.fdb_layer.rosters import ID_BYTES, MOST_MEMBERS, Roster
from fairlane.fdb_layer.settings import add_backlog
from fairlane.fdb_layer.shard_totals import ShardTotals, add_to_shard
from fairlane.schemas.events import LAST_MS
from fairlane.schemas.messages import pack
from fairlane.schemas.records import Copy
from fairlane.schemas.stamps import stamp_ms

_SOON_MS = 10_000  # an item that is not due within this, or has waited this long, is filed
_BUSY_SOON_MS = 50_000  # while leases run it waits longer, as filing would slow the catching up
_PAGE_ITEMS = 100  # of one round, since other accounts wait for it
_REST_MS = 250  # between such pages while leases run, since the items may be about to start
_PAGE_BYTES = 4_000_000
_ITEM_BYTES = 500  # about what filing one writes, beside its payload and history
_MOST_ITEMS = 50_000  # not filed, in the whole database; a new owner reads them all
_MOST_BYTES = 32 << 20
_MOST_OF_A_FUNCTION = 20_000
_FEW_ITEMS = 100
_KEPT_ITEMS = 4  # of a line's first, which stay in memory once filed
_KEPT_DUE_ITEMS = 32  # or so many, if they are due and would soon be read again


def enqueue(state: State, function: Function, entry: Entry) -> Queue:
    queue = state.queue(function, entry.queue)
    queue.add(entry)
    function.waiting[entry.identity] = entry
    function.seen_ms = state.now_ms
    state.touched_queues[queue] = None
    _count_unfiled(state, function, 1, len(entry.data or b""))
    return queue


def dequeue(state: State, queue: Queue, entries: list[Entry]) -> None:
    """Take out items that are in memory, and follow each other in one line."""
    function, filed, size = queue.function, [], 0
    queue.remove(entries)
    for entry in entries:
        entry.waits = False
        del function.waiting[entry.identity]
        if entry.filed:
            filed.append(entry)
            continue
        size += len(entry.data or b"")
        if entry.roster:
            _unlist(state, entry, entry.roster)
    _count_unfiled(state, function, len(filed) - len(entries), -size)
    state.touched_queues[queue] = None
    if filed:
        _clear_rows(state, queue, filed)


def dequeue_unread(state: State, function: Function, entry: Entry) -> None:
    """Take out an item that is filed, and is not in memory."""
    queue, priority = state.queue(function, entry.queue), entry.item.priority
    _clear_rows(state, queue, [entry])
    queue.oldest_known = False
    if queue.lines[priority].more == entry.position:
        state.read_lines([(queue, priority, 0)])
    state.touched_queues[queue] = None


def count_backlog(state: State, function: Function, filed: int = 0, dead: int = 0) -> None:
    function.filed += filed
    function.dead += dead
    function.account.filed += filed
    change = state.backlogs.setdefault(function, [0, 0])
    change[0] += filed
    change[1] += dead
    state.recounted[function.account] = None


def keep_new_items(state: State) -> None:
    """As a round ends, make durable the items that it has queued and not leased."""
    crowded = state.unfiled > _MOST_ITEMS or state.unfiled_bytes > _MOST_BYTES
    roster, to_file = None, []
    for entry in state.new:
        if not entry.waits or entry.filed:
            continue
        function = state.functions[entry.identity[: layout.FUNCTION_BYTES]]
        home = function.account.known_home
        # A backlog that a move brings has waited already, and would only be filed later.
        most = _FEW_ITEMS if crowded or home.arriving else _MOST_OF_A_FUNCTION
        if (
            entry.due_ms > state.now_ms + _SOON_MS
            or function.queued > most
            or function.account in state.away
            or home.state == "replaying"
        ):
            to_file.append(entry)
            continue
        if roster is None or roster.left == MOST_MEMBERS:
            roster = Roster(state.rng.randbytes(ID_BYTES))
            state.pending[roster], state.rosters[roster] = state.now_ms, None
        entry.roster, entry.slot = roster, roster.add(entry.identity)
        roster.ready.append(max(entry.due_ms, stamp_ms(entry.item.stamp)))
    state.new = []
    file_items(state, to_file)


def next_filing_ms(state: State) -> int | None:
    if state.unfiled > _MOST_ITEMS or state.unfiled_bytes > _MOST_BYTES:
        return state.now_ms
    times = (
        max(x + _patience_ms(state), state.filing_rests_until_ms) for x in state.pending.values()
    )
    return next(times, None)


def file_old_items(state: State) -> None:
    """A page of those that have waited long, or as many as there are too many."""
    excess = max(state.unfiled - _MOST_ITEMS, _PAGE_ITEMS * (state.unfiled_bytes > _MOST_BYTES))
    if excess > 0:
        file_pending(state, LAST_MS, min(excess, 20 * _PAGE_ITEMS))
    elif not 0 < state.filing_rests_until_ms - state.now_ms <= _REST_MS:
        state.filing_rests_until_ms = state.now_ms + _REST_MS * bool(state.grants)
        file_pending(state, state.now_ms - _patience_ms(state), _PAGE_ITEMS)


def _patience_ms(state: State) -> int:
    return _BUSY_SOON_MS if state.grants else _SOON_MS


def file_pending(state: State, until_ms: int, most: int) -> None:
    """Those that have been in a roster since that time, the oldest first."""
    old = takewhile(lambda each: each[1] <= until_ms, state.pending.items())
    identities = islice((x for roster, _ in old for _, x in roster.present()), most)
    entries, size = [], 0
    for identity in identities:
        entry = state.functions[identity[: layout.FUNCTION_BYTES]].waiting[identity]
        entries.append(entry)
        history = entry.record.history
        size += _ITEM_BYTES + len(entry.data or b"") + (len(pack(entry.record)) if history else 0)
        if size > _PAGE_BYTES:
            break
    file_items(state, entries)


def file_items(state: State, entries: Iterable[Entry]) -> None:
    tx, lines = state.tx, dict[tuple[Queue, int], int]()
    for entry in entries:
        function, item = state.functions[entry.identity[: layout.FUNCTION_BYTES]], entry.item
        key = line_prefix(entry.queue, item.priority) + entry.position
        tx.set(key, pack(Copy(entry.record, entry.data)))
        if entry.off_time:
            place = layout.band(item.priority) + entry.position[: layout.TIME_BYTES]
            tx.set(layout.ORDER + entry.queue + item.stamp, place)
        state.wait_index.add(key)
        state.catalog.add(function.info.name.function, entry.identity, entry.record)
        entry.filed = True
        state.headroom -= 2
        if entry.roster:
            _unlist(state, entry, entry.roster)
        _count_unfiled(state, function, -1, -len(entry.data or b""))
        count_backlog(state, function, 1)
        line = function.queues[entry.queue], item.priority
        lines[line] = min(entry.due_ms, lines.get(line, LAST_MS))
    for (queue, priority), due_ms in lines.items():
        function = queue.function
        if priority and priority not in function.info.priorities:
            function.update(tx, priorities=(*function.info.priorities, priority))
        if queue.keyed and due_ms < queue.pointers.get(priority, LAST_MS + 1):
            point_to_key(state, queue, priority, due_ms)
        if function.pointer is None or due_ms < pointer_ms(function.pointer):
            point_to_function(state, function, due_ms)
        kept = _KEPT_DUE_ITEMS if state.grants and due_ms <= state.now_ms else _KEPT_ITEMS
        trim(queue, queue.lines[priority], kept)
        if due_ms > state.now_ms + FAR_MS:
            state.far_off[queue] = None
        state.touched_queues[queue] = None


def note_key_row(state: State, queue: Queue) -> None:
    """Call it before any row of a key is written."""
    if queue.keyed and not queue.function.info.keyed:
        queue.function.update(state.tx, keyed=True)


def point_to_function(state: State, function: Function, time_ms: int | None) -> None:
    tx, field = state.tx, layout.FUNCTIONS + function.id + layout.POINTER
    if function.pointer:
        tx.clear(function.pointer)
    if time_ms is None:
        function.pointer = None
        tx.clear(field)
    else:
        function.pointer = pointer_key(function.account.shard, time_ms, function.id)
        tx.set(function.pointer, pack(function.info.name))
        tx.set(field, function.pointer)


def point_to_key(state: State, queue: Queue, priority: int, time_ms: int | None) -> None:
    tx, field = state.tx, layout.KEY_QUEUES + queue.id + layout.POINTER
    note_key_row(state, queue)
    if priority in queue.pointers:
        tx.clear(key_pointer(queue.id, priority, queue.pointers.pop(priority)))
    if time_ms is not None:
        queue.pointers[priority] = time_ms
        tx.set(key_pointer(queue.id, priority, time_ms), b"")
    if queue.pointers:
        tx.set(field, pack(queue.pointers))
    else:
        tx.clear(field)


def write_backlogs(state: State) -> None:
    """As a round ends: the counters, and no pointers to what has been emptied."""
    for queue in state.unfiled_from:
        for priority in list(queue.pointers):
            line = queue.lines.get(priority)
            if line is None or (line.more is None and not any(x.filed for x in line.entries)):
                point_to_key(state, queue, priority, None)
    state.unfiled_from = {}
    accounts: dict[Account, list[int]] = defaultdict(lambda: [0, 0])
    for function, (filed, dead) in state.backlogs.items():
        if not function.filed and function.pointer:
            point_to_function(state, function, None)
            function.unread.clear()
            state.touched_functions[function] = None
            if function.info.key_rules:
                function.update(state.tx, key_rules=b"")
        add_backlog(state.tx, function.id, filed, dead)  # even zeros: its rows have changed
        if filed or dead:
            accounts[function.account][0] += filed
            accounts[function.account][1] += dead
    state.backlogs = {}
    for account, (filed, dead) in accounts.items():
        add_backlog(state.tx, account.id, filed, dead)
        if account.booked is None:
            book(state, account)
        add_to_shard(state.tx, account.booked or "", ShardTotals(filed, dead))


def book(state: State, account: Account) -> None:
    """Name the shard whose totals count the account's backlog from now on."""
    account.booked = "" if account.known_home.vacated else account.shard
    state.tx.set(layout.ACCOUNTS + account.id + layout.BOOKED, account.booked.encode())


def _count_unfiled(state: State, function: Function, count: int, size: int) -> None:
    account = function.account
    function.unfiled += count
    account.unfiled += count
    state.unfiled += count
    state.unfiled_bytes += size
    if account.settings.max_queued:
        state.recounted[account] = None


def _unlist(state: State, entry: Entry, roster: Roster) -> None:
    roster.remove(entry.slot)
    entry.roster, state.rosters[roster] = None, None
    if not roster.left:
        del state.pending[roster]


def _clear_rows(state: State, queue: Queue, entries: list[Entry]) -> None:
    prefix = line_prefix(queue.id, entries[0].item.priority)
    if len(entries) == 1:
        state.tx.clear(prefix + entries[0].position)
    else:
        state.tx.clear_range(
            prefix + entries[0].position, layout.after(prefix + entries[-1].position)
        )
    for entry in entries if queue.keyed else ():
        if entry.off_time:
            state.tx.clear(layout.ORDER + queue.id + entry.item.stamp)
    count_backlog(state, queue.function, -len(entries))
    state.unfiled_from[queue] = None


def is_far_off(state: State, queue: Queue) -> bool:
    return all(line.first_ms() > state.now_ms + FAR_MS for line in queue.lines.values())


def trim(queue: Queue, line: Line, least: int = _KEPT_ITEMS) -> None:
    """Let go of the filed items that are not among the line's first."""
    kept = min(line.loaded(), max(least, line.depth))
    rest = line.entries[kept:]
    if dropped := [entry for entry in rest if entry.filed]:
        line.entries[kept:] = [entry for entry in rest if not entry.filed]
        line.more = (
            dropped[0].position if line.more is None else min(line.more, dropped[0].position)
        )
        queue.forget_off_time(dropped if queue.keyed else ())
        for entry in dropped:
            entry.waits = False
            del queue.function.waiting[entry.identity]
        queue.oldest_known = False
