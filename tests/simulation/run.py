"""One seed's run: storms of work and faults, each followed by healing, a drain and an audit."""

import json

import msgspec

from fairlane._operations import Operations
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import all_rows
from fairlane.fdb_layer.full_accounts import full_accounts
from fairlane.fdb_layer.records import decode_copy, fill_payloads
from fairlane.fdb_layer.setbacks import read_setbacks
from fairlane.ingest.log.seam import Entry
from fairlane.processors.default_copies import defaults_of
from fairlane.processors.prepare import prepare
from fairlane.schemas.records import FunctionName
from fairlane.schemas.routes import Topic
from tests.simulation import probes, promises, timed_promises, usage_promises
from tests.simulation.clients import FAR_SECONDS, TAGS, Workload, configure, produce, publish
from tests.simulation.executor import Executor
from tests.simulation.groups import produce_groups
from tests.simulation.history import Broken
from tests.simulation.mishaps import Mishaps
from tests.simulation.process import Process
from tests.simulation.services import ProcessorHost, ServiceHost
from tests.simulation.sizes import small_sizes
from tests.simulation.world import World

_PATIENCE_MS = 100_000
_CATCH_UP_MS = 4_000
_LAP_TURNS = 12  # idle ones, in which a lap over an account's functions has come to each
_RETRY_DELAY_MS = 1_000  # the longest that executors ask for


