"""The error for a stored row that cannot be decoded, where no one account can be set aside."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from fairlane.schemas.errors import Unavailable


class Unreadable(Unavailable, msgspec.DecodeError):
    """Work that needs the row waits, as in an outage, and so other databases go on."""


@contextmanager
def decoding(what: str) -> Iterator[None]:
    try:
        yield
    except Unreadable:
        raise
    except msgspec.DecodeError as error:
        raise Unreadable(f"{what} cannot be decoded ({error}); run `fairlane check`") from error
