"""What a claim asks for, and what it reports of each function that it visits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fairlane.fdb_layer.inbox.rows import SharedItem
from fairlane.fdb_layer.queue.function import FoundPointer
from fairlane.fdb_layer.queue.grants import Grant
from fairlane.fdb_layer.queue.scope import Scope
from fairlane.fdb_layer.queue.total_limits import TotalState
from fairlane.schemas.records import FunctionName

# Short, since a request that is waiting on one database is not served by the others.
CLAIM_TIMEOUT_SECONDS = 3.0

# Scanners come upon longer leases by themselves, in time for their expiry.
SHORT_LEASE_MS = 2_000


class Want(NamedTuple):
    function: bytes
    items: int
    oldest: int = 0  # how many of them go to its oldest keys
    favoured: Sequence[bytes] = ()  # key queues to consider wherever they are in the line
    entries: Sequence[SharedItem] = ()  # items of the inbox, to lease in place of any in its queues
    more_in_inbox: bool = False  # those have priority 0, so no lower one may start yet


class Candidate(NamedTuple):
    """A queue of a function that has due work. The function's own queue has the function's id."""

    queue: bytes
    oldest_ms: int
    ready: int
    weight: float
    newest: bool = False  # found at the newly due end
    favoured: bool = False  # named by the want


# Shares a number of leases out among the candidates. A retry calls it again.
Chooser = Callable[[Want, list[Candidate], int], dict[bytes, int]]


class Block(NamedTuple):
    """An account or an environment can start nothing until a notice, or until `until_ms`."""

    node: bytes
    until_ms: int | None
    notices: bytes


@dataclass(slots=True)
class Visit:
    """What a claim did and learned at one function."""

    function: bytes
    name: FunctionName | None = None  # None if the function was not entered
    grants: dict[bytes, Grant] = field(default_factory=dict)  # by reference, payloads filled in
    pointer: FoundPointer | None = None
    account_weight: float = 1
    environment_weight: float = 1
    max_attempts: int = 0  # the function's
    block: Block | None = None
    totals: Sequence[TotalState] = ()  # all that its claim has met
    used_up: Sequence[tuple[Scope, int]] = ()  # see `limits_used_up`
    untouched: bool = False  # its pointer was left as it was
    contended: bool = False  # another service has the pointer's lease
    unused: Sequence[SharedItem] = ()  # of the want's entries, those that may still be in the inbox


@dataclass(frozen=True)
class Claim:
    id: bytes  # made outside the retry loop, so that a retry can find what it already granted
    service: bytes
    executor: str
    ttl_ms: int
    shards: frozenset[str] | None
    wants: Sequence[Want]
    choose: Chooser
    runs_alone: bool = False
