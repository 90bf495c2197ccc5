"""Routes read straight from an embedded metadata database, which saves a call to the service."""

import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.assignments import decode_assignment
from fairlane.fdb_layer.engines import open_engine
from fairlane.fdb_layer.engines.seam import Engine, Transaction
from fairlane.fdb_layer.meta import read_status
from fairlane.schemas.config import Config
from fairlane.schemas.errors import FairlaneError
from fairlane.schemas.routes import Assignment


class StoredRoutes:
    """Implements `Cache`. It only reads, and a database that it cannot read is a miss."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._engine: Engine | None = None
        self._lock = threading.Lock()

    def get_many(self, accounts: Sequence[str]) -> list[Assignment | None]:
        def read(tx: Transaction) -> list[bytes | None]:
            status = read_status(tx, self._config.metadata_database)
            keys = [layout.ASSIGNMENTS + layout.account_id(each) for each in accounts]
            return tx.get_many(keys) if status and status.directory else [None] * len(keys)

        with suppress(FairlaneError):
            if engine := self._open():
                return [decode_assignment(row)[1] if row else None for row in engine.read(read)]
        return [None] * len(accounts)

    def put_many(self, assignments: Mapping[str, Assignment]) -> None:
        """The metadata service has stored them."""

    def forget(self, account: str) -> None:
        """The erase has removed the assignment itself."""

    def close(self) -> None:
        if self._engine:
            self._engine.close()

    def _open(self) -> Engine | None:
        place = self._config.databases[self._config.metadata_database]
        with self._lock:
            if self._engine is None and os.path.exists(str(place.path)):
                self._engine = open_engine(place, self._config.namespace)
            return self._engine
