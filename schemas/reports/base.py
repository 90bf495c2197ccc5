"""What all reports share."""

from typing import TYPE_CHECKING, Any

from msgspec import Raw, Struct

# A user's JSON. It travels as the text that was sent, and `Admin` gives it as a plain value.
if TYPE_CHECKING:
    Value = Any
else:
    Value = Raw

DEFAULT_PAGE = 50
MAX_PAGE = 1_000


class Report(Struct, frozen=True, kw_only=True):
    pass
