"""Changes of settings and of defaults. Each holds at once, for the items that already wait too."""

from collections.abc import Sequence

from fairlane.dequeue.scheduler.filing import note_key_row
from fairlane.dequeue.scheduler.limits import Scope
from fairlane.dequeue.scheduler.max_queued import start_review
from fairlane.dequeue.scheduler.purged import start_clearing
from fairlane.dequeue.scheduler.queues import Queue
from fairlane.dequeue.scheduler.readiness import touch_all
from fairlane.dequeue.scheduler.scopes import Account, Function
from fairlane.dequeue.scheduler.state import State
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.timers import PAUSE_END, RESUME
from fairlane.schemas.defaults import DefaultsTable
from fairlane.schemas.messages import Rules, pack
from fairlane.schemas.settings import PURGED_WITHIN, Configured, Settings


def adopt_all(state: State, rules: Sequence[Rules]) -> None:
    state.load_accounts(each.id[: layout.ACCOUNT_BYTES] for each in rules)
    state.load_queues(each.id for each in rules)
    for each in rules:
        adopt(state, each)


def adopt(state: State, rules: Rules) -> None:
    """Merge settings and throttle state into any scope. A key's function must exist."""
    node, scope = rules.id, state.scope(rules.id)
    old = scope.settings
    if isinstance(scope, Queue):
        note_key_row(state, scope)
    if rules.configured:
        if (purged := rules.configured.purges()[0]) > scope.purged:
            _note_purge(state, node, purged)
        _store(state, scope, rules.configured)
    if rules.bucket and (scope.bucket is None or rules.bucket > scope.bucket):
        scope.store_bucket(state.tx, rules.bucket)
    if isinstance(scope, Function):
        follow_settings(state, scope, old)
    elif isinstance(scope, Account) and old.weight == scope.settings.weight:
        state.touched_accounts[scope] = state.recounted[scope] = None
    elif not isinstance(scope, Queue):
        account = state.account(node[: layout.ACCOUNT_BYTES])
        touch_all(state, account)
        state.recounted[account] = None
    if old.paused and (scope.inherited.settings.paused or not scope.settings.paused):
        state.timers.set(RESUME, state.now_ms, node)
    for end_ms in scope.timed_pauses().values():
        state.timers.set(PAUSE_END, end_ms, node)
    unset = not ((configured := scope.configured) and configured.values())
    if len(node) > layout.ACCOUNT_BYTES and (unset or rules.bucket):
        state.sweep_index.add(layout.scope_prefix(node), state.now_ms)


def follow_settings(state: State, function: Function, old: Settings | None = None) -> None:
    """Pass a change of what holds for a function on to its keys."""
    state.touched_functions[function], new = None, function.settings
    if old and (old.key_concurrency, old.key_throttle, old.ordered) == (
        new.key_concurrency,
        new.key_throttle,
        new.ordered,
    ):
        return
    if function in state.reviews:
        state.reviews[function] = b""
    for queue in function.queues.values():
        queue.resolve()
        state.touched_queues[queue] = None


def follow_defaults(state: State, account: Account) -> None:
    """After a change of the account's tier."""
    account.inherit(state.defaults)
    for function in account.functions.values():
        _inherit(state, function)
    touch_all(state, account)
    state.recounted[account] = None


def use_defaults(state: State, defaults: DefaultsTable) -> None:
    """Only what the change bears on is offered again, since every account waits for this."""
    old, state.defaults, state.totals = state.defaults, defaults, {}
    scopes = {*old.by_scope, *defaults.by_scope}
    changed = {x[1] for x in scopes if old.by_scope.get(x) != defaults.by_scope.get(x)}
    for account in state.accounts.values() if None in changed else ():  # a tier's, for accounts
        weight = account.settings.weight
        account.inherit(defaults)
        state.touched_accounts[account] = state.recounted[account] = None
        if weight != account.settings.weight:
            touch_all(state, account)
    for account in state.accounts.values() if changed - {None} else ():
        for function in account.functions.values():
            if function.exists and function.info.name.function in changed:
                _inherit(state, function)
        for node, unloaded in account.unloaded.items():
            if unloaded.name.function in changed:
                state.unoffered.append((account, node))
    start_review(state)


def _inherit(state: State, function: Function) -> None:
    old = function.settings
    function.inherit(state.defaults)
    follow_settings(state, function, old)


def _store(state: State, scope: Scope, configured: Configured) -> None:
    ours = scope.configured
    value = pack(ours.merge(configured) if ours else configured)
    state.tx.set(layout.scope_prefix(scope.id) + layout.SETTINGS, value)
    scope.configure(value)
    scope.resolve()


def _note_purge(state: State, node: bytes, stamp: bytes) -> None:
    account = state.account(node[: layout.ACCOUNT_BYTES])
    _store(state, account, Configured(account.known_home.account, {PURGED_WITHIN: (stamp, None)}))
    if not account.away:
        start_clearing(state, node)
