"""A pool: the executors that ask for the same work, and the tree that shares out their time."""

from collections.abc import Container, Iterator
from itertools import repeat
from typing import NamedTuple

from msgspec import Struct

from fairlane.dequeue.scheduler.shares.tree import (
    ACCOUNT,
    CHILD_ID,
    ENVIRONMENT,
    FUNCTION,
    LOT,
    QUANTUM_MS,
    ROOT,
    Node,
    new_root,
)
from fairlane.fdb_layer import layout
from fairlane.schemas.records import FunctionName

# A request goes to at least this many functions, if as many have work.
_LEAST_PICKS = 3
_ROUNDING_MS = 0.01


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


class Pick(Struct, gc=False, eq=False):
    """Leases that have been prepaid at a function, and are about to be granted."""

    leaf: Node
    estimate_ms: float
    items: int
    oldest: int  # how many are to go to its oldest keys
    by_age: tuple[float, float, float]  # as `ByAge`, above the function


def place_of(database: str, function: bytes) -> bytes:
    """During a move a function is in two databases."""
    return function + database.encode()


def database_of(place: bytes) -> str:
    return place[layout.FUNCTION_BYTES :].decode()


class Pool:
    def __init__(self, wanted: PoolFilter, sequential_share: float, service: bytes) -> None:
        self.filter = wanted
        self.root = new_root(service)
        self.sequential_share = sequential_share
        self.seen_ms = 0
        self.filled = False  # whether it has enough of the work that it admits to pick fairly

    def __del__(self) -> None:
        self.root.dismantle()

    def leaf(self, place: bytes, blocked: Container[bytes]) -> Node:
        """Find or make a function's node. `blocked` has the ids of accounts."""
        parent = self.root
        while (node := parent.children.get(place[CHILD_ID[parent.level]])) is not None:
            if node.id == place:
                return node
            if node.level == FUNCTION or not place.startswith(node.id):
                same_env = node.id.startswith(place[: layout.ENVIRONMENT_BYTES])
                node = parent.split(node, ENVIRONMENT if same_env else ACCOUNT)
            parent = node
        node = parent.add_function(place)
        if parent.level == ROOT and place[: layout.ACCOUNT_BYTES] in blocked:
            node.blocked = 1 << ACCOUNT
        return node

    def find(self, wanted: bytes) -> Node | None:
        """The node that stands for an account, an environment or a function's place."""
        node = self.root.children.get(wanted[: layout.ACCOUNT_BYTES])
        while node is not None and not node.id.startswith(wanted):
            if node.level == FUNCTION or not wanted.startswith(node.id):
                return None
            node = node.children.get(wanted[CHILD_ID[node.level]])
        return node

    def serves(self, shard: str) -> bool:
        return self.filter.shards is None or shard in self.filter.shards

    def has_work(self, busy: Container[bytes]) -> bool:
        """Of any account but these."""
        return any(_account_of(node) not in busy for node in self.root.line.values())

    def pick(
        self,
        count: int,
        now_ms: int,
        busy: Container[bytes] | None = None,
    ) -> list[Pick]:
        """Prepay up to `count` leases.

        With `busy`, each goes to a different account, and none to those.
        """
        picks: dict[bytes, Pick] = {}
        most = -(-count // _LEAST_PICKS)
        root, share = self.root, self.sequential_share
        starts: Iterator[Node] = repeat(root)
        if busy is not None:
            starts, most = (node for node in root.in_order() if _account_of(node) not in busy), 1
        for node in starts:
            if not (count and root.line):
                break
            # With one child there is no choice, and the sequential scan neither spends nor saves.
            parts = [share, share, share]
            while line := node.line:
                aged = False
                if len(line) > 1:
                    parts[node.level] = aged = node.sequential_ms > _ROUNDING_MS or share == 1
                if aged:
                    child = line[node.age_heap[0] & LOT]
                    child.forgive(node.clock)
                else:
                    child = line[node.line_heap[0] & LOT]
                    if child.used > node.clock:
                        node.clock = child.used
                node = child
            estimate_ms = node.estimate_ms if node.estimate_ms > 1.0 else 1.0
            items = node.ready
            if items > 1:
                items = max(1, min(count, most, items, int(QUANTUM_MS / estimate_ms)))
            owed = (node.sequential_ms + share * items * estimate_ms + _ROUNDING_MS) / estimate_ms
            oldest = 0 if owed < 1 else min(items, int(owed))
            by_age = (parts[0], parts[1], parts[2])
            if node.id in picks:
                _add(picks[node.id], items, oldest, by_age)
            else:
                picks[node.id] = Pick(node, estimate_ms, items, oldest, by_age)
            node.ready -= items
            node.charge(0.0, estimate_ms * items, items, (*by_age, oldest / items), share, now_ms)
            count -= items
        return list(picks.values())


def _account_of(node: Node) -> bytes:
    return node.id[: layout.ACCOUNT_BYTES]


def _add(pick: Pick, items: int, oldest: int, by_age: tuple[float, float, float]) -> None:
    total = pick.items + items
    root, account, env = (
        (old * pick.items + new * items) / total
        for old, new in zip(pick.by_age, by_age, strict=True)
    )
    pick.by_age = (root, account, env)
    pick.items = total
    pick.oldest += oldest
