"""Stores the long tail's completed items directly. Running millions would take most of an hour."""

from collections import defaultdict
from random import Random

from benchmarks.programs.workloads import zipf_weights
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.round_rows import RoundRows
from fairlane.fdb_layer.search.shelves import Catalog
from fairlane.schemas.history import History, Run
from fairlane.schemas.messages import pack
from fairlane.schemas.records import Copy, FunctionName, Mark, Record

_ROUND_ITEMS, _ROUND_MS = 500, 5
_TRANSACTION_ITEMS = 5_000
_TIMEOUT_SECONDS = 60


def store_completed(database, workload, numbers, tagged):
    """Their functions must exist, and the database must have no owner. Returns the middle time.

    One item in `tagged` has tags.
    """
    began_ms, window_ms = database.clock.now_ms(), database.config.dedupe_window.ms

    def ended_ms(number):
        return began_ms + (number - numbers.start) // _ROUND_ITEMS * _ROUND_MS

    def marker(function, number):
        at_ms, id = ended_ms(number), f"item-{number}"
        stamp = layout.time(at_ms) + number.to_bytes(16)
        history = History(stamp, 1, at_ms, (Run(at_ms, at_ms, "bench", "complete"),))
        mark, tags = (
            Mark(at_ms + window_ms, at_ms),
            () if number % tagged else ("sample", f"order:{number}"),
        )
        return function + layout.digest(id), Record(id, None, mark, history=history, tags=tags)

    # The index is written as an owner's rounds would write it.
    catalog, draws, by_function = Catalog(window_ms), Random(0), defaultdict(list)
    ranks, weights = range(workload.accounts), zipf_weights(workload.accounts)
    for own in workload._replace(batch=_ROUND_ITEMS).calls(numbers):
        drawn = draws.choices(ranks, cum_weights=weights, k=len(own))
        for number, rank in zip(own, drawn, strict=True):
            name = FunctionName(f"{workload.name}-{rank}", "default", workload.function(number))
            by_function[function := layout.function_id(name)].append(number)
            catalog.add(name.function, *marker(function, number))
        rows = RoundRows(database.engine, _TIMEOUT_SECONDS)
        catalog.write(rows, ended_ms(own.start))
        database.engine.transact(rows.apply, timeout=_TIMEOUT_SECONDS)

    # The records go in the order of their keys, which is several times quicker.
    records = (
        each
        for function, own in sorted(by_function.items())
        for each in sorted(marker(function, number) for number in own)
    )
    for own in workload._replace(batch=_TRANSACTION_ITEMS).calls(numbers):
        rows = RoundRows(database.engine, _TIMEOUT_SECONDS)
        for _, (identity, record) in zip(own, records, strict=False):
            rows.set(layout.RECORDS + identity, pack(Copy(record)))
        database.engine.transact(rows.apply, timeout=_TIMEOUT_SECONDS)
    return ended_ms(numbers[len(numbers) // 2])
