"""Receiving signals. One round decides between a signal and its timeout."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Raw
from msgspec.structs import replace

from fairlane.dequeue.scheduler.items import write_record
from fairlane.dequeue.scheduler.purged import covering_purge
from fairlane.dequeue.scheduler.scopes import Function
from fairlane.dequeue.scheduler.state import State
from fairlane.dequeue.scheduler.workflows.journal import Writer, failed
from fairlane.dequeue.scheduler.workflows.mailboxes import uncount_signals
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.journals import letters_prefix, page_keys, read_text
from fairlane.fdb_layer.records import read_copies
from fairlane.schemas.flows import NO_FLOW, Letter, Text
from fairlane.schemas.records import ItemState, Record
from fairlane.schemas.stamps import stamp_ms
from fairlane.schemas.steps import Step


class Mail(NamedTuple):
    record: Record
    letter: Letter


def oldest_mail(
    state: State, function: Function, run: bytes, item: ItemState, names: list[str]
) -> dict[str, Mail]:
    """For each of the names that has one, the oldest signal that the run has yet to receive."""
    # One from a window before the enqueue has gone, whether or not it has been swept.
    since = layout.time(max(0, stamp_ms(item.stamp) - state.window_ms))
    if function.account.purged_within:
        since = max(since, layout.after(covering_purge(state, function, replace(item, stamp=b""))))
    prefixes = {name: letters_prefix(run, name) for name in names}
    found: dict[str, Mail] = {}
    while prefixes:
        state.run_reads += len(prefixes)
        firsts = state.tx.scan_many([layout.under(x, 1, x + since) for x in prefixes.values()])
        rows = {name: own[0] for name, own in zip(prefixes, firsts, strict=True) if own}
        copies = read_copies(state.tx, [function.id + value for _, value in rows.values()])
        prefixes = {name: prefixes[name] for name in rows}
        for name, (key, value) in rows.items():
            record = copy.record if (copy := copies.get(function.id + value)) else Record("")
            letter = record.flow.letter if record.flow else None
            if letter and key.endswith(letter.data.stamp) and _is_new_to(item, letter):
                found[name] = Mail(record, letter)
                del prefixes[name]
            else:
                state.tx.clear(key)
    return found


def receive(writer: Writer, entry: Step, mail: Mail) -> None:
    state, function, (record, letter) = writer.state, writer.function, mail
    data = read_text(state.tx, function.id, letter.data)
    if data is None:
        writer.add(failed(entry, "the signal's data was lost with a database"))
    elif not writer.add(replace(entry, state="done", value=Raw(data))):
        return
    for key in page_keys(function.id, letter.data):
        state.tx.clear(key)
    letter = replace(letter, data=Text(letter.data.stamp), received_by=writer.item.stamp)
    record = replace(record, flow=replace(record.flow or NO_FLOW, letter=letter))
    write_record(state, function, function.id + layout.digest(record.id), record, None)
    uncount_signals(state, Counter([writer.identity]))
    writer.logged.append(record)


def keys_of(function: bytes, record: Record) -> Iterator[bytes]:
    """Those of a signal's marker and of its pages."""
    yield layout.record_key(function, record.id)
    if record.flow and record.flow.letter:
        yield from page_keys(function, record.flow.letter.data)


def _is_new_to(item: ItemState, letter: Letter) -> bool:
    return letter.data.size > 0 and letter.received_by != item.stamp
