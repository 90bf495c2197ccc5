"""The relay, which keeps a database's outbox flowing to its `outcomes` topic."""

from fairlane.fdb_layer.database import Database
from fairlane.ingest.log.seam import Log
from fairlane.processors.outcomes import publish_outbox
from fairlane.schemas.stamps import Cursors


class Relay:
    """Remembers its last checkpoint, so that an idle database publishes nothing."""

    def __init__(self, log: Log, database: Database) -> None:
        self._log = log
        self._database = database
        self._checkpoint: Cursors = {}

    def drain(self) -> bool:
        """Publish all that was committed before the call. Say whether there was anything."""
        anything, self._checkpoint = publish_outbox(self._log, self._database, self._checkpoint)
        return anything
