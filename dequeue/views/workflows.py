"""A workflow's run as an operator sees it: its steps, its parent, and what it waits for."""

from collections import defaultdict
from functools import partial
from typing import Any

from msgspec import UNSET, Raw

from fairlane.fdb_layer.database import Database
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.fdb_layer.journals import read_counts, read_entries
from fairlane.schemas.children import step_id
from fairlane.schemas.events import LAST_MS, NULL
from fairlane.schemas.flows import Journal, Parked
from fairlane.schemas.records import Record
from fairlane.schemas.reports import ParentRun, StepChildren, StepSummary
from fairlane.schemas.steps import MAX_SIGNALS, ChildEnd, Step
from fairlane.schemas.times import to_datetime

_VALUE_BYTES = 4_000_000
_FAILED_IDS = 20

_WAITS = {
    "signal": ("signal", "waits for a signal"),
    "call": ("children", "waits for its child"),
    "map": ("children", "waits for its children"),
    "sleep": ("sleeping", "sleeps"),
    "step": ("not_due", "waits for its next attempt"),
}


def why_parked(parked: Parked, due_ms: int) -> dict[str, Any]:
    """Fields of an explanation."""
    reason, what = _WAITS[parked.kind]
    if parked.kind == "signal" and parked.signals:
        what = f"waits for the signal `{parked.signals[0]}`"
    until_ms = max(due_ms, parked.until_ms)
    until = to_datetime(until_ms) if until_ms < LAST_MS else None
    end = f" until {until.isoformat(timespec='seconds')}" if until else ""
    end += " at the latest" if until and reason in ("signal", "children") else ""
    message = f"Its step `{parked.step}` {what}{end}."
    return {"reason": reason, "message": message, "until": until, "step": parked.step}


def mailbox_note(tx: Transaction, run: bytes) -> str | None:
    if refused := read_counts(tx, [run])[run].refused:
        return (
            f"Its mailbox has refused {refused:,} signals, as {MAX_SIGNALS:,} were waiting in it."
        )
    return None


def parent_of(record: Record) -> ParentRun | None:
    parent = record.flow and record.flow.parent
    return ParentRun(function=parent.function, id=parent.id, step=parent.step) if parent else None


def timeline(database: Database, function: bytes, id: str, journal: Journal) -> list[StepSummary]:
    """In the journal's order. During a move, this database may have only the first."""
    last: dict[str, Step] = {}
    ends: dict[str, list[ChildEnd]] = defaultdict(list)
    cursor = 0
    while cursor < journal.text.size:
        read = partial(read_entries, function=function, text=journal.text, cursor=cursor)
        if (found := database.engine.read(read)) is None:
            break
        entries, cursor = found
        for entry in entries:
            last[entry.name] = entry
            ends[entry.name][entry.collected - len(entry.ends) :] = entry.ends
    steps, room = [], _VALUE_BYTES
    for entry in last.values():
        prefix = step_id(journal.text.stamp, id, entry.name) + "/"
        value = _value(entry, ends[entry.name])
        fits = len(value) <= max(room, len(NULL))
        room -= len(value) * fits
        steps.append(_summary(entry, ends[entry.name], prefix, value if fits else None))
    return steps


def _value(entry: Step, ends: list[ChildEnd]) -> Raw:
    values = [bytes(NULL if each.value is UNSET else each.value) for each in ends]
    if entry.state != "done" or not values:
        return NULL if entry.value is UNSET else entry.value.copy()
    return Raw(values[0] if entry.kind == "call" else b"[" + b",".join(values) + b"]")


def _summary(entry: Step, ends: list[ChildEnd], prefix: str, value: Raw | None) -> StepSummary:
    failed = [(index, end) for index, end in enumerate(ends) if end.failed]
    error = entry.error or next((end.error or end.state for _, end in failed), None)
    if entry.state in ("waiting", "due"):
        state = "retrying" if entry.kind == "step" else "waiting"
    elif entry.state != "done" or failed:
        state = "failed"
    else:
        state = "timed_out" if entry.kind == "signal" and entry.value is UNSET else "completed"
    children = None
    if entry.function and entry.created:
        children = StepChildren(
            function=entry.function,
            prefix=prefix,
            size=entry.size,
            group=prefix[:-1],
            failed=[f"{prefix}{index}" for index, _ in failed[:_FAILED_IDS]],
        )
    return StepSummary(
        name=entry.name,
        kind=entry.kind,
        state=state,
        started_at=entry.started_at,
        ended_at=None if state in ("waiting", "retrying") else entry.at,
        attempts=entry.attempts,
        value=NULL if value is None else value,
        value_omitted=value is None,
        error=error,
        until=entry.until,
        signal=entry.signal,
        children=children,
    )
