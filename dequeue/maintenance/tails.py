"""The end of a partition that its processor has yet to apply, and the keyed enqueues in it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from fairlane.fdb_layer import layout
from fairlane.ingest.log.seam import Log, LogRecord, pages
from fairlane.processors.reading import Reader
from fairlane.schemas.events import Enqueue
from fairlane.schemas.records import FunctionName
from fairlane.schemas.stamps import Cursor, Stamped

# Given some of a function's enqueues, it returns the stamps of those that are not in the database.
Missing = Callable[[list[Stamped]], list[bytes]]

_Keyed = list[tuple[bytes, int, Stamped]]  # each with its function and offset


@dataclass(slots=True)
class _Stretch:
    """Where one function's keyed enqueues lie."""

    start: Cursor
    stamp: bytes  # none that is still to be applied is earlier
    last: int = 0
    last_forward: int = -1  # only a forward is earlier than what lies before it


class Tail:
    """It reads each record once, however long the processor stays away, and keeps no event."""

    def __init__(self, log: Log, reader: Reader) -> None:
        self._log = log
        self._reader = reader
        self._start = self._end = Cursor()
        self._stretches: dict[bytes, _Stretch] = {}

    def cover(self, start: Cursor, end: int) -> None:
        """Know the records from `start` until `end`."""
        if start.is_before(self._start) or not start.offset < self._end.offset <= end:
            self._start = self._end = start
            self._stretches = {}
        elif self._start.is_before(start):
            self._start = start
            self._stretches = {x: y for x, y in self._stretches.items() if y.last >= start.offset}
        for begin, keyed, following in self._read(self._end, end):
            for function, offset, each in keyed:
                stretch = self._stretches.setdefault(function, _Stretch(begin, each.stamp))
                stretch.stamp, stretch.last = min(stretch.stamp, each.stamp), offset
                if each.via:
                    stretch.last_forward = offset
            self._end = following

    def earliest(
        self, function: bytes, applied: Cursor, wanted: bytes, missing: Missing
    ) -> bytes | None:
        """A stamp that no enqueue from `applied` on precedes. It is exact if before `wanted`."""
        stretch = self._stretches.get(function)
        if stretch is None or stretch.last < applied.offset:
            return None
        if stretch.stamp >= wanted:
            return stretch.stamp
        stamps: list[bytes] = []
        for begin, keyed, following in self._read(max(stretch.start, applied), stretch.last + 1):
            if not stamps:
                stretch.start = begin
            stamps += missing([each for own, _, each in keyed if own == function])
            if stamps and following.offset > stretch.last_forward:
                break
        if not stamps:
            del self._stretches[function]
            return None
        stretch.stamp = min(stamps)
        return stretch.stamp

    def _read(self, cursor: Cursor, end: int) -> Iterator[tuple[Cursor, _Keyed, Cursor]]:
        """Pieces, each between the cursors that come with it."""
        reader = self._reader
        for records in pages(self._log, reader.topic, reader.partition, cursor.offset, end):
            for chunk in reader.chunks(_without_unkeyed(records), cursor):
                keyed = [
                    (layout.function_id(FunctionName(x.account, x.env, x.function)), offset, each)
                    for each, (offset, _) in zip(chunk.events, chunk.places, strict=True)
                    if type(x := each.event) is Enqueue and x.key is not None
                ]
                yield cursor, keyed, chunk.end
                cursor = chunk.end


def _without_unkeyed(records: Sequence[LogRecord]) -> list[LogRecord]:
    """Most have no key, and are not worth parsing. An escape could spell the field's name."""
    return [
        each
        if each.value and (b'"key"' in each.value or b"\\u00" in each.value)
        else each._replace(value=b"[]")
        for each in records
    ]
