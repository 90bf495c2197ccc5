"""What is known of one route: enough to serve it and to describe it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from fairlane._http.handlers import Context
from fairlane._operations.definition import Operation
from fairlane.schemas.config import Role
from fairlane.schemas.limits import MAX_REQUEST_BYTES

Handler = Callable[[Context, Any], Awaitable[object]]


@dataclass(frozen=True)
class Route:
    name: str
    method: str
    path: str
    summary: str
    handler: Handler
    reply: Any  # a type, or the media type of a reply that is not JSON
    arguments: type[Struct] | None = None  # a POST's body, or a GET's path and query
    role: str | None = None  # of `fairlane serve`; None for every one
    token: Role | None = None
    customers: bool = False  # whether a customer's token may call it
    status: int = 200
    listed: str | None = None  # the body's list of objects
    read: Callable[[bytes], object] | None = None  # for a body that is not simply `arguments`
    operation: Operation | None = None  # that it was made from
    max_bytes: int = MAX_REQUEST_BYTES
