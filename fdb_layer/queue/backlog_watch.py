"""Keeps the list of accounts whose queues are near their `max_queued`.

An account's counter leaves out its items in the inbox. So an account that is full is either on this
list, or has many items in the inbox, and `views/full_accounts.py` need count no other.
"""

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.fdb_layer.queue.account import Account
from fairlane.schemas.defaults import DefaultsTable

_MANY_IN_INBOX = 16
_PAGE_ROWS = 5_000


def many_in_inbox(defaults: DefaultsTable) -> int:
    """With fewer items than this in the inbox, an account that is not listed is not full."""
    limits = (settings.max_queued for settings in defaults.tiers.values())
    return min([_MANY_IN_INBOX, *(_half(limit) for limit in limits if limit)])


def note_use(tx: Transaction) -> None:
    tx.set(layout.MAX_QUEUED_USED, b"")


def follow(account: Account, revised: bool) -> None:
    """List or unlist an account, as a transaction ends. `revised`: its limit may have changed."""
    limit = account.settings.max_queued
    if limit is None and account.stored_max_queued is None:
        return
    key = layout.NEAR_FULL + account.id
    before, after = account.stored_queued, account.queued
    if revised:
        note_use(account.tx)
    if _is_near(account, after):
        # With each rise, since transactions that overlap do not see each other's counts.
        if revised or after > before:
            account.tx.set(key, b"")
    elif revised or _is_near(account, before) or before > after == 0:
        account.tx.clear(key)


def review_page(tx: Transaction, defaults: DefaultsTable, begin: bytes) -> bytes | None:
    """Follow a change of a tier's limit for some accounts. Return where the next page begins."""
    rows = tx.scan(layout.under(layout.ACCOUNTS, _PAGE_ROWS, begin), snapshot=True)
    # The last account may have been cut short, and is read again.
    following = rows[-1][0][:-1] if len(rows) == _PAGE_ROWS else None
    start = 0
    for end, (key, value) in enumerate(rows, 1):
        prefix = key[:-1]
        start = start if rows[start][0].startswith(prefix) else end - 1
        if key[-1:] == layout.BACKLOG and layout.read_counters(value, 1)[0]:
            account = Account(tx, 0, prefix[len(layout.ACCOUNTS) :], rows[start:end], defaults)
            if _is_near(account, account.queued):
                tx.set(layout.NEAR_FULL + account.id, b"")
            else:
                tx.clear(layout.NEAR_FULL + account.id)
    return following


def _is_near(account: Account, queued: int) -> bool:
    limit = account.settings.max_queued
    if limit is None or account.home is None or account.home.vacated:
        return False
    if limit >= 2 * _MANY_IN_INBOX:
        return queued > limit - _MANY_IN_INBOX
    # `many_in_inbox` allows for a tier's small limit, but not for an account's own.
    own = account.configured
    return queued >= _half(limit) or (own is not None and "max_queued" in own.values())


def _half(limit: int) -> int:
    return -(-limit // 2)
