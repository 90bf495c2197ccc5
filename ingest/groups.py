"""From a group as a caller gives it to the enqueues that make it up."""

from collections.abc import Iterable, Mapping
from typing import Any, cast

from msgspec.structs import replace

from fairlane.ingest.encoding import to_event
from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.events import Enqueue
from fairlane.schemas.groups import MAX_GROUP_ITEMS

_Fields = Mapping[str, Any]


def group_events(
    account: str, items: Iterable[_Fields], id: str, then: _Fields | None
) -> list[Enqueue]:
    """`then` comes last, so that a repeat of the whole never finds it ahead of the members."""
    if isinstance(items, Mapping | str | bytes):
        raise InvalidInput(f"`items` must be a list of items, not a {type(items).__name__}")
    # Each is encoded as it comes, since a generator may yield one dict again and again.
    events = []
    for index, item in enumerate(items):
        if index == MAX_GROUP_ITEMS:
            raise InvalidInput(f"a group has at most {MAX_GROUP_ITEMS:,} items")
        place = {"id": id, "size": MAX_GROUP_ITEMS, "index": index}
        events.append(_enqueue(account, item, place, f"items[{index}]"))
    for event in events:
        event.group = event.group and replace(event.group, size=len(events))
    if then is not None:
        last = _enqueue(account, then, {"id": id, "size": len(events), "then": True}, "`then`")
        if any((x.id, x.function, x.env) == (last.id, last.function, last.env) for x in events):
            raise InvalidInput("`then` has the function and id of a member; give it another `id`")
        events.append(last)
    if not events:
        raise InvalidInput("a group needs an item or a `then`")
    return events


def _enqueue(account: str, item: _Fields, place: _Fields, name: str) -> Enqueue:
    try:
        if not isinstance(item, Mapping):
            raise InvalidInput("it must be a dict of an enqueue's fields")
        if item.get("account", account) != account or item.get("type", "enqueue") != "enqueue":
            raise InvalidInput("a group has only enqueues of its own account")
        if "group" in item:
            raise InvalidInput("leave out `group`, which is filled in")
        return cast(Enqueue, to_event({**item, "account": account, "group": place}))
    except InvalidInput as error:
        raise InvalidInput(f"{name}: {error}") from None
