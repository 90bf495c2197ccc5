"""Each shard's totals, so that a metrics scrape need not read every account.

A shard's row is the sum over the accounts that this database places there. Items in shared rows
are left out, so that the inbox pays nothing: whoever reads the totals counts those as well.
"""

from collections import Counter
from collections.abc import Collection
from itertools import groupby
from typing import NamedTuple

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Row, Transaction
from fairlane.fdb_layer.inbox.rows import SharedGrants, tag_prefix
from fairlane.fdb_layer.queue.account import Account
from fairlane.schemas.homes import Home

_MOST_SHARDS = 100_000
_PAGE_ROWS = 2_000
_WIDTH = 40
_ONE_ACCOUNT = layout.counters(0, 0, 0, 1)
_ONE_RUNNING = layout.counters(0, 0, 1)
# A fifth counter rises with each write, so that the audit can tell that nothing has happened.
_ONE_WRITE = layout.counters(0, 0, 0, 0, 1)


class ShardTotals(NamedTuple):
    queued: int = 0
    dead: int = 0
    running: int = 0
    accounts: int = 0

    @classmethod
    def of(cls, packed: int) -> "ShardTotals":
        """One may be below zero early in a move, and has then borrowed from the next."""
        half = 1 << 63
        raised = packed + layout.counters(half, half, half, half)
        return cls(*((raised >> 64 * place) % (1 << 64) - half for place in range(4)))


def read_all(tx: Transaction) -> dict[str, int]:
    """By shard, packed."""
    rows = tx.scan(layout.under(layout.SHARD_TOTALS, _MOST_SHARDS), snapshot=True)
    return {key[len(layout.SHARD_TOTALS) :].decode(): _packed(value) for key, value in rows}


def add(tx: Transaction, deltas: Counter[str]) -> None:
    for shard, delta in deltas.items():
        tx.add(layout.SHARD_TOTALS + shard.encode(), delta + _ONE_WRITE, _WIDTH)


def record_changes(tx: Transaction, accounts: Collection[Account], shared: SharedGrants) -> None:
    """Add what a transaction has done to these accounts. Their rows were read at its start."""
    changed = [each for each in accounts if each.count_changes or each.home != each.stored_home]
    moving = [each for each in changed if each.stored_home and each.stored_home.unsettled]
    spans = [layout.under(layout.CARRIED + each.id, 1) for each in moving]
    carried = dict(zip(moving, tx.scan_many(spans, snapshot=True), strict=True)) if moving else {}
    deltas: Counter[str] = Counter()
    for account in changed:
        rows = carried.get(account, [])
        if account.home != account.stored_home:
            _follow_home(account, rows, shared, deltas)
        elif rows:
            tx.add(rows[0][0], account.count_changes, _WIDTH)
        if account.count_changes and (shard := _shard_of(account.home)):
            deltas[shard] += account.count_changes
    add(tx, deltas)


def _follow_home(
    account: Account, carried: list[Row], shared: SharedGrants, deltas: Counter[str]
) -> None:
    """Carry the account's counts over to its new shard.

    Reading them with a conflict would keep a busy account from ever moving. So what others commit
    during this transaction stays with the old shard at first. A row notes what the new shard has
    been given, and the account's next change of home brings over the rest.
    """
    tx, home = account.tx, account.known_home
    for each, sign in ((account.stored_home, -1), (home, 1)):
        if each and not each.departed:
            deltas[each.at.shard] += sign * _ONE_ACCOUNT
    old, new = _shard_of(account.stored_home), _shard_of(home)
    if account.stored_home is None or (old == new and not carried):
        return
    after = _stored_counts(account, shared.count_under(account.id)) + account.backlog_change
    before = after - account.count_changes
    for key, given in carried:
        tx.clear(key)
        missed = before - _packed(given)
        deltas[key[len(layout.CARRIED + account.id) :].decode()] -= missed
        if old:
            deltas[old] += missed
    if old == new:
        return
    if old:
        deltas[old] -= before
    if new:
        deltas[new] += before
    if old and home.unsettled:
        value = after.to_bytes(_WIDTH, "little", signed=True)
        tx.set(layout.CARRIED + account.id + old.encode(), value)
    else:  # it has no work under way here
        tx.conflict(account.prefix + layout.LOAD, layout.after(account.prefix + layout.BACKLOG))


def count_page(tx: Transaction, begin: bytes) -> tuple[Counter[str], int, bytes | None]:
    """What some accounts should add to the totals, the rows read, and where the next page is."""
    rows = tx.scan(layout.under(layout.ACCOUNTS, _PAGE_ROWS, begin), snapshot=True)
    scopes = [(prefix, list(own)) for prefix, own in groupby(rows, lambda row: row[0][:-1])]
    following = scopes.pop()[0] if len(rows) == _PAGE_ROWS else None  # it may have been cut short
    shared = SharedGrants(tx).counts_by_account()
    sums: Counter[str] = Counter()
    for prefix, own in scopes:
        account = Account(tx, 0, prefix[len(layout.ACCOUNTS) :], own)
        if shard := _shard_of(account.home):
            sums[shard] += _stored_counts(account, shared[tag_prefix(account.id)])
            sums[shard] += _ONE_ACCOUNT * (not account.known_home.departed)
    return sums, len(rows), following


def _shard_of(home: Home | None) -> str | None:
    return home.at.shard if home and not home.vacated else None


def _stored_counts(account: Account, shared_leases: int) -> int:
    backlog = _packed(account.fields.get(layout.BACKLOG, b""))
    return backlog + (account.running - shared_leases) * _ONE_RUNNING


def _packed(value: bytes) -> int:
    return int.from_bytes(value, "little", signed=True)
