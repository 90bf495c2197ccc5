"""Which functions have an item that would start if an executor asked for it."""

from collections.abc import Sequence

from fairlane.dequeue.scheduler.scopes import Function
from fairlane.dequeue.views.look import Look, look_at
from fairlane.fdb_layer.database import UnitOfWork


def startable_names(unit: UnitOfWork, nodes: Sequence[bytes]) -> set[str]:
    look = look_at(unit)
    look.load_functions(nodes)
    names: set[str] = set()
    for function in map(look.function, nodes):
        name = function.info.name.function if function.exists else None
        if name is not None and name not in names and _can_start(look, function):
            names.add(name)
    return names


def _can_start(look: Look, function: Function) -> bool:
    look.count_leases(function)
    scopes = function.account, function.environment, function, look.total(function)
    has_room = all(scope.room(look.now_ms) for scope in scopes if scope)
    return has_room and look.due_priority(function) is not None
