"""What outlives processes: the databases, the log, the cache and the weather."""

from collections import Counter
from functools import cache
from itertools import count
from pathlib import Path
from random import Random

import msgspec

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.simulated import Faults, SimulatedEngine
from fairlane.fdb_layer.homes import decode_home
from fairlane.fdb_layer.meta import decode_cursor
from fairlane.ingest.log.memory import MemoryLog
from fairlane.ingest.log.partitioning import partition_of
from fairlane.schemas.config import parse_config
from fairlane.schemas.messages import FORWARD_PREFIX
from fairlane.schemas.routes import INPUT_LANES, Topic
from fairlane.schemas.stamps import partition_id
from tests.simulation.features import features_of
from tests.simulation.history import History
from tests.simulation.scheduler import Scheduler

PARTITIONS = 2
ACCOUNTS = ("ant", "bee", "cat")

# These mostly have no settings but a concurrency limit.
SMALL_ACCOUNTS = ("doe", "elk", "fly")

# The one that may be erased. Of settings it gets only a weight and a pause.
LEAVER = "leaver"

# The chance at each opportunity. A storm has some of these faults, each at some part of this.
_ENGINE_FAULTS = {"conflict": 0.1, "too_old": 0.02, "unknown": 0.15, "timeout": 0.04}
_OTHER_FAULTS = {
    "crash": 0.008,
    "freeze": 0.01,
    "log read": 0.02,
    "log append": 0.1,
    "redelivery": 0.2,
    "dead cache": 0.8,
    "stale cache": 0.8,
    "usurped owner": 0.2,
    "rolling restart": 0.01,
}


