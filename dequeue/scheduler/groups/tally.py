"""Brings groups' rows up to date with the records that one round has written."""

from collections import Counter, defaultdict

from msgspec.structs import replace

from fairlane.fdb_layer import groups as rows
from fairlane.fdb_layer import layout, waiters
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.fdb_layer.groups import Header, Seat
from fairlane.fdb_layer.sweep_index import SweepIndex
from fairlane.fdb_layer.timers import Timers
from fairlane.schemas.groups import AWAITED, CANCEL, THEN, Ending, Membership
from fairlane.schemas.messages import pack
from fairlane.schemas.records import Record
from fairlane.schemas.stamps import stamp_ms

_Noted = list[tuple[Membership, Seat]]


class Tally:
    """A member's seat keeps it from counting twice."""

    def __init__(self, tx: Transaction, now_ms: int, window_ms: int) -> None:
        self._tx = tx
        self._now_ms = now_ms
        self._span_ms = rows.span_ms(window_ms)
        self._noted: dict[bytes, _Noted] = defaultdict(list)
        self._awaited: dict[bytes, None] = {}  # items whose waiters may have to be told

    def note(self, function: bytes, record: Record) -> None:
        """For each write of a record with places. It is how an end reaches all who wait for it."""
        for each in record.groups:
            if each.index != AWAITED:
                seat = Seat.of(each, function, record.id)
                self._noted[rows.group_prefix(function, each.group)].append((each, seat))
        self._awaited |= dict.fromkeys(waiters.write_waits(self._tx, function, record))

    def flush(self, timers: Timers, sweep_index: SweepIndex) -> None:
        while self._awaited:
            timers.set(waiters.WAITERS_TIMER, self._now_ms, self._awaited.popitem()[0])
        if not self._noted:
            return
        tx = self._tx
        stored = rows.read_headers(tx, list(self._noted), snapshot=True)
        headers, seats = {}, dict[bytes, dict[bytes, Seat]]()
        for prefix, noted in self._noted.items():
            headers[prefix], seats[prefix] = self._sort(prefix, stored.get(prefix, Header()), noted)
        keys = [key for own in seats.values() for key in own]
        values = dict(zip(keys, tx.get_many(keys), strict=True))
        for prefix, header in headers.items():
            header = self._seat(prefix, header, seats[prefix], values)
            if header != stored.get(prefix, Header()):
                touched_ms, id = max(self._now_ms, header.last_ms), self._noted[prefix][0][0].group
                header = replace(header, touched_ms=touched_ms, id=id)
                tx.set(prefix + rows.HEADER, pack(header))
                if prefix not in stored:
                    sweep_index.add(prefix, header.touched_ms + self._span_ms)
            timers.set(rows.GROUP_TIMER, self._now_ms, prefix[len(layout.GROUPS) :])
        self._noted.clear()

    def _sort(
        self, prefix: bytes, header: Header, noted: _Noted
    ) -> tuple[Header, dict[bytes, Seat]]:
        """Take in cancels and `then` items, and return the seats of the group's current members."""
        tx, span_ms = self._tx, self._span_ms
        seats: dict[bytes, Seat] = {}
        for each, seat in sorted(noted, key=lambda pair: pair[0].stamp):
            time_ms = stamp_ms(each.stamp)
            if each.index == CANCEL:
                if time_ms > header.cancelled_ms:
                    header = replace(header, cancelled_ms=time_ms, cursor=0)
                continue
            if each.index == THEN:
                key = rows.then_key(prefix, seat.identity)
                if not each.awaits_group:
                    tx.clear(key)
                    continue
                tx.set(key, pack(seat))
                header = replace(header, touched_ms=header.touched_ms + 1)  # see `_seat`
            if header.began_after(time_ms, span_ms):
                continue
            if header.is_over_by(time_ms, span_ms):
                tx.clear_range(prefix + rows.COUNTS, prefix + rows.THENS)
                seats.clear()
            header = header.with_event(time_ms, each.size, span_ms)
            if each.index != THEN:
                key = rows.seat_key(prefix, each.index)
                seats[key] = max(seat, seats.get(key, seat), key=lambda one: one.progress)
            elif not seat.is_workflows:
                header = replace(header, then=(seat.function, seat.id))
        return header, seats

    def _seat(
        self,
        prefix: bytes,
        header: Header,
        seats: dict[bytes, Seat],
        old: dict[bytes, bytes | None],
    ) -> Header:
        changes: Counter[Ending] = Counter()
        for key, seat in seats.items():
            was = rows.decode_seat(value) if (value := old[key]) else None
            if was and was.progress >= seat.progress:
                continue
            self._tx.set(key, pack(seat))
            changes[seat.ending] += 1
            if was:
                changes[was.ending] -= 1
            if was is None or not seat.ending:
                # A write of the header, so that a cancel or a sweep under way cannot miss this.
                header = replace(header, touched_ms=header.touched_ms + 1)
            if seat.is_open and header.is_cancelled(self._span_ms):
                header = replace(header, cursor=0)
        if delta := layout.counters(*(changes[each] for each in Ending)):
            self._tx.add(prefix + rows.COUNTS, delta, 8 * len(Ending))
        return header
