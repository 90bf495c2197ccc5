"""Events as JSON: the one parser that every entrance uses, and the encoder."""

from collections.abc import Sequence
from typing import get_args

import msgspec
from msgspec import Raw, Struct

from fairlane.schemas.decoding import decode_json
from fairlane.schemas.errors import InvalidInput, NewerEvent, unknown_name
from fairlane.schemas.events import VERSION, Enqueue, Event

_TYPES: dict[str, type[Event]] = {kind.__struct_config__.tag: kind for kind in get_args(Event)}
_decode_enqueue = msgspec.json.Decoder(Enqueue).decode
decode_enqueues = msgspec.json.Decoder(list[Enqueue]).decode
encode_event = msgspec.json.Encoder().encode


class _Header(Struct):
    type: str = "enqueue"
    v: int = 1


def parse_event(text: bytes | Raw) -> Event:
    """Read one JSON event, or raise InvalidInput."""
    try:
        return _decode_enqueue(text)
    except (ValueError, msgspec.MsgspecError, RecursionError):
        header = decode_json(text, _Header)
    if header.v > VERSION:
        raise NewerEvent(f"event version {header.v} is newer than {VERSION}; upgrade Fairlane")
    if header.type not in _TYPES:
        raise InvalidInput(unknown_name("event type", header.type, _TYPES))
    return decode_json(text, _TYPES[header.type])


def split_record(value: bytes | None) -> Sequence[bytes | Raw]:
    """Cut a log record into its events, still unparsed."""
    if not value:
        raise InvalidInput("the record has no value; send a JSON event or an array of them")
    return decode_json(value, list[Raw]) if value.lstrip().startswith(b"[") else [value]
