"""Compares each database with the configuration before a process uses it.

A database that is down at the start is compared when it first answers, so the check is part of
its engine.
"""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

from msgspec.structs import replace

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import Database
from fairlane.fdb_layer.engines.seam import DEFAULT_TIMEOUT_SECONDS, Engine, Transaction
from fairlane.fdb_layer.meta import CURRENT, check_not_newer, read_topology
from fairlane.fdb_layer.topology import (
    Mismatch,
    check_accounts,
    check_name,
    stored_status,
    update_topology,
)
from fairlane.schemas.config import Config
from fairlane.schemas.errors import Unavailable
from fairlane.schemas.topology import UNKNOWN, Topology

logger = logging.getLogger(__name__)

T = TypeVar("T")

_PROBE_SECONDS = 1.5


class Stored(NamedTuple):
    topology: Topology | None
    ready: bool  # not empty, being replayed or in an older format


def read_stored(database: Database, timeout: float = DEFAULT_TIMEOUT_SECONDS) -> Stored:
    """Refuses a store that says it is another database."""

    def read(tx: Transaction) -> Stored:
        version = tx.get(layout.FORMAT)
        check_not_newer(version, database.name)
        status = stored_status(tx)
        return Stored(read_topology(tx), version == CURRENT and status is not None and status.ready)

    found = database.engine.read(read, timeout=timeout)
    if found.topology:
        check_name(database, found.topology.name)
    return found


def compare(database: Database, found: Stored) -> None:
    """Refuse a configuration that lacks something, or has a removed database. Writes nothing."""
    if found.topology is None:
        check_accounts(database)
    elif missing := found.topology.missing_from(database.config):
        check_accounts(database)
        raise Mismatch(
            f"the configuration lacks {', '.join(missing)}. If the file is out of date, update "
            "it. To remove them from the installation, run `fairlane init` with this file first"
        )
    elif removed := [name for name in found.topology.former if name in database.config.databases]:
        raise Mismatch(
            f"database `{removed[0]}` has been removed from the installation. If the file is out "
            "of date, update it. To bring the database back, run `fairlane init` with this file"
        )


def outdated(topology: Topology | None, config: Config) -> str | None:
    """A warning for a running process, if the installation has grown since it started."""
    if topology is None or not (missing := topology.missing_from(config)):
        return None
    return (
        f"the service was started without {', '.join(missing)}, and leases nothing there; "
        "restart it with the current configuration"
    )


def closed_shards(topology: Topology | None, database: Database) -> str | None:
    """A warning, if the configuration has shards on this database that take no accounts."""
    closed = [
        shard
        for shard, name in database.config.shards().items()
        if topology and name == database.name and not topology.is_open(shard)
    ]
    if not closed:
        return None
    return (
        f"no account is placed on {', '.join(closed[:5])}{', ...' * (len(closed) > 5)}. Take them "
        "out of the file once `fairlane retire` has ended; or to use them, run `fairlane init` "
        "if they were removed, and `fairlane retire --cancel` if they are being retired"
    )


class Guard:
    def __init__(self, databases: Mapping[str, Database]) -> None:
        self.unguarded = databases
        self.engines = {
            name: cast(Engine, _GuardedEngine(each.engine, partial(self._admit, name)))
            for name, each in databases.items()
        }
        # Only services and `init` store new tiers. A command may be run with a draft of the file.
        self._adding = False
        self._compared: dict[str, Stored] = {}

    def start(self) -> None:
        """Compare now with each database that answers, and store what the file adds."""
        self._adding = True
        self._compared.clear()
        for name, database in self.unguarded.items():
            with suppress(Unavailable):
                self._admit(name, _PROBE_SECONDS)
                if warning := closed_shards(read_stored(database).topology, database):
                    logger.warning("%s", warning)

    def _admit(self, name: str, timeout: float) -> bool:
        """Return whether the answer holds until the database's next outage."""
        database = self.unguarded[name]
        found, before = read_stored(database, timeout), self._compared.get(name)
        if before and before.topology and found.topology:
            return True  # a process that is running does not stop for a tier that was added since
        if found != before:
            compare(database, found)
        topology = found.topology
        if found.ready and (topology is None or self._adds_to(topology, database)):
            topology = self._store(database, topology)
        self._compared[name] = Stored(topology, found.ready)
        return topology is not None

    def _adds_to(self, topology: Topology, database: Database) -> bool:
        return self._adding and topology != topology.with_additions(database.config)

    def _store(self, database: Database, topology: Topology | None) -> Topology:
        """Compare the other databases first, so that a wrong file leaves no mark on any."""
        for other in self.unguarded.values():
            with suppress(Unavailable):
                if other is not database:
                    found = read_stored(other, _PROBE_SECONDS)
                    compare(other, found)
                    # A new or rebuilt database learns from the others what has been retired.
                    topology = topology or found.topology
        first = replace(topology or UNKNOWN, name=database.name)
        update_topology(
            database, lambda old: (old if old.tiers else first).with_additions(database.config)
        )
        return first


class _GuardedEngine:
    def __init__(self, engine: Engine, admit: Callable[[float], bool]) -> None:
        self._engine = engine
        self._admit = admit
        self._admitted = False

    def transact(
        self, work: Callable[[Transaction], T], *, timeout: float = DEFAULT_TIMEOUT_SECONDS
    ) -> T:
        result = self._run(lambda: self._engine.transact(work, timeout=timeout), timeout)
        if not self._admitted:
            # This may have made the database ready. Name it before anything else can claim it.
            self._admitted = self._admit(timeout)
        return result

    def read(
        self, work: Callable[[Transaction], T], *, timeout: float = DEFAULT_TIMEOUT_SECONDS
    ) -> T:
        return self._run(lambda: self._engine.read(work, timeout=timeout), timeout)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def _run(self, run: Callable[[], T], timeout: float) -> T:
        try:
            self._admitted = self._admitted or self._admit(timeout)
            return run()
        except Unavailable:
            self._admitted = False  # another store may answer in its place
            raise
