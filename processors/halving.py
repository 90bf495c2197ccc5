"""Cutting a batch that has turned out too large for one transaction.

Batches are cut by their own size. But a small event or outcome may rewrite a large record, with its
history and progress, and only the transaction finds that out.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

from fairlane.fdb_layer.engines.seam import TransactionTooLarge

T = TypeVar("T")


def in_halves(batch: Sequence[T], commit: Callable[[Sequence[T]], object]) -> None:
    """Commit the batch whole if it fits, and else in parts, in order."""
    try:
        commit(batch)
    except TransactionTooLarge:
        if len(batch) < 2:
            raise
        in_halves(batch[: len(batch) // 2], commit)
        in_halves(batch[len(batch) // 2 :], commit)
