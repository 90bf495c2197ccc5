"""Passing over the events of accounts that flood a partition, and finding them again.

The log is read at its head, where only the accounts with few events are applied. An account with
many is left *behind*, and catches up by turns, in the log's order. Only its commands overtake.

Memory knows exactly what is left. The partition's row says no more than is true: where it cannot
name all who are behind, it has only the lowest cursor. Applying an event twice changes nothing.
"""

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

from fairlane.ingest.log.seam import Log, LogRecord
from fairlane.processors import outlines
from fairlane.processors.outlines import Batch, Outline, in_batches, outline
from fairlane.processors.reading import Chunk, Reader, record_size, transaction_weight
from fairlane.schemas.errors import Unavailable
from fairlane.schemas.stamps import Cursor, PartitionCursors

_NAMED_ACCOUNTS = 64  # what the partition's row has room for
_MOST_SPANS = 16  # of one account; beyond these, its turns also read what lies between them
_ACCOUNT_WEIGHT = 1  # what each account of a turn adds to its events

_KEPT_BYTES = 8 << 20  # of records; the rest are read from the log again
_READ_BYTES = 2 << 20
_PAGE_BYTES = 512 << 10  # what one turn looks through


@dataclass(slots=True)
class _Behind:
    """Where one account's events are that have yet to be applied."""

    spans: list[tuple[Cursor, Cursor]]  # each from a start until an end
    weight: int = 0  # of all that it has had here
    overtaken: set[tuple[int, int]] | None = None  # its commands among them that have been applied
    tier: str | None = None  # named by an event that may yet have to place the account
    erased: bool = False
    # Its last command that waits. A resume must not pass the cancels before it.
    commanded: Cursor | None = None

    @property
    def cursor(self) -> Cursor:
        return self.spans[0][0]

    @property
    def has_commands(self) -> bool:
        return self.commanded is not None and not self.commanded.is_before(self.cursor)


@dataclass(slots=True)
class _Turn:
    room: int
    small: bool
    taken: dict[int, list[int]] = field(default_factory=dict)  # indexes, by offset


