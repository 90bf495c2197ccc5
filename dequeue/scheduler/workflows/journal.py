"""Adding entries to a run's journal, within its limits."""

from msgspec import UNSET
from msgspec.structs import replace

from fairlane.dequeue.scheduler.items import write_record
from fairlane.dequeue.scheduler.scopes import Function
from fairlane.dequeue.scheduler.state import State
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.journals import entry_line, page_markers
from fairlane.schemas.flows import NO_FLOW, Flow, Journal, Parent, Text
from fairlane.schemas.limits import MAX_ERROR_CHARS
from fairlane.schemas.records import ItemState, Record
from fairlane.schemas.steps import MAX_JOURNAL_BYTES, Step, StepChange
from fairlane.schemas.times import to_datetime

TOO_LARGE = f"a run's steps hold at most {MAX_JOURNAL_BYTES >> 20} MiB in all"


class Writer:
    """One request's additions to one run's journal."""

    def __init__(self, state: State, function: Function, record: Record, item: ItemState) -> None:
        self.state = state
        self.function = function
        self.record = record
        self.item = item
        self.now = to_datetime(state.now_ms)
        self.journal = record.journal or Journal(Text(item.stamp))
        self.steps = self.journal.steps
        self.children = self.journal.children
        self.entries: list[Step] = []
        self.size = 0  # of those
        self.collected = 0  # how many children it has read
        self.logged: list[Record] = []  # markers that the log must get together with the journal
        self._lines: list[bytes] = []

    @property
    def identity(self) -> bytes:
        return self.function.id + layout.digest(self.record.id)

    def parent(self, step: str = "") -> Parent:
        return Parent(self.item.stamp, self.function.info.name.function, self.record.id, step)

    def following(self, change: StepChange) -> Step:
        """A step's next entry, before anything has been decided."""
        if last := change.last:
            error = last.error and last.error[:MAX_ERROR_CHARS]
            return replace(last, at=self.now, value=UNSET, ends=[], error=error)
        return Step(change.name, change.kind, "waiting", self.now, self.now)

    def add(self, entry: Step) -> bool:
        """If it does not fit, its step fails instead."""
        line = entry_line(entry)
        fits = self.journal.text.size + self.size + len(line) <= MAX_JOURNAL_BYTES
        if not (fits or entry.state in ("failed", "uncaught")):
            entry = failed(entry, TOO_LARGE)
            line = entry_line(entry)
        self.entries.append(entry)
        self._lines.append(line)
        self.size += len(line)
        return fits

    def written(self) -> Record:
        """Store and log the pages that are full. The caller does so for the run's record."""
        state, function = self.state, self.function
        text, pages = self.journal.text.extended(b"".join(self._lines))
        self.journal = Journal(text, self.steps, self.children)
        if pages:
            flow = Flow(parent=self.parent(), until_ms=state.now_ms + state.window_ms)
            markers = page_markers(pages, flow, state.now_ms)
            for each in markers:
                write_record(state, function, function.id + layout.digest(each.id), each, None)
            self.log(markers)
        return replace(self.record, flow=replace(self.record.flow or NO_FLOW, journal=self.journal))

    def log(self, records: list[Record]) -> None:
        function = self.function
        self.state.outbox.add_records(
            function.info.name, function.account.known_home.since, records
        )


def failed(entry: Step, error: str) -> Step:
    error = error[:MAX_ERROR_CHARS]
    return replace(entry, state="failed", error=error, value=UNSET, ends=[], until=None)
