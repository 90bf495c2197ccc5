"""Every error Fairlane raises. A message names the cause and, where there is one, the remedy."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class FairlaneError(Exception):
    """The root of Fairlane's errors. `code` is what an HTTP error reply carries."""

    code = "error"


class InvalidInput(FairlaneError, ValueError):
    """An event, request or argument is wrong. Nothing was changed."""

    code = "invalid"


class NewerEvent(InvalidInput):
    """An event has a version that this release does not know."""


class ConfigError(InvalidInput):
    """The configuration is wrong."""

    code = "config"


class NotFound(FairlaneError):
    """No such account or item."""

    code = "not_found"


class Denied(FairlaneError):
    """The token is missing, unknown or lacks the role."""

    code = "denied"


class Refused(FairlaneError):
    """Going on would lose or corrupt data. Waiting does not help; an operator must act."""

    code = "refused"


class QueueFull(Refused):
    """An account is at its `max_queued`, or a run's mailbox is full. Nothing was published."""

    code = "queue_full"


class Unavailable(FairlaneError):
    """A database, the log or a service did not answer in time. A write may still land."""

    code = "unavailable"


class PublishError(Unavailable):
    """The log did not confirm every event. Publishing them again with `ids` is safe."""

    def __init__(self, message: str, ids: Sequence[str | None] = ()) -> None:
        super().__init__(message)
        self.ids = list(ids)


class ItemFailed(FairlaneError):
    """An item has ended with no result to give. `state` says how, and `error` why."""

    code = "item_failed"

    def __init__(self, message: str, state: str = "", error: str | None = None) -> None:
        super().__init__(message)
        self.state = state
        self.error = error


class StepFailed(FairlaneError):
    """A workflow's `step` has failed for good. `error` says why."""

    code = "step_failed"

    def __init__(self, message: str, step: str = "", error: str = "") -> None:
        super().__init__(message)
        self.step = step
        self.error = error

    @classmethod
    def of(cls, step: str, error: str) -> "StepFailed":
        return cls(f"step `{step}` failed: {error}", step, error)


def unknown_name(kind: str, name: str, known: Iterable[str]) -> str:
    """Word the complaint about a misspelt name."""
    choices = {each.lower(): each for each in sorted(known)}
    nearest = get_close_matches(name[:100].lower(), choices, n=1, cutoff=0)
    hint = f"; the nearest known one is `{choices[nearest[0]]}`" if nearest else ""
    return f"unknown {kind} `{name[:100]}`{hint}"
