"""Empties an owner's memory, as a long idle time or a crowd of other work would."""

from functools import partial

from fairlane.dequeue.scheduler.evicting import evict_account, evict_function, evict_queue


def evict(rig):
    """File all that waits, and let go of each key, function and account that can go."""
    rig.file_pending()
    for owner in rig.service.owners.values():
        if owner.state:
            owner.run(_evict_functions)
            owner.run(partial(_evict_accounts, rig.service.shares))


def _evict_functions(state):
    for function in [each for each in state.functions.values() if not each.account.away]:
        for queue in list(function.queues.values()):
            evict_queue(state, queue)
        evict_function(state, function)


def _evict_accounts(shares, state):
    for account in list(state.accounts.values()):
        evict_account(state, shares, account)
