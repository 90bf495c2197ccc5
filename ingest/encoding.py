"""From the Python values that callers give to validated events."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import msgspec
import orjson

from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.event_json import decode_enqueues, parse_event
from fairlane.schemas.events import Enqueue, Event
from fairlane.schemas.json_values import to_json

_AT_ONCE = 200
# orjson then refuses a dataclass, whose own `==` might take the dict that is read back for equal.
_NO_DATACLASSES = orjson.OPT_PASSTHROUGH_DATACLASS


def to_event(fields: Mapping[str, Any]) -> Event:
    # orjson turns NaN into null and a UUID into text without a word. Reading its output back is
    # the quickest way to learn that nothing was changed.
    try:
        text = orjson.dumps(fields, None, _NO_DATACLASSES)
        exact = orjson.loads(text) == fields
    except (orjson.JSONEncodeError, orjson.JSONDecodeError):
        exact = False
    if not exact:
        try:
            text = orjson.dumps(to_json(fields, "", 0))
        except orjson.JSONEncodeError as error:
            raise InvalidInput(f"not JSON: {error}") from None
    return parse_event(text)


def to_events(events: Iterable[Mapping[str, Any]]) -> list[Event]:
    if isinstance(events, Mapping | str | bytes):
        raise InvalidInput(f"`events` must be a list of events, not a {type(events).__name__}")
    if not isinstance(events, list):
        return _one_by_one(events, 0)  # a generator may yield one dict again and again
    parsed: list[Event] = []
    for start in range(0, len(events), _AT_ONCE):
        some = events[start : start + _AT_ONCE]
        parsed += _plain_enqueues(some) or _one_by_one(some, start)
    return parsed


def _plain_enqueues(events: list[Mapping[str, Any]]) -> list[Enqueue]:
    """The common case in three calls, or nothing if any event needs a closer look."""
    with suppress(ValueError, TypeError, msgspec.MsgspecError, RecursionError):
        text = orjson.dumps(events, None, _NO_DATACLASSES)
        if orjson.loads(text) == events:
            return decode_enqueues(text)
    return []


def _one_by_one(events: Iterable[Mapping[str, Any]], first: int) -> list[Event]:
    parsed: list[Event] = []
    for fields in events:
        try:
            parsed.append(to_event(fields))
        except InvalidInput as error:
            raise InvalidInput(f"events[{first + len(parsed)}]: {error}") from None
    return parsed
