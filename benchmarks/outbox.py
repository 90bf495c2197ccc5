"""How fast one relay empties a PostgreSQL outbox, beside the long tail's rate."""

import json
import time
from contextlib import closing
from random import Random

import psycopg

from benchmarks.bench import medians
from benchmarks.programs.workloads import long_tail
from fairlane.ingest.outbox_relay import OutboxRelay
from fairlane.ingest.outbox_table import DEFAULT_TABLE, OutboxTable
from fairlane.ingest.publisher import Publisher
from fairlane.runtime.config import load_config

_ITEMS = 20_000


def _rates(bench, queue):
    count, workload = bench.items(_ITEMS), long_tail(bench.accounts)
    url, table = bench.servers["postgres"].new_database(), OutboxTable(DEFAULT_TABLE)
    with bench.shared(queue) as session:
        direct = session.timed(count, workload)["items_per_second"]
        numbers = range(session.issued, session.issued + count)
        session.issued = numbers.stop
        with psycopg.connect(url) as connection:
            connection.execute(table.create)
            rows = [[json.dumps(event)] for event in workload.events(numbers, Random(0))]
            connection.cursor().executemany(table.insert("%s"), rows)
        with (
            closing(Publisher.open(load_config(session.config_file))) as publisher,
            closing(OutboxRelay(url, table, publisher)) as relay,
        ):
            began = time.monotonic()
            while relay.step(wait=0):
                pass
            seconds = time.monotonic() - began
        session.finish()
    return {"relayed": count / seconds, "long tail": direct}


def run(bench):
    rates = medians(bench.each(bench.subjects(), _rates))
    for queue, rate in rates.items():
        bench.target("outbox to long tail", queue, rate["relayed"] / rate["long tail"], at_least=1)
    return {"items a second": rates}
