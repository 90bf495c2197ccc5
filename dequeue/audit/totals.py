"""Checks each shard's totals against its accounts, which takes many transactions."""

from collections import Counter
from functools import partial

from fairlane.fdb_layer import layout, shard_totals
from fairlane.fdb_layer.database import Database
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.fdb_layer.shard_totals import ShardTotals


def check_totals(database: Database, repair: bool) -> int:
    """How many shards were wrong. One that changes meanwhile, or during a move, is not judged."""
    read = database.engine.read
    before = read(_read_unless_moving)
    if before is None:
        return 0
    sums: Counter[str] = Counter()
    begin: bytes | None = b""
    while begin is not None:
        page, _, begin = read(partial(shard_totals.count_page, begin=begin))
        sums.update(page)
    errors = {
        shard: layout.counters(*ShardTotals.of(sums[shard] - before.get(shard, 0)))
        for shard in {*before, *sums}
    }
    after = read(shard_totals.read_all)
    wrong = {
        shard: error
        for shard, error in errors.items()
        if error and after.get(shard) == before.get(shard)
    }
    if wrong and repair:
        database.transact(partial(_correct, wrong, before))
    return len(wrong)


def _read_unless_moving(tx: Transaction) -> dict[str, int] | None:
    return None if tx.scan(layout.under(layout.CARRIED, 1)) else shard_totals.read_all(tx)


def _correct(errors: dict[str, int], seen: dict[str, int], tx: Transaction) -> None:
    """Only rows that are still as they were, so that no correction is added twice."""
    now = shard_totals.read_all(tx)
    tx.conflict(layout.SHARD_TOTALS, layout.end_of(layout.SHARD_TOTALS))
    same = (shard for shard in errors if now.get(shard) == seen.get(shard))
    shard_totals.add(tx, Counter({shard: errors[shard] for shard in same}))
