"""Which held enqueues of a function that is still being copied need not wait for the rest of it.

One waits in case it repeats an item that has yet to come. But the source keeps a function's records
until it has sent them all, so it can tell. An item with a key still waits, for that key's state.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import Database, UnitOfWork
from fairlane.fdb_layer.intake import unhold
from fairlane.fdb_layer.meta import require_ready
from fairlane.schemas.errors import InvalidInput, Unavailable
from fairlane.schemas.events import Enqueue
from fairlane.schemas.homes import Home
from fairlane.schemas.messages import HeldEvent

_TIMEOUT_SECONDS = 0.5


def newcomers(
    databases: Mapping[str, Database], home: Home, events: Sequence[tuple[bytes, HeldEvent]]
) -> set[bytes] | None:
    """The stamps of those that the source has never met. None if it cannot say."""
    keys = {}
    for key, kept in events:
        with suppress(InvalidInput):
            if isinstance(event := unhold(kept).event, Enqueue) and event.key is None:
                item_id = event.id or kept.stamp.hex()
                keys[kept.stamp] = layout.record_key(layout.function_of(key), item_id)
    if source := databases.get(home.source or ""):
        with suppress(Unavailable):
            return source.view(partial(_absent, home, keys), _TIMEOUT_SECONDS) if keys else set()
    return None


def _absent(arriving: Home, keys: Mapping[bytes, bytes], unit: UnitOfWork) -> set[bytes] | None:
    require_ready(unit.tx, unit.database.name)
    home = unit.account(layout.account_id(arriving.account)).home
    if home is None or (home.state, home.at) != ("leaving", arriving.at):
        return None
    values = unit.tx.get_many(list(keys.values()), snapshot=True)
    return {stamp for stamp, value in zip(keys, values, strict=True) if value is None}
