"""The time to migrate a million items from format 1.

Items and markers have the same rows in both formats. So today's code stores them, and what format 2
adds is then taken away.
"""

import math
import secrets
import time
from functools import partial

from benchmarks.bench import progress
from fairlane.dequeue.views.totals import totals_by_shard
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.migrations import migrate
from fairlane.fdb_layer.queue.items import merge_copies
from fairlane.processors.backend import open_backend
from fairlane.processors.prepare import prepare
from fairlane.runtime.config import load_config
from fairlane.schemas.assignments import AccountQuery
from fairlane.schemas.homes import Home
from fairlane.schemas.records import Copy, FunctionName, ItemState, Mark, Record
from tests.servers import write_config

_FUNCTIONS = 5
_PAIRS = 5  # of an item that waits and one that has ended, for each function
_ACCOUNTS_AT_ONCE = 40
_DAY_MS = 86_400_000
_DATA = b'"%s"' % (b"x" * 198)


def _fill(homes, unit):
    rng, now_ms, copies = unit.database.rng, unit.now_ms, {}

    def pair(number):
        item = ItemState(layout.time(now_ms) + rng.randbytes(16), now_ms + 30 * _DAY_MS, len(_DATA))
        ended_ms = now_ms - rng.randrange(_DAY_MS // 2)
        marker = Record(f"ended{number}", completed=Mark(ended_ms + _DAY_MS, ended_ms))
        return Copy(Record(f"far{number}", item), _DATA), Copy(marker)

    unit.load_accounts(layout.account_id(home.account) for home in homes)
    for home in homes:
        unit.set_home(home)
        for function in range(_FUNCTIONS):
            name = FunctionName(home.account, "default", f"f{function}")
            copies[name] = [copy for number in range(_PAIRS) for copy in pair(number)]
    merge_copies(unit, copies, replaying=True)


def _as_format_1(tx):
    tx.set(layout.FORMAT, b"1")
    for space in (layout.SWEEP_INDEX, layout.SHARD_TOTALS):
        tx.clear_range(space, layout.end_of(space))


def _measure(bench, queue):
    settings = {"namespace": f"bench{secrets.token_hex(3)}"}
    if queue != "fairlane-embedded":
        settings["clusters"] = [bench.servers["fdb-free"], bench.servers["fdb-pro"]]
    folder = bench.servers.folder / settings["namespace"]
    folder.mkdir()
    with open_backend(load_config(write_config(folder / "fairlane.toml", **settings))) as backend:
        prepare(backend)
        database = backend.databases[backend.config.default_database]
        for page in range(math.ceil(bench.accounts / _ACCOUNTS_AT_ONCE)):
            names = [f"a{page}-{number}" for number in range(_ACCOUNTS_AT_ONCE)]
            places = backend.directory.lookup([AccountQuery(name) for name in names])
            homes = [Home(name, "owner", at, 1) for name, at in zip(names, places, strict=True)]
            database.change(partial(_fill, homes), timeout=60)
        database.engine.transact(_as_format_1)
        progress(f"{queue}: stored; migrating")
        began, spent = time.monotonic(), time.process_time()
        migrate(database)
        figures = {"seconds": time.monotonic() - began, "CPU seconds": time.process_time() - spent}
        waiting = sum(each.queued for each in database.view(totals_by_shard).values())
    return {queue: {"items": 2 * waiting} | figures}


def run(bench):
    return {"from format 1": bench.by_subject(_measure)}
