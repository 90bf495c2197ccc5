"""The product's sizes that a seed shrinks, so that a few items fill pages, batches and memory."""

from contextlib import ExitStack, contextmanager
from importlib import import_module
from unittest.mock import patch

# A seed takes some of these. Names that are joined by a space change together.
_SIZES = {
    "dequeue.granting._ROUND_ITEMS": 2,
    "dequeue.maintenance.sweeper._PAGE_ROWS": 5,
    "dequeue.owner._ROUND_BYTES": 500,
    "dequeue.handed_in._STEP_RESULTS": 1,
    "dequeue.scheduler.evicting.MOST_KEYS dequeue.scheduler.readiness.MOST_KEYS": 1,
    "dequeue.scheduler.evicting._MOST_SIZE dequeue.scheduler.evicting._MOST_ACCOUNTS": 1,
    "dequeue.scheduler.finding._ACCOUNT_ROWS dequeue.scheduler.finding._ACCOUNTS": 2,
    "dequeue.scheduler.finding._MOST_UNLOADED": 2,
    "dequeue.scheduler.readiness._MOST_OFFERS": 1,
    "dequeue.scheduler.expiry._MOST_LEASES": 1,
    "dequeue.scheduler.filing._KEPT_ITEMS": 1,
    "dequeue.scheduler.filing._MOST_ITEMS": 5,
    "dequeue.scheduler.filing._MOST_OF_A_FUNCTION": 2,
    "dequeue.scheduler.filing.MOST_MEMBERS dequeue.scheduler.leasing.MOST_MEMBERS": 2,
    "dequeue.scheduler.loading._LEAST_KEYS": 2,
    "dequeue.scheduler.loading._LEAST_ITEMS dequeue.scheduler.loading._FUNCTION_ITEMS": 2,
    "dequeue.scheduler.finding._POINTER_ROWS": 1,
    "dequeue.scheduler.loading._REVIEW_ROWS": 2,
    "dequeue.scheduler.max_queued._PAGE_ROWS": 3,
    "dequeue.scheduler.moves._FILED_ITEMS": 1,
    "dequeue.scheduler.recovery._PAGE_ITEMS": 2,
    "dequeue.scheduler.rounds._MOST_ITEMS": 1,
    "dequeue.scheduler.usage.LAP_ROWS dequeue.scheduler.usage._LAP_CELLS": 3,
    "dequeue.scheduler.usage.TALLY_CELLS dequeue.scheduler.usage._TALLY_ROWS": 1,
    "dequeue.scheduler.usage._LEAST_WORK": 1,
    "fdb_layer.search.shelves.BATCH_ROWS fdb_layer.search.trie.NODE_ROWS": 3,
    "fdb_layer.search.trie.ROW_BYTES": 200,
    "fdb_layer.arrivals._NOTICES": 2,
    "fdb_layer.arrivals._READ_ROWS": 2,
    "fdb_layer.arrivals._SMALL_ROWS": 4,
    "fdb_layer.export._HELD_ROWS": 2,
    "fdb_layer.export._PAGE_ROWS": 4,
    "fdb_layer.intake._CATCH_UP_ROWS": 2,
    "fdb_layer.landing._MOST_CREATED fdb_layer.landing._MOST_MERGED": 2,
    "fdb_layer.moves.leases._BATCH_LEASES": 1,
    "fdb_layer.moves.transfers.PART_FUNCTIONS": 2,
    "fdb_layer.moves.transfers._MAX_AWAITED": 1,
    "fdb_layer.moves.transfers._BATCH_ROWS": 4,
    "processors.outcomes._PAGE_ROWS": 3,
    "processors.replay.snapshot.PART_BYTES": 1_000,
    "processors.outlines.FLOOD_WEIGHT": 1,
    "processors.outlines._LIGHT_FLOODS": 1,
    "processors.floods._NAMED_ACCOUNTS": 1,
    "processors.floods._KEPT_BYTES": 1_000,
    "processors.reading._SMALL_CHUNK_WEIGHT": 1,
    "processors.floods._MOST_SPANS": 1,
    "processors.floods._PAGE_BYTES": 500,
    "processors.holding._PAGE_ROWS": 2,
    "processors.reading._CHUNK_WEIGHT": 12,
    "processors.replay.restore._BATCH_RECORDS": 4,
}
_TIMED_SIZES = (
    "fdb_layer.export._SCHEDULE_ROWS",
    "dequeue.scheduler.ticks._RESUMED_ROWS",
    "dequeue.scheduler.ticks._ROOM",
    "dequeue.scheduler.ticks._ROOM_OF_ONE",
)
_ALWAYS = {
    "dequeue.faults.NO_FAULTS": Exception,  # so that a bug fails its seed
    "dequeue.maintenance.sweeper._LEAST_REST_MS": 500,
    "dequeue.scheduler.purging._PAGE_ITEMS": 3,
    "fdb_layer.moves.transfers._LEAST_ROWS": 2,
}


@contextmanager
def small_sizes(world):
    rng = world.rng
    sizes = _ALWAYS | {name: size for name, size in _SIZES.items() if rng.random() < 0.4}
    sizes["dequeue.maintenance.sweeper._STRAGGLER_MS"] = 2 * max(world.freezes_ms) + 500
    # Memory and rows can part where items are filed, and where idle scopes leave memory.
    sizes["dequeue.scheduler.filing._SOON_MS"] = rng.choice((0, 300, 1_500, 10_000))
    # Shares hold only for what stays in memory from one of its turns to the next.
    idle_ms = rng.choice((1_000, 300_000) if world.probes_shares else (1, 200, 1_000, 300_000))
    for name in ("_IDLE_MS", "_CROWDED_IDLE_MS", "_LAP_MS"):
        sizes[f"dequeue.scheduler.evicting.{name}"] = idle_ms
    if "dequeue.scheduler.finding._MOST_UNLOADED" in sizes:
        # Making room must leave over half, or the account would always run short.
        sizes["dequeue.scheduler.finding._LAP_ROWS"] = 1
    if world.uses_options:
        sizes["dequeue.scheduler.exclusion._MOST_REPLACED"] = rng.choice((0, 200))
    if world.uses_groups:
        sizes["dequeue.scheduler.groups.ending._CHANGED_ITEMS"] = rng.choice((1, 200))
    if world.is_timed:
        sizes |= {name: 1 for name in _TIMED_SIZES if rng.random() < 0.4}
    world.history.note("sizes", sizes)
    with ExitStack() as stack:
        for names, size in sizes.items():
            for name in names.split():
                module, _, constant = name.rpartition(".")
                stack.enter_context(
                    patch.object(import_module(f"fairlane.{module}"), constant, size)
                )
        yield
