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
    source: str | None  # a database
    destination: str  # a database
    to: str  # a shard
    step: str
    force: bool
    copied: int  # records that the destination has committed, markers included
    left: int  # items still at the source
    waiting_for: str
    message: str
    running_item: RunningItem | None = None
    epoch: int = 0  # the account's epoch once it has moved; a `move` event names it to force it
    next_to: str | None = None  # the shard of a second move, which waits for this one


class EndedMove(Report, frozen=True, kw_only=True):
    """`outcome` is completed, called_off, replaced or abandoned."""

    account: str
    source: str  # a shard
    to: str
    force: bool
    outcome: str
    requested_at: datetime
    ended_at: datetime


class MoveList(Report, frozen=True, kw_only=True):
    moves: list[MoveStatus]  # up to 1,000 from each database
    unreachable: list[str]  # databases left out
    recent: list[EndedMove] = []  # the last 50, the latest first


class PlannedMove(Report, frozen=True, kw_only=True):
    account: str
    source: str  # a shard
    to: str
    reason: str  # accounts, backlog or lease_rate


class ShardLoad(Report, frozen=True, kw_only=True):
    name: str
    accounts: int
    backlog: int
    lease_rate: float  # leases ended a second


class RebalancePlan(Report, frozen=True, kw_only=True):
    shards: list[ShardLoad]  # as measured
    moves: list[PlannedMove]
    applied: bool
    unreachable: list[str]
