"""Turning the share tree's picks into leases, within every limit."""

from heapq import heappush
from itertools import repeat

from msgspec import UNSET, Raw

from fairlane.dequeue.scheduler.deadlines import is_late, note_starts, skip_late
from fairlane.dequeue.scheduler.filing import dequeue, note_key_row
from fairlane.dequeue.scheduler.groups.cancelling import waits_for_cancel
from fairlane.dequeue.scheduler.keys import charge_running, choose, enlist, prepay
from fairlane.dequeue.scheduler.limits import Scope
from fairlane.dequeue.scheduler.loading import find_due_keys, is_dry, read_ahead
from fairlane.dequeue.scheduler.purged import waits_for_clearing
from fairlane.dequeue.scheduler.queues import Entry, Queue
from fairlane.dequeue.scheduler.readiness import update, update_queue, update_queues
from fairlane.dequeue.scheduler.scopes import Function, Running
from fairlane.dequeue.scheduler.shares.offers import Shares
from fairlane.dequeue.scheduler.shares.pool import Pick, Pool
from fairlane.dequeue.scheduler.shares.totals import TotalState
from fairlane.dequeue.scheduler.state import State
from fairlane.dequeue.scheduler.tokens import token_of
from fairlane.dequeue.scheduler.workflows.steps import first_steps
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.records import fill_payloads
from fairlane.fdb_layer.rosters import ID_BYTES, MOST_MEMBERS, Holder, Roster, Terms
from fairlane.schemas.groups import Ending
from fairlane.schemas.leases import GroupCounts, Lease, LeaseRequest
from fairlane.schemas.records import Copy, ItemState, Record
from fairlane.schemas.times import to_datetime

_LEASE_BYTES = 200  # of a reply, apart from the payload


