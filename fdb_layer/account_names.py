"""The accounts that a database holds, in the order of their names whatever their case."""

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Span, Transaction
from fairlane.schemas.homes import Home

_SORTED_BYTES = 128  # a key has no room for all of a long name, twice


def name_key(account: str) -> bytes:
    folded, own = (each.encode()[:_SORTED_BYTES] for each in (account.casefold(), account))
    return layout.ACCOUNT_NAMES + folded + b"\0" + own + layout.account_id(account)


def follow_home(tx: Transaction, old: Home | None, home: Home) -> None:
    was_here = old is not None and not old.vacated
    if was_here and home.vacated:
        tx.clear(name_key(home.account))
    elif not (was_here or home.vacated):
        tx.set(name_key(home.account), home.account.encode())


def read_names(tx: Transaction, after: str, limit: int, reverse: bool) -> list[str]:
    begin, end = layout.ACCOUNT_NAMES, layout.end_of(layout.ACCOUNT_NAMES)
    if after:
        begin, end = (begin, name_key(after)) if reverse else (layout.after(name_key(after)), end)
    return [name.decode() for _, name in tx.scan(Span(begin, end, limit, reverse), snapshot=True)]
