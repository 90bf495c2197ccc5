"""Answering a run's `step` result: storing what its steps did, and deciding its waits."""

from collections.abc import Callable
from datetime import datetime
from functools import partial
from random import Random

from msgspec import UNSET, DecodeError
from msgspec.structs import replace

from fairlane.dequeue.scheduler.items import current_copies
from fairlane.dequeue.scheduler.pauses import pause_for_handler
from fairlane.dequeue.scheduler.purged import with_purge
from fairlane.dequeue.scheduler.queues import Entry
from fairlane.dequeue.scheduler.scopes import Function
from fairlane.dequeue.scheduler.state import State
from fairlane.dequeue.scheduler.workflows import children
from fairlane.dequeue.scheduler.workflows.journal import TOO_LARGE, Writer, failed
from fairlane.dequeue.scheduler.workflows.notes import has_gathered, has_its_markers
from fairlane.dequeue.scheduler.workflows.signals import oldest_mail, receive
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.journals import decode_entries, read_entries
from fairlane.schemas.events import LAST_MS, NULL
from fairlane.schemas.leases import LOST, RETRY, Result, ResultStatus, invalid
from fairlane.schemas.limits import MAX_ERROR_CHARS
from fairlane.schemas.messages import pack
from fairlane.schemas.records import Copy
from fairlane.schemas.settings import Settings
from fairlane.schemas.stamps import stamp_ms
from fairlane.schemas.steps import (
    MAX_CHANGE_BYTES,
    MAX_JOURNAL_BYTES,
    MAX_STEPS,
    TOO_MANY_STEPS,
    Step,
    StepChange,
    Steps,
)
from fairlane.schemas.times import to_datetime, to_ms

# Past its limit a journal still takes failures, so that the run can say why it has ended.
_SPARE_BYTES = 1 << 20

# Milliseconds to the next attempt, given how many have failed.
Backoff = Callable[[Settings, int, Random], int]


def first_steps(state: State, entry: Entry) -> Steps:
    """For a lease. A journal that has pages is left for its executor to ask for."""
    steps = Steps(now=to_datetime(state.now_ms), run=entry.item.stamp.hex())
    if journal := entry.record.journal:
        if journal.text.pages:
            steps.more = True
        else:
            steps.entries, steps.cursor = decode_entries(journal.text.tail), journal.text.size
    return steps


def take_steps(
    state: State, function: Function, entry: Entry, result: Result, backoff: Backoff
) -> ResultStatus:
    """The changes count only if their sender has seen the whole journal. Else it gets the rest."""
    if with_purge(state, function, entry.record).closes(entry.item):
        return ResultStatus("ok", cancelled=True)
    writer = Writer(state, function, entry.record, entry.item)
    size = writer.journal.text.size
    if result.cursor > size:
        return LOST  # this database is an older copy
    if result.cursor < size:
        return _catch_up(writer, result.cursor)
    if result.steps and size > MAX_JOURNAL_BYTES + _SPARE_BYTES:
        return invalid(f"step `{result.steps[0].name}`: {TOO_LARGE}")
    waits: list[tuple[Step, StepChange]] = []
    for change in {each.name: each for each in result.steps}.values():
        if wait := _begin(writer, change, backoff):
            waits.append((wait, change))
    if waits:
        _decide(writer, waits)
    if writer.entries:
        _store(writer, entry)
    return ResultStatus("ok", steps=Steps(writer.entries, size + writer.size, now=writer.now))


def _catch_up(writer: Writer, cursor: int) -> ResultStatus:
    text = writer.journal.text
    try:
        found = read_entries(writer.state.tx, writer.function.id, text, cursor)
    except (DecodeError, UnicodeDecodeError):
        return invalid("`cursor` is not one that a reply has given")
    if found is None:
        lost = invalid("a part of the run's journal was lost with a database")
        return lost if has_its_markers(writer.function) else RETRY
    return ResultStatus("ok", steps=Steps(*found, found[1] < text.size, writer.now, behind=True))


def _begin(writer: Writer, change: StepChange, backoff: Backoff) -> Step | None:
    """Return the step's entry if it waits, and may be able to end at once."""
    entry, last = writer.following(change), change.last
    has_children = change.kind in ("call", "map")
    creates = has_children and (not entry.created or entry.created < entry.size)
    if creates and change.error is None and children.is_moving(writer, entry, change):
        return None  # the run asks again
    if last is None:
        writer.steps += 1
        if writer.steps > MAX_STEPS:
            writer.add(failed(entry, TOO_MANY_STEPS))
            return None
    elif last.state == "uncaught":
        until = last.at if has_children else None
        entry = replace(entry, state="waiting", attempts=0, error=None, redrive_until=until)
    if change.kind == "step" and change.held is not None:
        writer.add(_after_run(writer, entry, change, backoff))
    elif change.error is not None:
        writer.add(failed(entry, change.error))
    elif creates:
        children.create(writer, entry, change)
    elif last is None or (last.state == "uncaught" and not has_children):
        until = change.at or (None if change.delay is None else _after(writer, change.delay))
        signal = change.signal or change.name if change.kind == "signal" else None
        return replace(entry, until=until, signal=signal)
    else:
        return entry
    return None


