"""The part of a claim that takes capacity, and moves items from functions' queues into grants."""

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.engines.seam import Row, Span
from fairlane.fdb_layer.inbox.filing import file_some
from fairlane.fdb_layer.queue.deadlines import is_late, note_starts, skip_late
from fairlane.fdb_layer.queue.front import read_fronts
from fairlane.fdb_layer.queue.function import Function
from fairlane.fdb_layer.queue.grants import Grant, Leased, write_grant
from fairlane.fdb_layer.queue.item_queue import Queue, decode_copy
from fairlane.fdb_layer.queue.key_queue import decode_child
from fairlane.fdb_layer.queue.pointer_leases import is_reserved
from fairlane.fdb_layer.queue.priorities import highest_due
from fairlane.fdb_layer.queue.purged import waits_for_clearing
from fairlane.fdb_layer.queue.scope import settings_in
from fairlane.fdb_layer.queue.visits import SHORT_LEASE_MS, Block, Candidate, Claim, Visit, Want
from fairlane.schemas.records import Record

MAX_CLAIM_BYTES = 4_000_000
_KEY_QUEUE_BYTES = 1_500  # a key's counters, throttle and indexes, with their conflict ranges

# A result rewrites its whole grant, so grants stay well under the size of a value.
_GRANT_BYTES = 32_000

FRONT_CHILDREN = 24
NEWEST_CHILDREN = 8
_REVIEW_ROWS = 400


