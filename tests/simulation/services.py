"""Processors and dequeue services, restarted when they die. Their tasks stand in for threads."""

from contextlib import suppress

from fairlane.dequeue.maintenance.mover import Mover
from fairlane.dequeue.maintenance.relay import Relay
from fairlane.dequeue.maintenance.sweeper import Sweeper
from fairlane.dequeue.maintenance.timers import TimerRunner
from fairlane.dequeue.owner import RENEW_MS
from fairlane.dequeue.service import DequeueService
from fairlane.fdb_layer import layout, timers
from fairlane.fdb_layer.owners import serving_owner
from fairlane.processors.apply import Processor
from fairlane.schemas.errors import Refused, Unavailable
from fairlane.schemas.routes import INPUT_LANES, Topic
from tests.simulation.process import Crash, Process
from tests.simulation.scheduler import FOREVER_MS, Event, Lock
from tests.simulation.world import PARTITIONS


class _Supervised:
    def __init__(self, world):
        self.world = world
        self.restart()

    def repeat(self, step, *arguments):
        process, world = self.process, self.world

        def run():
            with suppress(Crash):
                process.sleep(world.rng.randrange(100))
                while True:
                    try:
                        step(process, *arguments)
                    except Unavailable:
                        process.sleep(world.rng.randrange(50, 600))

        world.scheduler.spawn(run)


class ProcessorHost(_Supervised):
    """Every host follows every partition, so that each is the others' zombie."""

    def __init__(self, world, database):
        self._database = database
        super().__init__(world)

    def restart(self):
        self.process = Process(self.world, "processor", self.restart)
        processor = Processor(self.process.backend, self._database)
        for lane in INPUT_LANES:
            self.repeat(self._follow, processor, Topic(self._database, lane), {})
        self.repeat(self._maintain, processor)
        if self.world.rng.random() < 0.3:
            self.repeat(self._stand_in)

    def _follow(self, process, processor, topic, positions):
        world, rng = self.world, self.world.rng

        def lagging():
            return [
                n
                for n in range(PARTITIONS)
                if positions.get(n, 0) < world.ends[topic, n]
                or (n in positions and processor.behind(topic, n))
            ]

        world.scheduler.wait(lagging, FOREVER_MS)
        process.sleep(rng.choice((0, 5, 30, 700 if world.stormy and topic.lane != "moves" else 0)))
        if not (partitions := lagging()):  # another processor has caught up meanwhile
            return
        partition = rng.choice(partitions)
        if partition not in positions:
            positions[partition] = processor.position(topic, partition)
        offset, first = positions[partition], world.log.bounds(topic)[partition][0]
        if world.suffers("redelivery"):
            offset = rng.randint(min(first, offset), offset)
        before = processor.counts.copy()
        try:
            if records := process.backend.log.read(topic, partition, offset):
                positions |= processor.apply_many(topic, {partition: records})
            while processor.behind(topic, partition) and rng.random() < 0.5:
                world.reached["account behind"] += 1
                processor.catch_up(topic, partition)
        except Refused:
            if (
                min(offset, processor.stored(topic, partition))
                >= world.log.bounds(topic)[partition][0]
            ):
                raise
            process.kill()  # a zombie that retention has passed
        world.reached.update(processor.counts - before)

    def _maintain(self, process, processor):
        world, name = self.world, self._database
        spaces, outages = (layout.HELD, layout.UNSETTLED), world.outages[name]
        while processor.maintain():
            process.sleep(5)
        world.scheduler.poke()  # as a runner does: it may have found accounts that are behind
        process.sleep(400)
        # A runner does this twice a second. Here it rests while that would find nothing.
        world.scheduler.wait(
            lambda: (
                world.outages[name] != outages
                or any(world.count(name, x) for x in spaces)
                or _has_gone_back(processor)
            ),
            20_000,
        )

    def _stand_in(self, process):
        """While no service owns its database, a processor applies the arrivals itself."""
        world, database = self.world, process.backend.databases[self._database]
        world.scheduler.wait(lambda: world.count(database.name, layout.ARRIVALS), FOREVER_MS)
        if database.engine.read(lambda tx: serving_owner(tx, process.now_ms())) is None:
            process.backend.apply_arrivals(database)
            world.reached["stand-in"] += 1
        process.sleep(500)


def _has_gone_back(processor):
    """Whether another processor's commit has undone its passing over a flood."""
    places = processor._places
    return any(x.reached.head.offset < places.furthest[x.reader.id] for x in places.known.values())


