"""Taking shards, tiers and databases out of an installation, as `init` does for a new file."""

import logging
import threading
from contextlib import suppress
from functools import partial

from fairlane.fdb_layer.database import Database
from fairlane.fdb_layer.defaults import copies_for
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.fdb_layer.guard import Guard, read_stored
from fairlane.fdb_layer.meta import read_cursor, read_topology, write_cursor
from fairlane.fdb_layer.topology import (
    before_migration,
    check_accounts,
    update_topology,
    would_strand,
)
from fairlane.ingest.log.seam import Entry, pages
from fairlane.processors.backend import Backend
from fairlane.processors.forwarding import forward
from fairlane.processors.outcomes import outcome_entry
from fairlane.processors.reading import Chunk, Reader
from fairlane.processors.replay.survey import read_outcomes
from fairlane.processors.rewinds import rewound_cursors
from fairlane.runtime.retries import repeat
from fairlane.schemas.errors import Refused, Unavailable
from fairlane.schemas.events import NO_ACCOUNT
from fairlane.schemas.messages import Checkpoint
from fairlane.schemas.routes import Lane, Topic
from fairlane.schemas.stamps import Cursor, Cursors
from fairlane.schemas.topology import Topology

logger = logging.getLogger(__name__)

_PAUSE_SECONDS = 5

# The checkpoint is written again this often, so that retention does not remove the last one.
_CHECKPOINT_MS = 600_000

_PRODUCERS_LANES: tuple[Lane, ...] = ("events", "bulk")


def apply_removals(backend: Backend, guard: Guard) -> None:
    """Refuses, and changes nothing, if an account needs what the configuration leaves out."""
    config, topologies, errors = backend.config, {}, []
    for database in guard.unguarded.values():
        try:
            if topology := read_stored(database).topology:
                topologies[database.name] = topology
        except Unavailable as error:
            errors.append(error)
    databases = [guard.unguarded[name] for name in topologies]
    if any(topology.missing_from(config) for topology in topologies.values()):
        if errors:
            raise errors[0]
        for database in databases:
            check_accounts(database)
        names = {name for each in topologies.values() for name in each.databases}
        for name in sorted(names - config.databases.keys()):
            _check_vacated(backend, name)
        # A running process may have placed an account there meanwhile, so close and check again.
        for database in databases:
            update_topology(database, partial(Topology.closed_to, config=config))
        for database in databases:
            check_accounts(database)
    returning = {name for each in topologies.values() for name in each.former} & {*config.databases}
    if returning and errors:
        raise errors[0]
    for name in returning & topologies.keys():
        _skip_forwarded(backend, guard.unguarded[name])
    for database in databases:
        update_topology(
            database, lambda old: old.with_removals(config).with_additions(config, reopen=True)
        )


def _check_vacated(backend: Backend, name: str) -> None:
    """By its topic, since the configuration no longer says where the database is."""
    try:
        homes = read_outcomes(backend, name).homes.values()
    except Refused:  # its topics have been deleted
        return
    if left := {home.account: ("", name) for home in homes if not home.vacated}:
        raise would_strand(left)


def _skip_forwarded(backend: Backend, database: Database) -> None:
    """A database that returns must not read again what `FormerTopics` forwarded meanwhile.

    Those items may have ended so long ago that no marker would stop a second run.
    """
    progress = read_outcomes(backend, database.name).progress
    progress = rewound_cursors(backend, database.name, _PRODUCERS_LANES, progress)
    places = backend.partitions(database.name, _PRODUCERS_LANES).keys() & progress.keys()

    def advance(tx: Transaction) -> None:
        for place in places:
            write_cursor(tx, place, max(progress[place], read_cursor(tx, place)))

    before_migration(database, advance)


class FormerTopics:
    """Forwards the events that still reach the topics of databases that have been removed."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._cursors: dict[str, Cursors] = {}
        self._checkpoint_due_ms: dict[str, int] = {}

    def step(self) -> None:
        backend = self._backend
        metadata = backend.databases[backend.config.metadata_database]
        topology = metadata.engine.read(read_topology)
        for name in topology.former if topology else ():
            if name not in backend.databases:
                with suppress(Refused):  # its topics have been deleted
                    self._forward(name)

    def run(self, halted: threading.Event) -> None:
        def step() -> None:
            if not halted.wait(_PAUSE_SECONDS):
                self.step()

        repeat("forwarding from removed databases", step, halted)

    def _forward(self, name: str) -> None:
        backend, now_ms = self._backend, self._backend.clock.now_ms()
        partitions = backend.partitions(name, _PRODUCERS_LANES)
        if name not in self._cursors:
            self._cursors[name] = read_outcomes(backend, name).progress
        cursors = rewound_cursors(backend, name, _PRODUCERS_LANES, self._cursors[name])
        self._cursors[name] = cursors
        before = dict(cursors)
        for place, (topic, number, first, end) in partitions.items():
            start = max(cursors.get(place, Cursor()), Cursor(first))
            for records in pages(backend.log, topic, number, start.offset, end):
                for chunk in Reader(topic, number, place).chunks(records, start):
                    self._send(topic, chunk)
                    cursors[place] = start = chunk.end
        if cursors and (cursors != before or now_ms >= self._checkpoint_due_ms.get(name, 0)):
            backend.log.append([outcome_entry(name, [Checkpoint(cursors)])])
            self._checkpoint_due_ms[name] = now_ms + _CHECKPOINT_MS

    def _send(self, topic: Topic, chunk: Chunk) -> None:
        backend = self._backend
        defaults = [each for each in chunk.events if each.event.account == NO_ACCOUNT]
        forward(backend.log, copies_for(backend.databases, defaults))
        events = [each for each in chunk.events if each.event.account != NO_ACCOUNT]
        tiers = {each.event.account: getattr(each.event, "tier", None) for each in reversed(events)}
        latest = {each.event.account: each.stamp for each in sorted(events, key=lambda x: x.stamp)}
        places = backend.directory.lookup_for_events(tiers, latest)
        forward(
            backend.log, ((places[x.event.account], x) for x in events if x.event.account in places)
        )
        # The default database's processor holds what is too new, and reports what is invalid.
        texts = [event.text for event in chunk.newer]
        texts += [rejection.first_bytes.encode() for rejection in chunk.rejections]
        if texts:
            default = Topic(backend.config.default_database, topic.lane)
            backend.log.append([Entry(default, topic.database, text) for text in texts])
        logger.warning(
            "forwarded %d events from a topic of `%s`, which has been removed; a producer may "
            "still have the old configuration",
            len(chunk.events) + len(texts),
            topic.database,
        )
