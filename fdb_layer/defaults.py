"""Changing a database's defaults. Its owner sees their new version, and applies them."""

from collections.abc import Iterable, Sequence

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.arrivals import Arrival
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.meta import read_topology
from fairlane.schemas.defaults import Default
from fairlane.schemas.events import Defaults
from fairlane.schemas.messages import Defaulted, pack
from fairlane.schemas.routes import Assignment, address_of
from fairlane.schemas.stamps import Stamped


def copies_for(
    databases: Iterable[str], events: Sequence[Stamped]
) -> list[tuple[Assignment, Stamped]]:
    """The forwards that give these databases events which are for all of them."""
    return [(address_of(name), each) for name in databases for each in events]


def to_pass_on(unit: UnitOfWork, events: Sequence[Stamped]) -> list[tuple[Assignment, Stamped]]:
    """The first database to read a `defaults` or `erase` event passes it to all the others."""
    name = unit.database.name
    first = [each for each in events if each.via != address_of(name)]
    if not first:
        return []
    # The stored list has the databases that were added after this process started.
    topology = read_topology(unit.tx)
    others = {*unit.database.config.databases, *(topology.databases if topology else ())}
    return copies_for(sorted(others - {name}), first)


def defaults_in(events: Iterable[Stamped]) -> list[Default]:
    return [
        Default.by(each.event, each.stamp) for each in events if isinstance(each.event, Defaults)
    ]


def store_defaults(unit: UnitOfWork, defaults: Sequence[Default]) -> None:
    """Merge them in: for each setting, the later stamp wins."""
    changed = unit.defaults.changed_by(defaults)
    for default in changed:
        unit.tx.set(layout.default_key(default.tier, default.function), pack(default))
        unit.outbox.add(Defaulted(default))
    if changed:
        unit.tx.set(layout.DEFAULTS_VERSION, unit.database.rng.randbytes(8))
        unit.defaults = unit.defaults.including(changed)
        unit.arrivals.append(Arrival())  # which wakes the owner
