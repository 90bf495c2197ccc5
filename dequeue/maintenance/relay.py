"""The relay, which keeps a database's outbox flowing to its `outcomes` topic."""

from fairlane.fdb_layer.database import Database
from fairlane.ingest.log.seam import Log
from fairlane.processors.outcomes import Published, publish_outbox


class Relay:
    """Remembers its last checkpoint, so that an idle database publishes nothing."""

    def __init__(self, log: Log, database: Database) -> None:
        self._log = log
        self._database = database
        self._last = Published()

    def drain(self) -> bool:
        """Publish all that was committed before the call. Say whether there was anything."""
        self._last = publish_outbox(self._log, self._database, self._last)
        return self._last.anything
