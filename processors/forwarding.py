"""The steps of applying that need other servers: route lookups, forwards and rejections."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import TypeVar

import msgspec
from msgspec import Raw

from fairlane.fdb_layer.database import Database, Opening, UnitOfWork
from fairlane.fdb_layer.intake import Routing, RoutingNeeded
from fairlane.ingest.log.seam import Entry, Log
from fairlane.processors.backend import Backend
from fairlane.processors.outcomes import outcome_entry
from fairlane.schemas.errors import Unavailable
from fairlane.schemas.event_json import encode_event
from fairlane.schemas.messages import PART_BYTES, Assigned, Forward, Forwarded, Rejection
from fairlane.schemas.routes import Assignment, Topic
from fairlane.schemas.stamps import Stamped

logger = logging.getLogger(__name__)

T = TypeVar("T")

_ENVELOPE_BYTES = 60
_RECENT_ERASES = 10_000


class Forwarder:
    def __init__(self, backend: Backend, database: Database) -> None:
        self.counts: Counter[str] = Counter()
        # While set, new accounts' events are held at once, so that no partition waits for a lookup.
        self.directory_down = False
        self._backend = backend
        self._database = database
        # Once for each erase, though every partition has a copy.
        self._forget = lru_cache(_RECENT_ERASES)(lambda _, account: backend.cache.forget(account))

    def commit(self, work: Callable[[Routing, UnitOfWork], T], *, opening: Opening = bool) -> T:
        """Run a transaction, doing the lookups and forwards that it asks for between attempts."""
        routing = Routing()
        while True:
            try:
                result = self._database.change(partial(work, routing), opening=opening)
            except RoutingNeeded as needed:
                routing.routes |= self._look_up(needed.tiers, needed.latest)
                forward(self._backend.log, needed.forwards)
                routing.forwarded.update(each.stamp for _, each in needed.forwards)
            else:
                for stamp, account in routing.erased.items():
                    self._forget(stamp, account)
                return result

    def probe_directory(self) -> None:
        if self.directory_down:
            try:
                self._backend.directory.find([""])
            except Unavailable:
                return
            self.directory_down = False

    def reject(self, rejections: Sequence[Rejection]) -> None:
        if rejections:
            topic = Topic(self._database.name, "rejected")
            values = map(msgspec.json.encode, rejections)
            self._backend.log.append([Entry(topic, topic.database, value) for value in values])
            self.counts["rejected"] += len(rejections)

    def _look_up(
        self, tiers: Mapping[str, str | None], latest: Mapping[str, bytes]
    ) -> Mapping[str, Assignment | None]:
        if tiers and not self.directory_down:
            try:
                routes = self._backend.directory.lookup_for_events(tiers, latest)
            except Unavailable as error:
                logger.warning("holding the events of new accounts: %s", error)
                self.directory_down = True
            else:
                # Log the assignments before using them. If the metadata's database were lost
                # first, an account could be assigned again, to a different shard.
                metadata = self._backend.config.metadata_database
                self._backend.log.append([outcome_entry(metadata, [Assigned(routes)])])
                return dict.fromkeys(tiers) | routes
        return dict.fromkeys(tiers)


def forward(log: Log, events: Iterable[tuple[Assignment, Stamped]]) -> None:
    """Publish events to their account's database, with their stamps and on their own lane."""
    groups: dict[tuple[str, Assignment, bool], list[list[Forwarded]]] = defaultdict(lambda: [[]])
    sizes: Counter[tuple[str, Assignment, bool]] = Counter()
    for to, each in events:
        group, text = (each.event.account, to, each.bulk), encode_event(each.event)
        size = len(text) + 2 * len(each.past or b"") + _ENVELOPE_BYTES
        sizes[group] += size
        if sizes[group] > PART_BYTES:
            groups[group].append([])
            sizes[group] = size
        groups[group][-1].append(Forwarded(each.stamp, Raw(text), each.past))
    entries = [
        Entry(
            Topic(to.database, "bulk" if bulk else "events"),
            account,
            msgspec.json.encode(Forward(to, record)),
        )
        for (account, to, bulk), records in groups.items()
        for record in records
    ]
    if entries:
        log.append(entries)
