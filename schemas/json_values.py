"""Python values as JSON, with an error for whatever JSON would change."""

import math
import re
from collections.abc import Mapping
from dataclasses import is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

import msgspec
import orjson

from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.limits import MAX_DATA_DEPTH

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
    "total_throttle.period",
    "backoff.base",
    "backoff.max",
)
_USERS_VALUE = re.compile(r"(data|result|progress)($|[.\[])")


def encode_value(name: str, value: Any, most_bytes: int) -> bytes:
    """A `result` or a `progress`, which may be whatever an item's `data` may."""
    try:
        text = orjson.dumps(to_json(value, name, 1))
    except orjson.JSONEncodeError as error:
        raise InvalidInput(f"`{name}` is not JSON: {error}") from None
    if len(text) > most_bytes:
        raise InvalidInput(
            f"`{name}` is {len(text)} bytes; the limit is {most_bytes}, "
            "so store it elsewhere and give a reference"
        )
    return text


def to_json(value: Any, path: str, depth: int) -> Any:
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
            return [to_json(part, f"{path}[{n}]", depth + 1) for n, part in enumerate(value)]
        case Mapping():
            if not all(isinstance(name, str) for name in value):
                raise _wrong(path, "has a key that is not text, which JSON cannot hold")
            return {
                str.__str__(name): to_json(part, f"{path}.{name}" if path else name, depth + 1)
                for name, part in value.items()
            }
        case timedelta() if path in _DURATIONS:
            return value.total_seconds()
        case datetime() if path == "at":
            if value.utcoffset() is None:
                raise _wrong(path, "has no time zone; give it one, as in datetime.now(UTC)")
            return value.isoformat()
        case _ if _USERS_VALUE.match(path):
            if isinstance(value, _TYPED) or is_dataclass(value) or hasattr(value, "model_dump"):
                try:
                    plain = msgspec.to_builtins(value, str_keys=True, enc_hook=_dump_model)
                except (TypeError, ValueError, RecursionError) as error:
                    raise _wrong(path, f"cannot be written as JSON: {error}") from None
                return to_json(plain, path, depth)
    raise _wrong(path, f"is of type {type(value).__name__}, which JSON cannot hold; convert it")


def _dump_model(value: Any) -> Any:
    """A pydantic model, in the form that its own validation reads back."""
    if not hasattr(value, "model_dump"):
        raise TypeError(f"it holds a {type(value).__name__}")
    return value.model_dump(mode="json", by_alias=True, round_trip=True)


def _wrong(path: str, complaint: str) -> InvalidInput:
    return InvalidInput(f"`{path[:200]}` {complaint}" if path else f"the event {complaint}")
