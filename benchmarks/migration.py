"""The time to migrate a million items from format 2, whose rows this writes for the purpose."""

import math
import secrets
import time
from functools import partial

from benchmarks.bench import progress
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.migrations import migrate
from fairlane.fdb_layer.queues import pointer_key, waiting_key
from fairlane.fdb_layer.shard_totals import read_shard_totals
from fairlane.processors.backend import open_backend
from fairlane.processors.prepare import prepare
from fairlane.runtime.config import load_config
from fairlane.schemas.assignments import AccountQuery
from fairlane.schemas.homes import Home
from fairlane.schemas.messages import pack
from fairlane.schemas.records import Copy, FunctionName, ItemState, Mark, Record
from tests.servers import write_config

_FUNCTIONS = 5
_PAIRS = 5  # of an item that waits and one that has ended, for each function
_ACCOUNTS_AT_ONCE = 40
_DAY_MS = 86_400_000
_DATA = b'"%s"' % (b"x" * 198)


def _fill(homes, unit):
    unit.load_accounts(layout.account_id(home.account) for home in homes)
    for home in homes:
        unit.set_home(home)
        for number in range(_FUNCTIONS):
            _fill_function(unit, FunctionName(home.account, "default", f"f{number}"), home.at.shard)


def _fill_function(unit, name, shard):
    tx, rng, now_ms, function = unit.tx, unit.database.rng, unit.now_ms, layout.function_id(name)
    prefix, due_ms = layout.scope_prefix(function), now_ms + 30 * _DAY_MS
    pointer = pointer_key(shard, due_ms, function) + b"nonce"
    tx.set(layout.NAMES + function, pack(name))
    tx.set(prefix + layout.INFO, pack([name, shard]))
    tx.set(prefix + layout.POINTER + b"nonce", pointer)
    tx.set(pointer, pack([name, due_ms, _PAIRS, 1.0]))
    for node in (function, layout.account_id(name.account)):
        tx.add(layout.scope_prefix(node) + layout.USAGE, layout.counters(0, _PAIRS, 100), 24)
        tx.add(layout.scope_prefix(node) + layout.BACKLOG, _PAIRS, 16)
    for number in range(_PAIRS):
        item = ItemState(layout.time(now_ms) + rng.randbytes(16), due_ms, len(_DATA))
        waiting, ended_ms = Record(f"far{number}", item), now_ms - rng.randrange(_DAY_MS // 2)
        marker = Record(f"ended{number}", completed=Mark(ended_ms + _DAY_MS, ended_ms))
        tx.set(waiting_key(function, waiting, item), pack(Copy(waiting, _DATA)))
        for record in (waiting, marker):
            tx.set(layout.record_key(function, record.id), pack(record))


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
        database.engine.transact(lambda tx: tx.set(layout.FORMAT, b"2"))
        progress(f"{queue}: stored; migrating")
        began, spent = time.monotonic(), time.process_time()
        migrate(database)
        figures = {"seconds": time.monotonic() - began, "CPU seconds": time.process_time() - spent}
        waiting = sum(each.filed for each in database.engine.read(read_shard_totals).values())
    return {queue: {"items": 2 * waiting} | figures}


def run(bench):
    return {"from format 2": bench.by_subject(_measure)}
