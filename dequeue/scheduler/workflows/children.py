"""A step's children: making them, and copying their ends into their parent's journal.

The children of a step are a group. Its `then` is a marker beside the run, and the run is woken
when that is released. A child's marker and result stay for as long as its parent does.
"""

from hashlib import blake2b

from msgspec import UNSET, Raw
from msgspec.structs import replace

from fairlane.dequeue.scheduler.exclusion import resolve_keys
from fairlane.dequeue.scheduler.items import current_copies, merge_copies
from fairlane.dequeue.scheduler.workflows.journal import Writer, failed
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.arrivals import read_applied, read_sequence
from fairlane.fdb_layer.records import fill_payloads
from fairlane.schemas.children import child_event, step_id
from fairlane.schemas.decoding import check_data
from fairlane.schemas.flows import Brood, Flow
from fairlane.schemas.groups import THEN, Membership
from fairlane.schemas.merging import copy_of
from fairlane.schemas.messages import Ended
from fairlane.schemas.records import Copy, DeadLetterAction, Record
from fairlane.schemas.steps import MAX_CHILDREN, TOO_MANY_CHILDREN, ChildEnd, Step, StepChange
from fairlane.schemas.times import to_ms

_COLLECTED = 1_000  # in one entry
_COLLECTED_BYTES = 400_000


def waiter_id(group: str) -> str:
    return f"\0then {group}"


def is_moving(writer: Writer, entry: Step, change: StepChange) -> bool:
    """Whether the children's function may have left already, or its limits have yet to come."""
    home, tx = writer.function.account.known_home, writer.state.tx
    if not home.arriving:
        return home.departed
    name = writer.function.info.name._replace(function=entry.function or change.function or "")
    # News of a batch overtakes the arrivals that hold it.
    return home.awaits(layout.function_id(name)) or read_applied(tx) < read_sequence(tx)


def may_collect(writer: Writer) -> bool:
    """Whether the request has room for another step's ends."""
    return writer.collected < _COLLECTED


def create(writer: Writer, entry: Step, change: StepChange) -> None:
    """Enqueue a step's next children."""
    state, name = writer.state, writer.function.info.name
    prefix = step_id(writer.item.stamp, writer.record.id, entry.name)
    if not entry.created:
        entry = replace(entry, function=change.function, size=change.size, group=prefix)
        if writer.children + entry.size > MAX_CHILDREN:
            writer.add(failed(entry, TOO_MANY_CHILDREN))
            return
    name = name._replace(function=entry.function or "")
    datas = change.datas[: entry.size - entry.created]
    try:
        event = child_event(*name, change.options, writer.record.tags)
        for data in datas:
            check_data(bytes(data))
    except ValueError as error:
        writer.add(failed(entry, str(error)))
        return
    if not datas or not writer.add(replace(entry, created=entry.created + len(datas))):
        return
    began, now = _stamp(writer, to_ms(entry.started_at)), _stamp(writer, state.now_ms)
    first = began[: layout.TIME_BYTES].ljust(len(began), b"\0")  # the same for every request
    flow, copies = Flow(parent=writer.parent(entry.name)), []
    for index, data in enumerate(datas, entry.created):
        event.id, event.data = f"{prefix}/{index}", data
        copy = copy_of(event, now[:-3] + index.to_bytes(3), state.window_ms)
        place = Membership(prefix, index, entry.size, first)
        copies.append(Copy(replace(copy.record, groups=(place,), flow=flow), copy.data))
    # The log of a lost database may have had some of them, but not the journal's entry.
    node = layout.function_id(name)
    known = current_copies(state, [node + layout.digest(each.record.id) for each in copies])
    ids = {each.record.id for each in known.values()}
    copies = [each for each in copies if each.record.id not in ids]
    since = writer.function.account.known_home.since
    for each in copies:
        state.outbox.add(Ended(name, since, [each.record], result=each.data))
    merge_copies(state, {name: copies})
    resolve_keys(state, from_events=True)
    if not entry.created:
        writer.children += entry.size
        _await_group(writer, entry, Membership(prefix, THEN, entry.size, first))