def _after_run(writer: Writer, entry: Step, change: StepChange, backoff: Backoff) -> Step:
    state, function, item = writer.state, writer.function, writer.item
    if change.last is None:
        entry.started_at = to_datetime(max(0, state.now_ms - round(1000 * (change.held or 0))))
    if change.snooze:
        entry.state, entry.until = "waiting", _after(writer, change.delay or 0)
        if change.pause:
            pause_for_handler(state, function, item.key, change.pause, to_ms(entry.until))
    elif change.error is None:
        entry.state, entry.until, entry.error = "done", None, None
        entry.value = NULL if change.value is UNSET else change.value
    else:
        entry.attempts += 1
        if change.fatal or entry.attempts >= (item.max_attempts or function.settings.max_attempts):
            return failed(entry, change.error)
        if (delay := change.delay) is None:
            delay = backoff(function.settings, entry.attempts, state.rng) / 1000
        entry.state, entry.until = "waiting", _after(writer, delay)
        entry.error = change.error[:MAX_ERROR_CHARS]
    return entry


def _decide(writer: Writer, waits: list[tuple[Step, StepChange]]) -> None:
    """In the order in which they came about, so that a race has its true winner."""
    ready = sorted(decisions(writer, [entry for entry, _ in waits]), key=lambda each: each[0])
    undecided = {entry.name: entry for entry, change in waits if _is_new(change)}
    for number, (_, entry, decide) in enumerate(ready):
        # The run may give up a wait once another has ended, and must not lose a signal by that.
        is_full = writer.size > MAX_CHANGE_BYTES or not children.may_collect(writer)
        if number and (entry.kind == "signal" or is_full):
            break
        undecided.pop(entry.name, None)
        decide()
    for entry in undecided.values():
        writer.add(entry)


def _is_new(change: StepChange) -> bool:
    return change.last is None or change.last.state == "uncaught"


def decisions(writer: Writer, waits: list[Step]) -> list[tuple[int, Step, Callable[[], object]]]:
    """The waits that can end now: since when, and what ends each."""
    state, function, now_ms = writer.state, writer.function, writer.state.now_ms
    complete = has_its_markers(function)
    names = list({each.signal: None for each in waits if each.signal and complete})
    mail = oldest_mail(state, function, writer.identity, writer.item, names)
    identities = {
        each.group: function.id + layout.digest(children.waiter_id(each.group))
        for each in waits
        if each.group and complete
    }
    waiters = current_copies(state, identities.values()) if identities else {}
    state.run_reads += len(identities)
    ready: list[tuple[int, Step, Callable[[], object]]] = []
    for entry in waits:
        until_ms = to_ms(entry.until) if entry.until else LAST_MS
        if entry.kind == "signal":
            first = mail.get(entry.signal or "")
            if first and (sent_ms := stamp_ms(first.letter.data.stamp)) <= until_ms:
                ready.append((sent_ms, entry, partial(receive, writer, entry, first)))
            elif complete and until_ms <= now_ms:
                timeout = replace(entry, state="done")  # with no value
                ready.append((until_ms, entry, partial(writer.add, timeout)))
        elif entry.group:
            waiter = waiters.get(identities.get(entry.group, b""))
            if waiter and has_gathered(waiter.record):
                ended_ms = max(x.release.at_ms if x.release else 0 for x in waiter.record.groups)
                ready.append((ended_ms, entry, partial(children.collect, writer, entry)))
        elif until_ms <= now_ms:
            ended = replace(entry, state="due" if entry.kind == "step" else "done")
            ready.append((until_ms, entry, partial(writer.add, ended)))
    return ready


def _store(writer: Writer, entry: Entry) -> None:
    item = entry.item
    # With a revision, no repeat of its enqueue can take its place in a merge.
    if not item.revision or (
        (item.attempts or item.expiries) and any(each.ended for each in writer.entries)
    ):
        item = replace(item, revision=item.revision + 1, attempts=0, expiries=0, error=None)
    writer.record = entry.record  # one of its children may have replaced it as a singleton
    entry.record, entry.item = replace(writer.written(), item=item), item
    writer.state.tx.set(layout.RECORDS + entry.identity, pack(Copy(entry.record, entry.data)))
    writer.log([*writer.logged, replace(entry.record, history=None)])


def _after(writer: Writer, seconds: float) -> datetime:
    return to_datetime(writer.state.now_ms - int(-seconds * 1000 // 1))
