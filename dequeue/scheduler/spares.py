"""Keeping duplicates as spares, and bringing one back after a cancel that was applied late.

An enqueue that meets an item adds nothing. But a cancel from over a dedupe window before that
enqueue may still be on its way, and it frees the id. Spares are markers, so they move with their
account, and are swept as soon as all the cancels that old have been applied.
"""

from collections.abc import Iterator

from fairlane.dequeue.scheduler.scopes import Function
from fairlane.dequeue.scheduler.state import State
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.records import decode_copy, fill_payloads, read_copies
from fairlane.schemas.messages import pack
from fairlane.schemas.records import Copy, FunctionName, Record
from fairlane.schemas.spares import Spare
from fairlane.schemas.stamps import stamp_ms

_PIECE_BYTES = 60_000

# No stamp is further ahead of the clock, so a cancel whose window ends after that frees no spare.
_AHEAD_MS = 600_000


class Spares:
    """For one call of `merge_copies`."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._new: list[tuple[FunctionName, Copy]] = []
        self._freed: dict[tuple[Function, str], None] = {}

    def meet(self, function: Function, ours: Copy | None, theirs: Copy) -> None:
        """Before the two are merged."""
        record, old = theirs.record, ours.record.item if ours else None
        if ours and old and record.item and old.stamp != record.item.stamp:
            if record.item.stamp > old.stamp:
                self._keep(function, theirs, old.stamp)
            elif not ours.record.lacks_payload:
                later = Copy(Record(record.id, old, tags=ours.record.tags), ours.data)
                fill_payloads(self._state.tx, [(function.id, later)])
                self._keep(function, later, record.item.stamp)
        end = record.cancelled or (ours.record.cancelled if ours else None)
        if (record.spare or (end and end.until_ms < self._state.now_ms + _AHEAD_MS)) and (
            old or record.item or _has_no_lease_elsewhere(function)
        ):
            self._freed[function, record.spare.id if record.spare else record.id] = None

    def to_merge(self) -> list[tuple[FunctionName, Copy]]:
        """Once the copies have been: the new spares, and those whose ids are free."""
        tx, freed = self._state.tx, self._freed
        firsts = read_copies(tx, [_identity(x, piece_id(id, 0)) for x, id in freed])
        back = []
        for function, id in freed if firsts else ():
            first = firsts.get(_identity(function, piece_id(id, 0)))
            if first and (spare := first.record.spare):
                back += [(function.info.name, copy) for copy in self._if_free(function, spare)]
        return self._new + back

    def _keep(self, function: Function, copy: Copy, met: bytes) -> None:
        id, item = copy.record.id, copy.record.item
        if item is None or item.revision or copy.data is None:
            return  # one that has run is no duplicate: the merge prefers it
        value = pack(Copy(Record(id, item, tags=copy.record.tags), copy.data))
        starts = range(0, len(value), _PIECE_BYTES)
        until_ms = max(0, stamp_ms(item.stamp) - self._state.window_ms)
        for number, start in enumerate(starts):
            piece = value[start : start + _PIECE_BYTES]
            spare = Spare(item.stamp, stamp_ms(met), until_ms, id, len(starts), piece)
            self._new.append((function.info.name, Copy(Record(piece_id(id, number), spare=spare))))

    def _if_free(self, function: Function, spare: Spare) -> Iterator[Copy]:
        pieces = [_identity(function, piece_id(spare.id, n)) for n in range(spare.pieces)]
        found = read_copies(self._state.tx, [identity := _identity(function, spare.id), *pieces])
        own = found.pop(identity, None)
        if own is None or (own.record.item and not own.record.lacks_payload):
            return
        parts = [x for y in found.values() if (x := y.record.spare) and x.stamp == spare.stamp]
        is_free = spare.met_ms <= own.record.closed_until_ms < stamp_ms(spare.stamp)
        if is_free and len(parts) == spare.pieces:
            yield decode_copy(b"".join(each.piece for each in parts))


def _has_no_lease_elsewhere(function: Function) -> bool:
    """During a move, a spare waits for the item that it met, which may still be running."""
    home = function.account.known_home
    return home.state == "replaying" or not (home.departed or home.awaits(function.id))


def piece_id(id: str, number: int) -> str:
    return f"\0spare {number} {id}"


def _identity(function: Function, id: str) -> bytes:
    return function.id + layout.digest(id)
