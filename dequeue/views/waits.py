"""The longest waits of accounts, functions or keys, whatever blocks their work."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from heapq import nsmallest
from itertools import chain
from typing import NamedTuple

from msgspec import DecodeError

from fairlane.dequeue.scheduler.limits import UNLIMITED
from fairlane.dequeue.views.look import look_at
from fairlane.fdb_layer import layout, wait_index
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.queues import queue_id
from fairlane.fdb_layer.records import decode_record, read_copies
from fairlane.fdb_layer.wait_index import Entry, Line

_PAGE_ROWS = 50
_FIRST_CHECKS = 16
_MOST_CHECKS_AT_ONCE = 1_000
_KEY_READS = 2_000  # of a function's oldest pending items, to learn their keys


class Wait(NamedTuple):
    since_ms: int
    function: bytes
    item: bytes | None  # its identity; None if the index was taken at its word


def longest_waits(
    unit: UnitOfWork,
    id_bytes: int = layout.ACCOUNT_BYTES,
    *,
    among: Collection[bytes] | None = None,
    limit: int = UNLIMITED,
    most_checks: int = UNLIMITED,
) -> dict[bytes, Wait]:
    """The longest wait of each of the `limit` scopes that have waited longest, longest first.

    `id_bytes` says which level of scope. After reading `most_checks` queues it trusts the index,
    which may overstate a wait.
    """
    if among is not None and not among:
        return {}
    search = _Search(unit, id_bytes, among, limit if among is None else min(limit, len(among)))
    search.read_pending()
    search.read_queues(most_checks)
    return {node: search.found[node] for _, node in search.leaders()}


class _Search:
    def __init__(
        self, unit: UnitOfWork, id_bytes: int, among: Collection[bytes] | None, limit: int
    ) -> None:
        self.found: dict[bytes, Wait] = {}
        self._unit = unit
        self._id_bytes = id_bytes
        self._among = None if among is None else set(among)
        self._limit = limit
        self._checked: set[Line] = set()
        self._cutoff = (unit.now_ms + 1, b"")  # what comes after this cannot be among the leaders

    def leaders(self) -> list[tuple[int, bytes]]:
        return nsmallest(self._limit, ((x.since_ms, node) for node, x in self.found.items()))

    def read_pending(self) -> None:
        look = look_at(self._unit)
        if self._id_bytes < layout.KEY_QUEUE_BYTES:
            for each in look.pending_roll.oldest(self._id_bytes):
                self._note(each.function, each.ready_ms, each.identity)
        else:
            functions = {node[: layout.FUNCTION_BYTES] for node in self._among or [b""]}
            members = {x.identity: x for y in functions for x in look.oldest_pending(y, _KEY_READS)}
            for identity, copy in read_copies(look.tx, list(members)).items():
                if item := copy.record.item:
                    each = members[identity]
                    self._note(queue_id(each.function, item), each.ready_ms, identity)
        self._tighten()

    def read_queues(self, most_checks: int) -> None:
        batch: dict[Line, None] = {}
        size = _FIRST_CHECKS
        for entries in self._index_entries():
            for since_ms, line in entries:
                if line in self._checked or not self._may_lead(line[0], since_ms):
                    continue
                if len(self._checked) >= most_checks:
                    self._note(line[0], since_ms, None)
                    continue
                batch[line] = None
                if len(batch) == size:
                    self._check(list(batch))
                    batch, size = {}, min(2 * size, _MOST_CHECKS_AT_ONCE)
            self._check(list(batch))
            batch = {}

    def _index_entries(self) -> Iterator[list[Entry]]:
        """Page after page, each in order, until no later row can change the answer."""
        begin = b""
        while rows := wait_index.read_rows(self._unit.tx, begin, self._cutoff[0], _PAGE_ROWS):
            entries = chain.from_iterable(wait_index.decode_entries(value) for _, value in rows)
            among, size = self._among, self._id_bytes
            yield sorted(
                entries if among is None else (x for x in entries if x[1][0][:size] in among)
            )
            if len(rows) < _PAGE_ROWS:
                return
            begin = layout.after(rows[-1][0])

    def _check(self, lines: list[Line]) -> None:
        if not lines:
            return
        self._checked.update(lines)
        for (queue, _), head in wait_index.read_heads(self._unit.tx, lines).items():
            if self._may_lead(queue, head.ready_ms):
                item = None
                with suppress(DecodeError):  # a bad row waits longest, and must not end the report
                    id = decode_record(head.value).id
                    item = queue[: layout.FUNCTION_BYTES] + layout.digest(id)
                self._note(queue, head.ready_ms, item)
        self._tighten()

    def _may_lead(self, queue: bytes, since_ms: int) -> bool:
        node = queue[: self._id_bytes]
        return (since_ms, node) < self._cutoff and (
            node not in self.found or since_ms < self.found[node].since_ms
        )

    def _note(self, queue: bytes, since_ms: int, item: bytes | None) -> None:
        node = queue[: self._id_bytes]
        if (self._among is None or node in self._among) and self._may_lead(queue, since_ms):
            self.found[node] = Wait(since_ms, queue[: layout.FUNCTION_BYTES], item)

    def _tighten(self) -> None:
        if len(self.found) >= self._limit:
            leaders = self.leaders()
            self.found = {node: self.found[node] for _, node in leaders}
            self._cutoff = leaders[-1]
