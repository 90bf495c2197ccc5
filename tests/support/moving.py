"""A rig for moves and replays: it can look inside databases, lose them, and kill their users."""

from collections import Counter
from contextlib import ExitStack, closing, contextmanager
from itertools import count

from msgspec import msgpack
from msgspec.structs import replace

from fairlane._operations import Operations
from fairlane.dequeue.scheduler.queues import new_entry
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines import open_engine
from fairlane.fdb_layer.engines.seam import Span
from fairlane.fdb_layer.queues import waiting_key
from fairlane.fdb_layer.records import decode_copy
from fairlane.fdb_layer.rosters import listed_under
from fairlane.ingest.log import open_log
from fairlane.processors.backend import Backend
from fairlane.processors.replay.rebuild import replay
from fairlane.schemas.config import DatabaseConfig, parse_config
from fairlane.schemas.routes import INPUT_LANES, Topic
from tests.support.deployment import FULL, new_namespace
from tests.support.rig import Rig

HOUR = 3600
LARGE = "x" * 300_000
THREE_DATABASES = {
    "databases": {name: {"path": name} for name in ("free", "pro", "max")},
    "tiers": {name: {"database": name, "shards": 2} for name in ("free", "pro", "max")},
}

_EVERYTHING = Span(b"", b"\xff", 1 << 20)
_SCOPE_BYTES = {
    layout.ACCOUNTS: layout.ACCOUNT_BYTES,
    layout.ENVIRONMENTS: layout.ENVIRONMENT_BYTES,
    layout.FUNCTIONS: layout.FUNCTION_BYTES,
    layout.KEY_QUEUES: layout.KEY_QUEUE_BYTES,
}
_ITEM_SPACES = (layout.RECORDS, layout.DEAD, layout.PAYLOADS, layout.ORDER)


def _decoded(key, value):
    """Without the receipt of the last result, which stays where the lease was."""
    space = key[:1]
    queued = space in _SCOPE_BYTES and _field(key) == layout.ITEMS
    if queued or space in (layout.RECORDS, layout.DEAD):
        copy = decode_copy(value)
        return replace(copy.record, receipt=b""), copy.data
    return msgpack.decode(value) if space in _SCOPE_BYTES else value


def _field(key):
    return key[1 + _SCOPE_BYTES[key[:1]] :][:1]


def _as_filed(identity, value):
    """The rows that an item which waits in a roster would have in its queue."""
    copy = decode_copy(value)
    entry = new_entry(identity, copy.record, copy.data)
    rows = {waiting_key(identity[: layout.FUNCTION_BYTES], copy.record, entry.item): value}
    if entry.off_time:
        place = layout.band(entry.item.priority) + entry.position[: layout.TIME_BYTES]
        rows[layout.ORDER + entry.queue + entry.item.stamp] = place
    return rows


class Killed(BaseException):
    pass


class Switch:
    """Counts commits and appends, and kills whoever reaches the chosen side of the chosen one."""

    def __init__(self, point=None):
        self.point = point  # 2n is just before write n, and 2n + 1 just after
        self.passed = 0

    def fanout(self):
        self.passed += 1
        if self.passed - 1 == self.point:
            raise Killed

    def around_commits(self, engine):
        transact = engine.transact

        def guarded(work, **options):
            wrote = []

            def attempt(tx):
                before = engine.stats.writes
                result = work(tx)
                if engine.stats.writes > before and not wrote:
                    wrote.append(True)
                    self.fanout()
                return result

            result = transact(attempt, **options)
            if wrote:
                self.fanout()
            return result

        return guarded

    def around_appends(self, log):
        append = log.append

        def guarded(entries):
            self.fanout()
            append(entries)
            self.fanout()

        return guarded


def kill_points(stride=1):
    """A switch for each point in turn, until one is not reached. Only the full size takes all."""
    for point in count(0, 1) if FULL else count(stride - 1, stride):
        switch = Switch(point)
        print(f"killed at point {point}")
        yield switch
        if switch.passed <= point:
            assert point > 5
            return


