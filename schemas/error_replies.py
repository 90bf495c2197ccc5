"""The body of an HTTP error: how a service writes an exception, and a client reads it back."""

from typing import Self

from msgspec import Struct

from fairlane.schemas.errors import (
    ConfigError,
    Denied,
    FairlaneError,
    InvalidInput,
    NotFound,
    PublishError,
    QueueFull,
    Refused,
    Unavailable,
)

_BY_CODE = {
    kind.code: kind
    for kind in (InvalidInput, ConfigError, NotFound, Denied, Refused, QueueFull, Unavailable)
}


class Error(Struct):
    code: str  # such as `invalid` or `unavailable`; the list may grow
    message: str  # the cause and the remedy, for a person


class ErrorReply(Struct, omit_defaults=True):
    """`ids` comes with a publish that may have been partly done."""

    error: Error  # what went wrong
    ids: list[str | None] | None = None  # of the events, to send them again safely

    @classmethod
    def of(cls, error: FairlaneError) -> Self:
        message = str(error).encode(errors="backslashreplace").decode()
        ids = error.ids if isinstance(error, PublishError) else None
        return cls(Error(error.code, message), ids)

    def exception(self, fallback: type[FairlaneError]) -> FairlaneError:
        """`fallback` is for a code that only a newer service knows."""
        return _BY_CODE.get(self.error.code, fallback)(self.error.message)
