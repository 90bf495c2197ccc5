"""A page of one database's items that match a filter, the latest first.

An item's *place* is the time from which it has had its state, and then its identity. The shelves
and the rosters each give places that may match, in order. Each is then checked against its record.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property
from heapq import merge
from itertools import chain, groupby, islice
from operator import itemgetter
from typing import NamedTuple

from fairlane.dequeue.scheduler.leasing import first_terms
from fairlane.dequeue.views.history import records_of
from fairlane.dequeue.views.look import look_at
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.rosters import Roster, read_rosters
from fairlane.fdb_layer.search import shelves
from fairlane.fdb_layer.search.shelves import PLACE_BYTES, SPILLED, TERM_BYTES, Shelf
from fairlane.fdb_layer.search.trie import Reads
from fairlane.fdb_layer.shard_totals import read_shard_totals
from fairlane.schemas.events import LAST_MS
from fairlane.schemas.merging import merge as merged
from fairlane.schemas.records import FunctionName, Record, own_function

# A page ends early once it has cost so much, counted as `Reads` does.
MOST_COST = 20_000_000
_RECORD_COST, _STEP_COST = 8_000, 200
_STEPS = 500  # places that are passed over between two looks at the cost
_MOST_LABELLED = 2_000

_TIME = layout.TIME_BYTES
_FUNCTION = slice(_TIME, _TIME + layout.FUNCTION_BYTES)
_NAME = slice(_TIME + layout.ACCOUNT_BYTES, _FUNCTION.stop)  # the same in any account

# A place, and the state that its item may have. With no state, it only says how far a source is.
_Lead = tuple[bytes, str]


class Filter(NamedTuple):
    states: frozenset[str]
    account: str | None = None
    env: str | None = None
    function: str | None = None
    id: str | None = None
    tag: str | None = None
    group: str | None = None
    executor: str | None = None
    since_ms: int = 0
    until_ms: int = LAST_MS
    purged: bool = False  # also gives those that a purge has yet to clear, as cancelled

    def takes(self, name: FunctionName, record: Record) -> bool:
        return (
            name != own_function(name.account)
            and self.account in (None, name.account)
            and self.env in (None, name.env)
            and self.function in (None, name.function)
            and self.id in (None, record.id)
            and (self.tag is None or self.tag in record.tags)
            and (self.group is None or any(x.group == self.group for x in record.groups))
        )


class Hit(NamedTuple):
    place: bytes
    state: str
    name: FunctionName
    record: Record
    moving: bool  # then another database may know better
    executor: str | None = None
    expires_ms: int = 0
    via: bytes = b""  # the place of the marker that says it is in the wanted group, if one does

    @property
    def order(self) -> bytes:
        return self.via or self.place


class Page(NamedTuple):
    hits: list[Hit]
    last: bytes | None  # the last place that it covers, if there may be more


def search_page(unit: UnitOfWork, wanted: Filter, before: bytes | None, limit: int) -> Page:
    search, hits = _Search(unit, wanted, before), list[Hit]()
    leads: list[_Lead] = []
    for place, own in groupby(merge(*search.sources(), reverse=True), itemgetter(0)):
        leads += ((place, state) for state in {state for _, state in own if state})
        search.reads.cost += _STEP_COST
        spent = search.reads.cost > MOST_COST
        if spent or len(leads) > limit:
            hits += search.check(leads)
            if spent or len(hits) > limit:
                return Page(hits, place)
            leads = []
    return Page(hits + search.check(leads), None)


class _Search:
    def __init__(self, unit: UnitOfWork, wanted: Filter, before: bytes | None) -> None:
        self.reads = Reads(unit.tx)
        self._unit, self._wanted, self._before = unit, wanted, before
        self._low = layout.time(wanted.since_ms)
        self._end = min(layout.time(wanted.until_ms), before or b"\xff")  # the first to leave out
        self._account = layout.account_id(wanted.account) if wanted.account else b""
        self._id = layout.digest(wanted.id) if wanted.id else b""
        self._function = shelves.function_label(wanted.function) if wanted.function else b""
        self._label = shelves.group_label(wanted.group) if wanted.group else b""
        self._label = shelves.tag_label(wanted.tag) if wanted.tag else self._label
        self._names: dict[bytes, FunctionName] = {}  # by `_NAME`

    @cached_property
    def _leases(self) -> dict[bytes, tuple[Roster, int]]:
        return {
            identity: (grant, slot)
            for grant in self._rosters(layout.LEASES)
            for slot, identity in grant.present(self._account)
        }

    def sources(self) -> Iterator[Iterator[_Lead]]:
        states, tx = self._wanted.states, self._unit.tx
        self._listed, self._shelves = shelves.read_listed(tx)[0], shelves.read_shelves(tx)
        if self._wanted.group is not None:
            yield from self._spilled()
        if self._low >= self._end:
            return
        if "running" in states:
            yield self._of_members(self._running(), "running")
        if self._wanted.executor is not None:
            return
        pending = self._rosters(layout.PENDING) if "queued" in states else []
        if not self._label:  # an item that has one is always listed
            members = (
                layout.time(roster.ready[slot]) + identity
                for roster in pending
                for slot, identity in roster.present(self._account)
            )
            yield self._of_members(members, "queued")
        # A backlog that has gone leaves its entries behind, until the sweeper's next pass.
        waits = pending or any(filed for filed, _, _ in read_shard_totals(tx).values())
        for state in states if waits else states - {"queued"}:
            yield from self._of_state(state, self._low, self._end)

    def check(self, leads: list[_Lead]) -> list[Hit]:
        unit, hits = self._unit, []
        self.reads.cost += _RECORD_COST * len(leads)
        own = [(place, state, b"") for place, state in leads if state != SPILLED]
        own += self._members_behind([place for place, state in leads if state == SPILLED])
        records = records_of(unit, [place[_TIME:] for place, _, _ in own])
        names = look_at(unit).names(identity[: layout.FUNCTION_BYTES] for identity in records)
        look_at(unit).load_accounts(node[: layout.ACCOUNT_BYTES] for node in names)
        for place, state, via in own:
            wanted = self._wanted._replace(group=None) if via else self._wanted
            record, name = records.get(identity := place[_TIME:]), names.get(place[_FUNCTION])
            if not (record and name and wanted.takes(name, record)):
                continue
            home = look_at(unit).account(identity[: layout.ACCOUNT_BYTES]).home
            if home is None or home.vacated:
                continue
            hit = Hit(place, state, name, record, home.unsettled, via=via)
            if identity not in self._leases:
                if is_current(hit):
                    hits.append(hit)
                elif self._wanted.purged and shelves.standing(record) == _claimed(hit):
                    hits.append(hit._replace(state="cancelled", record=merged(record, record)))
            elif state == "running" and record.item:
                grant, slot = self._leases[identity]
                assert grant.holder is not None
                terms = grant.terms.get(slot) or first_terms(grant.holder, record, record.item)
                hits.append(
                    hit._replace(executor=grant.holder.executor, expires_ms=terms.expires_ms)
                )
        return hits

    def _spilled(self) -> Iterator[Iterator[_Lead]]:
        """The markers of the group's members whose records have too many groups to name it."""
        wanted = Filter(frozenset(), self._wanted.account, group=self._wanted.group)
        markers = _Search(self._unit, wanted, self._before)
        markers.reads, markers._listed, markers._shelves = self.reads, self._listed, self._shelves
        return markers._of_state(SPILLED, markers._low, markers._end)

    def _members_behind(self, places: list[bytes]) -> Iterator[tuple[bytes, str, bytes]]:
        """For those markers' items that may match: the place, the state, and the marker's place."""
        wanted, markers = self._wanted, records_of(self._unit, [x[_TIME:] for x in places])
        members = {
            marker.groups[0].member: via
            for via in places
            if (marker := markers.get(via[_TIME:]))
            and shelves.standing(marker) == (SPILLED, layout.time_at(via, 0))
            and marker.groups[0].group == wanted.group
        }
        for identity, record in records_of(self._unit, list(members)).items():
            holder = self._leases[identity][0].holder if identity in self._leases else None
            found = ("running", holder.started_ms) if holder else shelves.standing(record)
            if (
                found
                and found[0] in wanted.states
                and wanted.since_ms <= found[1] < wanted.until_ms
                and wanted.executor in (None, holder and holder.executor)
                and all(each.group != wanted.group for each in record.groups)
            ):
                yield layout.time(found[1]) + identity, found[0], members[identity]

    def _rosters(self, space: bytes) -> list[Roster]:
        return read_rosters(self._unit.tx, space, self._id or self._account)

    def _running(self) -> list[bytes]:
        """Their places. The entries that they had while queued tell which may have a rare label."""
        leases = self._leases
        if self._label and leases:
            queued = chain(*self._of_state("queued", b"", layout.time(LAST_MS)))
            labelled = {place for place, _ in islice(queued, _MOST_LABELLED)}
            if next(queued, None) is None:
                leases = {x: leases[x] for place in labelled if (x := place[_TIME:]) in leases}
        return [
            layout.time(grant.holder.started_ms) + identity
            for identity, (grant, _) in leases.items()
            if grant.holder and self._wanted.executor in (None, grant.holder.executor)
        ]

    def _of_members(self, places: Iterable[bytes], state: str) -> Iterator[_Lead]:
        own = sorted(self._narrowed(list(places), self._low, self._end), reverse=True)
        for start in range(0, len(own), _STEPS):
            some = self._named(page := own[start : start + _STEPS])
            yield from ((place, state) for place in some)
            yield page[-1], ""

    def _of_state(self, state: str, low: bytes, end: bytes) -> Iterator[Iterator[_Lead]]:
        yield self._leads(sorted(self._listed.get(state, ()), reverse=True), state, low, end)
        yield from (self._of_shelf(x, low, end) for x in self._shelves if x.state == state)

    def _of_shelf(self, shelf: Shelf, low: bytes, end: bytes) -> Iterator[_Lead]:
        terms = [self._account, self._id or self._label or self._function]
        found = [self._times(shelf, term[:TERM_BYTES], low, end) for term in terms if term]
        for time, wanted in _common(found) if found else [(b"", True)]:
            first, last = (time + self._account,) * 2 if time else (low, end)
            if wanted and first < end:
                last = end if end.startswith(last) else last
                for entries in shelf.entries.descending(self.reads, first, last):
                    yield from self._leads(entries, shelf.state, low, end)
            if time and time < end:
                yield time, ""

    def _times(self, shelf: Shelf, term: bytes, low: bytes, end: bytes) -> Iterator[bytes]:
        postings = shelf.postings.descending(self.reads, term + low, term + end[:_TIME])
        return (posting[TERM_BYTES:] for posting, _ in groupby(chain.from_iterable(postings)))

    def _leads(self, entries: list[bytes], state: str, low: bytes, end: bytes) -> Iterator[_Lead]:
        label = self._label or self._function
        labelled = [each for each in entries if each.endswith(label)] if label else entries
        places = self._narrowed(labelled, low, end)
        for each in self._named(places) if self._label else places:
            yield each[:PLACE_BYTES], state
        # This may become a cursor, which must tell an account of no other.
        if entries and low <= (last := entries[-1]) < end and last.startswith(self._account, _TIME):
            yield last[:PLACE_BYTES], ""

    def _narrowed(self, places: list[bytes], low: bytes, end: bytes) -> list[bytes]:
        """By all that a place shows. Entries will do as well."""
        env = self._wanted.env
        parts = [(self._account, _TIME), (self._id, _FUNCTION.stop)]
        parts.append(
            (layout.environment_id("", env)[layout.ACCOUNT_BYTES :] if env else b"", _NAME.start)
        )
        for part, at in parts:
            if part:
                places = [each for each in places if each.startswith(part, at)]
        return [each for each in places if low <= each < end]

    def _named(self, places: list[bytes]) -> list[bytes]:
        """Those of the function that is wanted, at a read for each name that it has not met."""
        function, names = self._wanted.function, self._names
        if function is None:
            return places
        unknown = {x[_NAME]: x[_FUNCTION] for x in places if x[_NAME] not in names}
        self.reads.cost += _RECORD_COST * len(unknown)
        found = look_at(self._unit).names(unknown.values())
        names |= {node[layout.ACCOUNT_BYTES :]: name for node, name in found.items()}
        return [
            x for x in places if (name := names.get(x[_NAME])) is None or name.function == function
        ]


def is_current(hit: Hit) -> bool:
    """Of one that does not run: whether its record has that state, from that time."""
    record = hit.record
    over = record.item and record.closes(record.item)  # purged, and yet to be cleared
    return not over and shelves.standing(record) == _claimed(hit)


def _claimed(hit: Hit) -> tuple[str, int]:
    return hit.state, layout.time_at(hit.place, 0)


def _common(sources: list[Iterator[bytes]]) -> Iterator[tuple[bytes, bool]]:
    """The times that all of them have; and now and then, with False, one of the first's."""
    heads = [next(each, b"") for each in sources]
    passed = 0
    while True:
        latest, shared = max(heads), len(set(heads)) == 1
        if not min(heads):
            return
        if shared or ((passed := passed + 1) >= _STEPS and heads[0] == latest):
            passed = 0
            yield latest, shared
        heads = [next(x, b"") if y == latest else y for x, y in zip(sources, heads, strict=True)]
