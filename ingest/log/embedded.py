"""The log on the embedded store: durable, and shared by the processes of one machine.

t <topic name>                                 topic id, partition count
b <topic id> <partition>                       first offset, next offset, latest time
r <topic id> <partition> <offset> <chunk>      time, chunk count, part of the value
w                                              a count of writes, which readers watch
"""

import os
import struct
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from fairlane.fdb_layer.engines import open_engine
from fairlane.fdb_layer.engines.seam import Span, Transaction
from fairlane.ingest.batching import Batcher
from fairlane.ingest.log.partitioning import partition_of
from fairlane.ingest.log.seam import Entry, LogRecord, TopicInfo, missing_topic, passed_by_retention
from fairlane.runtime.clock import Clock
from fairlane.schemas.config import Config, DatabaseConfig
from fairlane.schemas.routes import INPUT_LANES, LANES, Topic

_TOPIC = struct.Struct(">16sH")
_BOUNDS = struct.Struct(">QQQ")
_PLACE = struct.Struct(">QH")
_HEADER = struct.Struct(">QH")
_WRITES = b"w"
TOPICS = b"t"

# A row fills one LMDB page. Longer ones need runs of free pages, so the file would keep growing.
_CHUNK_BYTES = 4_080 - _HEADER.size
_ROW_BYTES = 64  # about what a record costs beside its value
_TRANSACTION_BYTES = 4_000_000
_SWEEP_RECORDS = 500  # for each partition, so that no write waits long behind a sweep


class _Bounds(NamedTuple):
    first: int = 0
    end: int = 0
    time_ms: int = 0


class EmbeddedLog:
    """Creates a topic on its first write. Processors enforce retention, by `expire`."""

    def __init__(self, config: Config, clock: Clock) -> None:
        self._settings = config.log
        self._clock = clock
        self._engine = open_engine(DatabaseConfig(path=config.log.path), f"{config.namespace}.log")
        self._batcher = Batcher(self._write)

    def create(self, topics: Sequence[Topic]) -> None:
        self._engine.transact(lambda tx: [self._find_or_create(tx, topic) for topic in topics])

    def describe(self, topic: Topic) -> TopicInfo:
        return self._engine.read(lambda tx: _find(tx, topic))

    def bounds(self, topic: Topic) -> list[tuple[int, int]]:
        def work(tx: Transaction) -> list[tuple[int, int]]:
            info = _find(tx, topic)
            return [_bounds(tx, _name(info, number))[:2] for number in range(info.partitions)]

        return self._engine.read(work)

    def send(self, entries: Sequence[Entry]) -> Future[None]:
        return self._batcher.submit(entries, may_block=True)

    def append(self, entries: Sequence[Entry]) -> None:
        self.send(entries).result()

    def read(
        self, topic: Topic, partition: int, offset: int, max_bytes: int = 1 << 20
    ) -> list[LogRecord]:
        return self.read_many({(topic, partition): offset}, max_bytes).get((topic, partition), [])

    def read_many(
        self, offsets: Mapping[tuple[Topic, int], int], max_bytes: int = 1 << 20
    ) -> dict[tuple[Topic, int], list[LogRecord]]:
        def work(tx: Transaction) -> dict[tuple[Topic, int], list[LogRecord]]:
            topics = {topic: _find(tx, topic) for topic in {topic for topic, _ in offsets}}
            names = [_name(topics[topic], partition) for topic, partition in offsets]
            rows = tx.get_many([b"b" + name for name in names])
            found = {}
            for (place, offset), name, row in zip(offsets.items(), names, rows, strict=True):
                first, end, _ = _BOUNDS.unpack(row) if row else _Bounds()
                if offset < first:
                    raise passed_by_retention(*place, offset, first)
                if offset < end:
                    found[place] = _records(tx, name, range(offset, end), max_bytes)
            return found

        return self._engine.read(work)

    def await_write(self, seen: bytes | None, timeout: float) -> bytes | None:
        self._engine.watch({_WRITES: seen}, timeout)
        return self._engine.read(lambda tx: tx.get(_WRITES))

    def expire(self, applied: Mapping[tuple[Topic, int], int]) -> bool:
        horizon_ms = self._clock.now_ms() - self._settings.retention.ms
        databases = {topic.database for topic, _ in applied}

        def work(tx: Transaction) -> bool:
            more = False
            for topic in (Topic(database, lane) for database in databases for lane in LANES):
                info = _find(tx, topic) if tx.get(_topic_key(topic)) else TopicInfo(b"", 0)
                for number in range(info.partitions):
                    limit = applied.get((topic, number), 0) if topic.lane in INPUT_LANES else None
                    more |= _expire(tx, _name(info, number), horizon_ms, limit)
            return more

        return self._engine.transact(work)

    def trim(self, topic: Topic, partition: int, offset: int) -> None:
        self._engine.transact(lambda tx: _trim(tx, _name(_find(tx, topic), partition), offset))

    def close(self) -> None:
        self._batcher.close()
        self._engine.close()

    def _write(self, sends: list[Sequence[Entry]]) -> None:
        batch: list[Entry] = []
        size = 0
        for entries in sends:
            for entry in entries:
                batch.append(entry)
                size += len(entry.value) + _ROW_BYTES
                if size >= _TRANSACTION_BYTES:
                    self._engine.transact(partial(self._store, entries=batch))
                    batch, size = [], 0
        if batch:
            self._engine.transact(partial(self._store, entries=batch))

    def _store(self, tx: Transaction, entries: list[Entry]) -> None:
        now_ms = self._clock.now_ms()
        topics = {topic: self._find_or_create(tx, topic) for topic in {e.topic for e in entries}}
        changed: dict[bytes, _Bounds] = {}
        for topic, key, value in entries:
            name = _name(topics[topic], partition_of(key, topics[topic].partitions))
            first, offset, _ = changed.get(name) or _bounds(tx, name)
            starts = range(0, len(value) or 1, _CHUNK_BYTES)
            header = _HEADER.pack(now_ms, len(starts))
            for chunk, start in enumerate(starts):
                tx.set(_row(name, offset, chunk), header + value[start : start + _CHUNK_BYTES])
            changed[name] = _Bounds(first, offset + 1, now_ms)
        for name, bounds in changed.items():
            tx.set(b"b" + name, _BOUNDS.pack(*bounds))
        tx.add(_WRITES, 1)

    def _find_or_create(self, tx: Transaction, topic: Topic) -> TopicInfo:
        stored = tx.get(_topic_key(topic))
        if stored is None:
            stored = _TOPIC.pack(os.urandom(16), self._settings.partitions)
            tx.set(_topic_key(topic), stored)
        return TopicInfo(*_TOPIC.unpack(stored))


