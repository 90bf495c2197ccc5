"""Checks that the rows of groups agree with the records from which they are derived."""

from collections import Counter
from collections.abc import Iterator

from fairlane.dequeue.audit.page import Page
from fairlane.dequeue.scheduler.groups.tally import Tally
from fairlane.dequeue.views.owners import is_arriving
from fairlane.fdb_layer import groups, layout, waiters
from fairlane.fdb_layer.engines.seam import Row, Span
from fairlane.fdb_layer.groups import Seat
from fairlane.fdb_layer.records import decode_record, read_copies
from fairlane.fdb_layer.sweep_index import SweepIndex
from fairlane.fdb_layer.timers import Timer, Timers
from fairlane.schemas.groups import Ending, Membership
from fairlane.schemas.records import Record
from fairlane.schemas.stamps import stamp_ms

_PREFIX_BYTES = len(groups.group_prefix(bytes(layout.ACCOUNT_BYTES), ""))
_MOST_SEATS = 20_000  # that one transaction counts
_SEARCHED_TIMERS = 2_000


def check_places(page: Page, rows: list[Row]) -> None:
    """For records. Each place that a group counts, or that waits, has the rows that say so."""
    records = {key: x for key, value in rows if (x := decode_record(value)).groups}
    places = [
        (key, groups.group_prefix(key[1:], each.group), each)
        for key in _settled(page, list(records))
        for each in records[key].groups
    ]
    headers = groups.read_headers(page.tx, list({x[1]: None for x in places}), snapshot=False)
    span_ms = groups.span_ms(page.unit.window_ms)
    unswept_ms = page.unit.now_ms - span_ms
    awaited = {prefix for prefix in headers if groups.first_then(page.tx, prefix)}
    wanted = [
        (key, place, row)
        for key, prefix, place in places
        if not (prefix in headers and headers[prefix].began_after(stamp_ms(place.stamp), span_ms))
        for kept in [prefix in awaited or stamp_ms(place.stamp) > unswept_ms]
        for row in _rows_for(key[1:], records[key], prefix, place, kept)
    ]
    faulty: dict[bytes, list[bytes]] = {}  # with the seats to write afresh
    for (key, place, row), value in zip(
        wanted, page.tx.get_many([row for *_, row in wanted]), strict=True
    ):
        if value is None:
            faulty.setdefault(key, [])
        elif _field(row) == groups.SEATS:
            seat, right = (
                groups.decode_seat(value),
                Seat.of(place, layout.function_of(key), records[key].id),
            )
            # Another record may have the place too, if its member did not fit in this one.
            if seat.identity == key[1:] and seat.stamp == place.stamp and _differ(seat, right):
                faulty.setdefault(key, []).append(row)
    for key, seats in faulty.items():
        if not is_arriving(page.unit, key[1:], records[key]) and page.mend(
            "wrong_member", key[1:], key
        ):
            for row in seats:
                page.tx.clear(row)  # `check_counts` comes later
            _derive(page, layout.function_of(key), records[key])


def check_seats(page: Page, rows: list[Row]) -> None:
    """For the rows of groups. A seat that is pending has a record whose end will reach it."""
    values = dict(rows)
    keys = _settled(page, [key for key in values if _field(key) == groups.SEATS])
    seats = {x: seat for x in keys if not (seat := groups.decode_seat(values[x])).ending}
    copies = read_copies(page.tx, list({seat.identity: None for seat in seats.values()}))
    for key, seat in seats.items():
        if seat.identity not in copies:
            page.report("lost_member", seat.function, key)


def check_counts(page: Page, rows: list[Row]) -> None:
    """For the rows of groups."""
    for prefix in _headers(page, rows):
        seats = page.tx.scan(layout.under(prefix + groups.SEATS, _MOST_SEATS))
        if len(seats) == _MOST_SEATS:
            page.unjudged.append(_account(prefix))
            continue
        found = Counter(groups.decode_seat(value).ending for _, value in seats)
        stored = layout.read_counters(page.tx.get(prefix + groups.COUNTS), len(Ending))
        delta = layout.counters(*(found[each] - stored[each] for each in Ending))
        if delta and page.mend("wrong_group_count", _account(prefix), prefix + groups.HEADER):
            page.tx.add(prefix + groups.COUNTS, delta, 8 * len(Ending))
            _set_timer(page, prefix)


def check_timers(page: Page, rows: list[Row]) -> None:
    """For the rows of groups. One that has ended, and whose `then` waits, is about to be seen."""
    span_ms = groups.span_ms(page.unit.window_ms)
    keys = _settled(page, [key for key, _ in rows if _field(key) == groups.THENS])
    ended = [
        key
        for key in keys
        if (standing := groups.read_standing(page.tx, key[:_PREFIX_BYTES], span_ms, True))
        and standing.finished
    ]
    if not ended:
        return
    timers = layout.TIMERS + groups.GROUP_TIMER
    found = page.tx.scan(Span(timers, layout.end_of(timers), _SEARCHED_TIMERS), snapshot=True)
    subjects = {layout.GROUPS + Timer.at(key).subject for key, _ in found}
    for key in ended:
        if key[:_PREFIX_BYTES] in subjects:
            continue
        if len(found) == _SEARCHED_TIMERS:
            page.unjudged.append(_account(key))
        elif page.mend("stalled_group", _account(key), key):
            _set_timer(page, key[:_PREFIX_BYTES])


def _rows_for(
    identity: bytes, record: Record, prefix: bytes, place: Membership, kept: bool
) -> Iterator[bytes]:
    """Unless it is sure to be `kept`, a group whose members have all ended may have been swept."""
    if place.awaits_group:
        yield from (prefix + groups.HEADER, groups.then_key(prefix, identity))
    if place.index >= 0 and (kept or not place.counts_as):
        yield from (prefix + groups.HEADER, groups.seat_key(prefix, place.index))
    item = waiters.awaited_by(identity[: layout.FUNCTION_BYTES], place)
    if item and not place.ending and record.item is None:
        yield waiters.wait_key(item, place.dead, identity)


def _differ(seat: Seat, right: Seat) -> bool:
    """In whether the group waits. Two views of an end may differ in which it was."""
    return bool(seat.ending) != bool(right.ending)


def _derive(page: Page, function: bytes, record: Record) -> None:
    unit = page.unit
    tally, sweep_index = Tally(page.tx, unit.now_ms, unit.window_ms), SweepIndex(unit.window_ms)
    tally.note(function, record)
    tally.flush(Timers(page.tx, unit.now_ms), sweep_index)
    sweep_index.write(page.tx, unit.database.rng.randbytes(8))


def _set_timer(page: Page, prefix: bytes) -> None:
    Timers(page.tx, page.unit.now_ms).set(groups.GROUP_TIMER, page.unit.now_ms, prefix[1:])


def _settled(page: Page, keys: list[bytes]) -> list[bytes]:
    """Those of accounts that no move or replay has only a part of here."""
    page.unit.load_accounts(map(_account, keys))
    homes = (page.unit.account(_account(key)).home for key in keys)
    return [x for x, home in zip(keys, homes, strict=True) if home and home.state == "owner"]


def _headers(page: Page, rows: list[Row]) -> list[bytes]:
    keys = [key for key, _ in rows if _field(key) == groups.HEADER]
    return [key[:_PREFIX_BYTES] for key in _settled(page, keys)]


def _field(key: bytes) -> bytes:
    return key[_PREFIX_BYTES : _PREFIX_BYTES + 1] if key.startswith(layout.GROUPS) else b""


def _account(key: bytes) -> bytes:
    return key[1 : 1 + layout.ACCOUNT_BYTES]
