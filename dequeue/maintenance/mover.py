"""The mover, which drives the source's side of each move from one database."""

from functools import partial

from fairlane.dequeue.maintenance.later_events import keep_later_events
from fairlane.dequeue.maintenance.relay import Relay
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import Database, UnitOfWork
from fairlane.fdb_layer.moves import source
from fairlane.fdb_layer.moves.homes import KnownHomes, unsettled_homes
from fairlane.ingest.log.seam import Entry
from fairlane.processors.backend import Backend
from fairlane.processors.fences import obey_fences
from fairlane.schemas.errors import Refused, Unavailable
from fairlane.schemas.homes import Home
from fairlane.schemas.messages import pack
from fairlane.schemas.routes import Assignment, Topic

# How long to leave the metadata's database alone after it fails. Only a move's last step needs it.
_DIRECTORY_REST_MS = 5_000

# How often to look for fences. A database that was down for longer may have been replayed.
_FENCES_MS = 1_000


class Mover:
    """Safe to run twice at once, and to stop at any point."""

    def __init__(self, backend: Backend, database: Database, relay: Relay) -> None:
        self.active = False  # whether the last step found a move under way
        self.awaits_owner = False  # whether one of them waits for a round
        self._backend = backend
        self._database = database
        self._relay = relay
        self._resting_until_ms = 0
        self._fences_due_ms = 0
        self._known = KnownHomes(database)

    def step(self) -> bool:
        """Take each move one step on, and say whether another step would do more right now."""
        homes = [home for home in unsettled_homes(self._database) if not home.arriving]
        self.active = bool(homes)
        now_ms = self._database.clock.now_ms()
        if homes and now_ms >= self._fences_due_ms:
            obey_fences(self._backend, self._database)
            self._fences_due_ms = now_ms + _FENCES_MS
        erased: dict[str, bytes] = {}
        known = self._known.among(homes)
        self.awaits_owner = len(known) < len(homes)
        busy = [self._advance(home, erased) for home in known]
        if erased:
            try:
                keep_later_events(self._backend, self._database, erased)
            except Refused as error:  # such as retention passing what it was about to read
                raise Unavailable(f"an erase was put off: {error}") from None
        return any(busy)

    def _advance(self, home: Home, erased: dict[str, bytes]) -> bool:
        """Adds the account to `erased` if its erase now needs the log to be read."""
        name, account = home.account, layout.account_id(home.account)
        step = self._database.change(partial(_advance, account, home))
        self.awaits_owner |= step.awaits_owner
        if step.later_than:
            erased[name] = step.later_than
        if step.erased:
            self._backend.cache.forget(name)  # again, for a lookup that was under way
        announce = (
            step.announce if self._database.clock.now_ms() >= self._resting_until_ms else None
        )
        if step.batch or announce:
            try:
                # Publish the outbox first. Otherwise another database could learn of a step that
                # a replay of this one would not find in the log.
                self._relay.drain()
                if step.batch:
                    topic = Topic(step.batch.to.database, "moves")
                    self._backend.log.append([Entry(topic, name, pack(step.batch))])
            except Unavailable:
                self._database.change(partial(source.resend_now, account=account))
                raise
        return (announce is not None and self._announce(name, announce)) or step.busy

    def _announce(self, name: str, at: Assignment) -> bool:
        try:
            self._backend.directory.announce({name: at})
        except Unavailable:
            self._resting_until_ms = self._database.clock.now_ms() + _DIRECTORY_REST_MS
            return False
        self._database.change(
            partial(source.note_announced, account=layout.account_id(name), at=at)
        )
        return True


def _advance(account: bytes, known: Home, unit: UnitOfWork) -> source.Step:
    home = unit.account(account).home
    if home is None:  # the database has been emptied since its moves were listed
        return source.Step()
    return source.advance(unit, account) if home == known else source.Step(busy=True)
