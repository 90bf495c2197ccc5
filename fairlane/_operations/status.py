"""The state of the whole installation."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from fairlane._operations.fanout import Fanout
from fairlane.fdb_layer.database import Database
from fairlane.fdb_layer.guard import closed_shards, outdated
from fairlane.fdb_layer.meta import read_topology
from fairlane.fdb_layer.moves.history import latest_moves
from fairlane.fdb_layer.views.moves import STEPS, ended_moves, unsettled_page
from fairlane.fdb_layer.views.totals import (
    Depths,
    Totals,
    account_totals,
    read_depths,
    totals_by_shard,
)
from fairlane.fdb_layer.views.usage import counts_of
from fairlane.processors.gaps import Partitions, log_warnings
from fairlane.processors.health import require_writable_database, require_writable_log
from fairlane.schemas.errors import Refused, Unavailable
from fairlane.schemas.homes import Home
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
from fairlane.schemas.stamps import Cursor, Cursors
from fairlane.schemas.times import to_datetime

_MOVES_AT_ONCE = 50
_WRITE_SECONDS = 3

AccountTotals = dict[str, list[tuple[Home, Totals]]]  # by database


def read_account_totals(fanout: Fanout) -> AccountTotals:
    return fanout.each(lambda database: list(account_totals(database)))


def by_account(totals_in: AccountTotals) -> dict[str, tuple[Home, Totals]]:
    """Each account's latest home, with the totals of both sides of its move."""
    found: dict[str, tuple[Home, Totals]] = {}
    for accounts in totals_in.values():
        for home, totals in accounts:
            if home.vacated:
                continue
            if home.account in found:
                other, more = found[home.account]
                home = max(home, other, key=lambda each: (each.at.epoch, each.unsettled))
                totals = Totals.sum([totals, more])
            found[home.account] = home, totals
    return found


@dataclass
class _Sum:
    accounts: int = 0
    parts: list[Totals] = field(default_factory=list)

    def add(self, accounts: int, totals: Totals) -> None:
        self.accounts += accounts
        self.parts.append(totals)


_Sums = defaultdict[str, _Sum]


def system_status(fanout: Fanout) -> SystemStatus:
    in_database, on_shard = _Sums(_Sum), _Sums(_Sum)
    totals_in = read_account_totals(fanout)
    for name, accounts in totals_in.items():
        for home, totals in accounts:
            in_database[name].add(not home.departed, totals)
    for home, totals in by_account(totals_in).values():
        on_shard[home.at.shard].add(1, totals)
    return _status(fanout, in_database, on_shard)


def brief_status(fanout: Fanout) -> SystemStatus:
    """Reads no account, and so lacks `leases_ended` and `executor_time`."""
    in_database, on_shard = _Sums(_Sum), _Sums(_Sum)
    for name, shards in fanout.each(lambda database: database.view(totals_by_shard)).items():
        for shard, each in shards.items():
            totals = Totals(*(max(0, count) for count in (each.queued, each.dead, each.running)))
            in_database[name].add(each.accounts, totals)
            on_shard[shard].add(each.accounts, totals)
    return _status(fanout, in_database, on_shard)


def _status(fanout: Fanout, in_database: _Sums, on_shard: _Sums) -> SystemStatus:
    backend = fanout.backend
    depths = fanout.each(lambda database: database.view(read_depths))
    differences = fanout.each(_differences)
    moves = read_moves(fanout)
    lags: dict[str, dict[str, int]] = {}
    log_error = None
    warnings: list[str] = []
    try:
        for name, own in depths.items():
            partitions = backend.partitions(name, INPUT_LANES)
            lags[name] = _lag(partitions, own.cursors)
            if fanout.statuses[name].ready:
                warnings += (text for _, text in log_warnings(backend, partitions, own.cursors))
        require_writable_log(backend.log, backend.config)
    except (Unavailable, Refused) as error:
        log_error = str(error)
    return SystemStatus(
        at=to_datetime(backend.clock.now_ms()),
        databases=[
            _database_status(
                fanout, name, in_database[name], depths[name], lags.get(name), differences[name]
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
                accounts=on_shard[shard].accounts,
                queued=totals.queued,
                running=totals.running,
                dead=totals.dead,
            )
            for name, tier in backend.config.tiers.items()
            for shard in backend.config.shards_of(name)
            for totals in [Totals.sum(on_shard[shard].parts)]
        ],
        moves=moves,
        log_error=log_error,
        log_warnings=warnings,
    )


def _differences(database: Database) -> list[str]:
    topology = database.engine.read(read_topology)
    found = outdated(topology, database.config), closed_shards(topology, database)
    return [text for text in found if text]


def _database_status(
    fanout: Fanout,
    name: str,
    counts: _Sum,
    depths: Depths,
    lag: dict[str, int] | None,
    warnings: list[str],
) -> DatabaseStatus:
    status = fanout.statuses[name]
    error = None if status.ready else "it waits for `fairlane replay` to finish"
    engine, place = fanout.backend.databases[name].engine, fanout.backend.config.databases[name]
    try:
        require_writable_database(engine, place, _WRITE_SECONDS)
    except (Unavailable, Refused) as failure:
        error = str(failure)
    return DatabaseStatus(
        name=name,
        reachable=True,
        ready=error is None,
        error=error,
        accounts=counts.accounts,
        held=depths.held,
        outbox=depths.outbox,
        lag=lag,
        warnings=warnings,
        last_snapshot_at=to_datetime(status.snapshot_done_ms) if status.snapshot_done_ms else None,
        **counts_of(Totals.sum(counts.parts)),
    )


def _lag(partitions: Partitions, cursors: Cursors) -> dict[str, int]:
    lag: dict[str, int] = dict.fromkeys(INPUT_LANES, 0)
    for partition, (topic, _, first, end) in partitions.items():
        lag[topic.lane] += max(0, end - cursors.get(partition, Cursor(first)).offset)
    return lag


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
