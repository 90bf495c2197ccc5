"""When a database is due for its next snapshot."""

from fairlane.fdb_layer.aside import unreadable_faults
from fairlane.fdb_layer.database import Database
from fairlane.fdb_layer.meta import require_ready
from fairlane.fdb_layer.moves.homes import left_out

# One that began this long ago and has not ended is taken to have been cut off.
_RETRY_MS = 600_000


def snapshot_is_due(database: Database) -> bool:
    config, now_ms = database.config, database.clock.now_ms()
    status = database.engine.read(lambda tx: require_ready(tx, database.name))
    # Well inside retention, so that one failed snapshot does not leave the log short.
    interval_ms = min(config.snapshot_interval.ms, config.log.retention.ms // 3)
    if status.snapshot_started_ms > status.snapshot_done_ms:
        interval_ms = min(interval_ms, _RETRY_MS)
    if status.lacks_snapshot and status.setback_ms >= status.snapshot_started_ms:
        interval_ms = 0
    last_ms = status.snapshot_started_ms or status.prepared_ms
    due = now_ms - last_ms >= interval_ms
    return due and not left_out(database) and not database.engine.read(unreadable_faults)