class MovingRig(Rig):
    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, **settings)
        self.operations = Operations(self.backend)

    def reconfigure(self, **changes):
        """Restart everything on a changed configuration."""
        self.config = replace(self.config, **changes)
        engines = {name: self.engines[name] for name in self.config.databases}
        old = self.backend
        self.backend = Backend(self.config, self.log, old.cache, engines, self.clock, old.rng)
        self.backend.apply_arrivals = self._apply_arrivals
        self.databases, self.operations = self.backend.databases, Operations(self.backend)
        self.publisher = self.backend.publisher()
        self.restart()

    def home(self, database, account="acme"):
        node = layout.account_id(account)
        return self.databases[database].view(lambda unit: unit.account(node).home)

    def place(self, account="acme"):
        """The shard that the metadata names."""
        return self.backend.directory.find([account])[account].shard

    def rows(self, database):
        return dict(self.engines[database].read(lambda tx: tx.scan(_EVERYTHING)))

    def contents(self, database, account="acme", fields=(layout.SETTINGS,)):
        """The rows of items, markers, payloads and scope `fields`: the same in any database."""
        node = layout.account_id(account)

        def wanted(key):
            space = key[:1]
            if space in _SCOPE_BYTES:
                return _field(key) in (layout.ITEMS, *fields)
            return space in _ITEM_SPACES

        rows = self.rows(database)
        for identity in self.engines[database].read(lambda tx: listed_under(tx, layout.PENDING)):
            rows |= _as_filed(identity, rows[layout.RECORDS + identity])
        return {
            key: _decoded(key, value)
            for key, value in rows.items()
            if key[1:].startswith(node) and wanted(key) and value != msgpack.encode(None)
            if key[:1] != layout.RECORDS or not decode_copy(value).record.spare
        }

    def records(self, database, lane):
        return sum(end for _, end in self.log.bounds(Topic(database, lane)))

    def ask_move(self, to, account="acme", **fields):
        self.publish({"type": "move", "account": account, "to": to, **fields})

    def move(self, to, account="acme", **fields):
        self.ask_move(to, account, **fields)
        self.pump()

    def step_until(self, condition):
        for _ in range(200):
            if condition():
                return
            self.step()
        raise AssertionError("the state was never reached")

    def step_to(self, database, state):
        self.step_until(lambda: (home := self.home(database)) and home.state == state)

    def wait(self, seconds):
        self.advance(seconds)
        self.pump()

    def finish(self):
        """Let time pass until every move is over, then audit."""
        self.pump()
        for _ in range(40):
            if not self.operations.moves().moves:
                break
            self.wait(2)
        assert self.operations.moves().moves == []
        assert self.operations.check().problems == []

    def run_all(self):
        """How often each id runs, of all that can run now."""
        return Counter(lease.id for lease in self.drain())

    def lose(self, database):
        self.engines[database].transact(lambda tx: tx.clear_range(*_EVERYTHING[:2]))

    def replay(self, into, **options):
        report = replay(self.backend, into, pause=self.clock.advance, **options)
        self.restart()
        return report

    def trim(self, database, lanes=(*INPUT_LANES, "outcomes")):
        """Return a function that cuts the log where it ends now."""
        ends = {lane: self.log.bounds(Topic(database, lane)) for lane in lanes}

        def cut():
            for lane, bounds in ends.items():
                for partition, (_, end) in enumerate(bounds):
                    self.log.trim(Topic(database, lane), partition, end)

        return cut

    @contextmanager
    def wired(self, switch):
        for engine in self.engines.values():
            engine.transact = switch.around_commits(engine)
        self.log.append = switch.around_appends(self.log)
        try:
            yield switch
        finally:
            for engine in self.engines.values():
                del engine.transact
            del self.log.append

    def furnish(self, account="acme", tier="free", large=LARGE):
        """Give an account one of everything. `expect_furnished` knows what must follow."""
        hourly = {"limit": 1, "period": HOUR, "burst": 1}
        self.enqueue(account, "plain", id="done", tier=tier)
        self.settle(self.lease())
        self.enqueue(account, "plain", id="dead", data={"why": large})
        self.settle(self.lease(), "fail", error="broken", fatal=True)
        self.enqueue(account, "plain", id="retry")
        self.settle(self.lease(), "fail", error="not yet", delay=HOUR)
        self.publish(
            *(
                {"type": "configure", "account": account, **settings}
                for settings in (
                    {"weight": 3, "concurrency": 50},
                    {"env": "staging", "paused": True},
                    {"function": "slow", "throttle": hourly},
                    {"function": "serial", "ordered": True, "max_attempts": 9},
                    {"function": "keyed", "key": "held", "paused": True},
                )
            )
        )
        self.enqueue(account, "serial", 3, id="serial", key="k")
        self.settle(self.lease(), "fail", delay=HOUR)
        self.enqueue(account, "slow", 2, id="slow")
        self.settle(self.lease())
        self.publish(
            *(
                {"account": account, "function": "plain", **fields}
                for fields in (
                    {"id": "now"},
                    {"id": "large", "data": large},
                    {"id": "later", "delay": HOUR},
                    {"id": "postponed"},
                    {"id": "postponed", "type": "reschedule", "delay": HOUR},
                    {"id": "cancelled", "type": "cancel"},
                    {"id": "staged", "env": "staging"},
                    {"id": "free-key", "function": "keyed", "key": "free"},
                    {"id": "held-key", "function": "keyed", "key": "held"},
                )
            )
        )
        self.pump()

    def expect_furnished(self, account="acme", large=LARGE, throttle_state=True):
        for repeated in ("done", "cancelled", "now", "dead"):
            self.enqueue(account, "plain", id=repeated)
        early = [] if throttle_state else ["slow1"]
        leases = self.drain()
        assert sorted(each.id for each in leases) == ["free-key", "large", "now", *early]
        assert {bytes(x.data) for x in leases if x.id == "large"} == {f'"{large}"'.encode()}
        (dead,) = self.operations.dead(account).dead
        assert (dead.id, dead.error, dead.attempts) == ("dead", "broken", 1)
        assert large.encode() in bytes(dead.data)
        self.advance(HOUR + 1)
        leases = self.drain()
        assert [(each.id, each.attempt) for each in leases if each.function == "serial"] == [
            ("serial0", 2),
            ("serial1", 1),
            ("serial2", 1),
        ]
        rest = [(each.id, each.attempt) for each in leases if each.function != "serial"]
        late = [("slow1", 1)] if throttle_state else []
        assert sorted(rest) == [("later", 1), ("postponed", 1), ("retry", 2), *late]
        self.command("configure", account, env="staging", paused=None)
        self.command("configure", account, function="keyed", key="held", paused=None)
        self.command("redrive", account, function="plain", id="dead")
        assert self.run_all() == {"staged": 1, "held-key": 1, "dead": 1}
        status = self.operations.account(account)
        assert (status.queued, status.running, status.dead) == (0, 0, 0)
        assert (status.weight, status.concurrency) == (3, 50)
        assert self.operations.check().problems == []


def once(prefix, total):
    return {f"{prefix}{number}": 1 for number in range(total)}


@contextmanager
def rig_on(kind, request, real_log=False):
    """A new rig on `simulated`, `lmdb` or `fdb`. The real log of `fdb` is Kafka."""
    fixture = request.getfixturevalue
    folder, namespace = fixture("tmp_path_factory").mktemp("rig"), new_namespace()
    places, log = [], None
    if kind == "lmdb":
        places = [DatabaseConfig(path=folder / name) for name in ("free", "pro")]
    elif kind == "fdb":
        places = [DatabaseConfig(cluster_file=x.cluster_file) for x in fixture("fdb_clusters")]
    with ExitStack() as stack:
        opened = [stack.enter_context(closing(open_engine(x, namespace))) for x in places]
        if real_log:
            where = {"kafka": fixture("kafka").address} if kind == "fdb" else {"path": "log"}
            settings = {"namespace": namespace, "log": where | {"partitions": 1}}
            log = stack.enter_context(closing(open_log(parse_config(settings, folder))))
        yield MovingRig(dict(zip(("free", "pro"), opened, strict=False)), real_log=log)
