"""Which accounts and functions may use the inbox, and a process's memory of that."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import TypeVar

from msgspec import Struct

from fairlane.fdb_layer.inbox.rows import Terms
from fairlane.schemas.records import FunctionName
from fairlane.schemas.settings import Settings

K = TypeVar("K")
V = TypeVar("V")

_MOST_REMEMBERED = 150_000
_FIRST_PRUNING = 2_000


def holds_nothing_back(settings: Settings) -> bool:
    """Whether an environment's or a function's settings have no say in what starts next."""
    limits = (
        settings.concurrency,
        settings.throttle,
        settings.key_concurrency,
        settings.key_throttle,
    )
    return (
        limits == (None,) * len(limits)
        and settings.weight == 1
        and not (settings.paused or settings.ordered)
    )


class KnownFunction(Struct, frozen=True, gc=False):
    """A function that exists."""

    revision: bytes
    id: bytes
    uses_inbox: bool
    max_attempts: int
    queues_keys: bool = False  # its items use the inbox only if they have no key


@dataclass
class TermsCache:
    """Each value has its account's revision when it was read, and holds only at that one.

    Threads share it without a lock: at worst one of them reads again what another had read.
    """

    accounts: dict[str, tuple[bytes, Terms | None]] = field(default_factory=dict)
    functions: dict[FunctionName, KnownFunction] = field(default_factory=dict)
    _prune_at: int = _FIRST_PRUNING

    def update(self, learned: "TermsCache") -> None:
        self.accounts = _merged(self.accounts, learned.accounts)
        self.functions = _merged(self.functions, learned.functions)
        if len(self.functions) > self._prune_at:
            # A removed function is never looked up again, but its removal revised its account.
            self.functions = {
                name: function
                for name, function in self.functions.copy().items()
                if function.revision == self.accounts.get(name.account, (b"", None))[0]
            }
            self._prune_at = max(_FIRST_PRUNING, 2 * len(self.functions))


def _merged(old: dict[K, V], new: Mapping[K, V]) -> dict[K, V]:
    old.update(new)
    if len(old) <= _MOST_REMEMBERED:
        return old
    return dict(islice(old.copy().items(), _MOST_REMEMBERED // 4, None))
