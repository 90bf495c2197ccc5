"""The conformance suite: what `seam.py` promises, on every engine."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from fairlane.fdb_layer.engines import open_engine
from fairlane.fdb_layer.engines.seam import MAX_KEY_BYTES, MAX_VALUE_BYTES, Span
from fairlane.fdb_layer.engines.simulated import SimulatedEngine
from fairlane.schemas.config import DatabaseConfig
from fairlane.schemas.errors import Refused, Unavailable

EVERYTHING = Span(b"", b"\xff", 2**40)
KEYS = [b"", b"\0", b"a", b"a\0", b"a\xff", b"b", b"c", b"d", b"\xfe\xff"]

# LMDB's writers take turns, so only these can lose a race.
optimistic = pytest.mark.parametrize("engine", ["simulated", "fdb"], indirect=True)


def put(engine, rows):
    engine.transact(lambda tx: [tx.set(key, value) for key, value in rows.items()])


def dump(engine):
    return dict(engine.read(lambda tx: tx.scan(EVERYTHING)))


def number(value):
    return int.from_bytes(value or b"", "little")


def random_call(rng):
    key, (begin, end) = rng.choice(KEYS), rng.choices([*KEYS, b"\xff"], k=2)
    span = Span(begin, end, rng.choice([0, 1, 2, 100]), rng.random() < 0.5)
    return rng.choice(
        [
            ("get", key),
            ("get_many", rng.sample(KEYS, rng.randrange(4))),
            ("scan", span),
            ("scan_many", [span, EVERYTHING, span._replace(reverse=not span.reverse)]),
            ("set", key, rng.choice([b"", b"\0", b"\1", bytes(8), b"\xff" * 9])),
            ("set", key, b"value"),
            ("clear", key),
            ("clear_range", begin, end),
            ("add", key, rng.choice([-1, 0, 1, 300]), rng.choice([1, 8])),
        ]
    )


def perform(tx, calls):
    return [getattr(tx, name)(*arguments) for name, *arguments in calls]


class Model:
    """The seam on a plain dict."""

    def __init__(self):
        self.rows = {}
        self.get, self.set = self.rows.get, self.rows.__setitem__

    def get_many(self, keys):
        return [self.get(key) for key in keys]

    def scan(self, span):
        rows = [row for row in self.rows.items() if span.begin <= row[0] < span.end]
        return sorted(rows, reverse=span.reverse)[: span.limit]

    def scan_many(self, spans):
        return [self.scan(span) for span in spans]

    def clear(self, key):
        self.rows.pop(key, None)

    def clear_range(self, begin, end):
        for key, _ in self.scan(Span(begin, end, 100)):
            self.clear(key)

    def add(self, key, delta, width):
        self.set(key, ((number(self.get(key)) + delta) % 256**width).to_bytes(width, "little"))


def test_random_transactions_match_a_dict(engine):
    rng, model = random.Random(1), Model()
    for _ in range(200):
        calls = [random_call(rng) for _ in range(rng.randrange(12))]
        assert engine.transact(lambda tx, calls=calls: perform(tx, calls)) == perform(model, calls)
        assert dump(engine) == model.rows


def test_a_long_scan_is_whole(engine):
    rows = {b"%04d" % i: bytes(500) for i in range(3000)}
    put(engine, rows)
    assert dump(engine) == rows
    last = engine.read(lambda tx: tx.scan(Span(b"", b"\xff", 2500, True), snapshot=True))
    assert [key for key, _ in last] == sorted(rows, reverse=True)[:2500]


def test_an_exception_commits_nothing(engine):
    def work(tx):
        tx.set(b"a", b"1")
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        engine.transact(work)
    assert dump(engine) == {}


def test_the_largest_key_and_value_fit(engine):
    key, value = b"k" * MAX_KEY_BYTES, bytes(MAX_VALUE_BYTES)
    put(engine, {key: value})
    assert engine.read(lambda tx: tx.scan(Span(key, key + b"\0", 5))) == [(key, value)]


@pytest.mark.parametrize(
    "calls",
    [
        [("set", b"k" * (MAX_KEY_BYTES + 1), b"")],
        [("get", b"k" * (MAX_KEY_BYTES + 1))],
        [("scan", Span(b"k" * 600, b"l", 1))],
        [("set", b"\xff", b"")],
        [("set", b"k", bytes(MAX_VALUE_BYTES + 1))],
        [("set", b"%d" % i, bytes(MAX_VALUE_BYTES)) for i in range(101)],
    ],
    ids=["key", "read key", "bound", "reserved key", "value", "transaction"],
)
def test_what_is_over_a_limit_is_refused(engine, calls):
    with pytest.raises(Refused):
        engine.transact(lambda tx: perform(tx, [("set", b"a", b"1"), *calls]))
    assert dump(engine) == {}


def test_read_refuses_writes(engine):
    with pytest.raises(Refused, match="transact"):
        engine.read(lambda tx: tx.set(b"a", b"1"))


def test_a_reader_keeps_its_version_and_blocks_no_writer(engine):
    put(engine, {b"a": b"1", b"b": b"1"})

    def work(tx):
        tx.get(b"z")
        calls = [("clear_range", b"a", b"b"), ("set", b"b", b"2"), ("set", b"c", b"2")]
        engine.transact(lambda other: perform(other, calls))
        return tx.scan(EVERYTHING), tx.get_many([b"a", b"c"])

    assert engine.read(work) == ([(b"a", b"1"), (b"b", b"1")], [b"1", None])
    assert dump(engine) == {b"b": b"2", b"c": b"2"}


def test_threads_lose_no_update(engine):
    def increment(tx):
        tx.set(b"read", (number(tx.get(b"read")) + 1).to_bytes(8, "little"))
        tx.add(b"blind", 1)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: engine.transact(increment, timeout=30), range(100)))
    assert [number(value) for value in dump(engine).values()] == [100, 100]


def test_stats_count_operations(engine):
    put(engine, {b"a": b"1", b"b": b"2"})
    engine.read(lambda tx: (tx.get_many([b"a", b"x"]), tx.scan(EVERYTHING)))
    stats = engine.stats
    assert (stats.transactions, stats.writes, stats.reads, stats.rows) == (2, 2, 3, 2)


def race(engine, work, rival):
    """Commit `rival` between the first attempt at `work` and its commit. Was there a retry?"""

    def attempt(tx):
        tx.get(b"version", snapshot=True)
        work(tx)
        tx.set(b"result", b"")
        if tx.attempt == 0:
            engine.transact(lambda other: perform(other, rival))
        return tx.attempt

    return engine.transact(attempt) > 0


SET_C = [("set", b"c", b"theirs")]
RACES = {
    "get": ([("get", b"c")], SET_C, True),
    "get of another key": ([("get", b"b")], SET_C, False),
    "rewrite of the same value": ([("get", b"b")], [("set", b"b", b"1")], True),
    "clear of an absent key": ([("get", b"c")], [("clear", b"c")], True),
    "clear of an empty range": ([("get", b"c")], [("clear_range", b"bb", b"cc")], True),
    "add by the rival": ([("get", b"c")], [("add", b"c", 1)], True),
    "readers aborted": ([("get", b"c")], [("abort_readers", b"c"), ("set", b"e", b"")], True),
    "others aborted": ([("get", b"b")], [("abort_readers", b"c"), ("set", b"e", b"")], False),
    "new row in a range": ([("scan", Span(b"a", b"z", 9))], SET_C, True),
    "row at a range's end": ([("scan", Span(b"a", b"c", 9))], SET_C, False),
    "row past the limit": ([("scan", Span(b"a", b"z", 1))], SET_C, False),
    "row before the limit": ([("scan", Span(b"a", b"z", 2))], SET_C, True),
    "row past the limit, reversed": ([("scan", Span(b"a", b"e", 1, True))], SET_C, False),
    "row before the limit, reversed": ([("scan", Span(b"a", b"e", 2, True))], SET_C, True),
    "blind set": ([("set", b"c", b"")], SET_C, False),
    "blind add": ([("add", b"c", 1)], SET_C, False),
    "get after set": ([("set", b"c", b""), ("get", b"c")], SET_C, False),
    "get after add": ([("add", b"c", 1), ("get", b"c")], SET_C, True),
    "conflict before set": ([("conflict", b"c"), ("set", b"c", b"")], SET_C, True),
    "conflict after set": ([("set", b"c", b""), ("conflict", b"c")], SET_C, False),
    "conflict after add": ([("add", b"c", 1), ("conflict", b"c")], SET_C, True),
    "range around a set": ([("set", b"b", b""), ("conflict", b"a", b"z")], SET_C, True),
    "range over a clear": ([("clear_range", b"b", b"d"), ("conflict", b"a", b"z")], SET_C, False),
}


@optimistic
@pytest.mark.parametrize("case", RACES)
def test_conflict_rules(engine, case):
    calls, rival, conflicts = RACES[case]
    put(engine, {b"b": b"1", b"d": b"1"})
    assert race(engine, lambda tx: perform(tx, calls), rival) == conflicts
    assert engine.stats.conflicts == conflicts


@optimistic
def test_snapshot_reads_do_not_conflict(engine):
    def work(tx):
        tx.get(b"c", snapshot=True)
        tx.scan(EVERYTHING, snapshot=True)

    assert not race(engine, work, SET_C)


@optimistic
def test_endless_conflicts_end_in_unavailable(engine):
    def work(tx):
        tx.conflict(b"c")
        tx.set(b"mine", b"")
        put(engine, {b"c": b""})

    with pytest.raises(Unavailable):
        engine.transact(work, timeout=0.3)
    assert b"mine" not in dump(engine)


@pytest.mark.parametrize("engine", ["fdb"], indirect=True)
def test_the_simulation_conflicts_exactly_when_foundationdb_does(engine):
    rng, simulated = random.Random(2), SimulatedEngine()
    for _ in range(150):
        calls = [random_call(rng) for _ in range(4)]
        rival = [random_call(rng) for _ in range(2)]
        real, ours = (
            race(each, lambda tx, calls=calls: perform(tx, calls), rival)
            for each in (engine, simulated)
        )
        assert (real, dump(engine)) == (ours, dump(simulated)), (calls, rival)


@pytest.mark.parametrize("key", [b"a", b"b"])
def test_a_watch_wakes_on_a_change_of_any_of_its_keys(engine, key):
    with ThreadPoolExecutor() as pool:
        watching = pool.submit(engine.watch, {b"a": None, b"b": None}, 60)
        time.sleep(0.1)
        put(engine, {b"other": b""})
        assert not watching.done()
        put(engine, {key: b""})
        watching.result(timeout=20)
        pool.submit(engine.watch, {b"c": None, key: b"stale"}, 60).result(timeout=20)


def test_a_watch_with_no_change_waits_out_its_timeout(engine):
    started = time.monotonic()
    engine.watch({b"a": None}, 0.1)
    assert time.monotonic() - started >= 0.09


def test_a_watch_that_is_repeated_still_wakes(engine):
    with ThreadPoolExecutor(1) as pool:
        for timeout in (0.1, 1.2):
            pool.submit(engine.watch, {b"a": None}, timeout).result(timeout=20)
        watching = pool.submit(engine.watch, {b"a": None}, 60)
        time.sleep(0.1)
        assert not watching.done()
        put(engine, {b"a": b""})
        watching.result(timeout=20)
        pool.submit(engine.watch, {b"a": None}, 60).result(timeout=20)


def test_closing_ends_watches_and_later_calls(engine):
    watcher = threading.Thread(target=engine.watch, args=({b"a": None}, 60))
    watcher.start()
    time.sleep(0.2)
    engine.close()
    watcher.join(20)
    assert not watcher.is_alive()
    with pytest.raises(Unavailable, match="closed"):
        dump(engine)


@pytest.mark.parametrize("kind", ["lmdb", "fdb"])
def test_namespaces_share_a_database_and_nothing_else(kind, request, tmp_path, namespace):
    if kind == "lmdb":
        config = DatabaseConfig(path=tmp_path)
    else:
        cluster = request.getfixturevalue("fdb_clusters")[0]
        config = DatabaseConfig(cluster_file=cluster.cluster_file)
    with closing(open_engine(config, namespace + "x")) as longer:
        put(longer, {b"a": b"longer"})
        with closing(open_engine(config, namespace)) as shorter:
            assert shorter.read(lambda tx: tx.scan(EVERYTHING._replace(reverse=True))) == []
            shorter.transact(lambda tx: tx.clear_range(b"", b"\xff"))
            put(shorter, {b"a": b"shorter"})
        assert dump(longer) == {b"a": b"longer"}
    with closing(open_engine(config, namespace)) as reopened:
        assert dump(reopened) == {b"a": b"shorter"}


@optimistic
def test_a_retry_after_a_conflict_knows_that_nothing_was_committed(engine):
    seen = []
    assert race(engine, lambda tx: (tx.get(b"c"), seen.append(tx.maybe_committed)), SET_C)
    assert seen == [False, False]


def test_notify_calls_back_for_its_own_key(engine):
    heard = {key: threading.Event() for key in (b"set", b"cleared", b"same")}
    engine.transact(lambda tx: tx.set(b"cleared", b"1"))
    cancels = {key: engine.notify(key, event.set) for key, event in heard.items()}
    engine.transact(lambda tx: (tx.set(b"set", b"1"), tx.clear(b"cleared")))
    assert heard[b"set"].wait(10) and heard[b"cleared"].wait(10)
    assert not heard[b"same"].is_set()
    cancels[b"same"]()
