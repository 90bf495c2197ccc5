"""How far a database is behind its log, in records and in time."""

from fairlane.ingest.log.seam import Log
from fairlane.processors.gaps import Partitions
from fairlane.schemas.routes import INPUT_LANES
from fairlane.schemas.stamps import Cursor, Cursors

_BRIEF_MS = 1_000  # a lag known to be shorter is not worth a read of the log


def lag_records(partitions: Partitions, cursors: Cursors) -> dict[str, int]:
    """By lane."""
    lag: dict[str, int] = dict.fromkeys(INPUT_LANES, 0)
    for partition, (topic, _, first, end) in partitions.items():
        lag[topic.lane] += max(0, end - cursors.get(partition, Cursor(first)).offset)
    return lag


class LagAges:
    """Finds how long unapplied records have waited. Safe to share between threads."""

    def __init__(self, log: Log) -> None:
        self._log = log
        # By partition, the offset and time of the record last read, since a stalled one stays.
        self._read: dict[bytes, tuple[int, int]] = {}

    def seconds(self, partitions: Partitions, cursors: Cursors, now_ms: int) -> dict[str, float]:
        """By lane, the age of the oldest one."""
        oldest_ms: dict[str, int] = dict.fromkeys(INPUT_LANES, now_ms)
        for place in sorted(partitions, key=lambda each: cursors.get(each, Cursor()).time_ms):
            topic, number, first, end = partitions[place]
            cursor = cursors.get(place, Cursor())
            # What waits is no older than the last record that was applied.
            offset, time_ms = max(first, cursor.offset), cursor.time_ms
            if offset >= end or time_ms >= oldest_ms[topic.lane]:
                continue
            if time_ms < now_ms - _BRIEF_MS:
                known_offset, time_ms = self._read.get(place, (-1, 0))
                if known_offset != offset:
                    records = self._log.read(topic, number, offset, 1)
                    time_ms = records[0].time_ms if records else 0
                    self._read[place] = offset, time_ms
            oldest_ms[topic.lane] = min(oldest_ms[topic.lane], time_ms or now_ms)
        return {lane: (now_ms - since_ms) / 1000 for lane, since_ms in oldest_ms.items()}
