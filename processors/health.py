"""Whether a database or the log can be written to. Reads go on working on a full disk."""

import tempfile
from pathlib import Path

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Engine
from fairlane.ingest.log.seam import Log
from fairlane.schemas.config import Config, DatabaseConfig
from fairlane.schemas.errors import Unavailable
from fairlane.schemas.routes import Topic

_NEVER_SET = layout.GENERAL + b"probe"
_ROOM_BYTES = 256 * 1024


def require_writable_database(engine: Engine, place: DatabaseConfig, timeout: float) -> None:
    """Commits a write that changes nothing."""
    if place.path is not None:
        _require_room(place.path)
    engine.transact(lambda tx: tx.clear(_NEVER_SET), timeout=timeout)


def require_writable_log(log: Log, config: Config) -> None:
    if config.log.path is not None:
        _require_room(config.log.path)
    else:
        # Only a partition's leader gives its bounds, and a broker whose disk fails stops leading.
        log.bounds(Topic(config.default_database, "events"))


def _require_room(folder: Path) -> None:
    """Write to a scratch file, where the store's own file would grow.

    A small transaction would prove nothing, as it fits in pages that the store has already.
    The free space would not either, under a quota or a limit on a file's size.
    """
    store = folder / "data.mdb"
    if not store.exists():  # it is kept in memory
        return
    try:
        with tempfile.TemporaryFile(dir=folder) as scratch:
            scratch.seek(store.stat().st_size)
            scratch.write(bytes(_ROOM_BYTES))
    except OSError as error:
        raise Unavailable(
            f"cannot write in {folder}: {error.strerror}; work resumes once there is room"
        ) from None
