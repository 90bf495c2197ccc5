"""Copying several LMDB folders as they all stood at one moment."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import lmdb

from fairlane.fdb_layer.engines.lmdb_environment import Environment
from fairlane.fdb_layer.engines.seam import DEFAULT_TIMEOUT_SECONDS
from fairlane.fdb_layer.engines.writer_lock import Busy
from fairlane.schemas.errors import Unavailable

DATA_FILE = "data.mdb"


def copy_together(targets: Mapping[Path, Path]) -> None:
    """Copy each folder into its empty target. Writers wait only until every read has begun."""
    deadline = time.monotonic() + DEFAULT_TIMEOUT_SECONDS
    try:
        with ExitStack() as stack:
            stores = []
            for path in sorted(targets):  # so that two callers cannot wait for each other
                stores.append((store := Environment.acquire(path), targets[path]))
                stack.callback(_release, store)
            with ExitStack() as locks:
                for store, _ in stores:
                    locks.enter_context(store.no_writers(deadline))
                reads = [_begin(stack, store, deadline) for store, _ in stores]
            for (store, target), txn in zip(stores, reads, strict=True):
                store.copy(txn, target)
    except Busy as busy:
        raise Unavailable(f"a store stayed locked by {str(busy) or 'another writer'}") from None
    except lmdb.Error as error:
        raise Unavailable(f"cannot copy a store: {error}") from None


def _begin(stack: ExitStack, store: Environment, deadline: float) -> "lmdb.Transaction[bytes]":
    while True:
        try:
            return stack.enter_context(store.begin(False, deadline))
        except lmdb.MapResizedError:
            store.grow(deadline)


def _release(store: Environment) -> None:
    store.release(time.monotonic() + DEFAULT_TIMEOUT_SECONDS)


def has_key_outside(path: Path, prefixes: tuple[bytes, ...]) -> bool:
    """For a folder that this process does not have open."""
    if not (path / DATA_FILE).exists():
        return False
    try:
        with lmdb.open(str(path), readonly=True, lock=False) as env, env.begin() as txn:
            return any(not key.startswith(prefixes) for key in txn.cursor().iternext(values=False))
    except lmdb.Error:  # it is damaged, and so may hold anything
        return True
