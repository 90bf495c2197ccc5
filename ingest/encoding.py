"""From the Python values that callers give to validated events."""

import asyncio
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import msgspec
import orjson

from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.event_json import decode_enqueues, parse_event
from fairlane.schemas.events import Event
from fairlane.schemas.json_values import to_json

_AT_ONCE = 25
_LOOP_SECONDS = 0.002
# orjson then refuses a dataclass, whose own `==` might take the dict that is read back for equal.
_NO_DATACLASSES = orjson.OPT_PASSTHROUGH_DATACLASS


def to_event(fields: Mapping[str, Any]) -> Event:
    try:
        text = _exact_json(fields) or orjson.dumps(to_json(fields, "", 0))
    except orjson.JSONEncodeError as error:
        raise InvalidInput(f"not JSON: {error}") from None
    # The event keeps its text alive, and orjson leaves kilobytes of spare room in each.
    return parse_event(memoryview(text).tobytes())


def to_events(events: Iterable[Mapping[str, Any]]) -> list[Event]:
    return list(chain.from_iterable(_in_steps(events)))


async def to_events_async(events: Iterable[Mapping[str, Any]]) -> list[Event]:
    """A thread costs more than a short list does, so it takes only what would hold up the loop."""
    parsed: list[Event] = []
    steps = _in_steps(events)
    if isinstance(events, list):  # any other source may block
        deadline = time.monotonic() + _LOOP_SECONDS
        for step in steps:
            parsed += step
            if time.monotonic() > deadline:
                break
        else:
            return parsed
    await asyncio.to_thread(parsed.extend, chain.from_iterable(steps))
    return parsed


def _in_steps(events: Iterable[Mapping[str, Any]]) -> Iterator[Sequence[Event]]:
    if isinstance(events, Mapping | str | bytes):
        raise InvalidInput(f"`events` must be a list of events, not a {type(events).__name__}")
    if not isinstance(events, list):
        yield from _one_by_one(events, 0)  # a generator may yield one dict again and again
        return
    for start in range(0, len(events), _AT_ONCE):
        some = events[start : start + _AT_ONCE]
        try:
            yield decode_enqueues(_exact_json(some))
        except (ValueError, msgspec.MsgspecError, RecursionError):
            yield from _one_by_one(some, start)


def _one_by_one(events: Iterable[Mapping[str, Any]], first: int) -> Iterator[list[Event]]:
    for index, fields in enumerate(events, first):
        try:
            yield [to_event(fields)]
        except InvalidInput as error:
            raise InvalidInput(f"events[{index}]: {error}") from None


def _exact_json(value: object) -> bytes:
    """Empty if the value needs a closer look.

    orjson turns NaN into null and a UUID into text without a word. Reading its output back is
    the quickest way to learn that nothing was changed.
    """
    try:
        text = orjson.dumps(value, None, _NO_DATACLASSES)
        return text if orjson.loads(text) == value else b""
    except (TypeError, ValueError, RecursionError):
        return b""
