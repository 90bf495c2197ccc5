"""The sweeper, which removes markers that no event still to come can need, and empty functions."""

import logging
from collections.abc import Iterator
from functools import partial

from fairlane.dequeue.maintenance.horizon import HorizonSearch
from fairlane.dequeue.owner import Owner
from fairlane.dequeue.scheduler.sweeping import next_set_aside, sweep
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.fdb_layer.meta import read_cursors
from fairlane.fdb_layer.receipts import clear_old_receipts
from fairlane.ingest.log.seam import Entry
from fairlane.processors.backend import Backend
from fairlane.schemas.errors import Refused, Unavailable
from fairlane.schemas.routes import Topic

logger = logging.getLogger(__name__)

_PAGE_ROWS = 1_000

_PASSES_PER_WINDOW = 10
_LEAST_REST_MS = 10_000
_MOST_REST_MS = 60_000
_REST_MS_PER_HELD_PAGE = 500  # each pass reads all held events, so many of them make passes rare

# A processor that was frozen may forward an event again after another has passed its offset.
_STRAGGLER_MS = 60_000


class Sweeper:
    """A pass finds a horizon, and then empties the index up to it. A restart loses no progress."""

    def __init__(self, backend: Backend, owner: Owner) -> None:
        self._log = backend.log
        self._owner = owner
        self._database = database = owner.database
        self._search = HorizonSearch(backend, database)
        rest_ms = backend.config.dedupe_window.ms // _PASSES_PER_WINDOW
        self._rest_ms = max(_LEAST_REST_MS, min(_MOST_REST_MS, rest_ms))
        self._start_ms = backend.clock.now_ms() + _LEAST_REST_MS
        self._pass: Iterator[bool] = iter(())

    def step(self) -> bool:
        """Say whether another step would do more right now."""
        try:
            busy = next(self._pass, None)
            if busy is None and self._database.clock.now_ms() >= self._start_ms:
                self._pass = self._run_pass()
                busy = next(self._pass, None)
        except Unavailable:  # the next step begins again; the owner reports the outage
            return False
        except Refused as error:  # such as retention passing what the search was reading
            logger.warning("sweeping %s was put off: %s", self._database.name, error)
            self._start_ms = self._database.clock.now_ms() + self._rest_ms
            return False
        return bool(busy)

    def _run_pass(self) -> Iterator[bool]:
        database = self._database
        if database.engine.read(self._ticks_without_events):
            self._log.append([Entry(Topic(database.name, "events"), database.name, b"[]")])
        self._owner.run(lambda state: clear_old_receipts(state.tx, state.now_ms))
        horizon = yield from self._search.run()
        work = partial(sweep, horizon=horizon, margin_ms=_STRAGGLER_MS, limit=_PAGE_ROWS)
        account: bytes | None = b""  # first the index itself
        while account is not None:
            while self._owner.run(partial(work, account=account)):
                yield True
            account = database.engine.read(partial(next_set_aside, after=account))
            yield True
        held_ms = self._search.held_pages * _REST_MS_PER_HELD_PAGE
        self._start_ms = database.clock.now_ms() + max(self._rest_ms, held_ms)

    def _ticks_without_events(self, tx: Transaction) -> bool:
        """Ticks leave markers, which can go only if some record moves the log's time on."""
        if not tx.scan(layout.under(layout.SCHEDULES, 1), snapshot=True):
            return False
        last_ms = max((cursor.time_ms for cursor in read_cursors(tx).values()), default=0)
        return last_ms < self._database.clock.now_ms() - _MOST_REST_MS
