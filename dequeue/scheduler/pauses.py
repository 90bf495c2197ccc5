"""Timed pauses. Until its timer ends it, one acts in every way as a plain pause does."""

from fairlane.dequeue.scheduler.limits import Scope
from fairlane.dequeue.scheduler.scopes import Function
from fairlane.dequeue.scheduler.settings import adopt
from fairlane.dequeue.scheduler.state import State
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.timers import Timer
from fairlane.schemas.leases import PauseLevel
from fairlane.schemas.messages import Ended, Rules
from fairlane.schemas.settings import Configured


def pause_for_handler(
    state: State, function: Function, key: str | None, level: PauseLevel, until_ms: int
) -> None:
    """Pause a snoozed item's key, function or account, unless a handler has done so for longer."""
    name = function.info.name
    scope: Scope
    if level == "account":
        scope, label = function.account, name.account
    elif level == "function":
        scope, label = function, name.function
    elif key is not None:
        scope, label = state.scope(layout.key_queue_id(function.id, key)), key
    else:
        return
    if change := (scope.configured or Configured(label, {})).snooze(state.now_ms, until_ms):
        rules = Rules(scope.id, change)
        adopt(state, rules)
        # No event stands for it, so a replay has to learn of it from the outcomes.
        state.outbox.add(Ended(name, function.account.known_home.since, [], [rules]))


def end_pauses(state: State, timers: list[Timer]) -> None:
    nodes = dict.fromkeys(timer.subject for timer in timers)
    narrow = [node for node in nodes if len(node) >= layout.FUNCTION_BYTES]
    state.load_functions(node[: layout.FUNCTION_BYTES] for node in narrow)
    for node in narrow:
        if not state.functions[node[: layout.FUNCTION_BYTES]].exists:
            del nodes[node]  # it was resumed early, and has been swept away since
    state.load_queues(nodes)
    for node in nodes:
        scope = state.scope(node)
        if scope.configured and (change := scope.configured.end_pauses(state.now_ms)):
            adopt(state, Rules(node, change))
