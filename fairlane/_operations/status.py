"""The state of the whole installation."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from fairlane._operations.defaults import read_defaults
from fairlane._operations.fanout import Fanout
from fairlane._operations.history import DRAIN_WINDOW_MS, drain_seconds
from fairlane._operations.holdups import Holdups
from fairlane._operations.waits import stopped_shards
from fairlane.dequeue.views.moves import STEPS, ended_moves, unsettled_page
from fairlane.dequeue.views.totals import (
    Depths,
    ShardCounts,
    read_depths,
    totals_by_shard,
)
from fairlane.dequeue.views.waits import longest_waits
from fairlane.fdb_layer.activity import Work, read_work
from fairlane.fdb_layer.database import Database, UnitOfWork
from fairlane.fdb_layer.full_accounts import full_accounts
from fairlane.fdb_layer.guard import closed_shards, outdated
from fairlane.fdb_layer.history import SAMPLE_MS, Sample, read_samples
from fairlane.fdb_layer.meta import read_topology
from fairlane.fdb_layer.moves.history import latest_moves
from fairlane.fdb_layer.setbacks import require_caught_up
from fairlane.processors.gaps import log_warnings
from fairlane.processors.health import require_writable_database, require_writable_log
from fairlane.processors.lag import LagAges, lag_records
from fairlane.schemas.errors import Refused, Unavailable
from fairlane.schemas.reports import (
    DEFAULT_PAGE,
    MAX_PAGE,
    DatabaseStatus,
    MoveList,
    MoveStatus,
    ShardStatus,
    SystemStatus,
)
from fairlane.schemas.routes import INPUT_LANES
from fairlane.schemas.times import to_datetime

_MOVES_AT_ONCE = 50
_WRITE_SECONDS = 3
_FULL_SECONDS = 3


class _Load(NamedTuple):
    shards: dict[str, ShardCounts]
    work: Work
    oldest_wait: float | None
    samples: list[Sample]  # the latest


def system_status(holdups: Holdups, lag_ages: LagAges) -> SystemStatus:
    """Reads no idle account. Of those whose items are all filed, it reads only a few."""
    fanout, backend = holdups.fanout, holdups.fanout.backend
    # In this order, so that an event which is applied meanwhile is in the lag or in the counts.
    depths = fanout.each(lambda database: database.view(read_depths))
    loads = fanout.each(_read_load)
    differences = fanout.each(_differences)
    defaults = read_defaults(fanout)
    moves = read_moves(fanout)
    lags: dict[str, dict[str, int]] = {}
    ages: dict[str, dict[str, float]] = {}
    log_error = None
    warnings: list[str] = []
    try:
        for name, own in depths.items():
            partitions = backend.partitions(name, INPUT_LANES)
            lags[name] = lag_records(partitions, own.cursors)
            ages[name] = lag_ages.seconds(partitions, own.cursors, backend.clock.now_ms())
            if own.arrivals_ms is not None:  # they have been read, but have yet to take effect
                waited = (backend.clock.now_ms() - own.arrivals_ms) / 1000
                lags[name]["events"] += own.arrivals
                ages[name]["events"] = max(ages[name]["events"], waited)
            if fanout.statuses[name].ready:
                found = log_warnings(backend, name, partitions, own.cursors)
                warnings += (text for _, text in found)
        require_writable_log(backend.log, backend.config)
    except (Unavailable, Refused) as error:
        log_error = str(error)
    now_ms = backend.clock.now_ms()
    drains = {
        x: _drain_seconds(loads.values(), now_ms, x) for x in (None, *backend.config.shards())
    }
    if any(drains.values()) and (stopped := stopped_shards(holdups)):
        drains |= dict.fromkeys((None, *stopped))
    return SystemStatus(
        at=to_datetime(now_ms),
        databases=[
            replace(
                _database_status(fanout, name, loads[name], depths[name], differences[name]),
                lag=lags.get(name),
                lag_seconds=ages.get(name),
            )
            if name not in fanout.errors
            else DatabaseStatus(
                name=name, reachable=name in fanout.answered, ready=False, error=fanout.errors[name]
            )
            for name in backend.databases
        ],
        shards=[
            ShardStatus(
                name=shard,
                tier=name,
                database=tier.database,
                **_counts([load.shards[shard] for load in loads.values() if shard in load.shards]),
                drain_seconds=drains[shard],
            )
            for name, tier in backend.config.tiers.items()
            for shard in backend.config.shards_of(name)
        ],
        moves=moves,
        log_error=log_error,
        log_warnings=warnings,
        defaults=defaults,
        drain_seconds=drains[None],
    )


def _read_load(database: Database) -> _Load:
    samples = list(read_samples(database, database.clock.now_ms() - DRAIN_WINDOW_MS))

    def read(unit: UnitOfWork) -> _Load:
        waits = [(unit.now_ms - x.since_ms) / 1000 for x in longest_waits(unit, limit=1).values()]
        return _Load(totals_by_shard(unit), read_work(unit.tx), max(waits, default=None), samples)

    return database.view(read)


def _counts(parts: Collection[ShardCounts]) -> dict[str, Any]:
    return {name: sum(max(0, getattr(x, name)) for x in parts) for name in ShardCounts._fields}


def _drain_seconds(loads: Iterable[_Load], now_ms: int, shard: str | None) -> float | None:
    """Of one shard, or of all."""
    queued = 0
    earlier: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for load in loads:
        queued += sum(x.queued for name, x in load.shards.items() if shard in (None, name))
        for sample in load.samples:
            count = sum(x for name, x in sample.queued.items() if shard in (None, name))
            earlier[sample.at_ms // SAMPLE_MS].append((sample.at_ms, count))
    readings = sorted((max(own)[0], sum(count for _, count in own)) for own in earlier.values())
    return drain_seconds(readings, now_ms, queued)


def _differences(database: Database) -> list[str]:
    topology = database.engine.read(read_topology)
    found = outdated(topology, database.config), closed_shards(topology, database)
    return [text for text in found if text]


def _database_status(
    fanout: Fanout, name: str, load: _Load, depths: Depths, warnings: list[str]
) -> DatabaseStatus:
    status = fanout.statuses[name]
    error = None if status.ready else "it waits for `fairlane replay` to finish"
    engine, place = fanout.backend.databases[name].engine, fanout.backend.config.databases[name]
    try:
        engine.read(partial(require_caught_up, database=name), timeout=_WRITE_SECONDS)
        require_writable_database(engine, place, _WRITE_SECONDS)
    except (Unavailable, Refused) as failure:
        error = str(failure)
    full = None
    with suppress(Unavailable):
        full = len(full_accounts(fanout.backend.databases[name], _FULL_SECONDS))
    return DatabaseStatus(
        name=name,
        reachable=True,
        full_accounts=full,
        ready=error is None,
        error=error,
        owned=depths.owned,
        held=depths.held,
        outbox=depths.outbox,
        set_aside=[fault.account for fault in depths.faults],
        warnings=warnings + [fault.text for fault in depths.faults],
        last_snapshot_at=to_datetime(status.snapshot_done_ms) if status.snapshot_done_ms else None,
        leases_ended=load.work.ended,
        executor_time=load.work.spent_ms / 1000,
        oldest_wait=load.oldest_wait,
        **_counts(load.shards.values()),
    )


def read_moves(fanout: Fanout) -> list[MoveStatus]:
    views: dict[str, list[MoveStatus]] = defaultdict(list)
    for moves in fanout.each(_moves_in).values():
        for move in moves:
            views[move.account].append(move)
    return [leading_view(views[account]) for account in sorted(views)]


def list_moves(fanout: Fanout) -> MoveList:
    moves = read_moves(fanout)
    ended = fanout.each(lambda database: database.view(partial(latest_moves, limit=DEFAULT_PAGE)))
    recent = ended_moves(move for own in ended.values() for move in own)[:DEFAULT_PAGE]
    return MoveList(moves=moves, recent=recent, unreachable=list(fanout.errors))


def leading_view(views: Sequence[MoveStatus]) -> MoveStatus:
    """Of what the two sides of a move say, that of the one whose step is awaited."""
    lead = min(views, key=lambda move: (STEPS.index(move.step), move.waiting_for == "database"))
    # After the switch, events land at the destination, so it learns of these first.
    same = [move for move in views if move.epoch == lead.epoch]
    later = [move.next_to or move.to for move in views if move.next_to or move.epoch > lead.epoch]
    return replace(lead, force=any(move.force for move in same), next_to=next(iter(later), None))


def _moves_in(database: Database) -> list[MoveStatus]:
    moves: list[MoveStatus] = []
    begin = b""
    while True:
        page, begin = database.view(partial(unsettled_page, begin=begin, limit=_MOVES_AT_ONCE))
        moves += page
        if not begin or len(moves) >= MAX_PAGE:
            return moves
