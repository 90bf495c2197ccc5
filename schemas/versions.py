"""Which version an event is written with.

A processor rejects a field or type that it does not know, but holds an event of a newer version
until it is upgraded. So an event is marked as version 2 if it uses anything new, and only then.
"""

from collections.abc import Callable
from functools import cache
from operator import attrgetter

from msgspec import Struct, structs

VERSION = 2

_ITEM = "v account env function id"
_SETTINGS = (
    "weight concurrency throttle paused key_concurrency key_throttle ordered max_attempts "
    "max_expiries backoff"
)
_VERSION_1 = {
    "enqueue": f"{_ITEM} data key at delay max_attempts tier traceparent",
    "cancel": _ITEM,
    "reschedule": f"{_ITEM} at delay",
    "redrive": f"{_ITEM} death",
    "discard": f"{_ITEM} death",
    "configure": f"v account env function key {_SETTINGS}",
    "move": "v account to force",
}


def fields_of_version_1() -> set[str]:
    return {name for names in _VERSION_1.values() for name in names.split()}


def needs_version_2(event: Struct) -> bool:
    return _test_for(type(event))(event)


@cache
def _test_for(kind: type[Struct]) -> Callable[[Struct], bool]:
    tag = str(kind.__struct_config__.tag)
    if tag not in _VERSION_1:
        return lambda _: True
    new = {f.name: f.default for f in structs.fields(kind) if f.name not in _VERSION_1[tag].split()}
    if tag == "configure":  # no setting of version 1 is text, as "none" is
        return lambda event: (
            any(getattr(event, name) != default for name, default in new.items())
            or any(isinstance(getattr(event, name), str) for name in _SETTINGS.split())
        )
    if not new:
        return lambda _: False
    # One call and one comparison, since every enqueue passes here. The class makes both tuples.
    values, defaults = attrgetter("__class__", *new), (kind, *new.values())
    return lambda event: values(event) != defaults
