"""The opaque cursors of lists."""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from typing import TypeVar

import msgspec

from fairlane.schemas.errors import InvalidInput

T = TypeVar("T")

_MAX_CURSOR_CHARS = 400


def write_cursor(place: object) -> str:
    return urlsafe_b64encode(msgspec.msgpack.encode(place)).decode().rstrip("=")


def read_cursor(after: str | None, start: T, kind: type[T]) -> T:
    if not after:
        return start
    try:
        if len(after) > _MAX_CURSOR_CHARS:
            raise ValueError
        return msgspec.msgpack.decode(urlsafe_b64decode(after + "=="), type=kind)
    except (ValueError, msgspec.MsgspecError):
        raise InvalidInput("`after` must be the `next` of this list's previous page") from None
