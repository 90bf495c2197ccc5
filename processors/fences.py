"""Finds fences in the log: messages that say a replay has taken accounts from this database."""

from collections.abc import Mapping
from functools import partial

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import Database, UnitOfWork
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.fdb_layer.meta import read_cursors, require_ready
from fairlane.fdb_layer.moves.destination import take_fence
from fairlane.fdb_layer.moves.homes import all_homes, in_pages, read_homes
from fairlane.fdb_layer.setbacks import require_caught_up
from fairlane.ingest.log.seam import pages
from fairlane.processors.backend import Backend
from fairlane.processors.reconcile import reconcile
from fairlane.schemas.errors import InvalidInput, Unavailable
from fairlane.schemas.messages import Fence
from fairlane.schemas.placement import read_move_message
from fairlane.schemas.stamps import Cursor, Cursors

_TIMEOUT_SECONDS = 3.0

# A processor stores no event unless it has looked for fences within this time. So a replay that
# waits longer after its fence finds in the log every event that the source can still have stored.
_FRESH_MS = 1_000
FENCE_WAIT_SECONDS = 1.2


class FenceWatch:
    """Keeps a processor from storing events for an account that a replay has taken away.

    They would be removed with the rest of the account's rows.
    """

    def __init__(self, backend: Backend, database: Database) -> None:
        self._backend = backend
        self._database = database
        self._read: tuple[int, dict[bytes, int]] | None = None  # when, and up to which offsets

    def interrupted(self) -> None:
        self._read = None

    def after_outage(self) -> None:
        if self._read is None:
            self.before_storing()

    def before_storing(self, ahead_ms: int = 0) -> None:
        """Call it when the events have been fetched, or with `ahead_ms` to spare them the wait."""
        now_ms, read = self._backend.clock.now_ms(), self._read
        if read is None:
            reconcile(self._backend, self._database, ["moves"])
        if read is None or not 0 <= now_ms - read[0] < _FRESH_MS - ahead_ms:
            self._read = now_ms, obey_fences(self._backend, self._database, read[1] if read else {})


def obey_fences(
    backend: Backend, database: Database, seen: Mapping[bytes, int] | None = None
) -> dict[bytes, int]:
    """Apply the fences that no processor has reached yet, and return the offsets read up to."""

    def read(tx: Transaction) -> Cursors:
        require_ready(tx, database.name)
        return read_cursors(tx)

    cursors = database.engine.read(read, timeout=_TIMEOUT_SECONDS)
    partitions = backend.partitions(database.name, ["moves"])
    for place, (topic, number, first, end) in partitions.items():
        offset = max(first, cursors.get(place, Cursor()).offset, (seen or {}).get(place, 0))
        for records in pages(backend.log, topic, number, offset, end):
            for record in records:
                try:
                    message = read_move_message(backend.config, database.name, record.value)
                except InvalidInput:
                    continue  # a processor will report it
                if isinstance(message, Fence):
                    database.change(partial(_take, message), _TIMEOUT_SECONDS)
    return {place: end for place, (*_, end) in partitions.items()}


def before_leasing(backend: Backend, database: Database) -> None:
    """Raises `Unavailable` if the database may still hold an account that a replay has taken,
    or is an older copy that would run finished work again.
    """
    try:
        reconcile(backend, database, ["moves"])
        obey_fences(backend, database)
    except Unavailable as error:
        check = partial(require_caught_up, database=database.name)
        database.engine.read(check, timeout=_TIMEOUT_SECONDS)
        # A replay reserves an account at its destination before it sends the fence. So while the
        # log is down, the other databases together can show that no fence is waiting there.
        try:
            account = _taken_account(backend, database)
        except Unavailable as other:
            raise Unavailable(f"{error}; and {other}") from None
        if account is not None:
            raise Unavailable(f"{error}; and a replay has taken account `{account}`") from None


def _taken_account(backend: Backend, database: Database) -> str | None:
    """One that this database would lease, although it has come to another since it came here."""
    for each in backend.databases.values():
        each.engine.read(partial(require_ready, database=each.name), timeout=_TIMEOUT_SECONDS)
    others = [each for each in backend.databases.values() if each.name != database.name]
    if not others:
        return None
    since = {home.account: home.since for home in all_homes(database) if not home.departed}
    for page in in_pages([layout.account_id(account) for account in since]):
        for other in others:
            for home in other.view(partial(read_homes, accounts=page), _TIMEOUT_SECONDS):
                if home.since > since[home.account]:
                    return home.account
    return None


def _take(fence: Fence, unit: UnitOfWork) -> None:
    require_ready(unit.tx, unit.database.name)
    take_fence(unit, fence)
