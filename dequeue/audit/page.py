"""One page of an audit: a consistent read, and the faults that it proves."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.engines.seam import Row
from fairlane.fdb_layer.layout import function_of
from fairlane.fdb_layer.queue.function import Function
from fairlane.fdb_layer.queue.grants import Leased, grants_under

_MAX_GRANTS = 5_000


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
        self.items = 0
        self._mending = mending
        self._leases: dict[bytes, list[Leased] | None] = {}

    def report(self, code: str, node: bytes, row: bytes) -> None:
        """A fault in what cannot be derived."""
        self.faults.append(Fault(code, node[: layout.FUNCTION_BYTES], row, False))

    def mend(self, code: str, node: bytes, row: bytes) -> bool:
        self.faults.append(Fault(code, node[: layout.FUNCTION_BYTES], row, True))
        return self._mending

    def owned(self, rows: Sequence[Row]) -> list[tuple[Function, bytes, bytes]]:
        """Give rows their functions, and report those that have none here."""
        self.unit.load_functions({function_of(key): 0 for key, _ in rows})
        found = []
        for key, value in rows:
            function = self.unit.functions[function_of(key)]
            home = function.account.home
            if home and (home.state == "fenced" or (home.state == "gone" and home.source)):
                continue  # a replay has taken the account, and these rows are about to go
            if home is None or home.state == "gone" or not function.exists:
                self.report("ownerless", function.id, key)
            else:
                found.append((function, key, value))
        return found

    def departed(self, node: bytes) -> bool:
        """Whether a move is taking the rows away. It clears a function's indexes last."""
        home = self.unit.account(node[: layout.ACCOUNT_BYTES]).home
        return home is not None and home.state in ("leaving", "fenced")

    def load_leases(self, functions: Iterable[bytes]) -> None:
        """Learn in one round trip which functions have no lease."""
        nodes = list(dict.fromkeys(functions))
        spans = [layout.under(layout.GRANTS + node, 1) for node in nodes]
        firsts = self.tx.scan_many(spans, snapshot=True)
        self._leases |= {
            node: []
            for node, rows in zip(nodes, firsts, strict=True)
            if not rows and not self.unit.shared_grants.count_under(node)
        }

    def leases(self, function: bytes) -> list[Leased] | None:
        """None if the function has more than one transaction should read."""
        if function not in self._leases:
            grants = list(islice(grants_under(self.unit, function), _MAX_GRANTS + 1))
            self._leases[function] = [each for _, grant in grants for each in grant.leases.values()]
            if len(grants) > _MAX_GRANTS:
                self._leases[function] = None
                self.unjudged.append(function)
        return self._leases[function]


Check = Callable[[Page, list[Row]], None]
