"""Finds the account whose work has made a round fail, and sets it aside so that the others go on.

Rounds pay nothing for this. Most faults are raised in a call that was given one account's scope.
For any other, the round is tried again, uncommitted, for fewer and fewer accounts.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from inspect import getargvalues
from traceback import walk_tb

import msgspec

from fairlane.dequeue.crew import TIMEOUT_SECONDS
from fairlane.dequeue.scheduler import rounds
from fairlane.dequeue.scheduler.limits import Scope, Total
from fairlane.dequeue.scheduler.recovery import all_rosters, recover_from
from fairlane.dequeue.scheduler.resuming import NO_FAULTS, RETRY_MS, scratch
from fairlane.dequeue.scheduler.shares.offers import Shares
from fairlane.dequeue.scheduler.state import State
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.arrivals import read_front
from fairlane.fdb_layer.aside import LONGEST_RETRY_MS, Fault, write_fault
from fairlane.fdb_layer.database import Database
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.fdb_layer.homes import decode_home
from fairlane.fdb_layer.owners import read_owner
from fairlane.fdb_layer.round_rows import RoundRows
from fairlane.schemas.errors import Unavailable

logger = logging.getLogger(__name__)

_ERROR_CHARS = 200

Step = Callable[[State], object]


class SetAside(Unavailable):
    """A round has failed, and the next will do without the account that caused it."""


class _AllBut(dict[bytes, Fault]):
    """Stands for `State.aside` in a trial, and notes the accounts that it lets in."""

    def __init__(self, admits: Callable[[bytes], bool]) -> None:
        self.admitted: set[bytes] = set()
        self._admits = admits

    def __bool__(self) -> bool:
        return True

    def __contains__(self, node: object) -> bool:
        assert isinstance(node, bytes)
        if admitted := self._admits(node):
            self.admitted.add(node)
        return not admitted


class Faults:
    """`keep_term` is called between the reads of a search."""

    def __init__(self, database: Database, keep_term: Callable[[], object]) -> None:
        self._database = database
        self._keep_term = keep_term
        self._rests_ms: dict[bytes, int] = {}  # each account's last, which the next doubles

    def blame(self, error: Exception, state: State, steps: Sequence[Step], epoch: bytes) -> None:
        """Raise `SetAside` if one account is the cause. `steps` had been handed to the round."""
        if isinstance(error, NO_FAULTS):
            return
        node = _named_in(error) or self._search(state, steps)
        if node is None or node in state.aside:
            return
        rest_ms = min(2 * self._rests_ms.get(node, RETRY_MS // 2), LONGEST_RETRY_MS)
        self._rests_ms[node] = rest_ms

        def store(tx: Transaction) -> Fault:
            text = f"{type(error).__name__}: {error}"[:_ERROR_CHARS]
            retry_ms = self._database.clock.now_ms() + rest_ms
            fault = Fault(_name(tx, node), text, retry_ms, isinstance(error, msgspec.DecodeError))
            if (owner := read_owner(tx)) and owner.epoch == epoch:
                write_fault(tx, node, fault)
            return fault

        fault = self._database.transact(store, TIMEOUT_SECONDS)
        logger.error("%s", fault.text, exc_info=error)
        raise SetAside(f"account `{fault.account}` has been set aside") from error

    def _search(self, state: State, steps: Sequence[Step]) -> bytes | None:
        fails = partial(self._fails, state, steps)
        if fails(_AllBut(lambda _: False)):
            return None
        everyone = _AllBut(lambda node: node not in state.aside)
        suspects = sorted(everyone.admitted) if fails(everyone) else []
        while len(suspects) > 1:
            first, rest = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
            suspects = first if fails(_AllBut(set(first).__contains__)) else rest
        return suspects[0] if suspects and fails(_AllBut(suspects.__contains__)) else None

    def _fails(self, state: State, steps: Sequence[Step], aside: _AllBut) -> bool:
        trial = scratch(state, RoundRows(self._database.engine, TIMEOUT_SECONDS, self._keep_term))
        trial.aside, shares = aside, Shares(0, b"", nullcontext())
        try:
            rosters = all_rosters(trial.tx)
            for roster in rosters:
                for slot, identity in roster.present():
                    if identity[: layout.ACCOUNT_BYTES] in aside:
                        roster.remove(slot)
            recover_from(trial, rosters)
            rounds.take_in(trial, read_front(trial.tx), lambda: lambda: True)
            trial.unsure.all = False  # or no timer would fire
            for step in steps:
                step(trial)
            rounds.catch_up(trial, shares, lambda expires_ms, _: expires_ms)
            rounds.finish(trial, shares)
        except NO_FAULTS:
            raise
        except Exception:
            return True
        return False


def _named_in(error: Exception) -> bytes | None:
    """By the innermost of the scheduler's calls that was given a scope, or the id of one."""
    for frame, _ in reversed(list(walk_tb(error.__traceback__))):
        names, _, _, values = getargvalues(frame)
        for name in names if ".scheduler." in frame.f_globals.get("__name__", "") else ():
            value = values.get(name)
            if isinstance(value, Scope):
                return None if isinstance(value, Total) else value.id[: layout.ACCOUNT_BYTES]
            if name == "node" and isinstance(value, bytes):
                return value[: layout.ACCOUNT_BYTES]
    return None


def _name(tx: Transaction, node: bytes) -> str:
    with suppress(msgspec.DecodeError):
        return decode_home(tx.get(layout.ACCOUNTS + node + layout.INFO) or b"").account
    return node.hex()