class QueueClaim:
    def __init__(self, unit: UnitOfWork, request: Claim, wants: list[Want]) -> None:
        self.unit = unit
        self.request = request
        self.wants = wants
        self.bytes_left = MAX_CLAIM_BYTES
        self.filed = False
        self.reviewed_rows = 0
        self.late: list[tuple[bytes, Record]] = []  # items that may be past their `start_within`
        self.priorities: dict[bytes, int] = {}  # being served, by function that has used any
        self.visits = {want.function: Visit(want.function) for want in wants}

    def run(self) -> list[Visit]:
        unit, wants = self.unit, self.wants
        keys = [
            layout.scope_prefix(want.function[: layout.ENVIRONMENT_BYTES]) + layout.SETTINGS
            for want in wants
        ]
        spans = [Span(key, layout.after(key), 1) for key in keys]
        pages = unit.load((), {want.function: want.items for want in wants}, spans)
        for key in keys:
            unit.tx.conflict(key)
        environments = [rows[0][1] if rows else None for rows in pages]
        wants = [
            want for want, env in zip(wants, environments, strict=True) if self._enter(want, env)
        ]
        self.priorities = highest_due(unit.tx, (unit.functions[want.function] for want in wants))
        shares = self._share_out(wants)
        unit.load_key_queues(
            {
                queue: count
                for share in shares
                for queue, count in share.items()
                if len(queue) == layout.KEY_QUEUE_BYTES
            }
        )
        self._read_ranked(wants, shares)
        for want, share in zip(wants, shares, strict=True):
            self._lease(unit.functions[want.function], share)
        skip_late(unit, self.late)
        for want in wants:
            function = unit.functions[want.function]
            self._review(function)
            self._note_block(function)
        return list(self.visits.values())

    def _priority(self, node: bytes) -> int:
        return self.priorities.get(node[: layout.FUNCTION_BYTES], 0)

    def _read_ranked(self, wants: list[Want], shares: list[dict[bytes, int]]) -> None:
        """The read of a queue begins with priority 0, and may not have come to the one served."""
        unit = self.unit
        queues = (
            (unit.function(node) if node == want.function else unit.key_queue(node), count)
            for want, share in zip(wants, shares, strict=True)
            if self._priority(want.function)
            for node, count in share.items()
        )
        read_fronts(unit.tx, ((x.front(self._priority(x.id)), count + 1) for x, count in queues))

    def _enter(self, want: Want, environment: bytes | None) -> bool:
        """Decide whether to go into a function, whose pointer is then refreshed."""
        unit, visit = self.unit, self.visits[want.function]
        function = unit.functions[want.function]
        pointer_lease = function.fields.get(layout.POINTER_LEASE)
        if is_reserved(pointer_lease, self.request.service, unit.now_ms):
            visit.untouched = visit.contended = True
            return False
        if pointer_lease:
            unit.tx.clear(function.prefix + layout.POINTER_LEASE)
            unit.wake_scanners = True
        if not function.exists:
            return False
        home = function.account.known_home
        settings = settings_in(environment)
        visit.name = function.info.name
        visit.account_weight = function.account.settings.weight
        visit.environment_weight = settings.weight
        if not home.departed:
            if settings.paused:
                visit.block = self._block(function.id[: layout.ENVIRONMENT_BYTES], None)
            self._note_block(function)
            if visit.block:
                visit.untouched = True
                return False
        function.stale = function.visited = True
        shards = self.request.shards
        if home.departed or self._has_unfiled(function):
            return False
        return shards is None or home.at.shard in shards

    def _has_unfiled(self, function: Function) -> bool:
        """Limits and `ordered` must see the items in shared rows, so those are filed first."""
        function.follow_defaults()
        if not (function.info.unfiled or self._has_shared_leases(function)):
            return False
        if function.holds_back:
            if self.filed:
                return True  # one function's is enough for a transaction
            self.filed = file_some(self.unit, function.id)
            if self.filed:
                return True
        function.update(unfiled=False)
        return False

    def _has_shared_leases(self, function: Function) -> bool:
        """Under a default limit it still uses the inbox, whose leases only its account counts."""
        return (
            function.inherited.least_concurrency is not None
            and function.account.running > function.running
            and self.unit.shared_grants.count_under(function.id) > 0
        )

    def _note_block(self, function: Function) -> None:
        account = function.account
        if account.room() == 0 and not account.known_home.departed:
            wake_ms = account.next_start_ms()
            until_ms = wake_ms if wake_ms > self.unit.now_ms else None
            self.visits[function.id].block = self._block(account.id, until_ms)

    def _block(self, node: bytes, until_ms: int | None) -> Block:
        return Block(node, until_ms, self.unit.tx.get(layout.NOTICES, snapshot=True) or b"")

    def _share_out(self, wants: list[Want]) -> list[dict[bytes, int]]:
        """For each want, how many items to take from which of its function's queues."""
        unit = self.unit
        functions = [unit.functions[want.function] for want in wants]
        counts = [
            0
            if want.more_in_inbox and self._priority(each.id) < 0
            else min(want.items, each.room(), each.account.room())
            for want, each in zip(wants, functions, strict=True)
        ]
        spans = [
            span
            for function, count in zip(functions, counts, strict=True)
            if count and function.serves_keys
            for span in (
                function.children(
                    count + FRONT_CHILDREN, unit.now_ms, False, self._priority(function.id)
                ),
                function.children(NEWEST_CHILDREN, unit.now_ms, True, self._priority(function.id)),
            )
        ]
        pages = iter(unit.tx.scan_many(spans, snapshot=True))
        shares = []
        for want, function, count in zip(wants, functions, counts, strict=True):
            if count and function.serves_keys:
                candidates = _candidates(
                    function, self._priority(function.id), next(pages), next(pages)
                )
                if len(candidates) > FRONT_CHILDREN:
                    candidates |= self._favoured(want, count)
                shares.append(self.request.choose(want, list(candidates.values()), count))
            else:
                shares.append({function.id: count})
        return shares

    def _favoured(self, want: Want, count: int) -> dict[bytes, Candidate]:
        self.unit.load_key_queues(dict.fromkeys(want.favoured, count))
        return {
            each.id: Candidate(each.id, each.due_of(rows[0][0]), len(rows), each.settings.weight)
            for each in map(self.unit.key_queue, want.favoured)
            if (rows := each.due_rows(min(count, each.room()), self._priority(each.id)))
        }

    def _lease(self, function: Function, share: dict[bytes, int]) -> None:
        leases: list[tuple[int, Leased]] = []
        shard, name = function.account.known_home.at.shard, function.info.name.function
        total = self.unit.total_limits.of(self.unit.defaults, shard, name)
        room = min(function.room(), function.account.room())
        room = min(room, total.room()) if total else room
        for node, count in share.items():
            queue: Queue = function
            if node != function.id:
                queue = self.unit.key_queue(node)
                queue.stale = queue.visited = True
                count = min(count, queue.room())
            taken = self._take(queue, min(count, room - len(leases)))
            if taken and queue is not function:
                queue.start(len(taken))
                self.bytes_left -= _KEY_QUEUE_BYTES
            leases += taken
        if leases:
            function.start(len(leases))
            function.account.start(len(leases))
            if function.inherited.least_concurrency is not None:
                function.account.exclude_other_leases()  # see `inbox/limits.py`
            function.count(-len(leases))
            note_starts(self.unit, function, (lease for _, lease in leases))
            self._grant(function, leases, total.take(len(leases)) if total else b"")

    def _take(self, queue: Queue, count: int) -> list[tuple[int, Leased]]:
        """Take due items off a queue, each with the size of its row."""
        rows = queue.due_rows(count, self._priority(queue.id))
        expires_ms = self.unit.now_ms + self.request.ttl_ms
        purged = self.unit.accounts[queue.id[: layout.ACCOUNT_BYTES]].purged_within
        leases: list[tuple[int, Leased]] = []
        for _, value in rows:
            if self.bytes_left <= 0:
                break
            copy = decode_copy(value)
            lease = Leased(copy.record, copy.data, expires_ms)
            if purged and waits_for_clearing(self.unit, queue, lease.item):
                break
            if lease.item.options and is_late(copy.record, self.unit.now_ms):
                # Only a queue's first rows can be taken, so the rest wait for the next claim.
                node = queue.id[: layout.FUNCTION_BYTES]
                self.late += [(node, decode_copy(row).record) for _, row in rows[len(leases) :]]
                break
            self.bytes_left -= len(value) + (lease.item.size if copy.data is None else 0)
            leases.append((len(value), lease))
        if leases:
            queue.take(rows[: len(leases)])
        return leases

    def _grant(self, function: Function, leases: list[tuple[int, Leased]], total: bytes) -> None:
        unit, request = self.unit, self.request
        prefix = function.id + request.id
        unit.tx.conflict(layout.GRANTS + prefix, layout.end_of(layout.GRANTS + prefix))
        grants = self.visits[function.id].grants
        alone_from = function.alone_from if request.runs_alone else 0
        size = _GRANT_BYTES
        for row_bytes, lease in leases:
            if size >= _GRANT_BYTES:
                grant = Grant(request.executor, unit.now_ms, request.ttl_ms, 0, {}, alone_from)
                grant.total = total
                grants[prefix + len(grants).to_bytes(2)] = grant
                size = 0
            size += row_bytes
            grant.leases[layout.digest(lease.record.id)] = lease
        for reference, grant in grants.items():
            write_grant(unit.tx, reference, grant)
        unit.wake_scanners |= request.ttl_ms < SHORT_LEASE_MS

    def _review(self, function: Function) -> None:
        """Refresh a page of key queues, since new key settings may have unparked any."""
        if function.info.review is None or not function.serves_keys:
            return
        if self.reviewed_rows >= _REVIEW_ROWS:
            return  # its pointer stays due, for a later claim
        span = layout.under(layout.KEY_QUEUES + function.id, _REVIEW_ROWS, function.info.review)
        rows = self.unit.tx.scan(span, snapshot=True)
        self.reviewed_rows += len(rows)
        nodes = {layout.key_queue_of(key): 0 for key, _ in rows}
        self.unit.load_key_queues(nodes)
        for node in nodes:
            function.key_queues[node].stale = True
        more = len(rows) == _REVIEW_ROWS
        function.update(review=layout.end_of(layout.scope_prefix(max(nodes))) if more else None)


def _candidates(
    function: Function, priority: int, front: list[Row], newest: list[Row]
) -> dict[bytes, Candidate]:
    found: dict[bytes, Candidate] = {}
    if own := function.due_rows(1, priority):
        ready = function.front(priority).most
        found[function.id] = Candidate(function.id, function.due_of(own[0][0]), ready, 1)
    for rows in (front, newest):
        for key, value in rows:
            node = layout.key_queue_of_child(key)
            if node not in found:
                child = decode_child(value)
                found[node] = Candidate(
                    node, child.oldest_ms, child.ready, child.weight, rows is newest
                )
    return found
