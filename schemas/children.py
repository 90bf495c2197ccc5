"""A run's children: their ids, and the enqueues that they stand for."""

from collections.abc import Mapping
from hashlib import blake2b
from typing import Any

import msgspec

from fairlane.schemas.decoding import decode_json
from fairlane.schemas.errors import InvalidInput, unknown_name
from fairlane.schemas.events import Enqueue
from fairlane.schemas.limits import MAX_TAGS

_NOT_OPTIONS = ("v", "account", "env", "function", "id", "data", "tier", "group")
OPTIONS = tuple(name for name in Enqueue.__struct_fields__ if name not in _NOT_OPTIONS)

_SHOWN_BYTES = 80


def step_id(stamp: bytes, run_id: str, step: str) -> str:
    """It is unique, since a stamp is. A child's id is its step's, a slash and its index."""
    shown = (each.encode()[:_SHOWN_BYTES].decode(errors="ignore") for each in (run_id, step))
    return "/".join([*shown, blake2b(stamp + step.encode(), digest_size=10).hexdigest()])


def child_event(
    account: str,
    env: str,
    function: str,
    options: Mapping[str, Any],
    inherited: tuple[str, ...] = (),
) -> Enqueue:
    """What each child of a step has in common, with its parent's tags. Raises InvalidInput."""
    for name in options:
        if name not in OPTIONS:
            raise InvalidInput(unknown_name("option of a child", name, OPTIONS))
    fields = {"account": account, "env": env, "function": function, **options}
    event = decode_json(msgspec.json.encode(fields), Enqueue)
    event.tags = tuple(dict.fromkeys((*inherited, *event.tags)))
    if len(event.tags) > MAX_TAGS:
        raise InvalidInput(f"with its parent's, a child has at most {MAX_TAGS} `tags`")
    return event
