"""Keeps leases from the inbox within the limits that their functions inherit from defaults.

Such a limit reaches every small account, so it must not bar the inbox. No function or key runs more
than its whole account does. So while the account stays within the limit, nothing else is read.
"""

from collections import Counter
from collections.abc import Callable, Sequence

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.inbox.rows import SharedItem
from fairlane.fdb_layer.queue.function import Function


class FunctionLimits:
    def __init__(self, unit: UnitOfWork, entries: Sequence[SharedItem]) -> None:
        self._unit = unit
        self._entries = entries
        self._capped: list[tuple[SharedItem, int]] = []
        self._throttled: list[SharedItem] = []
        for entry in entries if unit.defaults.by_scope else ():
            inherited = unit.defaults.inherited(entry.terms.shard, entry.name.function)
            if inherited.least_concurrency is not None:
                self._capped.append((entry, inherited.least_concurrency))
            if inherited.settings.throttle:
                self._throttled.append(entry)
        # Their running counts are needed, and their leases must conflict.
        self.accounts = dict.fromkeys(_account_of(entry) for entry, _ in self._capped)
        self._checked: dict[bytes, Function] = {}
        self._shared: Counter[bytes] = Counter()  # leases in shared grants, by function and by key
        self._started: Counter[bytes] = Counter()

    def load(self, running: Callable[[bytes], int]) -> None:
        """Read the functions and keys that may be at a limit. `running` is an account's count."""
        if not (self._capped or self._throttled):
            return
        unit, wanted = self._unit, Counter(map(_account_of, self._entries))
        near = [
            entry
            for entry, limit in self._capped
            if running(_account_of(entry)) + wanted[_account_of(entry)] > limit
            and unit.inbox.has(entry)
        ]
        nodes = {entry.function: 0 for entry in near + self._throttled if unit.inbox.has(entry)}
        unit.load_functions(nodes)
        self._checked = {node: unit.functions[node] for node in nodes}
        unit.load_key_queues({key: 0 for entry in near for key in _nodes_of(entry)[1:]})
        grants = unit.shared_grants
        listed = (
            each
            for node in dict.fromkeys(entry.function for entry in near)
            if running(node[: layout.ACCOUNT_BYTES]) > unit.functions[node].running
            for each in grants.listed_under(node)
        )
        self._shared.update(node for entry in grants.entries(listed) for node in _nodes_of(entry))

    def take(self, entry: SharedItem) -> bool:
        """Whether it may start. If so, it now counts as started."""
        function = self._checked.get(entry.function) if self._checked else None
        if function is None:
            return True
        nodes = _nodes_of(entry)
        scopes = [function, *filter(None, map(function.key_queues.get, nodes[1:]))]
        if self._started[function.id] >= function.room() or any(
            self._started[each.id] + self._shared[each.id] >= each.free_slots() for each in scopes
        ):
            return False
        self._started.update(nodes)
        return True

    def spend(self) -> None:
        """Charge the functions' throttles for what has been taken."""
        for node, function in self._checked.items():
            if count := self._started[node]:
                function.admit(count)


def _account_of(entry: SharedItem) -> bytes:
    return entry.identity[: layout.ACCOUNT_BYTES]


def _nodes_of(entry: SharedItem) -> list[bytes]:
    """Its function, and its key queue if it has a key."""
    function, key = entry.function, entry.item.key
    return [function] if key is None else [function, layout.key_queue_id(function, key)]
