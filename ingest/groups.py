"""From a group as a caller gives it to the enqueues that make it up."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from tempfile import SpooledTemporaryFile
from typing import Any, cast

from fairlane.ingest.encoding import to_event
from fairlane.schemas.errors import InvalidInput, Refused
from fairlane.schemas.event_json import encode_event, parse_event
from fairlane.schemas.events import Enqueue
from fairlane.schemas.fields import GroupPlace
from fairlane.schemas.groups import MAX_GROUP_ITEMS

_MEMORY_BYTES = 4 << 20

_Fields = Mapping[str, Any]
_Check = Callable[[Enqueue], None]


def group_events(
    account: str,
    items: Iterable[_Fields],
    id: str,
    then: _Fields | None,
    check: _Check = lambda event: None,
) -> Iterator[Enqueue]:
    """Yields nothing until all are checked and counted. Meanwhile a large group waits in a file.

    `then` comes last, so that a repeat of the whole never finds it ahead of the members.
    """
    if isinstance(items, Mapping | str | bytes):
        raise InvalidInput(f"`items` must be a list of items, not a {type(items).__name__}")
    size, tier, functions, last = 0, None, set(), None
    with closing(_Spool()) as spool:
        for item in items:
            if size == MAX_GROUP_ITEMS:
                raise InvalidInput(f"a group has at most {MAX_GROUP_ITEMS:,} items")
            place = {"id": id, "size": MAX_GROUP_ITEMS, "index": size}
            event = _enqueue(account, item, place, f"items[{size}]", check)
            spool.add(event)
            functions.add(event.function)
            size, tier = size + 1, tier or event.tier
        if then is not None:
            last = _enqueue(account, then, {"id": id, "size": size, "then": True}, "`then`", check)
            tier, name = tier or last.tier, (last.id, last.function, last.env)
            members = ((x.id, x.function, x.env) for x in spool.read())
            if last.function in functions and name in members:
                raise InvalidInput(
                    "`then` has the function and id of a member; give it another `id`"
                )
        elif not size:
            raise InvalidInput("a group needs an item or a `then`")
        for index, event in enumerate(spool.read()):
            event.group = GroupPlace(id, size, index)
            if index == 0:  # it places a new account, before a later part is published
                event.tier = tier
            yield event
    if last is not None:
        yield last


class _Spool:
    """Events in memory, or beyond a few megabytes in a file that has no name."""

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115

    def add(self, event: Enqueue) -> None:
        try:
            self._file.write(encode_event(event) + b"\n")
        except OSError as error:
            raise _no_room(error) from None

    def read(self) -> Iterator[Enqueue]:
        try:
            self._file.seek(0)  # writes what is buffered
        except OSError as error:
            raise _no_room(error) from None
        return cast(Iterator[Enqueue], map(parse_event, self._file))

    def close(self) -> None:
        with suppress(OSError):  # it would try a failed write again
            self._file.close()


def _no_room(error: OSError) -> Refused:
    return Refused(
        f"nothing was published, as a large group needs a temporary file: {error.strerror}; "
        "set TMPDIR to a folder with room for it"
    )


def _enqueue(account: str, item: _Fields, place: _Fields, name: str, check: _Check) -> Enqueue:
    try:
        if not isinstance(item, Mapping):
            raise InvalidInput("it must be a dict of an enqueue's fields")
        if item.get("account", account) != account or item.get("type", "enqueue") != "enqueue":
            raise InvalidInput("a group has only enqueues of its own account")
        if "group" in item:
            raise InvalidInput("leave out `group`, which is filled in")
        event = cast(Enqueue, to_event({**item, "account": account, "group": place}))
        check(event)
        return event
    except InvalidInput as error:
        raise InvalidInput(f"{name}: {error}") from None
