"""A pool: the executors that ask for the same work, and the tree that shares out their time."""

from dataclasses import dataclass, field
from typing import NamedTuple

from fairlane.dequeue.fairness.shares import QUANTUM_MS, Node
from fairlane.fdb_layer import layout
from fairlane.schemas.records import FunctionName

# Visiting a function costs as much as leasing ten items, so a request goes to few of them.
_LEAST_PICKS = 3
_MAX_FUNCTIONS = 100
_ROUNDING_MS = 0.01

# The part of some leases that was chosen by age: among keys, functions, environments and accounts.
ByAge = tuple[float, ...]


class PoolFilter(NamedTuple):
    functions: frozenset[str] | None
    envs: frozenset[str] | None
    shards: frozenset[str] | None

    def admits(self, name: FunctionName, shard: str) -> bool:
        _, env, function = name
        return (
            (self.functions is None or function in self.functions)
            and (self.envs is None or env in self.envs)
            and (self.shards is None or shard in self.shards)
        )


@dataclass
class Pick:
    """Leases that have been prepaid at a function, and are about to be claimed."""

    leaf: Node
    estimate_ms: float
    items: int = 0
    oldest: int = 0  # how many are to go to its oldest keys
    aged: list[float] = field(default_factory=lambda: [0, 0, 0])  # the same for the levels above

    def by_age(self, among_keys: float) -> ByAge:
        return (among_keys, *[count / self.items for count in self.aged])


def place_of(database: str, function: bytes) -> bytes:
    """During a move a function is in two databases."""
    return function + database.encode()


def database_of(place: bytes) -> str:
    return place[layout.FUNCTION_BYTES :].decode()


class Pool:
    def __init__(self, wanted: PoolFilter, sequential_share: float, service: bytes) -> None:
        self.filter = wanted
        self.root = Node(service, None, branches=True)
        self.seen_ms = 0
        self._share = sequential_share

    def leaf(self, place: bytes) -> Node:
        account = self.root.child(place[: layout.ACCOUNT_BYTES], branches=True)
        return account.child(place[: layout.ENVIRONMENT_BYTES], branches=True).child(place)

    def find(self, node: bytes) -> Node | None:
        """An account, an environment or a function's place, if the tree has it."""
        found = self.root.children.get(node[: layout.ACCOUNT_BYTES])
        if found and len(node) > layout.ACCOUNT_BYTES:
            found = found.children.get(node[: layout.ENVIRONMENT_BYTES])
        if found and len(node) > layout.ENVIRONMENT_BYTES:
            found = found.children.get(node)
        return found

    def pick(self, count: int, now_ms: int) -> list[Pick]:
        picks: dict[bytes, Pick] = {}
        most = -(-count // _LEAST_PICKS)
        while count and self.root.line and len(picks) < _MAX_FUNCTIONS:
            leaf, above = self._descend()
            items = min(count, _size(leaf, most))
            pick = picks.setdefault(leaf.id, Pick(leaf, max(1.0, leaf.estimate_ms)))
            owed_ms = leaf.sequential_ms + self._share * items * pick.estimate_ms
            oldest = max(0, min(items, int((owed_ms + _ROUNDING_MS) / pick.estimate_ms)))
            pick.items += items
            pick.oldest += oldest
            for level, part in enumerate(above):
                pick.aged[level] += part * items
            leaf.ready -= items
            self.charge(leaf, 0, pick.estimate_ms * items, items, (oldest / items, *above), now_ms)
            count -= items
        return list(picks.values())

    def charge(
        self,
        leaf: Node,
        used_ms: float,
        prepaid_ms: float,
        running: int,
        by_age: ByAge,
        now_ms: int,
    ) -> None:
        for node, part in zip((*leaf.path(), self.root), by_age, strict=True):
            node.sequential_ms += (self._share - part) * (used_ms + prepaid_ms)
        leaf.charge(used_ms, prepaid_ms, running, now_ms)

    def _descend(self) -> tuple[Node, list[float]]:
        node = self.root
        parts: list[float] = []
        while node.line:
            # With one child there is no choice, and the sequential scan neither spends nor saves.
            alone = len(node.line) == 1
            by_age = not alone and (node.sequential_ms > _ROUNDING_MS or self._share == 1)
            parts.append(self._share if alone else by_age)
            node = node.next_child(by_age)
        return node, parts[::-1]


def _size(leaf: Node, most: int) -> int:
    return max(1, min(most, leaf.ready, int(QUANTUM_MS / max(1.0, leaf.estimate_ms))))
