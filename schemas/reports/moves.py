"""Moves, and plans for them."""

from datetime import datetime

from fairlane.schemas.reports.base import Report
from fairlane.schemas.reports.items import RunningItem


class MoveStatus(Report, frozen=True, kw_only=True):
    """A move or a replay.

    `step` is requested, preparing, rehoming, copying, catching_up, replaying or fenced.
    `waiting_for` is running_item, receipt, metadata, database, mover, processor or replay.
    """

    account: str
    source: str | None  # the database that it leaves
    destination: str  # the database that it goes to
    to: str  # the shard that it goes to
    step: str  # how far it has come
    force: bool  # whether it ends the running leases
    copied: int  # records that the destination has committed, markers included
    left: int  # items still at the source
    waiting_for: str  # what its next step needs
    message: str  # the same, for a person
    running_item: RunningItem | None = None  # the item that it waits for
    epoch: int = 0  # the account's epoch once it has moved; a `move` event names it to force it
    next_to: str | None = None  # the shard of a second move, which waits for this one


class EndedMove(Report, frozen=True, kw_only=True):
    """`outcome` is completed, called_off, replaced or abandoned."""

    account: str
    source: str  # the shard that it was on
    to: str  # the shard that was asked for
    force: bool  # whether it was forced
    outcome: str  # how it ended
    requested_at: datetime  # when it was asked for
    ended_at: datetime  # when it ended


class MoveList(Report, frozen=True, kw_only=True):
    moves: list[MoveStatus]  # the moves under way, up to 1,000 from each database
    unreachable: list[str]  # databases left out
    recent: list[EndedMove] = []  # the last 50 that have ended, the latest first


class PlannedMove(Report, frozen=True, kw_only=True):
    account: str
    source: str  # the shard that it leaves
    to: str  # the shard that it goes to
    reason: str  # what is uneven: accounts, backlog or lease_rate


class ShardLoad(Report, frozen=True, kw_only=True):
    name: str  # the shard's name
    accounts: int  # how many accounts it holds
    backlog: int  # how many items wait in it
    lease_rate: float  # leases ended a second


class RebalancePlan(Report, frozen=True, kw_only=True):
    shards: list[ShardLoad]  # each shard's load, as measured
    moves: list[PlannedMove]  # the moves that would even it out
    applied: bool  # whether those moves have been started
    unreachable: list[str]
