"""The limit on a mailbox. Its count follows from its signals' markers as they change."""

import logging
from collections import Counter
from collections.abc import Mapping

from msgspec.structs import replace

from fairlane.dequeue.scheduler.state import State
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.journals import read_counts, write_counts
from fairlane.fdb_layer.records import read_copies
from fairlane.schemas.flows import Text
from fairlane.schemas.merging import merge
from fairlane.schemas.records import Copy, FunctionName, Record
from fairlane.schemas.steps import MAX_SIGNALS

logger = logging.getLogger(__name__)


def admit_signals(state: State, copies: Mapping[FunctionName, list[Copy]], limit: bool) -> None:
    """Count those that are about to be merged. With `limit`, a full mailbox refuses a new one."""
    letters = [
        (name, layout.function_id(name), copy, flow, flow.letter, flow.parent)
        for name, own in copies.items()
        for copy in own
        if (flow := copy.record.flow) and flow.letter and flow.parent
    ]
    if not letters:
        return
    identities = [node + layout.digest(copy.record.id) for _, node, copy, *_ in letters]
    known = {identity: x.record for identity, x in read_copies(state.tx, identities).items()}
    counts = read_counts(state.tx, {x[1] + layout.digest(x[-1].id): None for x in letters})
    for identity, (name, node, copy, flow, letter, parent) in zip(identities, letters, strict=True):
        own, old = counts[node + layout.digest(parent.id)], known.get(identity)
        if limit and old is None and own.waiting >= MAX_SIGNALS:
            empty = replace(letter, data=Text(letter.data.stamp))
            copy.record = replace(copy.record, flow=replace(flow, letter=empty))
            state.outbox.add_records(
                name, state.named(name).account.known_home.since, [copy.record]
            )
            if not own.refused:
                logger.error(
                    "item %r of %r/%r/%r refuses signals: it has too many", parent.id, *name
                )
            own.refused += 1
        known[identity] = merge(old, copy.record) if old else copy.record
        own.waiting += is_waiting(known[identity]) - bool(old and is_waiting(old))
    write_counts(state.tx, counts)


def uncount_signals(state: State, gone: Counter[bytes]) -> None:
    """So many of each run's have been received or removed."""
    counts = read_counts(state.tx, gone) if gone else {}
    for run, own in counts.items():
        own.waiting -= gone[run]
    write_counts(state.tx, counts)


def is_waiting(record: Record) -> bool:
    return bool(record.flow and record.flow.letter and record.flow.letter.data.size)
