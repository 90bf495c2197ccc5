"""`max_queued`: the list of full accounts, from which producers learn whom to refuse."""

from fairlane.dequeue.scheduler.limits import UNLIMITED
from fairlane.dequeue.scheduler.scopes import Account
from fairlane.dequeue.scheduler.state import State
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.timers import RESUME
from fairlane.schemas.messages import pack

RESUME_MS = 1_000
_PAGE_ROWS = 2_000


def list_full_accounts(state: State) -> None:
    """As a round ends, for the accounts whose backlog or limit it has changed."""
    for account in state.recounted:
        limit = account.settings.max_queued
        if limit and account.queued >= limit and not account.away:
            if state.full.get(account.id) != limit:
                state.full[account.id] = limit
                state.tx.set(layout.FULL + account.id, pack((account.known_home.account, limit)))
        elif state.full.pop(account.id, None):
            state.tx.clear(layout.FULL + account.id)
            state.timers.set(RESUME, resume_ms(state.now_ms), account.id)
    state.recounted = {}


def resume_ms(now_ms: int) -> int:
    """When held schedules learn of room. An account at its limit may gain some in each round."""
    return now_ms + -now_ms % RESUME_MS


def resume_when_not_full(state: State, account: Account) -> None:
    """Even if that is later in this round."""
    state.full.setdefault(account.id, UNLIMITED)
    state.recounted[account] = None


def start_review(state: State) -> None:
    """If a tier's limit has changed, the accounts that are not in memory must be looked at."""
    if (state.tx.get(layout.REVIEWED) or pack({})) != pack(_limits(state)):
        state.tx.set(layout.REVIEWED, b"?")
        state.full_review = layout.ACCOUNTS


def review_accounts(state: State) -> None:
    if state.full_review is None:
        return
    rows = state.tx.scan(layout.under(layout.ACCOUNTS, _PAGE_ROWS, state.full_review))
    least = min(_limits(state).values(), default=UNLIMITED)
    nodes = [
        key[1:-1]
        for key, value in rows
        if key.endswith(layout.BACKLOG)
        and (key[1:-1] in state.full or layout.read_counters(value, 1)[0] >= least)
    ]
    state.load_accounts(nodes)
    state.recounted |= dict.fromkeys(map(state.account, nodes))
    state.full_review = layout.after(rows[-1][0]) if len(rows) == _PAGE_ROWS else None
    if state.full_review is None:
        state.tx.set(layout.REVIEWED, pack(_limits(state)))


def _limits(state: State) -> dict[str, int]:
    tiers = sorted(state.defaults.tiers.items())
    return {tier: own.max_queued for tier, own in tiers if own.max_queued}
