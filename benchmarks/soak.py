"""Whether rows, disk and memory level off while every item has a new key and a new function."""

import itertools
import statistics
import time
from contextlib import ExitStack, closing

from benchmarks.bench import progress
from benchmarks.programs.common import payload
from benchmarks.report import number
from fairlane import LeaseClient, Producer
from fairlane.fdb_layer.engines import open_engine
from fairlane.fdb_layer.engines.seam import Span
from fairlane.runtime.config import load_config

_ITEMS_PER_SECOND = 100
_ACCOUNTS = 100
_SAMPLES = 20
_SETTINGS = {"dedupe_window": "10s", "log": {"retention": "60s"}}
_PAGE_ROWS = 5_000

# A figure that grows steadily from nothing has a growth of 1.4. Memory starts far above nothing.
_LEVEL = 1.1
_LEVEL_MEMORY = 1.02


def growth(values):
    """The mean of the last quarter of the values, to that of the quarter before."""
    quarter = len(values) // 4
    return statistics.mean(values[-quarter:]) / statistics.mean(values[-2 * quarter : -quarter])


def count_rows(engine):
    rows, begin = 0, b""
    while page := engine.read(lambda tx, begin=begin: tx.scan(Span(begin, b"\xff", _PAGE_ROWS))):
        rows, begin = rows + len(page), page[-1][0] + b"\0"
    return rows


def _disk_mb(folder):
    return sum(file.stat().st_blocks for file in folder.rglob("*") if file.is_file()) * 512 / 1e6


def _sample(session, config, engine):
    place = config.databases[config.default_database]
    found = {
        "rows": count_rows(engine),
        "database MB": _disk_mb(place.path or place.cluster_file.parent / "data"),
    }
    if config.log.path:  # Kafka frees whole segments only, and a soak does not fill one
        found["log MB"] = _disk_mb(config.log.path)
    memory = session.memory_bytes()
    return found | {f"{name} memory MB": size / 1e6 for name, size in memory.items()}


def _run_items(session, producer, client, numbers):
    producer.enqueue_many(
        {"account": f"soak-{each % _ACCOUNTS}", "function": f"function-{each}"}
        | {"key": f"key-{each}", "data": payload(each)}
        for each in numbers
    )
    done = []
    for _ in session.waiting(lambda: len(done) >= len(numbers), "the items to be leased"):
        items = client.lease("soak", max=len(numbers), wait=1)
        client.report({"token": item.token, "outcome": "complete"} for item in items)
        done.extend(items)


def _measure(bench, queue):
    seconds, samples = 60 * bench.options.minutes, {}
    with ExitStack() as stack:
        own = stack.enter_context
        session = own(bench.session(queue, executors=0, settings=_SETTINGS))
        config = load_config(session.config_file)
        producer, client = own(Producer(session.config_file)), own(LeaseClient(session.config_file))
        place = config.databases[config.default_database]
        engine = own(closing(open_engine(place, config.namespace)))
        began = time.monotonic()
        for second in itertools.count(1):
            items = second * _ITEMS_PER_SECOND
            _run_items(session, producer, client, range(items - _ITEMS_PER_SECOND, items))
            time.sleep(max(0, began + second - time.monotonic()))
            if second >= seconds * (len(samples) + 1) / _SAMPLES:
                when = f"{time.monotonic() - began:.0f} s, {items:,} items"
                samples[when] = found = _sample(session, config, engine)
                shown = ", ".join(f"{name} {number(value)}" for name, value in found.items())
                progress(f"{queue} at {when}: {shown}")
            if len(samples) == _SAMPLES:
                break
    for name in found:
        result = growth([sample[name] for sample in samples.values()])
        most = _LEVEL_MEMORY if name.endswith("memory MB") else _LEVEL
        bench.target(f"{name}, last quarter to third", queue, result, at_most=most)
    return {queue: samples}


def run(bench):
    return bench.by_subject(_measure)
