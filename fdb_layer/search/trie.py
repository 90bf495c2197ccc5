"""A sorted set of short strings of one width, which is written a batch to a row.

A row is a sorted run, filed under the hex digits that all its strings begin with: its *node*. So a
batch costs a few writes wherever its strings belong. A node that has gathered many rows is split
among the nodes below it. A string can only be in the nodes along its own digits, which makes the
cost of finding it grow with the logarithm of the set's size.

A node's rows sort after all the nodes below it. Only one process at a time may write.
"""

from bisect import bisect_left
from collections.abc import Iterator
from os.path import commonprefix
from typing import NamedTuple

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Row, Span, Transaction

ROW_BYTES = 48_000
NODE_ROWS = 16  # with so many, a node is crowded

_ROWS = b"~"  # + number. It sorts after any digit
_NUMBER_BYTES = 4
_ALL = 1 << 20
_MOST_PAGE_ROWS = 16
_ROW_COST = 5_000  # of a read, in bytes that would take as long


class Reads:
    """One transaction's range reads, each made once, and what they have cost in bytes."""

    def __init__(self, tx: Transaction) -> None:
        self.tx = tx
        self.cost = 0
        self._known: dict[Span, list[Row]] = {}

    def scan_many(self, spans: list[Span]) -> list[list[Row]]:
        if new := [span for span in spans if span not in self._known]:
            for span, rows in zip(new, self.tx.scan_many(new, snapshot=True), strict=True):
                self._known[span] = rows
                self.cost += _ROW_COST + sum(len(value) for _, value in rows)
        return [self._known[span] for span in spans]


class Trie(NamedTuple):
    base: bytes  # what its keys begin with
    width: int
    depth: int  # a node has more digits only if a row could not hold all that shares so many

    def add(self, tx: Transaction, strings: list[bytes], least: int = 0) -> list[bytes]:
        """They must be sorted and distinct. Returns the nodes that have become crowded."""
        runs = dict(self._runs(strings, least))
        spans = [self._rows(node)._replace(limit=1, reverse=True) for node in runs]
        crowded = []
        for (node, run), last in zip(runs.items(), tx.scan_many(spans, snapshot=True), strict=True):
            number = int.from_bytes(last[0][0][-_NUMBER_BYTES:]) + 1 if last else 1
            tx.set(self.base + node + _ROWS + number.to_bytes(_NUMBER_BYTES), b"".join(run))
            if number >= NODE_ROWS:
                crowded.append(node)
        return crowded

    def split(self, tx: Transaction, node: bytes) -> tuple[list[bytes], int]:
        """Returns the nodes that this has crowded, and how many bytes it has rewritten."""
        span = self._rows(node)
        rows = tx.scan(span, snapshot=True)
        tx.clear_range(span.begin, span.end)
        strings = list(dict.fromkeys(sorted(x for _, run in rows for x in self.strings(run))))
        return self.add(tx, strings, len(node)) if strings else [], len(strings) * self.width

    def take(self, tx: Transaction, below: bytes, limit: int) -> list[bytes]:
        """Remove and return about `limit` strings that sort below that one. Fewer are all."""
        taken: list[bytes] = []
        for key, run in self._reaching_below(tx, below.hex().encode()):
            if cut := self._offset(run, below):
                taken += self.strings(run[:cut])
                if run[cut:]:
                    tx.set(key, run[cut:])
                else:
                    tx.clear(key)
            if len(taken) >= limit:
                break
        return taken

    def descending(self, reads: Reads, low: bytes, high: bytes) -> Iterator[list[bytes]]:
        """Lists of the strings from `low` to all that begin with `high`, the greatest first."""
        digits, end = high.hex().encode(), high + b"\xff" * self.width
        near = digits[: self.depth]
        span = Span(self.base + low.hex().encode(), self.base + digits + b"\xff", 2, reverse=True)
        deeper = Span(self.base + near, self.base + near + _ROWS, 1, reverse=True)
        *above, probe, page = reads.scan_many([*self._above(near), deeper, span])
        if digits != near:
            above += reads.scan_many(
                self._above(digits)[len(near) : None if probe else len(near) + 1]
            )
        waiting = [x for rows in above for _, run in rows for x in self._between(run, low, end)]
        while True:
            for _, run in page:
                waiting += self._between(run, low, end)
            waiting.sort()
            if len(page) < span.limit:
                break
            # Whatever lies in the rows still to come begins with the last one's node, or with less.
            node = page[-1][0][len(self.base) : -len(_ROWS) - _NUMBER_BYTES]
            cut = bisect_left(waiting, bytes.fromhex(node.decode().ljust(2 * self.width + 2, "f")))
            if ready := waiting[cut:]:
                del waiting[cut:]
                yield ready[::-1]
            span = span._replace(end=page[-1][0], limit=min(2 * span.limit, _MOST_PAGE_ROWS))
            [page] = reads.scan_many([span])
        if waiting:
            yield waiting[::-1]

    def strings(self, run: bytes) -> list[bytes]:
        width = self.width
        return [run[at : at + width] for at in range(0, len(run), width)]

    def _runs(self, strings: list[bytes], least: int) -> Iterator[tuple[bytes, list[bytes]]]:
        """Each fits a row, and has a node of its own with at least so many digits."""
        shared = commonprefix([strings[0].hex(), strings[-1].hex()])  # noqa: RUF071
        if len(strings) * self.width <= ROW_BYTES:
            yield shared[: max(self.depth, least)].encode(), strings
            return
        firsts = (bytes.fromhex(f"{shared}{x:x}".ljust(2 * self.width, "0")) for x in range(16))
        cuts = [*(bisect_left(strings, first) for first in firsts), len(strings)]
        for start, stop in zip(cuts, cuts[1:], strict=False):  # noqa: RUF007
            if start < stop:
                yield from self._runs(strings[start:stop], len(shared) + 1)

    def _rows(self, node: bytes) -> Span:
        return layout.under(self.base + node + _ROWS, _ALL)

    def _above(self, node: bytes) -> list[Span]:
        return [self._rows(node[:size]) for size in range(len(node))]

    def _reaching_below(self, tx: Transaction, digits: bytes) -> Iterator[Row]:
        """The rows that lie wholly below these digits, and then those that may do so in part."""
        span = Span(self.base, self.base + digits, 2)
        while rows := tx.scan(span, snapshot=True):
            yield from rows
            span = Span(layout.after(rows[-1][0]), span.end, min(4 * span.limit, _MOST_PAGE_ROWS))
        for rows in tx.scan_many(self._above(digits), snapshot=True):
            yield from rows

    def _between(self, run: bytes, low: bytes, end: bytes) -> list[bytes]:
        return self.strings(run[self._offset(run, low) : self._offset(run, end)])

    def _offset(self, run: bytes, string: bytes) -> int:
        """Of the run's first string that is not below this one."""
        width = self.width
        return width * bisect_left(
            range(0, len(run), width), string, key=lambda x: run[x : x + width]
        )