class Grant:
    """The leases that one round gives one request."""

    def __init__(self, state: State, request: LeaseRequest) -> None:
        self.leases: list[Lease] = []
        self.bytes_left = 0  # of the reply
        self.limited: set[bytes] = set()  # accounts whose limits have cut it short
        self._state = state
        self._workflows = request.workflows or ()
        ttl_ms = max(1, round(request.ttl * 1000))
        self._holder = Holder(request.executor, state.now_ms, ttl_ms, request.runs_alone)
        self._expires_at = to_datetime(state.now_ms + ttl_ms)
        self._roster: Roster | None = None
        self._large: list[tuple[bytes, Copy, Lease]] = []
        self._late: list[tuple[bytes, Record]] = []

    def add(self, shares: Shares, pool: Pool, picks: list[Pick]) -> None:
        """Lease what the picks and the limits allow, and give back the rest of each pick."""
        state = self._state
        nodes = [pick.leaf.id[: layout.FUNCTION_BYTES] for pick in picks]
        functions = list(map(state.functions.get, nodes))
        if None in functions:
            # One that is not on offer any more may be the mover's by now, and must not be read.
            accounts = (state.accounts.get(node[: layout.ACCOUNT_BYTES]) for node in nodes)
            state.load_functions(
                x for x, own in zip(nodes, accounts, strict=True) if own and x in own.unloaded
            )
            functions = list(map(state.functions.get, nodes))
        filed = [(x, pick.items) for x, pick in zip(functions, picks, strict=True) if x and x.filed]
        if filed:
            find_due_keys(state, filed)
            update_queues(state)
            read_ahead(state, [each for each in filed if len(each[0].ready) <= 4 * each[1]])
        taken = [
            self._visit(x, pick, pool) if x else []
            for x, pick in zip(functions, picks, strict=True)
        ]
        with shares.lock:
            if state.totals:
                states = map(TotalState.of, state.totals.values())
                shares.totals.learn(state.database, states, state.now_ms)
            for pick, leases in zip(picks, taken, strict=True):
                charges = shares.started(pool, pick, len(leases), state.now_ms)
                for lease, charge in zip(leases, charges, strict=True):
                    lease.charge = charge
        fill_payloads(state.tx, ((function, copy) for function, copy, _ in self._large))
        for _, copy, large in self._large:
            large.data = Raw(copy.data or b"null")
        skip_late(state, self._late)
        self._large, self._late = [], []
        update(state, shares)

    def _visit(self, function: Function, pick: Pick, pool: Pool) -> list[Running]:
        state, account, now_ms = self._state, function.account, self._state.now_ms
        state.touched_functions[function] = None
        if not function.exists:
            return []
        function.seen_ms = now_ms
        if (account.environments and _is_paused(function.environment)) or not pool.serves(
            account.shard
        ):
            return []
        total = state.total(function)
        scopes: tuple[Scope, ...] = (function, account, total) if total else (function, account)
        rooms, room = [], pick.items
        for scope in scopes:
            rooms.append(own := scope.room(now_ms))
            room = own if own < room else room
        leases = self._take(function, room, pick) if room and function.ready else []
        if count := len(leases):
            state.running[function.total] += count
            note_starts(state, function, leases)
            self._deliver(function, leases)
        for number, scope in enumerate(scopes):
            if count:
                scope.start(state.tx, count, now_ms)
            if rooms[number] <= count and (scope.concurrency is not None or scope.throttle):
                state.touched_accounts[account] = None
                if count and (scope is not function or function.queued):
                    self._used_up(scope, count, pick)
        return leases

    def _take(self, function: Function, room: int, pick: Pick) -> list[Running]:
        state, now_ms = self._state, self._state.now_ms
        leases: list[Running] = []
        shared = function.running and len(function.queues) > 1
        for charged in charge_running(function, now_ms) if shared else ():
            if charged in function.ready:
                enlist(charged, charged.priority, charged.due_ms)
        while len(leases) < room and function.ready and self.bytes_left > 0:
            queue = choose(function, by_age=len(leases) < pick.oldest)
            if queue.ordered and queue in state.touched_queues:
                update_queues(state)
                continue
            if not queue.ordered and is_dry(queue):
                read_ahead(state, [(function, room - len(leases))])
                if is_dry(queue):
                    state.read_lines([(queue, queue.priority, 1)])
                update_queues(state)
                continue
            count = 1 if function.ranks else room - len(leases)
            if queue.keyed:
                count = min(count, queue.room(now_ms))
            entries = self._startable(queue, queue.front(count, now_ms))
            if entries:
                dequeue(state, queue, entries)
                leases += map(self._lease, repeat(queue), entries)
                start_in_queue(state, queue, len(entries))
                if queue.keyed and queue.lines and not queue.room(now_ms):
                    self._used_up(queue, len(entries), pick)
            if self._late or not entries or function.resting_until_ms > now_ms:
                break
            del state.touched_queues[queue]
            update_queue(state, queue)
        return leases

    def _startable(self, queue: Queue, entries: list[Entry]) -> list[Entry]:
        """Those up to the first that is purged or late, or does not fit the reply."""
        state, function = self._state, queue.function
        purged = function.account.purged_within
        state.touched_queues[queue] = None
        for number, entry in enumerate(entries):
            if self.bytes_left <= 0 or (purged and waits_for_clearing(state, queue, entry.item)):
                return entries[:number]
            if entry.record.groups and waits_for_cancel(state, queue, entry.record):
                return entries[:number]
            if entry.item.options and is_late(entry.record, state.now_ms):
                self._late += [(function.id, each.record) for each in entries[number:]]
                return entries[:number]
            self.bytes_left -= entry.item.size + _LEASE_BYTES
        return entries

    def _lease(self, queue: Queue, entry: Entry) -> Running:
        state, function, holder, record = self._state, queue.function, self._holder, entry.record
        if (roster := self._roster) is None or roster.left == MOST_MEMBERS:
            roster = self._roster = Roster(state.rng.randbytes(ID_BYTES), holder)
            state.grants[roster.id], state.rosters[roster] = roster, None
            heappush(state.expiries, (holder.started_ms + holder.ttl_ms, roster.id))
        roster.tiers.append(function.total.tier)
        terms = first_terms(holder, record, entry.item)
        lease = Running(entry, roster, roster.add(entry.identity), holder, terms, function.total)
        function.leases[entry.identity] = lease
        prepay(queue, lease)
        return lease

    def _deliver(self, function: Function, leases: list[Running]) -> None:
        state, settings, (account, env, name) = self._state, function.settings, function.info.name
        is_workflow = name in self._workflows
        for each in leases:
            entry = each.entry
            record, item = entry.record, entry.item
            history = record.history and record.own_history
            progress = history.progress if history else b""
            self.bytes_left -= len(progress)
            lease = Lease(
                token_of(state.database, entry.identity, each.grant.id),
                account,
                env,
                name,
                record.id,
                item.key,
                Raw(entry.data or b"null"),
                item.attempts + 1,
                to_datetime(each.terms.due_ms),
                self._expires_at,
                item.traceparent,
                item.expiries,
                self._holder.runs_alone and item.expiries >= max(1, settings.max_expiries - 1),
                item.attempts + 1 >= (item.max_attempts or settings.max_attempts),
                Raw(progress) if progress else UNSET,
                _counts_for(record) if record.groups else None,
            )
            if record.flow:
                lease.keep_result = record.flow.parent is not None
            if is_workflow:
                lease.steps = first_steps(state, entry)
                self.bytes_left -= lease.steps.cursor
            self.leases.append(lease)
            state.waits.append((state.now_ms - each.terms.due_ms) / 1000)
            if entry.data is None:
                self._large.append((function.id, Copy(record), lease))

    def _used_up(self, scope: Scope, starts: int, pick: Pick) -> None:
        self._state.used_up.append((scope, starts, pick.estimate_ms))
        self.limited.add(pick.leaf.id[: layout.ACCOUNT_BYTES])


def _is_paused(scope: Scope | None) -> bool:
    return scope is not None and scope.settings.paused


def first_terms(holder: Holder, record: Record, item: ItemState) -> Terms:
    scheduled = record.schedule.stamp if record.schedule else item.scheduled
    return Terms(holder.started_ms + holder.ttl_ms, holder.ttl_ms, record.due_ms(item), scheduled)


def start_in_queue(state: State, queue: Queue, count: int) -> None:
    if queue.throttle and queue.bucket is None:
        note_key_row(state, queue)
        state.sweep_index.add(layout.scope_prefix(queue.id), state.now_ms)
    queue.start(state.tx, count, state.now_ms)


def _counts_for(record: Record) -> GroupCounts | None:
    place = record.follows
    if place is None or place.release is None:
        return None
    counts = place.release.counts
    ends = (Ending.COMPLETED, Ending.DEAD, Ending.CANCELLED, Ending.SKIPPED)
    return GroupCounts(place.group, sum(counts), *(counts[ending] for ending in ends))
