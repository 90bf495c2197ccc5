"""Starts a dequeue service's threads. Each database has its own, so an outage stalls no other."""

import threading
import time
from functools import partial

from fairlane.dequeue.database_client import DatabaseClient
from fairlane.dequeue.maintenance.leader import MaintenanceLeader
from fairlane.dequeue.scanner import SCAN_MS
from fairlane.dequeue.service import DequeueService
from fairlane.runtime.retries import repeat
from fairlane.runtime.supervisor import Supervisor

# Under load every commit signals. Scans then keep to about a tenth of a core, after a burst.
_REST_PER_SCAN = 10
_LEAST_GAP_SECONDS = 0.01
_MOST_GAP_SECONDS = 0.05
_BURST_SECONDS = 0.1

# A scanner that has not got through for this long was frozen, or its database was.
_BREAK_SECONDS = 2.5


def start_threads(service: DequeueService, supervisor: Supervisor) -> None:
    for name, client in service.clients.items():
        client.pause = supervisor.halted.wait
        leader = MaintenanceLeader(service.backend, client.database, service.id, supervisor.halted)
        for activity, step in (
            ("scanning", _ScanLoop(client, supervisor.halted).step),
            ("relaying and moving", leader.relay_and_move),
            ("firing the timers of", leader.fire_timers),
            ("sweeping", leader.clean_up),
            ("indexing the waits of", leader.clean_wait_index),
            ("sampling", leader.sample),
        ):
            title = f"{activity} {name}"
            supervisor.start(title, partial(repeat, title, step, supervisor.halted))


class _ScanLoop:
    def __init__(self, client: DatabaseClient, halted: threading.Event) -> None:
        self._client = client
        self._halted = halted
        self._paced_until = 0.0
        self._last = time.monotonic()

    def step(self) -> None:
        client, started = self._client, time.monotonic()
        if started - self._last > _BREAK_SECONDS:
            client.failed()
        self._last = started
        spent, resuming = time.thread_time(), not client.leasing
        findings = client.scan()
        if resuming:
            # It may have waited seconds for a log that is down. If that counted as a break, the
            # service would resume again and again, and neither lease nor expire anything.
            self._last = time.monotonic()
        gap = max(_LEAST_GAP_SECONDS, _REST_PER_SCAN * (time.thread_time() - spent))
        if not findings.behind:
            self._paced_until = max(self._paced_until, started) + min(gap, _MOST_GAP_SECONDS)
            self._halted.wait(self._paced_until - time.monotonic() - _BURST_SECONDS)
        wait_ms = min(SCAN_MS, findings.next_ms - client.database.clock.now_ms())
        if wait_ms > 0 and not self._halted.is_set():
            client.database.engine.watch(client.scanner.signal, wait_ms / 1000)
