"""Finds the whole text of rejected events in the log, so that they can be published again."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import msgspec
from msgspec import Raw

from fairlane.ingest.log.seam import pages
from fairlane.processors.backend import Backend
from fairlane.schemas.decoding import decode_json
from fairlane.schemas.errors import InvalidInput, Refused
from fairlane.schemas.event_json import split_record
from fairlane.schemas.messages import FORWARD_PREFIX, Forward, Rejection
from fairlane.schemas.routes import Topic
from fairlane.schemas.stamps import partition_id, record_stamp

_decode_rejection = msgspec.json.Decoder(Rejection).decode
_decode_object = msgspec.json.Decoder(dict[str, Raw]).decode


class _Original(NamedTuple):
    text: bytes
    stamp: bytes
    time_ms: int  # of its record


def rejected_lines(backend: Backend, database: str) -> Iterator[bytes | None]:
    """Each event as one line, oldest first; or None, if the log no longer has it."""

    @lru_cache(maxsize=1)
    def originals(topic: Topic, partition: int, offset: int) -> Sequence[_Original]:
        return _read_record(backend, topic, partition, offset)

    seen = set()  # a processor that dies before its offset is stored rejects an event again
    for rejection in _rejections(backend, database):
        place = rejection.topic, rejection.partition, rejection.offset, rejection.index
        if rejection.topic not in ("events", "bulk") or (*place, rejection.time_ms) in seen:
            continue
        seen.add((*place, rejection.time_ms))
        topic = Topic(database, "bulk" if rejection.topic == "bulk" else "events")
        found = originals(topic, rejection.partition, rejection.offset)[rejection.index :]
        # The place is not enough, since the topic may have been recreated.
        yield _line(found[0]) if found and found[0].time_ms == rejection.time_ms else None


def _rejections(backend: Backend, database: str) -> Iterator[Rejection]:
    topic = Topic(database, "rejected")
    for partition, (first, end) in enumerate(backend.log.bounds(topic)):
        for records in pages(backend.log, topic, partition, first, end):
            for record in records:
                with suppress(msgspec.MsgspecError):  # anyone can write to a topic
                    yield _decode_rejection(record.value or b"")


def _read_record(backend: Backend, topic: Topic, partition: int, offset: int) -> list[_Original]:
    info = backend.log.describe(topic)
    try:
        known = 0 <= partition < info.partitions
        records = backend.log.read(topic, partition, offset, 1) if known else []
    except Refused:  # retention has removed it
        return []
    if not records or records[0].offset != offset:
        return []
    value, time_ms = records[0].value or b"", records[0].time_ms
    texts: Sequence[bytes | Raw] = [value]
    with suppress(InvalidInput):  # then the record was rejected as a whole
        if value.startswith(FORWARD_PREFIX):
            events = decode_json(value, Forward).events
            return [_Original(bytes(each.event), each.stamp, time_ms) for each in events]
        texts = split_record(value)
    prefix = record_stamp(time_ms, partition_id(info.id, partition), offset)
    return [
        _Original(bytes(text), prefix + index.to_bytes(3), time_ms)
        for index, text in enumerate(texts)
    ]


def _line(original: _Original) -> bytes:
    """An enqueue gets the id that a processor would give it, so that a repeat adds nothing."""
    text = original.text
    with suppress(ValueError, msgspec.MsgspecError, RecursionError):
        fields = _decode_object(text)
        kind, id = (bytes(fields.get(name, Raw(b"null"))) for name in ("type", "id"))
        if kind in (b"null", b'"enqueue"') and id == b"null":
            text = msgspec.json.encode(fields | {"id": original.stamp.hex()})
    return b" ".join(text.splitlines())
