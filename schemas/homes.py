"""A database's own record of an account. It, not a producer's lookup, decides where events land."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from fairlane.schemas.routes import Assignment

KEPT_MOVES = 10

HomeState = Literal[
    "owner",
    "preparing",  # still the owner; its items are filed, and old markers are being copied
    "rehoming",  # still the owner; pointers are changing shard
    "leaving",  # past the switch: forwards events, leases nothing, copies out
    "fenced",  # a replay has taken it elsewhere; what it left here is being removed
    "gone",
    "incoming",  # leases what has been copied in, and holds new items back
    "catching_up",  # the owner, with held events still to apply
    "replaying",  # leases nothing, and holds new items back
]


class MoveRequest(Struct, frozen=True):
    shard: str
    force: bool
    asked_ms: int = 0


MoveOutcome = Literal[
    "completed",
    "called_off",  # by a move to where the account was
    "replaced",  # by a move to another shard
    "abandoned",  # its shard left the configuration, or a replay took the account
]


class PastMove(Struct, frozen=True, array_like=True, gc=False):
    """A request that has been dropped, or has reached its switch."""

    asked_ms: int
    source: str  # a shard
    to: str
    force: bool
    outcome: MoveOutcome
    ended_ms: int  # 0 from the switch until the account has arrived


class Home(Struct, frozen=True, omit_defaults=True):
    account: str
    state: HomeState
    at: Assignment  # once leaving or gone, where it went
    since: int  # the epoch at which it last came to this database; 0 if it never has
    version: int = 0  # rises with each change, so that replay can tell the latest
    last_move: bytes = b""  # the stamp of the last move event accepted
    moved_ms: int = 0
    request: MoveRequest | None = None  # a move that has not reached its switch
    force: bool = False  # of the move under way
    source: str | None = None  # the database that a move or a replay takes it from
    awaited: list[bytes] | None = None  # functions still at the source; None when any may be
    history: tuple[PastMove, ...] = ()  # its last moves, the oldest first

    @property
    def departed(self) -> bool:
        return self.state in ("leaving", "fenced", "gone")

    @property
    def vacated(self) -> bool:
        """Whether it has departed, and none of its items count here any more."""
        return self.state in ("fenced", "gone")

    @property
    def arriving(self) -> bool:
        """Whether a move or a replay is still bringing it here."""
        return self.state in ("incoming", "catching_up", "replaying")

    @property
    def copies_markers(self) -> bool:
        """Whether the move's copy of old markers may have passed a marker written now."""
        # A replay that is cut off may later learn that the move had reached its switch.
        may_leave = self.state == "replaying" and self.request is not None
        return self.state in ("preparing", "leaving") or self.will_leave or may_leave

    @property
    def will_leave(self) -> bool:
        """Whether a replay is restoring it to `leaving`."""
        return (
            self.state == "replaying"
            and self.since < self.at.epoch
            and self.source != self.at.database
        )

    @property
    def unsettled(self) -> bool:
        """Whether a move or a replay is under way or wanted."""
        return self.request is not None or self.state not in ("owner", "gone")

    def awaits(self, function: bytes) -> bool:
        """Whether the function's markers may still be on their way, so that dedupe must wait."""
        if self.state == "incoming":
            return self.awaited is None or function in self.awaited
        return self.state == "replaying"

    def without_request(self, outcome: MoveOutcome, ended_ms: int) -> "Home":
        """Move the request, if there is one, into the history."""
        if (request := self.request) is None:
            return self
        asked_ms, source = request.asked_ms or self.moved_ms, self.at.shard
        past = PastMove(asked_ms, source, request.shard, request.force, outcome, ended_ms)
        return replace(self, request=None, history=_kept([*self.history, past]))

    def arrived(self, now_ms: int, brought: Sequence[PastMove] = ()) -> "Home":
        """End the move under way. `brought` is the history from the database that it has left."""
        history = [
            move if move.ended_ms else replace(move, ended_ms=now_ms, force=move.force | self.force)
            for move in dict.fromkeys([*brought, *self.history])
            if move.ended_ms or move.to == self.at.shard
        ]
        return replace(self, force=False, history=_kept(history))


def _kept(moves: Sequence[PastMove]) -> tuple[PastMove, ...]:
    return tuple(sorted(moves, key=lambda move: move.ended_ms or float("inf"))[-KEPT_MOVES:])
