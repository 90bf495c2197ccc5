"""Python values as JSON, with an error for whatever JSON would change."""

import math
import re
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any

import msgspec
import orjson

from fairlane.schemas import typed_values
from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.functions import Function
from fairlane.schemas.limits import MAX_DATA_DEPTH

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
        case list() | tuple() if type(value) is list or not typed_values.is_typed(value):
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
        case _ if path == "function" and isinstance(value, Function):
            return value.name
        case _ if typed_values.is_typed(value) and _USERS_VALUE.match(path):
            return _typed_to_json(value, path, depth)
    raise _wrong(path, f"is of type {type(value).__name__}, which JSON cannot hold; convert it")


def _typed_to_json(value: Any, path: str, depth: int) -> orjson.Fragment:
    """Reads the JSON back as a handler of the value's type would, and refuses any change."""
    try:
        plain = typed_values.to_builtins(value)
    except Exception as error:  # a model's own serializer may raise anything
        place = path + typed_values.unwritable_place(value)
        raise _wrong(place, f"cannot be written as JSON: {error}") from None
    text = orjson.dumps(to_json(plain, path, depth))
    for step, part in _read_back(value, text, path).items():
        if part is not msgspec.UNSET:
            to_json(part, path + step, depth + 1)
    return orjson.Fragment(text)


def _read_back(value: Any, text: bytes, path: str) -> dict[str, Any]:
    """Return the fields that the value's type cannot vouch for. They travel as in a dict."""
    kind, name = typed_values.type_of(value), type(value).__name__
    try:
        decode = typed_values.class_decoder(kind)
    except InvalidInput:  # no handler can name this type
        return typed_values.parts(value)
    try:
        changes = list(typed_values.changes(value, decode(text)))
    except Exception as error:  # a validator may raise anything
        reason = str(error).replace("`$", f"`{path[:200]}")[:400]
        raise _wrong(path, f"could not be read back as {name}: {reason}") from None
    if not changes:
        return {}
    left_open = typed_values.open_steps(kind)
    for steps, change in changes:
        if not left_open.intersection(steps[:1]):
            remedy = "declare a type that keeps the value, or send a dict"
            raise _wrong(path + "".join(steps), f"{change}; {remedy}")
    return {step: part for step, part in typed_values.parts(value).items() if step in left_open}


def _wrong(path: str, complaint: str) -> InvalidInput:
    return InvalidInput(f"`{path[:200]}` {complaint}" if path else f"the event {complaint}")
