"""Events are marked as version 2 exactly when the last release would reject them."""

import json

import pytest
from msgspec import Struct

from fairlane.schemas.event_json import encode_event, parse_event
from fairlane.schemas.events import Configure, Enqueue
from fairlane.schemas.versions import needs_version_2

ITEM = {"account": "acme", "function": "send", "id": "1"}


@pytest.mark.parametrize("v", [1, 2])
@pytest.mark.parametrize(
    "fields",
    [
        ITEM | {"key": "k", "delay": 1, "max_attempts": 2, "tier": "pro", "data": "none"},
        ITEM | {"type": "cancel"},
        ITEM | {"type": "discard", "death": "d"},
        {"type": "configure", "account": "none", "concurrency": None, "paused": True},
        {"type": "move", "account": "acme", "to": "pro", "force": True},
    ],
)
def test_an_event_that_uses_nothing_new_is_written_as_version_1(fields, v):
    event = parse_event(json.dumps(fields | {"v": v}).encode())
    assert json.loads(encode_event(event)) == {"type": "enqueue"} | fields


def test_a_new_field_type_or_value_needs_version_2():
    class Longer(Enqueue, tag="enqueue", kw_only=True):
        colour: str | None = None

    class Other(Struct, tag="other"):
        pass

    assert not needs_version_2(Longer(**ITEM))
    assert needs_version_2(Longer(**ITEM, colour="red"))
    assert needs_version_2(Other())
    assert needs_version_2(Configure(account="acme", concurrency="none"))
