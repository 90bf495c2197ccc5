"""The accounts that have reached their `max_queued`."""

from functools import partial

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import Database, UnitOfWork
from fairlane.fdb_layer.engines.seam import DEFAULT_TIMEOUT_SECONDS
from fairlane.fdb_layer.inbox.rows import ALL_ROWS, tag_prefix
from fairlane.fdb_layer.queue.backlog_watch import many_in_inbox

_PAGE_ACCOUNTS = 1_000


def full_accounts(database: Database, timeout: float = DEFAULT_TIMEOUT_SECONDS) -> dict[str, int]:
    """Each one's limit, by its name. One read, in a database that has never had such a limit."""
    in_inbox = database.view(_candidates, timeout)
    prefixes = list(in_inbox)
    found: dict[str, int] = {}
    for start in range(0, len(prefixes), _PAGE_ACCOUNTS):
        page = {each: in_inbox[each] for each in prefixes[start : start + _PAGE_ACCOUNTS]}
        found |= database.view(partial(_full, in_inbox=page), timeout)
    return found


def _candidates(unit: UnitOfWork) -> dict[bytes, int]:
    """How many items each has in the inbox, by its id or the start of that."""
    if unit.tx.get(layout.MAX_QUEUED_USED) is None:
        return {}
    counts, many = unit.inbox.counts_by_account(), many_in_inbox(unit.defaults)
    near = [key[1:] for key, _ in unit.tx.scan(layout.under(layout.NEAR_FULL, ALL_ROWS))]
    listed = {node: counts.pop(tag_prefix(node), 0) for node in near}
    return listed | {prefix: count for prefix, count in counts.items() if count >= many}


def _full(unit: UnitOfWork, in_inbox: dict[bytes, int]) -> dict[str, int]:
    nodes = {node: count for node, count in in_inbox.items() if len(node) == layout.ACCOUNT_BYTES}
    short = [prefix for prefix in in_inbox if prefix not in nodes]
    firsts = unit.tx.scan_many([layout.under(layout.ACCOUNTS + prefix, 1) for prefix in short])
    for prefix, rows in zip(short, firsts, strict=True):
        nodes |= {key[1 : 1 + layout.ACCOUNT_BYTES]: in_inbox[prefix] for key, _ in rows}
    unit.load_accounts(nodes)
    return {
        home.account: limit
        for account in map(unit.account, nodes)
        if (limit := account.settings.max_queued) and (home := account.home) and not home.vacated
        if account.queued + nodes[account.id] >= limit
    }
