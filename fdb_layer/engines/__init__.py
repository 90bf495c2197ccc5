"""The ordered key-value stores that the queue runs on.

Private: the public names are those of `fairlane` and `fairlane.testing`.
"""

import os

from fairlane.fdb_layer.engines.seam import Engine
from fairlane.schemas.config import DatabaseConfig
from fairlane.schemas.errors import ConfigError, Refused

_fdb_users: set[int] = set()  # the process that has started FoundationDB's one network thread


def open_engine(config: DatabaseConfig, namespace: str) -> Engine:
    """Imports are late, since producers and executors have no FoundationDB client library."""
    if config.cluster_file is not None:
        from fairlane.fdb_layer.engines.foundationdb import FdbEngine

        if _fdb_users - {os.getpid()}:
            raise Refused(
                "FoundationDB's client cannot work in a child forked after its parent used it; "
                "make this call in the parent, or start the child with multiprocessing's `spawn`"
            )
        engine = FdbEngine(config.cluster_file, namespace)
        _fdb_users.add(os.getpid())
        return engine
    if config.path is not None:
        from fairlane.fdb_layer.engines.lmdb import LmdbEngine

        return LmdbEngine(config.path, namespace)
    raise ConfigError("a database needs either `cluster_file` or `path`")