def _topic_key(topic: Topic) -> bytes:
    return TOPICS + f"{topic.database}.{topic.lane}".encode()


def _name(info: TopicInfo, partition: int) -> bytes:
    return info.id + partition.to_bytes(2)


def _row(name: bytes, offset: int, chunk: int = 0) -> bytes:
    return b"r" + name + _PLACE.pack(offset, chunk)


def _find(tx: Transaction, topic: Topic) -> TopicInfo:
    stored = tx.get(_topic_key(topic))
    if stored is None:
        raise missing_topic(topic)
    return TopicInfo(*_TOPIC.unpack(stored))


def _bounds(tx: Transaction, name: bytes) -> _Bounds:
    stored = tx.get(b"b" + name)
    return _Bounds(*_BOUNDS.unpack(stored)) if stored else _Bounds()


def _record(tx: Transaction, name: bytes, offset: int) -> LogRecord:
    first = tx.get(_row(name, offset)) or b""
    time_ms, chunks = _HEADER.unpack_from(first)
    value = first[_HEADER.size :]
    if chunks > 1:
        rest = tx.scan(Span(_row(name, offset, 1), _row(name, offset + 1), chunks))
        value += b"".join(part[_HEADER.size :] for _, part in rest)
    return LogRecord(offset, time_ms, value)


def _records(tx: Transaction, name: bytes, offsets: range, max_bytes: int) -> list[LogRecord]:
    records = []
    for offset in offsets:
        records.append(_record(tx, name, offset))
        max_bytes -= len(records[-1].value or b"") + _ROW_BYTES
        if max_bytes <= 0:
            break
    return records


def _trim(tx: Transaction, name: bytes, offset: int) -> None:
    bounds = _bounds(tx, name)
    first = min(offset, bounds.end)
    if first > bounds.first:
        tx.clear_range(_row(name, bounds.first), _row(name, first))
        tx.set(b"b" + name, _BOUNDS.pack(*bounds._replace(first=first)))


def _expire(tx: Transaction, name: bytes, horizon_ms: int, limit: int | None) -> bool:
    first, end, _ = _bounds(tx, name)
    stop = min(first + _SWEEP_RECORDS, end if limit is None else min(end, limit))
    kept = (each for each in range(first, stop) if _record(tx, name, each).time_ms >= horizon_ms)
    offset = next(kept, stop)
    _trim(tx, name, offset)
    return offset == first + _SWEEP_RECORDS
