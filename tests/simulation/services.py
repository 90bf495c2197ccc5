"""Processors and dequeue services, restarted when they die. Their tasks stand in for threads."""

from contextlib import suppress

from fairlane.dequeue.maintenance.mover import Mover
from fairlane.dequeue.maintenance.relay import Relay
from fairlane.dequeue.maintenance.sweeper import Sweeper
from fairlane.dequeue.maintenance.timers import TimerRunner
from fairlane.dequeue.service import DequeueService
from fairlane.fdb_layer import layout, timers, work_signal
from fairlane.processors.apply import Processor
from fairlane.schemas.errors import Refused, Unavailable
from fairlane.schemas.routes import INPUT_LANES, Topic
from tests.simulation.process import Crash, Process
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

    def _follow(self, process, processor, topic, positions):
        world, rng = self.world, self.world.rng

        def lagging():
            return [
                n
                for n in range(PARTITIONS)
                if positions.get(n, 0) < world.ends[topic, n]
                or (n in positions and processor.behind(topic, n))
            ]

        world.scheduler.wait(lagging, 1 << 40)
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


def _has_gone_back(processor):
    """Whether another processor's commit has undone its passing over a flood."""
    places = processor._places.values()
    return any(each.reached.head.offset < processor._furthest[each.reader.id] for each in places)


class ServiceHost(_Supervised):
    """Every host is the leader of every database, so that each is the others' zombie."""

    def restart(self):
        self.process = Process(self.world, "service", self.restart)
        backend = self.process.backend
        self.service = DequeueService(backend)
        self.process.claiming = False
        for name, database in backend.databases.items():
            relay = WatchedRelay(self.world, backend.log, database)
            self.repeat(self._scan, self.service.clients[name], name)
            self.repeat(self._move, Mover(backend, database, relay), relay, name)
            self.repeat(self._fire, TimerRunner(database), name)
            if self.world.history.window_ms < 60_000:
                self.repeat(self._sweep, Sweeper(backend, database), name)

    def _scan(self, process, client, name):
        signal = self._peek(name, work_signal.KEYS)
        findings = client.scan()
        process.sleep(1 if findings.behind else 150)
        self._watch(name, signal, findings.next_ms - process.now_ms())

    def _move(self, process, mover, relay, name):
        signal = self._peek(name, [layout.MOVE_SIGNAL])
        if mover.step():
            process.sleep(1)
        else:
            if self.world.rng.random() < 0.5:
                relay.drain()
            self._watch(name, signal, 300 if mover.active else 1_500)

    def _fire(self, process, runner, name):
        # A service keeps looking. Here it rests while that would find nothing.
        self.world.scheduler.wait(lambda: self.world.count(name, layout.TIMERS), 1 << 40)
        signal = self._peek(name, [layout.TIMER_SIGNAL])
        if runner.step():
            process.sleep(1)
        else:
            self._watch(name, signal, min(timers.POLL_MS, (runner.next_ms or 0) - process.now_ms()))

    def _sweep(self, process, sweeper, name):
        markers = self.world.count(name, layout.RECORDS)
        busy = sweeper.step()
        self.world.reached["swept"] += self.world.count(name, layout.RECORDS) < markers
        process.sleep(5 if busy else 700)

    def _peek(self, name, keys):
        return {key: self.world.peek(name, key) for key in keys}

    def _watch(self, name, seen, timeout_ms):
        self.world.scheduler.wait(lambda: self._peek(name, seen) != seen, max(1, timeout_ms))


class WatchedRelay(Relay):
    def __init__(self, world, log, database):
        super().__init__(log, database)
        self._history = world.history

    def drain(self):
        began = len(self._history.trace)
        found = super().drain()
        self._history.relayed(self._database.name, began)
        return found