class Run:
    def __init__(self, seed, features=None):
        self.seed = seed
        self.world = World(seed, features)

    def play(self):
        """Raises Broken, or whatever the product raised that it should not have."""
        with small_sizes(self.world):
            self.world.scheduler.run(self._direct)

    def _direct(self):
        world, rng = self.world, self.world.rng
        self.backend = Process(world, "producer").backend
        prepare(self.backend)
        self.services = [ServiceHost(world) for _ in range(rng.choice((1, 2, 2)))]
        for name in world.engines:
            for _ in range(rng.randint(1, 2)):
                ProcessorHost(world, name)
        self.executor = Executor(world, self.services)
        self.workload = Workload(world)
        self.mishaps = Mishaps(world, self.services, self.workload)
        self.publish(self.workload.opening())
        if world.uses_workflows:
            self.executor.workflows.open()
            self.await_quiet()
        for _ in range(rng.randint(1, 2)):
            if world.is_timed:
                self.publish(self.workload.timed.opening())
            self._storm()
            self.await_quiet()
            if world.is_timed:
                self._end_schedules()
            self.audit()
            self._probe_max_queued()
            if rng.random() < 0.5:
                self.drain(patient=False)
        if rng.random() < 0.3:
            self.mishaps.wipe(rng.choice(list(world.engines)))
            self.await_quiet()
        if world.uses_workflows:
            self.await_owners()
            world.scheduler.sleep(5_000)  # for cancels to reach children
        world.scheduler.time_ms += FAR_SECONDS * 1000
        self.drain(patient=False)
        promises.check_settings(world.history, self._stored_settings, self._stored_defaults())
        self._lift_limits()
        if world.uses_workflows:
            self.executor.workflows.finish()
        self.drain(patient=True)
        self.audit()
        if world.uses_values:
            usage_promises.check_values(world.history, Operations(self.backend), TAGS, FAR_SECONDS)
        probes.play_some(self)

    def _storm(self):
        world, rng = self.world, self.world.rng
        world.start_storm()
        for plain in (False, False, True):
            world.start(produce, world, self.workload, plain)
        if world.uses_groups:
            world.start(produce_groups, world, self.workload)
        if world.uses_workflows:
            world.start(self.executor.workflows.produce)
        for _ in range(2):
            world.start(self.executor.work)
            if rng.random() < 0.5:
                world.start(self.mishaps.snapshot, rng.choice(list(world.engines)))
        if rng.random() < 0.7:
            world.start(self.mishaps.strike)
        world.scheduler.sleep(rng.randrange(2_000, 6_000))
        world.heal()

    def _end_schedules(self):
        """Let each catch up, once the last pause and freeze have ended, and then remove it."""
        world, scheduler = self.world, self.world.scheduler
        until_ms = scheduler.time_ms + 3_000
        scheduler.sleep(max(until_ms, world.thawed_ms) + _CATCH_UP_MS - scheduler.time_ms)
        for name in world.engines:  # the relays here may skip any number of turns
            scheduler.wait(lambda name=name: not world.count(name, layout.OUTBOX), _PATIENCE_MS)
        timed_promises.expect_ticks(world.history, until_ms)
        self.publish(self.workload.timed.closing())

    def publish(self, events):
        publish(self.world, self.backend.publisher(), events)
        self.await_quiet()

    def await_quiet(self):
        world = self.world
        deadline_ms, pause_ms = world.scheduler.time_ms + _PATIENCE_MS, 50
        while reason := world.unquiet():
            if world.scheduler.time_ms > deadline_ms:
                raise Broken(5, f"long after the last fault, {reason}")
            world.scheduler.sleep(pause_ms)
            pause_ms = min(2 * pause_ms, 500)
        world.history.quiet()
        world.history.tiers = {
            account: name
            for account in world.accounts
            for name in world.engines
            if (home := world.home(name, account)) and home.state == "owner"
        }

    def await_owners(self):
        world = self.world
        deadline_ms = world.scheduler.time_ms + _PATIENCE_MS
        world.scheduler.sleep(50)  # after a leap in time, each owner loads its database again
        while not all(any(x.owns(name) for x in self.services) for name in world.engines):
            if world.scheduler.time_ms > deadline_ms:
                raise Broken(5, "long after the last fault, a database has no owner")
            world.scheduler.sleep(200)

    def audit(self):
        promises.check_leases(self.world.history)
        report = Operations(self.backend).check()
        if not report.ok:
            raise Broken(5, f"the audit found {report.problems}")
        for name, engine in self.world.engines.items():
            if setbacks := engine.read(read_setbacks):  # nothing here is ever put back
                raise Broken(1, f"`{name}` has given a false alarm: {setbacks}")

    def drain(self, patient):
        """Complete work until a lease finds none, then see what is left."""
        world, history = self.world, self.world.history
        # Retries without a delay of their own wait up to twice as long each time.
        most = max((lease.attempt for lease in history.leases if lease.may_have("fail")), default=0)
        world.scheduler.time_ms += (_RETRY_DELAY_MS << most) + 2 * world.skew_ms
        history.drained_ms = world.scheduler.time_ms
        idle, enough = 0, 2
        while idle < enough:
            self.await_owners()
            if any(host.takes_turns() for host in self.services):
                enough = _LAP_TURNS
            hosts = [x for x in self.services if any(map(x.owns, world.engines))]
            runs = self.executor.workflows.leases
            leases = [y for x in hosts for y in self.executor.lease(20, ttl=30, host=x)]
            if leases or self.executor.workflows.leases > runs:
                self.executor.complete(leases)
                self.executor.workflows.await_rest()
                idle = 0
            else:
                if any(host.checks_order() for host in self.services):
                    enough = max(enough, 4)  # the request has had an `ordered` key read
                idle += world.scheduler.time_ms >= world.thawed_ms
                world.scheduler.sleep(1_300 + 2 * world.skew_ms)  # timers have fired meanwhile
        promises.check_leases(history)
        promises.check_finished(history, self._dead_serials(), patient, self._explain)
        usage_promises.check_usage(history, Operations(self.backend))
        usage_promises.check_search(self.backend, Operations(self.backend))

    def _explain(self, identity):
        account, env, function, id = identity
        if self.world.history.window_ms < FAR_SECONDS * 1000:
            return None
        found = Operations(self.backend).explain(account, function, id, env=env)
        self.world.reached[f"skipped by {found.reason}"] += 1
        return found.state, found.reason, found.skipped_by

    def _lift_limits(self):
        history = self.world.history
        self.publish(
            [
                configure(scope, **{name: None})
                for scope, name in history.settings
                if "throttle" in name or name == "paused" or history.possible(scope, name) == [0]
            ]
            + [
                {"type": "defaults", "tier": tier, "function": function, name: None}
                for (tier, function, name), events in history.defaults.items()
                if "concurrency" not in name or events[-1].fields[name] == 0
            ]
        )

    def _probe_max_queued(self):
        """Exactly those accounts are refused that are full, once they have had one more item."""
        world = self.world
        if not world.has_defaults:
            return

        def compare():
            operations, databases = Operations(self.backend), self.backend.databases.values()
            queued = {name: operations.account(name).queued for name in world.history.tiers}
            told = dict(pair for each in databases for pair in full_accounts(each).items())
            return told, promises.full_accounts(world.history, queued)

        told, expected = compare()
        if missed := sorted(expected.keys() - told.keys()):
            jobs = json.dumps([self.job(name, "plain") | {"delay": 1} for name in missed])
            world.append([Entry(Topic("free", "events"), "a", jobs.encode())], True)
            self.await_quiet()
            told, expected = compare()
        if told != expected:
            raise Broken(4, f"{told} are refused, but {expected} are full")
        world.reached["full account"] += len(told)

    def _stored_defaults(self):
        return {
            name: {
                (*each.scope, setting): value
                for each in defaults_of(database)
                for setting, value in each.configured.values().items()
            }
            for name, database in self.backend.databases.items()
        }

    def job(self, account, function):
        return self.workload.again({"account": account, "function": function, "data": None})

    def _dead_serials(self):
        serials = set()
        for database in self.backend.databases.values():
            for rows in all_rows(database, layout.DEAD):
                copies = [(layout.function_of(key), decode_copy(value)) for key, value in rows]
                database.engine.read(lambda tx, copies=copies: fill_payloads(tx, copies))
                serials |= {_serial_of(self.world.accounts, *each) for each in copies}
        self.world.reached["dead letter"] += len(serials)
        return serials

    def _stored_settings(self, scope):
        if len(scope) < 3:
            node = (layout.account_id, layout.environment_id)[len(scope) - 1](*scope)
        else:
            node = layout.function_id(FunctionName(*scope[:3]))
            node = layout.key_queue_id(node, scope[3]) if len(scope) == 4 else node
        world = self.world
        homes = {name: world.home(name, scope[0]) for name in world.engines}
        owner = next((name for name, x in homes.items() if x and x.state == "owner"), None)
        value = owner and world.peek(owner, layout.scope_prefix(node) + layout.SETTINGS)
        fields = msgspec.msgpack.decode(value)[1] if value else {}
        return {name: setting for name, (_, setting) in fields.items()}


def _serial_of(accounts, function, copy):
    """A schedule's tick has none in its data; see `timed_promises`."""
    if "@" not in copy.record.id:
        return json.loads(copy.data)["serial"]
    account = next(each for each in accounts if function.startswith(layout.account_id(each)))
    return f"{account}/{copy.record.id}"
