"""From the Python values that callers give to validated events."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

import msgspec
import orjson

from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.events import Enqueue, Event, decode_enqueues, parse_event
from fairlane.schemas.limits import MAX_DATA_DEPTH

_AT_ONCE = 200
_TYPED = (msgspec.Struct, UUID, date, time, Decimal, Enum)
_DURATIONS = (
    "duration",
    "every",
    "jitter",
    "debounce",
    "max_delay",
    "start_within",
    "delay",
    "throttle.period",
    "key_throttle.period",
    "backoff.base",
    "backoff.max",
)


def to_event(fields: Mapping[str, Any]) -> Event:
    # orjson turns NaN into null and a UUID into text without a word. Reading its output back is
    # the quickest way to learn that nothing was changed.
    try:
        text = orjson.dumps(fields)
        exact = orjson.loads(text) == fields
    except (orjson.JSONEncodeError, orjson.JSONDecodeError):
        exact = False
    if not exact:
        try:
            text = orjson.dumps(_to_json(fields, "", 0))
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
        text = orjson.dumps(events)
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


def _to_json(value: Any, path: str, depth: int) -> Any:
    """What orjson writes as the very same value, or an error that names the place."""
    if depth > MAX_DATA_DEPTH + 1:
        raise InvalidInput(f"`{path[:40]}…` is nested more than {MAX_DATA_DEPTH} deep")
    match value:
        case None | bool():
            return value
        case str():
            if not value.isascii() and value.encode(errors="ignore").decode() != value:
                raise _wrong(path, "holds a lone surrogate, which UTF-8 cannot")
            return value
        case int():
            try:
                return orjson.Fragment(int.__repr__(value))
            except ValueError:
                raise _wrong(path, "has more digits than Python converts; send text") from None
        case float():
            if not math.isfinite(value):
                raise _wrong(path, f"is {value}, which JSON cannot hold")
            return float(value)
        case list() | tuple():
            return [_to_json(part, f"{path}[{n}]", depth + 1) for n, part in enumerate(value)]
        case Mapping():
            if not all(isinstance(name, str) for name in value):
                raise _wrong(path, "has a key that is not text, which JSON cannot hold")
            return {
                str.__str__(name): _to_json(part, f"{path}.{name}" if path else name, depth + 1)
                for name, part in value.items()
            }
        case timedelta() if path in _DURATIONS:
            return value.total_seconds()
        case datetime() if path == "at":
            if value.utcoffset() is None:
                raise _wrong(path, "has no time zone; give it one, as in datetime.now(UTC)")
            return value.isoformat()
        case _ if path == "data" or path.startswith(("data.", "data[")):
            if isinstance(value, _TYPED) or is_dataclass(value) or hasattr(value, "model_dump"):
                try:
                    plain = msgspec.to_builtins(value, str_keys=True, enc_hook=_dump_model)
                except (TypeError, ValueError, RecursionError) as error:
                    raise _wrong(path, f"cannot be written as JSON: {error}") from None
                return _to_json(plain, path, depth)
    raise _wrong(path, f"is of type {type(value).__name__}, which JSON cannot hold; convert it")


def _dump_model(value: Any) -> Any:
    """A pydantic model, in the form that its own validation reads back."""
    if not hasattr(value, "model_dump"):
        raise TypeError(f"it holds a {type(value).__name__}")
    return value.model_dump(mode="json", by_alias=True, round_trip=True)


def _wrong(path: str, complaint: str) -> InvalidInput:
    return InvalidInput(f"`{path[:200]}` {complaint}" if path else f"the event {complaint}")
