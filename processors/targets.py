"""Checks the tiers and shards that events in the log name."""

from fairlane.fdb_layer.database import Database
from fairlane.fdb_layer.meta import read_topology
from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.events import Event, Move
from fairlane.schemas.placement import check_targets
from fairlane.schemas.topology import Topology

_FRESH_MS = 1_000  # so that a flood of one misspelt tier costs few reads


class TargetCheck:
    """Accepts all that the installation has ever had, since the event was valid at that time."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._topology: Topology | None = None
        self._fresh_until_ms = 0

    def __call__(self, event: Event) -> None:
        try:
            check_targets(self._database.config, event)
        except InvalidInput:
            if not self._knows(event) and not (self._refresh() and self._knows(event)):
                raise

    def _knows(self, event: Event) -> bool:
        if self._topology is None:
            return False
        if isinstance(event, Move):
            return self._topology.has_removed(event.to)
        return getattr(event, "tier", None) in self._topology.tiers

    def _refresh(self) -> bool:
        now_ms = self._database.clock.now_ms()
        if now_ms < self._fresh_until_ms:
            return False
        self._topology = self._database.engine.read(read_topology)
        self._fresh_until_ms = now_ms + _FRESH_MS
        return True
