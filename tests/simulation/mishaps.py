"""Outages, lost databases, and what an operator does: snapshots, retention and replays."""

import json
from contextlib import suppress

from fairlane.fdb_layer import layout
from fairlane.ingest.log.seam import Entry
from fairlane.processors.replay.rebuild import replay
from fairlane.processors.replay.snapshot import take_snapshot
from fairlane.processors.replay.survey import survey
from fairlane.schemas.errors import InvalidInput, Refused, Unavailable
from fairlane.schemas.routes import INPUT_LANES, Topic
from tests.simulation.history import Broken
from tests.simulation.process import Crash, Process

_PATIENCE_MS = 200_000


class Mishaps:
    """One at a time, apart from snapshots."""

    def __init__(self, world, hosts, workload):
        self._world = world
        self._hosts = hosts
        self._workload = workload

    def strike(self):
        world, rng = self._world, self._world.rng
        kinds = (
            self.outage,
            self.outage,
            self.wipe,
            self.wipe,
            self.take_over,
            self.lose,
            self.wipe_both,
            self.trim,
        )
        while True:
            world.scheduler.sleep(rng.randrange(3_000))
            if not world.stormy:
                return
            if rng.random() < 0.6:
                self._await_a_move()
            rng.choice(kinds)(rng.choice(list(world.engines)))

    def snapshot(self, name):
        world = self._world
        world.scheduler.sleep(world.rng.randrange(3_000))
        world.snapshots += 1
        try:
            with suppress(Crash, Unavailable, Refused):
                take_snapshot(Process(world, "snapshot").backend, name)
                world.history.note("snapshot", name)
        finally:
            world.snapshots -= 1

    def trim(self, name):
        """Retention removes all that the last snapshot does not need."""
        world = self._world
        backend = Process(world, "retention").backend
        backend.log = world.log
        if world.snapshots or (found := survey(backend, name, lambda *_: None)).snapshot is None:
            return
        world.history.trims.append(world.history.note("trim", name))
        for place, (topic, number, *_) in backend.partitions(name, INPUT_LANES).items():
            world.log.trim(topic, number, found.start(place).offset)
        for topic, number, *_ in backend.partitions(name, ["outcomes"]).values():
            world.log.trim(topic, number, found.outcomes_start(number))
        world.reached["trim"] += 1

    def outage(self, name):
        world = self._world
        world.history.note("outage", name)
        world.cut_off(name)
        world.scheduler.sleep(world.rng.choice((200, 1_000, 3_000)))
        world.engines[name].down = False
        world.reached["outage"] += 1

    def wipe(self, name):
        """The database is replaced by an empty one, while every process runs on."""
        world = self._world
        if world.rng.random() < 0.5:
            self.trim(name)
        accounts = self._some_accounts()
        world.cut_off(name)
        world.history.lost(name, world.accounts)
        world.engines[name].wipe()
        world.scheduler.sleep(world.rng.randrange(300))
        world.engines[name].down = False
        if accounts:
            self._replay(name, accounts=accounts)
            world.scheduler.sleep(world.rng.randrange(1_000))
        self._replay(name)
        metadata = name == world.config.metadata_database
        world.reached["wipe of the metadata" if metadata else "wipe"] += 1

    def wipe_both(self, _):
        world = self._world
        for name, engine in world.engines.items():
            world.cut_off(name)
            world.history.lost(name, world.accounts)
            engine.wipe()
            engine.down = False
        metadata = world.config.metadata_database
        for name in (metadata, self._other(metadata)):
            self._replay(name)
        world.reached["wipe of both"] += 1

    def take_over(self, name):
        world, accounts = self._world, self._some_accounts()
        world.history.upheavals.append(tick := world.history.note("take over", name, accounts))
        world.history.takeovers.append(tick)
        for account in accounts or world.accounts:
            world.history.revoking("replay", name, account, True)
        while not self._replay(self._other(name), source=name, accounts=accounts):
            world.scheduler.sleep(1_000)
        for account in accounts or world.accounts:
            world.history.revoking("replay", name, account, False)
        world.reached["takeover"] += 1

    def lose(self, name):
        """The database is given up for lost. Later it is replaced, or comes back after all."""
        world, accounts = self._world, self._some_accounts()
        if name == world.config.metadata_database:
            name = self._other(name)
        world.cut_off(name)
        world.history.lost(name, accounts or world.accounts)
        world.scheduler.sleep(1_500)
        done = self._replay(self._other(name), source=name, accounts=accounts, source_lost=True)
        world.scheduler.sleep(world.rng.randrange(1_000))
        world.reached["takeover of the lost"] += done
        if done and world.rng.random() < 0.5:
            for host in self._hosts:  # as a service does when its rounds have been held up
                host.service.owners[name].forget()
            world.engines[name].down = False
            world.reached["return of the lost"] += 1
        else:
            self.wipe(name)
            if not done:
                self.take_over(name)

    def _await_a_move(self):
        """Ask for one, so as to strike just after one of its steps."""
        world, rng = self._world, self._world.rng
        move = json.dumps(self._workload.move(rng.choice(world.accounts))).encode()
        world.append([Entry(Topic(rng.choice(list(world.engines)), "events"), "a", move)], True)
        goal = world.home_changes + rng.randint(1, 8)
        world.scheduler.wait(lambda: world.home_changes >= goal, 1_500)

    def _replay(self, into, **options):
        """Run it until it ends. False if it is refused with good reason."""
        world = self._world
        deadline_ms = world.scheduler.time_ms + _PATIENCE_MS
        while world.scheduler.time_ms < deadline_ms:
            process = Process(world, "replay")
            world.history.note("replay", into, options)
            try:
                report = replay(
                    process.backend,
                    into,
                    pause=lambda s, p=process: p.sleep(round(s * 1000)),
                    **options,
                )
            except (Crash, Unavailable):
                world.reached["resumed replay"] += 1
            except InvalidInput as error:
                # Its assignment was lost before it had reached the log.
                erased = any(world.history.erases[x] for x in options.get("accounts", ()))
                if "there is no account" not in str(error) or ("source" in options and not erased):
                    raise
                return erased
            except Refused as error:
                if "is between" in str(error):
                    world.history.note("refused", str(error))
                    return False
                if "down or empty" not in str(error) and "--source-lost" not in str(error):
                    raise
            else:
                world.history.note("replayed", into)
                world.reached["replay from a snapshot"] += report.snapshot_ms is not None
                world.reached["replay of some accounts"] += bool(options.get("accounts"))
                return True
            world.scheduler.sleep(world.rng.randrange(50, 500))
        raise Broken(8, f"a replay into `{into}` did not end")

    def _some_accounts(self):
        world = self._world
        metadata = world.config.metadata_database
        account = world.rng.choice(world.accounts[:2])
        key = layout.ASSIGNMENTS + layout.account_id(account)
        return [account] if world.rng.random() < 0.3 and world.peek(metadata, key) else []

    def _other(self, name):
        return next(each for each in self._world.engines if each != name)