class Floods:
    """Reads one partition by turns, for whoever holds `in_use`.

    It counts what it has given out as applied. So if that fails, it must be thrown away.
    """

    def __init__(self, log: Log, reader: Reader, stored: PartitionCursors) -> None:
        self.in_use = threading.Lock()
        self.head = stored.head
        self.passing_over = False  # whether the head last had a flood, and little else
        self._log = log
        self._reader = reader
        self._line = OrderedDict(
            (account, _Behind([(cursor, stored.head)], outlines.FLOOD_WEIGHT + 1))
            for account, cursor in stored.behind.items()
            if cursor.is_before(stored.head)
        )
        # Who has just fallen behind, or has little there and has published again. The last of them
        # has every other turn, and so does not wait for a line of thousands.
        self._hurried: dict[str, None] = {}
        self._hurry = True
        self._lowest = stored.lowest  # no account's cursor is lower
        self._served = 0  # accounts, since that was found
        self._kept: OrderedDict[int, Outline] = OrderedDict()  # by their starts' offsets
        self._kept_bytes = 0
        self._lacking: Cursor | None = None  # where the next turn begins, unless that is kept
        self._loaded: list[Outline] = []
        self._plan()

    @property
    def behind(self) -> bool:
        return bool(self._line)

    def read_head(self, records: Sequence[LogRecord]) -> Iterator[tuple[Chunk, PartitionCursors]]:
        """What need not give way, and the cursors to store with each chunk."""
        start, weight = self.head, 0
        only: dict[int, list[int]] = {}
        tiers: dict[str, str] = {}
        for consecutive in in_batches(outline(records, start)):
            batch = Batch(consecutive)
            for each in consecutive:
                accounts, wide = batch.giving_way(each, self._line)
                if accounts:
                    only[each.record.offset] = self._pass_over(batch, each, accounts, wide, tiers)
                if self._line:
                    self._keep(each)
        for chunk in self._reader.chunks(records, start, only):
            weight += chunk.weight
            self.head, chunk.tiers = chunk.end, tiers
            yield chunk, self._cursors()
        self.passing_over = self.behind and weight <= transaction_weight(small=True)
        self._plan()

    def load(self) -> None:
        """Read from the log what the next turn needs. Unlike the rest, safe at any time."""
        if lacking := self._lacking:
            self._loaded = self._read(lacking)

    def read_behind(self, small: bool, more: int = 0) -> tuple[Chunk, PartitionCursors]:
        """The next account's turn. Others in the same records get the room that is left."""
        first = self._next()
        self._hurry = not (self._hurry and self._hurried)
        page = self._page(self._line[first].cursor)
        places = defaultdict(list)
        for each in page:
            for account in each.indexes:
                places[account].append(each)
        turn = _Turn(min(transaction_weight(small) + more, transaction_weight(False)), small)
        for account in dict.fromkeys(chain([first], places)):
            behind = self._line.get(account)
            if behind and page[0].start.offset <= behind.cursor.offset < page[-1].end.offset:
                reached = self._take(account, behind, places[account], turn) or page[-1].end
                self._advance(account, behind, reached)
                if turn.room <= 0:
                    break
        self._plan()
        parts = [
            (each, sorted(own)) for each in page if (own := turn.taken.get(each.record.offset))
        ]
        chunk = self._reader.some((x.record, x.end.time_ms, own) for x, own in parts)
        return chunk, self._cursors()

    def _pass_over(
        self, batch: Batch, each: Outline, accounts: list[str], wide: bool, tiers: dict[str, str]
    ) -> list[int]:
        """Leave these accounts behind in a record, and return the indexes of what remains."""
        overtaking, weights = batch.overtaking(each), batch.weights[each]
        placing = {
            x.account: x.tier for x in reversed(each.events) if x.tier and type(x.tier) is str
        }
        for account in accounts:
            behind = self._line.get(account)
            if behind is None:
                behind = self._line[account] = _Behind([(each.start, each.end)])
            elif not behind.spans[-1][1].is_before(each.start) or len(behind.spans) >= _MOST_SPANS:
                behind.spans[-1] = behind.spans[-1][0], each.end
            else:
                behind.spans.append((each.start, each.end))
            if not wide and behind.weight <= outlines.FLOOD_WEIGHT:
                self._hurried.pop(account, None)
                self._hurried[account] = None
            behind.weight += weights[account]
            behind.tier = behind.tier or placing.get(account)
        passed = set(accounts)
        for index in batch.commands(each):
            if (event := each.events[index]).account not in passed:
                continue
            behind = self._line[event.account]
            if index in overtaking and (event.stops or not (behind.has_commands or behind.erased)):
                behind.overtaken = behind.overtaken or set()
                behind.overtaken.add((each.record.offset, index))
                behind.erased |= event.type == "erase"
                if behind.tier:
                    tiers[event.account] = behind.tier
            else:
                overtaking.discard(index)
                if event.type in outlines.COMMANDS:
                    behind.commanded = Cursor(each.record.offset, index)
        others = (own for account, own in each.indexes.items() if account not in passed)
        return sorted(overtaking.union(*others))

    def _take(
        self, account: str, behind: _Behind, page: Sequence[Outline], turn: _Turn
    ) -> Cursor | None:
        """Add an account's events to a turn. If there is no room for all, say where it stopped."""
        cursor, head, overtaken = behind.cursor, self.head, behind.overtaken
        for each in page:
            offset = each.record.offset
            if offset < cursor.offset:
                continue
            first = cursor.index if offset == cursor.offset else 0
            until = len(each.events) if offset < head.offset else head.index
            taken = turn.taken.setdefault(offset, [])
            for index in each.indexes[account]:
                if overtaken and (offset, index) in overtaken:
                    overtaken.remove((offset, index))
                elif first <= index < until:
                    if turn.room <= 0:
                        return Cursor(offset, index, each.end.time_ms)
                    taken.append(index)
                    turn.room -= each.weight(index, turn.small)
                    behind.tier = None
        turn.room -= _ACCOUNT_WEIGHT
        return None

    def _advance(self, account: str, behind: _Behind, reached: Cursor) -> None:
        """The account goes last, or has caught up."""
        self._served += 1
        behind.spans = [(max(x, reached), end) for x, end in behind.spans if reached.is_before(end)]
        if behind.spans:
            self._line.move_to_end(account)
        else:
            del self._line[account]
        if not behind.spans or behind.weight > outlines.FLOOD_WEIGHT:
            self._hurried.pop(account, None)

    def _next(self) -> str:
        return next(reversed(self._hurried) if self._hurry and self._hurried else iter(self._line))

    def _plan(self) -> None:
        if self._line:
            cursor = self._line[self._next()].cursor
            self._lacking = None if cursor.offset in self._kept else cursor
        else:
            self._hurry = True
            self._line, self._hurried = OrderedDict(), {}  # an emptied table keeps its size
            self._kept, self._kept_bytes, self._lacking, self._loaded = OrderedDict(), 0, None, []

    def _page(self, cursor: Cursor) -> list[Outline]:
        """Consecutive records from the cursor on, as far as the head has read."""
        loaded, self._loaded = self._loaded, []
        if cursor.offset not in self._kept and all(x.start.offset != cursor.offset for x in loaded):
            loaded = self._read(cursor)
        known = {each.start.offset: each for each in loaded}
        page: list[Outline] = []
        offset, size = cursor.offset, 0
        while size < _PAGE_BYTES and offset < self.head.reached:
            if (each := self._kept.get(offset) or known.get(offset)) is None:
                break
            page.append(each)
            offset, size = each.end.offset, size + record_size(each.record)
        for each in loaded:
            self._keep(each)
        return page

    def _read(self, cursor: Cursor) -> list[Outline]:
        """Less at a time when many are behind, so that their records do not push each other out."""
        size = min(_READ_BYTES, max(_PAGE_BYTES, _KEPT_BYTES // (2 * len(self._line) or 1)))
        records = self._log.read(self._reader.topic, self._reader.partition, cursor.offset, size)
        if not records:
            raise Unavailable(f"the log has not returned offset {cursor.offset} again")
        return list(outline(records, Cursor(cursor.offset, 0, cursor.time_ms)))

    def _keep(self, each: Outline) -> None:
        if not each.start.index and each.start.offset not in self._kept:
            self._kept[each.start.offset] = each
            self._kept_bytes += record_size(each.record)
            while self._kept_bytes > _KEPT_BYTES:
                self._kept_bytes -= record_size(self._kept.popitem(last=False)[1].record)

    def _cursors(self) -> PartitionCursors:
        """What to store. It names no account of which a restart must know more than its cursor."""
        head, line = self.head, self._line
        few = len(line) <= _NAMED_ACCOUNTS
        if few or self._served >= len(line) // 8:  # so that finding it costs little for each
            self._lowest = min([head, *(each.spans[0][0] for each in line.values())])
            self._served = 0
        if few and not any(x.erased or x.tier or x.has_commands for x in line.values()):
            named = {x: each.cursor for x, each in line.items() if each.cursor.is_before(head)}
            return PartitionCursors(head, named)
        return PartitionCursors(self._lowest)
