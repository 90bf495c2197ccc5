"""The whole system in memory, on a manual clock, stepped by the test."""

import json
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

from fairlane._memory import MemorySystem
from fairlane._metrics import Metrics
from fairlane._reporter import Reporter
from fairlane.dequeue.scheduler.filing import file_pending
from fairlane.dequeue.service import DequeueService
from fairlane.fdb_layer.moves import source
from fairlane.ingest.log.seam import Entry
from fairlane.runtime.clock import ManualClock, SystemClock
from fairlane.schemas.config import parse_config
from fairlane.schemas.event_json import parse_event
from fairlane.schemas.events import LAST_MS
from fairlane.schemas.leases import RETRY, LeaseRequest, Result
from fairlane.schemas.routes import Topic


def copying_stalled():
    """No mover of this process sends a batch after its switch."""
    return patch.object(source, "_leave", lambda *_: source.Step())


class Rig(MemorySystem):
    """Tiers `free` and `pro` on a database each. `engines` replaces the simulated ones by name."""

    def __init__(self, engines=None, seed=0, real_log=None, **settings):
        # A real log stamps records with the real time, and they must be due when they arrive.
        clock = ManualClock(SystemClock().now_ms() + 600_000) if real_log else ManualClock()
        super().__init__(parse_config(settings, Path("unused")), clock, engines, seed, real_log)
        self.publisher = self.backend.publisher()

    def restart(self):
        super().restart()
        self._reporters = {}

    def rival(self):
        """Another service, which takes a database from its owner whenever it is used."""
        service = DequeueService(self.backend)
        service.crew.has_ended = lambda _: True
        return service

    def report(self, service=None):
        """Report as a service does every two seconds. Its waits count from its first report."""
        service = service or self.service
        if service not in self._reporters:
            metrics = Metrics(self.backend)
            metrics.watch(service)
            metrics.processors = list(self.processors.values()) if service is self.service else ()
            self._reporters[service] = [Reporter(metrics, each) for each in self.databases.values()]
        for reporter in self._reporters[service]:
            reporter.report()

    def publish(self, *events, bulk=None):
        return self.publisher.publish([parse_event(json.dumps(e).encode()) for e in events], bulk)

    def send(self, database, value, key="key", lane="events"):
        """Write a record as a plain Kafka client would."""
        text = value if value is None or isinstance(value, bytes) else json.dumps(value).encode()
        self.log.append([Entry(Topic(database, lane), key, text)])

    def enqueue(self, account, function="f", count=1, **fields):
        """Publish and apply. With `count`, the ids are `id` followed by a number."""
        events = [{"account": account, "function": function, **fields} for _ in range(count)]
        if count > 1 and "id" in fields:
            events = [event | {"id": f"{event['id']}{n}"} for n, event in enumerate(events)]
        ids = self.publish(*events)
        self.pump()
        return ids

    def command(self, kind, account, **fields):
        self.publish({"type": kind, "account": account, **fields})
        self.pump()

    def file_pending(self):
        """Put the items that wait in memory into their queues, as a long wait would."""
        self.service.scan()
        for owner in self.service.owners.values():
            while owner.state and owner.state.pending:
                owner.run(partial(file_pending, until_ms=LAST_MS, most=1_000))

    def advance(self, seconds):
        self.clock.advance(seconds)
        self.service.scan()

    def lease(self, count=1, service=None, executor="e1", **fields):
        request = LeaseRequest(executor, count, **fields)
        service = service or self.service
        for name, owner in service.owners.items():
            if owner.state is None:
                service.catch_up(name)
        return service.lease(request, rescan=True).leases

    def settle(self, leases, outcome="complete", service=None, **fields):
        """Return each lease's status."""
        results = [Result(lease.token, outcome, **fields) for lease in leases]
        return [status.status for status in (service or self.service).settle(results)]

    def reported(self, tokens, outcome="complete"):
        """Send results until each has an answer, as an executor does. A move goes on meanwhile."""
        for _ in range(50):
            statuses = self.service.settle([Result(token, outcome) for token in tokens])
            if RETRY not in statuses:
                break
            self.step()
        return statuses

    @contextmanager
    def moving_slowly(self, to, account="acme"):
        """Inside the block, a move to another database stands just after its switch."""
        with copying_stalled():
            self.command("move", account, to=to)
            yield

    def drain(self):
        """Complete all that can run now, and return its leases."""
        done = []
        self.pump()
        while leases := self.lease(500):
            assert set(self.settle(leases)) == {"ok"}
            done += leases
            self.pump()
        return done
