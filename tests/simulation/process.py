"""A process, and its unreliable view of the databases, the log, the cache and the time.

At each call to a database or the log, other tasks may run, and the process may freeze or die.
"""

from concurrent.futures import Future
from functools import partial
from random import Random

from fairlane.dequeue.commands import apply_arrivals
from fairlane.fdb_layer.engines.seam import DEFAULT_TIMEOUT_SECONDS
from fairlane.processors.backend import Backend
from fairlane.schemas.errors import Unavailable


class Crash(BaseException):
    """Unwinds a task whose process has died."""


class Process:
    def __init__(self, world, kind, on_crash=lambda: None):
        self.world = world
        self.kind = kind
        self.dead = False
        self.failures = 0  # of transactions
        self.thawed_ms = 0
        self.skew_ms = world.rng.randint(-world.skew_ms, world.skew_ms)
        self._on_crash = on_crash
        engines = {name: _Engine(self, name) for name in world.engines}
        rng = Random(world.rng.getrandbits(64))
        self.backend = Backend(world.config, _Log(self), _Cache(world), engines, self, rng)
        self.backend.apply_arrivals = partial(
            apply_arrivals, self.backend, has_ended=world.seems_gone, pause=self._pause
        )
        if not world.has_defaults:
            self.backend.full.close()  # no account can be full

    def now_ms(self):
        return self.world.scheduler.time_ms + self.skew_ms

    def kill(self):
        if not self.dead:
            self.dead = True
            self._on_crash()

    def sleep(self, duration_ms):
        self.world.scheduler.sleep(duration_ms)
        self.check_alive()

    def _pause(self, seconds):
        self.sleep(self.world.rng.choice((20, 200)) if seconds else 0)

    def check_alive(self):
        if self.dead:
            raise Crash

    def step(self):
        world = self.world
        if world.suffers("crash"):
            world.reached[f"crash of {self.kind}"] += 1
            self.kill()
        elif world.suffers("freeze"):
            frozen_ms = world.rng.choice(world.freezes_ms)
            self.thawed_ms = max(self.thawed_ms, world.scheduler.time_ms + frozen_ms)
            world.thawed_ms = max(world.thawed_ms, self.thawed_ms)
            self.sleep(frozen_ms)
        elif world.rng.random() < world.switching:
            self.sleep(world.rng.randrange(12))
        self.check_alive()


class _Engine:
    def __init__(self, process, name):
        self._process = process
        self._name = name
        self._engine = process.world.engines[name]
        self.stats = self._engine.stats

    def transact(self, work, *, timeout=DEFAULT_TIMEOUT_SECONDS):
        process, world = self._process, self._process.world
        process.step()
        deadline_ms = world.scheduler.time_ms + timeout * 1000
        outages = world.outages[self._name]

        def attempt(tx):
            result = work(tx)
            process.step()  # others commit between this one's reads and its commit
            if world.scheduler.time_ms > deadline_ms or world.outages[self._name] != outages:
                raise Unavailable("the transaction timed out")
            return result

        try:
            result = self._engine.transact(attempt)
        except Unavailable:
            process.failures += 1
            raise
        finally:
            world.committed()
        process.step()
        return result

    def read(self, work, *, timeout=DEFAULT_TIMEOUT_SECONDS):
        self._process.check_alive()
        result = self._engine.read(work)
        self._process.step()
        return result


class _Log:
    def __init__(self, process):
        self._process = process
        self._world = process.world

    def __getattr__(self, name):
        def call(*arguments):
            self._process.check_alive()
            if self._world.suffers("log read"):
                raise Unavailable("the log did not answer")
            result = getattr(self._world.log, name)(*arguments)
            self._process.step()
            return result

        return call

    def read(self, topic, partition, offset, max_bytes=None):
        return self.__getattr__("read")(topic, partition, offset, self._world.read_bytes)

    def append(self, entries):
        process, world = self._process, self._world
        process.step()
        produced = process.kind == "producer"
        if world.suffers("log append"):
            # Some land unacknowledged, now or a little later.
            landing = entries[: world.rng.randint(0, len(entries))]
            if world.rng.random() < 0.3:
                world.start(world.append_late, landing, produced)
            else:
                world.append(landing, produced)
            raise Unavailable("the log did not confirm")
        world.append(entries, produced)
        process.step()

    def send(self, entries):
        future = Future()
        try:
            future.set_result(self.append(entries))
        except Unavailable as error:
            future.set_exception(error)
        return future


class _Cache:
    """Misses reads and updates, and may answer with any assignment that it has ever held."""

    def __init__(self, world):
        self._world = world

    def get_many(self, accounts):
        world = self._world
        if world.suffers("dead cache"):
            return [None] * len(accounts)
        place = 0 if world.suffers("stale cache") else -1
        return [world.cached.get(account, [None])[place] for account in accounts]

    def forget(self, account):
        """As if it had missed this too."""

    def put_many(self, assignments):
        if not self._world.suffers("dead cache"):
            for account, assignment in assignments.items():
                self._world.cached.setdefault(account, []).append(assignment)
