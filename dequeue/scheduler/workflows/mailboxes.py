"""What a mailbox takes. Its count follows from its signals' markers as they change."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping

from msgspec.structs import replace

from fairlane.dequeue.scheduler.items import current_copies
from fairlane.dequeue.scheduler.purged import covering_purge
from fairlane.dequeue.scheduler.scopes import Function
from fairlane.dequeue.scheduler.state import State
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.journals import Counts, read_counts, write_counts
from fairlane.fdb_layer.records import read_copies
from fairlane.schemas.flows import FullMailbox, Letter, Text
from fairlane.schemas.merging import merge
from fairlane.schemas.messages import pack
from fairlane.schemas.records import Copy, FunctionName, Record
from fairlane.schemas.stamps import stamp_ms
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
    unused: dict[FunctionName, set[str]] = defaultdict(set)  # pages, of signals that add nothing
    for identity, (name, node, copy, flow, letter, parent) in zip(identities, letters, strict=True):
        run, old = node + layout.digest(parent.id), known.get(identity)
        own, function, instead = counts[run], state.named(name), None
        if not function.info.signalled:
            function.update(state.tx, signalled=True)
        if limit and old:
            instead = _still_held(state, function, run, old, letter)
        elif limit and own.waiting >= MAX_SIGNALS:
            instead = replace(letter, data=Text(letter.data.stamp))
            if not own.refused:
                logger.error(
                    "item %r of %r/%r/%r refuses signals: it has too many", parent.id, *name
                )
            own.refused += 1
        if instead:
            copy.record = replace(copy.record, flow=replace(flow, letter=instead))
            state.outbox.add_records(name, function.account.known_home.since, [copy.record])
        known[identity] = new = merge(old, copy.record) if old else copy.record
        own.waiting += is_waiting(new) - bool(old and is_waiting(old))
        if own.waiting >= MAX_SIGNALS and not own.listed:
            full = FullMailbox(*name, parent.id, MAX_SIGNALS)
            state.tx.set(layout.FULL_MAILBOXES + run, pack(full))
            own.listed = True
        if limit and new.flow and new.flow.letter and new.flow.letter.data != letter.data:
            unused[name].update(map(letter.data.page_id, range(letter.data.pages)))
    for name, pages in unused.items():
        copies[name][:] = [each for each in copies[name] if each.record.id not in pages]
    _write_counts(state, counts)


def _still_held(
    state: State, function: Function, run: bytes, old: Record, repeat: Letter
) -> Letter | None:
    """If a repeat comes after the window, but the first one's run goes on: what keeps it out."""
    first, sent_ms = old.flow and old.flow.letter, stamp_ms(repeat.data.stamp)
    if not first or sent_ms <= first.until_ms:
        return None
    found = current_copies(state, [run])
    if run not in found or not (item := found[run].record.item):
        return None
    waits = (
        first.data.size
        and stamp_ms(item.stamp) <= stamp_ms(first.data.stamp) + state.window_ms
        and not covering_purge(state, function, replace(item, stamp=first.data.stamp))
    )
    return replace(first, until_ms=sent_ms) if waits or first.received_by == item.stamp else None


def uncount_signals(state: State, gone: Counter[bytes]) -> None:
    """So many of each run's have been received or removed."""
    counts = read_counts(state.tx, gone) if gone else {}
    for run, own in counts.items():
        own.waiting -= gone[run]
    _write_counts(state, counts)


def _write_counts(state: State, counts: Mapping[bytes, Counts]) -> None:
    for run, own in counts.items():
        if own.listed and own.waiting < MAX_SIGNALS:
            state.tx.clear(layout.FULL_MAILBOXES + run)
            own.listed = False
    write_counts(state.tx, counts)


def is_waiting(record: Record) -> bool:
    return bool(record.flow and record.flow.letter and record.flow.letter.data.size)
