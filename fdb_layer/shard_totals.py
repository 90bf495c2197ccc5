"""Each shard's totals, so that a metrics scrape need not read every account.

A row counts the shard's accounts, and their filed items and dead letters. Whoever reads it adds
the items in the rosters. A last counter rises with each change, for the audit.
"""

from typing import NamedTuple

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Transaction

_MOST_SHARDS = 100_000


class ShardTotals(NamedTuple):
    filed: int = 0
    dead: int = 0
    accounts: int = 0


def read_shard_totals(tx: Transaction) -> dict[str, ShardTotals]:
    rows = tx.scan(layout.under(layout.SHARD_TOTALS, _MOST_SHARDS), snapshot=True)
    return {key[1:].decode(): ShardTotals(*layout.read_counters(x, 3)) for key, x in rows}


def add_to_shard(tx: Transaction, shard: str, change: ShardTotals) -> None:
    if shard and any(change):
        tx.add(layout.SHARD_TOTALS + shard.encode(), layout.counters(*change, 1), 32)