class World:
    def __init__(self, seed, features=None):
        self.rng = rng = Random(seed)
        features = features_of(seed) if features is None else features
        self.uses_options = "options" in features
        self.uses_groups = "groups" in features
        self.uses_workflows = "workflows" in features
        self.uses_values = "values" in features
        self.purges = "purges" in features
        self.erases = "erases" in features
        self.is_timed = "timed" in features
        self.has_defaults = "defaults" in features
        self.probes_shares = seed % 20 == 1
        self.group_numbers = count()
        self.scheduler = Scheduler()
        self.reached = Counter()
        self.thawed_ms = 0  # when the last freeze ends, which may be after the storm
        self.skew_ms = rng.choice((0, 0, 20, 200))
        self.freezes_ms = rng.choice(((100, 400), (100, 400, 1_500, 6_000)))
        self.switching = rng.choice((0.1, 0.4, 0.8))
        self.read_bytes = rng.choice((1, 500, 1 << 20))
        self.impatient = rng.random() < 0.75  # see `seems_gone`
        self.accounts = ACCOUNTS[: rng.randint(1, len(ACCOUNTS))]
        self.accounts += SMALL_ACCOUNTS[: rng.choice((0, 1, 1, 3))]
        self.accounts += (LEAVER,) * self.erases
        settings = {
            "dedupe_window": rng.choice((2, 5, 86_400)),
            "metadata": {"database": rng.choice(("free", "pro"))},
            "databases": {name: {"path": name} for name in ("free", "pro")},
            "tiers": {name: {"database": name, "shards": 2} for name in ("free", "pro")},
        }
        self.config = parse_config(settings, Path("unused"))
        self.history = History(self.scheduler, self.config.dedupe_window.ms, self.skew_ms)
        self.log = MemoryLog(self.scheduler, PARTITIONS)
        self.engines = {name: SimulatedEngine(Faults(rng)) for name in self.config.databases}
        self.cached = {}
        self.services = {}  # their processes, by id
        self.outages = Counter()
        self.ends = Counter()  # by topic and partition
        self.stormy = False
        self.home_changes = 0
        self.snapshots = 0  # under way
        self._chances = {}
        self._tasks = []
        self._homes = {}

    def start_storm(self):
        self.stormy = True
        self._chances = {
            name: most * self.rng.choice((0, 0.3, 1))
            for name, most in (_ENGINE_FAULTS | _OTHER_FAULTS).items()
        }
        self._set_engine_faults()

    def heal(self):
        self.stormy, self._chances = False, {}
        self._set_engine_faults()

    def suffers(self, fault):
        chance = self._chances.get(fault)
        happens = bool(chance) and self.rng.random() < chance
        if happens:
            self.reached[fault] += 1
        return happens

    def seems_gone(self, holder):
        """Whether an owner is replaced before its term is over, as if terms were short.

        A storm is hardly longer than a term, and the fence must hold whatever the time.
        """
        process = self.services.get(holder.process)
        stopped = process and (process.dead or process.thawed_ms > self.scheduler.time_ms)
        return self.impatient and (stopped or self.suffers("usurped owner"))

    def start(self, work, *arguments):
        """Start a task that must have ended before the system counts as quiet."""
        self._tasks.append(self.scheduler.spawn(work, *arguments))

    def append(self, entries, produced):
        for entry in entries:
            place = entry.topic, partition_of(entry.key, PARTITIONS)
            if produced and not entry.value.startswith(FORWARD_PREFIX):  # an erase's copy
                self.scheduler.time_ms += 1  # so that stamps are in the order of publication
                self.history.logged(place, entry.value)
            self.log.append([entry])
            self.ends[place] += 1
        self.scheduler.poke()

    def append_late(self, entries, produced):
        self.scheduler.sleep(self.rng.randrange(500))
        self.append(entries, produced)

    def cut_off(self, name):
        self.engines[name].settle()
        self.engines[name].down = True
        self.outages[name] += 1
        self.scheduler.poke()

    def peek(self, name, key):
        """Read past the faults."""
        return self.engines[name]._store.values.get(key)

    def count(self, name, space):
        keys = self.engines[name]._store.keys
        return keys.bisect_left(layout.end_of(space)) - keys.bisect_left(space)

    def home(self, name, account):
        value = self.peek(name, _home_key(account))
        return decode_home(value) if value else None

    def committed(self):
        for name in self.engines:
            for account in self.accounts:
                value = self.peek(name, _home_key(account))
                if value != self._homes.get((name, account)):
                    self._homes[name, account] = value
                    self._note_home(name, account)
        self.scheduler.poke()

    def unquiet(self):
        """What is still going on, if anything."""
        if not all(task.dead for task in self._tasks):
            return "a client or an operator has not finished"
        for name, engine in self.engines.items():
            engine.settle()
            for space, what in (
                (layout.UNSETTLED, "a move or a replay"),
                (layout.HELD, "held events"),
                (layout.PURGES, "purged items to clear"),
                (layout.ERASED_USAGE, "an erased account's usage"),
                (layout.ARRIVALS, "arrivals"),
                (layout.LEASES, "leases"),
            ):
                if self.count(name, space):
                    return f"`{name}` still has {what}"
            if self.peek(name, layout.REVIEWED) == b"?":
                return f"`{name}` is still following a change of the defaults"
            for topic in (Topic(name, lane) for lane in INPUT_LANES):
                for partition in range(PARTITIONS):
                    if self.applied(topic, partition) < self.ends[topic, partition]:
                        return f"{topic} has not been applied"
        return None

    def applied(self, topic, partition):
        key = layout.CURSORS + partition_id(self.log.describe(topic).id, partition)
        value = self.peek(topic.database, key)
        return decode_cursor(value).offset if value else 0

    def _note_home(self, name, account):
        home = self.home(name, account)
        self.home_changes += 1
        if home:
            self.reached[f"home {home.state}"] += 1
            self.reached["return"] += home.state == "incoming" and home.since > 2
            tick = self.history.note(name, msgspec.to_builtins(home))
            if home.state == "leaving":
                self.history.switches[account].append((tick, name, home.at.database))
            if home.force:
                self.history.revoking("forced move", name, account, True)

    def _set_engine_faults(self):
        for engine in self.engines.values():
            for name in _ENGINE_FAULTS:
                setattr(engine.faults, name, self._chances.get(name, 0))


@cache
def _home_key(account):
    return layout.scope_prefix(layout.account_id(account)) + layout.INFO
