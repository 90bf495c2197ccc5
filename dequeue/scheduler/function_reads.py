"""Reading the rows of functions that are not in memory, with no read for most that have none.

A small account's functions come and go with its items. So the first read for an account takes the
rows of them all, and leaves a Bloom filter of those that have any in `Account.stored_functions`.
That stays true, since only the owner gives a function rows, and it loads the function first.
"""

from collections.abc import Mapping

from fairlane.dequeue.scheduler.scopes import Account
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Row, Transaction
from fairlane.fdb_layer.settings import SCOPE_ROWS, scope_span

_ACCOUNT_ROWS = 2 * SCOPE_ROWS
_ANY = -1


class FunctionReads:
    """Read `spans`, load the functions' accounts, and then call `finish`."""

    def __init__(self, accounts: Mapping[bytes, Account], functions: list[bytes]) -> None:
        self._accounts = accounts
        self._functions = functions
        self._singles: list[bytes] = []
        self._surveys: dict[bytes, list[bytes]] = {}  # by account, the functions that are wanted
        for node in functions:
            account = accounts.get(own := node[: layout.ACCOUNT_BYTES])
            if account and account.stored_functions is None and account.filed:
                account.stored_functions = _ANY  # their rows include its backlog
            if account is None or account.stored_functions is None:
                self._surveys.setdefault(own, []).append(node)
            elif account.stored_functions & _bit(node):
                self._singles.append(node)
        self.spans = [layout.under(layout.FUNCTIONS + x, _ACCOUNT_ROWS) for x in self._surveys]
        self.spans += map(scope_span, self._singles)

    def finish(self, tx: Transaction, pages: list[list[Row]]) -> dict[bytes, list[Row]]:
        """By function, its first rows as `scope_span` has them, unless it has none."""
        found = dict(zip(self._singles, pages[len(self._surveys) :], strict=True))
        again = []
        for (account, wanted), rows in zip(self._surveys.items(), pages, strict=False):
            bits = 0
            if len(rows) == _ACCOUNT_ROWS:
                bits, rows = _ANY, []
                again += wanted
            for row in rows:
                node = row[0][1 : 1 + layout.FUNCTION_BYTES]
                bits |= _bit(node)
                if len(own := found.setdefault(node, [])) < SCOPE_ROWS:
                    own.append(row)
            self._accounts[account].stored_functions = bits
        if again:
            found |= zip(again, tx.scan_many(list(map(scope_span, again))), strict=True)
        for node in self._functions:
            each = self._accounts[node[: layout.ACCOUNT_BYTES]]
            each.stored_functions = (each.stored_functions or 0) | _bit(node)
        return found


def _bit(function: bytes) -> int:
    return 1 << function[-1] % 60
