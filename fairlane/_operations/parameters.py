"""The parameters that operations share, each with its checks and its description."""

from typing import Annotated, Any

from msgspec import Meta

from fairlane._operations.definition import About
from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.fields import Name
from fairlane.schemas.functions import Duration as Duration
from fairlane.schemas.functions import Named, name_of
from fairlane.schemas.limits import MAX_ERROR_CHARS, MAX_NAME_BYTES
from fairlane.schemas.reports import MAX_PAGE
from fairlane.schemas.times import seconds

Cursor = Annotated[str, Meta(max_length=2048)]


def name(description: str, *, optional: bool = False) -> About:
    return About(description, Name | None if optional else Name, _short_name)


def duration(description: str, least: float, most: float) -> About:
    """For a `Duration`. It is sent as seconds, and may also be typed as `5m`."""
    return About(description, Annotated[float, Meta(ge=least, le=most)], seconds, "DURATION")


def several(description: str, kind: Any, *, optional: bool = False) -> About:
    """For one word or a sequence of them. A flag or a query may repeat it, or use commas."""
    return About(description, list[kind] | None if optional else list[kind], _words)


def _short_name(value: object) -> object:
    if isinstance(value, str) and len(value.encode(errors="replace")) > MAX_NAME_BYTES:
        raise InvalidInput(f"a name must have 1 to {MAX_NAME_BYTES} bytes")
    return name_of(value)


def _words(value: Any) -> list[str]:
    texts = [value] if isinstance(value, str) else list(value)
    if not texts:  # a query could not tell it from one that was left out
        raise InvalidInput("give at least one")
    return [word for text in texts for word in str(text).split(",")]


Account = Annotated[str, name("The account.")]
Env = Annotated[str, name("The environment.")]
Function = Annotated[Named, name("The function.")]
Id = Annotated[str, name("The item's id.")]

OnlyAccount = Annotated[str | None, name("Only this account's.", optional=True)]
OnlyEnv = Annotated[
    str | None,
    name("Only this environment's. With a function, `default` if left out.", optional=True),
]
OnlyFunction = Annotated[Named | None, name("Only this function's.", optional=True)]
OnlyKey = Annotated[str | None, name("Only this key's.", optional=True)]
OnlyId = Annotated[str | None, name("Only those with this id.", optional=True)]
OnlyError = Annotated[
    Annotated[str, Meta(min_length=1, max_length=MAX_ERROR_CHARS)] | None,
    About("Only those with this error, as the counts by error word it."),
]

Limit = Annotated[int, Meta(ge=1, le=MAX_PAGE), About("At most this many.", metavar="N")]
After = Annotated[
    Cursor | None, About("Go on where the last page ended: its `next`.", metavar="CURSOR")
]
