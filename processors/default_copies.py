"""Gives a database the defaults that the others have, when it is new or has been rebuilt."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial

from fairlane.fdb_layer.database import Database
from fairlane.fdb_layer.defaults import store_defaults
from fairlane.schemas.defaults import Default
from fairlane.schemas.errors import Unavailable

_PAGE_DEFAULTS = 500
_TIMEOUT_SECONDS = 1.5


def defaults_of(database: Database) -> list[Default]:
    return list(database.view(lambda unit: unit.defaults, _TIMEOUT_SECONDS).by_scope.values())


def store_all(database: Database, defaults: Sequence[Default]) -> None:
    for start in range(0, len(defaults), _PAGE_DEFAULTS):
        database.change(partial(store_defaults, defaults=defaults[start : start + _PAGE_DEFAULTS]))


def copy_defaults(sources: Iterable[Database], into: Database) -> None:
    """From each source that answers. Any one has them all, but for changes still in the log."""
    found: list[Default] = []
    for source in sources:
        with suppress(Unavailable):
            found += defaults_of(source) if source is not into else []
    store_all(into, found)