class ServiceHost(_Supervised):
    """The hosts compete for each database. One that has been replaced goes on until it is told."""

    def restart(self):
        world = self.world
        self.process = process = Process(world, "service", self._crashed)
        backend = process.backend
        self.service = service = DequeueService(backend)
        service.has_threads = True
        service.crew.has_ended = world.seems_gone
        service.crew.stopwatch = lambda: world.scheduler.time_ms / 1000
        world.services[service.crew.process] = process
        for owner in service.owners.values():
            owner.turn, owner.woken = Lock(world.scheduler), Event(world.scheduler)
            owner.committing = Lock(world.scheduler)
            relay = WatchedRelay(world, backend.log, owner.database)
            decided = Event(world.scheduler)
            self.repeat(self._schedule, service, owner, decided)
            self.repeat(self._overlap, owner, decided)
            self.repeat(_owning(self._move), owner, Mover(backend, owner.database, relay), relay)
            self.repeat(
                _owning(self._watch_order), owner, service.order_watches[owner.database.name]
            )
            self.repeat(_owning(self._fire), owner, TimerRunner(owner))
            if world.history.window_ms < 60_000:
                self.repeat(_owning(self._sweep), owner, Sweeper(backend, owner))

    def stop(self):
        """Gracefully, and for good."""
        process = self.process
        self.service.crew.stopping = True
        self.service.close()
        process.dead = True

    def owns(self, name):
        """Whether it thinks so."""
        return self.service.owners[name].leasing

    def checks_order(self):
        return any(x.state and x.state.ordering.wanted for x in self.service.owners.values())

    def takes_turns(self):
        """Whether an account has more due functions than memory may have stand-ins for."""
        return any(x.state and x.state.overflowing for x in self.service.owners.values())

    def _crashed(self):
        self.restart()
        self.world.scheduler.poke()

    def _schedule(self, process, service, owner, decided):
        """Rounds, until one fails."""
        world, scheduler, name = self.world, self.world.scheduler, owner.database.name
        crew = service.crew
        owner.refuse()

        def has_news():
            stored = world.peek(name, layout.SEQUENCE)
            return owner.state and layout.read_counters(stored, 1)[0] != owner.sequence

        signal = world.peek(name, layout.OWNER_SIGNAL)
        while True:
            owner.check_fences()
            if signal != (signal := world.peek(name, layout.OWNER_SIGNAL)):
                owner.verify()
            state, holder = owner.state, owner.holder
            owner.step(look=bool(has_news()) or world.rng.random() < 0.3, on_decided=decided.set)
            if owner.state and not state:
                world.reached["owner replaced"] += bool(holder) and holder.process != crew.process
            elif owner.state:
                world.reached["filed"] += any(x.filed for x in state.functions.values())
            if world.suffers("rolling restart"):
                crew.stopping = True
                service.close()
                process.kill()
            wait_ms = min(RENEW_MS, owner.next_ms - process.now_ms())
            if world.stormy and not owner.state:
                wait_ms = min(wait_ms, 300)
            if wait_ms > 0:
                scheduler.wait(lambda: owner.woken.is_set or process.dead or has_news(), wait_ms)
            process.sleep(world.rng.choice((1, 1, 20, 200)) if world.stormy else 1)

    def _overlap(self, process, owner, decided):
        """Begin a round while the last one commits."""
        world = self.world
        decided.clear()
        world.scheduler.wait(lambda: decided.is_set or process.dead, FOREVER_MS)
        process.check_alive()
        world.reached["rounds overlap"] += 1
        owner.step(look=world.rng.random() < 0.3)
        process.sleep(world.rng.choice((1, 200, 2_000)))

    def _move(self, process, name, mover, relay):
        signal = self._peek(name, [layout.MOVE_SIGNAL])
        if mover.step():
            process.sleep(1)
        else:
            if self.world.rng.random() < 0.5:
                relay.drain()
            self._watch(name, signal, 20 if mover.awaits_owner else 300 if mover.active else 1_500)

    def _watch_order(self, process, name, watch):
        self.world.scheduler.wait(lambda: watch.waiting or process.dead, FOREVER_MS)
        process.sleep(1 if watch.step() else 60)

    def _fire(self, process, name, runner):
        # A service keeps looking. Here it rests while that would find nothing.
        self.world.scheduler.wait(lambda: self.world.count(name, layout.TIMERS), FOREVER_MS)
        signal = self._peek(name, [layout.TIMER_SIGNAL])
        if runner.step():
            process.sleep(1)
        else:
            self._watch(name, signal, min(timers.POLL_MS, (runner.next_ms or 0) - process.now_ms()))

    def _sweep(self, process, name, sweeper):
        markers = self.world.count(name, layout.RECORDS)
        busy = sweeper.step()
        self.world.reached["swept"] += self.world.count(name, layout.RECORDS) < markers
        process.sleep(5 if busy else 700)

    def _peek(self, name, keys):
        return {key: self.world.peek(name, key) for key in keys}

    def _watch(self, name, seen, timeout_ms):
        self.world.scheduler.wait(lambda: self._peek(name, seen) != seen, max(1, timeout_ms))


def _owning(chore):
    def step(process, owner, *arguments):
        process.world.scheduler.wait(lambda: owner.state or process.dead, FOREVER_MS)
        process.check_alive()
        chore(process, owner.database.name, *arguments)

    return step


class WatchedRelay(Relay):
    def __init__(self, world, log, database):
        super().__init__(log, database)
        self._history = world.history

    def drain(self):
        began = len(self._history.trace)
        found = super().drain()
        self._history.relayed(self._database.name, began)
        return found
