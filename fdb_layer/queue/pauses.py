"""Timed pauses. Until its timer ends it, one acts in every way as a plain pause does."""

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.queue.function import Function
from fairlane.fdb_layer.queue.scope import Scope
from fairlane.fdb_layer.timers import Timer
from fairlane.schemas.leases import PauseLevel
from fairlane.schemas.messages import Ended, Rules
from fairlane.schemas.settings import Configured


def pause_for_handler(
    unit: UnitOfWork, function: Function, key: str | None, level: PauseLevel, until_ms: int
) -> None:
    """Pause a snoozed item's key, function or account, unless a handler has done so for longer."""
    name = function.info.name
    scope: Scope
    if level == "account":
        scope, label = function.account, name.account
    elif level == "function":
        scope, label = function, name.function
    elif key is not None:
        scope, label = unit.key_queue(layout.key_queue_id(function.id, key)), key
    else:
        return
    scope.guard()
    if change := (scope.configured or Configured(label, {})).snooze(unit.now_ms, until_ms):
        rules = Rules(scope.id, change)
        unit.adopt(rules)
        # No event stands for it, so a replay has to learn of it from the outcomes.
        unit.outbox.add(Ended(name, function.account.known_home.since, [], [rules]))


def end_pauses(unit: UnitOfWork, timers: list[Timer]) -> None:
    nodes = dict.fromkeys(timer.subject for timer in timers)
    narrow = [node for node in nodes if len(node) >= layout.FUNCTION_BYTES]
    unit.load_functions({node[: layout.FUNCTION_BYTES]: 0 for node in narrow})
    for node in narrow:
        if not unit.functions[node[: layout.FUNCTION_BYTES]].exists:
            del nodes[node]  # it was resumed early, and has been swept away since
    unit.load_key_queues({node: 0 for node in nodes if len(node) == layout.KEY_QUEUE_BYTES})
    for node in nodes:
        scope = unit.scope(node)
        scope.guard()
        if scope.configured and (change := scope.configured.end_pauses(unit.now_ms)):
            unit.adopt(Rules(node, change))