def collect(writer: Writer, entry: Step) -> None:
    """Copy the next ends, once the step's group has ended."""
    state, name = writer.state, writer.function.info.name._replace(function=entry.function or "")
    node, prefix = (
        layout.function_id(name),
        step_id(writer.item.stamp, writer.record.id, entry.name),
    )
    indexes = range(entry.collected, min(entry.size, entry.collected + _COLLECTED))
    identities = [node + layout.digest(f"{prefix}/{index}") for index in indexes]
    found = current_copies(state, identities)
    state.run_reads += len(identities)
    writer.collected += len(identities)
    if writer.function.account.known_home.arriving and len(found) < len(identities):
        return
    records = [found[each].record if each in found else Record("") for each in identities]
    redrive_ms = to_ms(entry.redrive_until) if entry.redrive_until else -1
    if again := [
        x for x in records if x.item and (not x.item.dead or x.item.died_ms <= redrive_ms)
    ]:
        _gather_again(writer, entry, again)
        return
    copies, room = list[Copy](), _COLLECTED_BYTES
    for record in records:
        if room < 0:
            break
        room -= 100 + (len(record.item.error or "") * 6 if record.item else record.data_size)
        copies.append(Copy(record))
    fill_payloads(state.tx, ((node, each) for each in copies if not each.record.item))
    collected = entry.collected + len(copies)
    entry = replace(entry, collected=collected, ends=list(map(_end_of, copies)))
    writer.add(replace(entry, state="done") if collected == entry.size else entry)


def _end_of(copy: Copy) -> ChildEnd:
    record = copy.record
    if record.item:
        return ChildEnd("dead", error=record.item.error)
    if record.ending != "completed":
        return ChildEnd(record.ending or "cancelled")
    history = record.own_history
    if history and (history.result_error or (history.result_size and copy.data is None)):
        return ChildEnd(error=history.result_error or "it was lost with a database")
    value = (copy.data or b"")[: history.result_size] if history else b""
    return ChildEnd(value=Raw(value) if value else UNSET)


def _gather_again(writer: Writer, entry: Step, children: list[Record]) -> None:
    """Wait for those that have been redriven, and redrive those behind an uncaught failure."""
    state, name = writer.state, writer.function.info.name._replace(function=entry.function or "")
    prefix = step_id(writer.item.stamp, writer.record.id, entry.name)
    group = f"{prefix}+{writer.journal.text.size + writer.size}"
    if not writer.add(replace(entry, group=group)):
        return
    stamp, copies = _stamp(writer, state.now_ms + 1), []
    for index, child in enumerate(children):
        death = child.item.death if child.item and child.item.dead else None
        redrive = DeadLetterAction(stamp, death, state.now_ms + state.window_ms) if death else None
        place = Membership(group, index, len(children), stamp)
        copies.append(Copy(Record(child.id, redrive=redrive, groups=(place,))))
    merge_copies(state, {name: copies})
    since = writer.function.account.known_home.since
    state.outbox.add_records(name, since, [each.record for each in copies])
    resolve_keys(state)
    _await_group(writer, entry, Membership(group, THEN, len(children), stamp))


def _await_group(writer: Writer, entry: Step, place: Membership) -> None:
    state, prefix = writer.state, step_id(writer.item.stamp, writer.record.id, entry.name)
    flow = Flow(
        parent=writer.parent(entry.name),
        until_ms=state.now_ms + state.window_ms,
        brood=Brood(prefix, entry.function or "", entry.size),
    )
    waiter = Record(waiter_id(place.group), groups=(place,), flow=flow)
    merge_copies(state, {writer.function.info.name: [Copy(waiter)]})
    writer.logged.append(waiter)


def _stamp(writer: Writer, time_ms: int) -> bytes:
    """Those of one run sort in the order of its journal. The last three bytes are for an index."""
    place = (writer.journal.text.size + writer.size).to_bytes(4)
    run = blake2b(writer.item.stamp, digest_size=9).digest()
    return layout.time(time_ms) + place + run + bytes(3)
