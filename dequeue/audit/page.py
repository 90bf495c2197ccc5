"""One page of an audit: a consistent read, and the faults that it proves."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.engines.seam import Row
from fairlane.fdb_layer.layout import function_of
from fairlane.fdb_layer.queues import Info, decode_info


class Fault(NamedTuple):
    code: str
    node: bytes  # an account or a function
    row: bytes  # the row whose check found it
    mendable: bool


class Page:
    """A check reports a fault, and mends it if `mend` says so. Only faulty rows are checked again
    in a transaction that writes, so its reads may take conflicts without starving."""

    def __init__(self, unit: UnitOfWork, mending: bool = False) -> None:
        self.unit = unit
        self.tx = unit.tx
        self.faults: list[Fault] = []
        self.unjudged: list[bytes] = []
        self.to_recount: list[bytes] = []
        self.unfiled: dict[bytes, bytes] = {}  # the stamps of items in no queue, by identity
        self.items = 0
        self.infos: dict[bytes, Info | None] = {}  # of the functions that have been loaded
        self._mending = mending

    def report(self, code: str, node: bytes, row: bytes) -> None:
        """A fault in what cannot be derived."""
        self.faults.append(Fault(code, node[: layout.FUNCTION_BYTES], row, False))

    def mend(self, code: str, node: bytes, row: bytes) -> bool:
        self.faults.append(Fault(code, node[: layout.FUNCTION_BYTES], row, True))
        return self._mending

    def load(self, functions: Iterable[bytes]) -> None:
        """With their accounts."""
        nodes = [node for node in dict.fromkeys(functions) if node not in self.infos]
        self.unit.load_accounts(node[: layout.ACCOUNT_BYTES] for node in nodes)
        for node, value in self.field(nodes, layout.INFO).items():
            self.infos[node] = decode_info(value) if value else None

    def field(self, nodes: Iterable[bytes], field: bytes) -> dict[bytes, bytes | None]:
        """One field of each of these scopes."""
        keys = {node: layout.scope_prefix(node) + field for node in nodes}
        return dict(zip(keys, self.tx.get_many(list(keys.values())), strict=True))

    def info(self, node: bytes) -> Info:
        """Of the function of a row that `owned` has passed."""
        info = self.infos[node[: layout.FUNCTION_BYTES]]
        assert info is not None
        return info

    def owned(self, rows: Sequence[Row], *, arriving: bool = False) -> list[Row]:
        """Report the rows that have no function here, and return the others.

        With `arriving`, a row may be there before the owner has created its function.
        """
        self.load(function_of(key) for key, _ in rows)
        found = []
        for key, value in rows:
            node = function_of(key)
            home = self.unit.account(node[: layout.ACCOUNT_BYTES]).home
            if home and (home.state == "fenced" or (home.state == "gone" and home.source)):
                continue  # a replay has taken the account, and these rows are about to go
            if home is None or home.state == "gone" or not (arriving or self.infos[node]):
                self.report("ownerless", node, key)
            else:
                found.append((key, value))
        return found

    def staying(self, rows: Sequence[Row]) -> list[Row]:
        """Those of `owned` that no move is taking away."""
        return [row for row in self.owned(rows) if not self.departed(row[0][1:])]

    def departed(self, node: bytes) -> bool:
        """Whether a move is taking the rows away. It clears a function's indexes last."""
        home = self.unit.account(node[: layout.ACCOUNT_BYTES]).home
        return home is not None and home.state in ("leaving", "fenced")


Check = Callable[[Page, list[Row]], None]


def begin_repair(unit: UnitOfWork, mark: bytes) -> None:
    """The owner may have the faulty rows in memory. This fences it, so it loads them again."""
    unit.tx.conflict(layout.REPAIR)
    unit.tx.set(layout.REPAIR, mark)
    unit.tx.clear(layout.OWNER)  # unread, since each round changes it
    unit.tx.add(layout.OWNER_SIGNAL, 1)
